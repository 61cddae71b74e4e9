//! `--encoding` and `--decimal`, on every command that reads a text or a table.

use std::fs;

use crate::harness::{expect_error, json, within};

#[test]
fn a_file_in_a_legacy_encoding_is_refused_until_that_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let run = |words: &str| within(&folder, &format!("{words} --device cpu"));
    let rows = (0..60).map(|row| format!("{},{}\n", row * 7 % 61 * 3, ["K\u{f6}ln", "Ulm"][row % 2]));
    let table = "size,town\n".to_owned() + &rows.collect::<String>();
    for (name, text) in [("a.csv", table), ("a.txt", "caf\u{e9} au lait\n".repeat(20))] {
        fs::write(folder.path().join(name), Vec::from_iter(text.chars().map(|character| character as u8))).unwrap();
    }
    let commands = [
        "train mlp --data a.csv --target town --steps 2 --out table",
        "train gpt-tiny --data a.txt --context 8 --steps 1 --out text",
        "eval table --data a.csv",
        "eval table --data a.csv --held-out",
        "eval text --data a.txt",
        "quantize table --data a.csv --out int8",
        "predict table a.csv",
    ];
    let results = commands.map(|words| {
        expect_error(1, &mut run(words), &["line", "not valid UTF-8", "--encoding"]);
        json(&mut run(&format!("{words} --encoding latin1")))
    });
    assert!(results[6]["results"][0]["top"].to_string().contains("K\u{f6}ln"));
    assert_eq!(json(&mut run("train --resume table"))["steps"], 2);
    expect_error(2, &mut run("eval text --data a.txt --encoding klingon"), &["no encoding \"klingon\""]);
}

#[test]
fn predict_takes_the_decimal_mark_that_its_error_asks_for() {
    let folder = tempfile::tempdir().unwrap();
    let run = |words: &str| within(&folder, &format!("{words} --device cpu"));
    let rows: String = (0..60).map(|row| format!("{},{}\n", row * 50, row * 7)).collect();
    for (name, rows) in [("a.csv", &rows[..]), ("doubtful.csv", "\"1,234\",\n"), ("plain.csv", "1234,\n")] {
        fs::write(folder.path().join(name), format!("size,price\n{rows}")).unwrap();
    }
    json(&mut run("train mlp --data a.csv --target price --steps 2 --out run"));
    expect_error(1, &mut run("predict run doubtful.csv"), &["line 2", "--decimal point"]);
    let value = |words: &str| json(&mut run(words))["results"][0]["value"].as_f64().unwrap();
    assert_eq!(value("predict run doubtful.csv --decimal point"), value("predict run plain.csv"));
}
