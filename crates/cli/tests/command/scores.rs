//! A score stands beside what guessing would get, and is of data that the run can vouch for.

use std::fs;

use serde_json::json;

use crate::harness::{expect_error, expect_status, json, stripes, within};

fn noise(row: usize) -> usize {
    (row * row * 7919 + row * 104_729) % 10_007
}

#[test]
fn a_rare_class_shows_in_the_baseline_and_the_recall() {
    let folder = tempfile::tempdir().unwrap();
    let rows = (0..2000).map(|row| format!("{},{}\n", noise(row), if row % 50 == 0 { "rare" } else { "usual" }));
    fs::write(folder.path().join("a.csv"), "x,y\n".to_owned() + &rows.collect::<String>()).unwrap();
    let trained = json(&mut within(&folder, "train mlp --data a.csv --target y --steps 100 --device cpu --out run"));
    assert!(trained["guessing_accuracy"] == trained["accuracy"] && trained["classes"][1]["recall"] == 1.0, "{trained}");

    let eval = || within(&folder, "eval run --data a.csv --device cpu");
    let result = json(&mut eval());
    let classes = json!([
        { "label": "rare", "items": 40, "recall": 0.0 },
        { "label": "usual", "items": 1960, "recall": 1.0 },
    ]);
    assert!(result["guessing_accuracy"] == 0.98 && result["classes"] == classes, "{result}");
    let text = expect_status(0, &mut eval()).stdout;
    assert!(text.contains("guessing   0.9800") && text.contains("0.0000 for \"rare\", over 40 items"), "{text}");
}

#[test]
fn a_trend_over_dates_goes_on_tomorrow() {
    let folder = tempfile::tempdir().unwrap();
    let rows = (0..30).map(|day| format!("2024-04-{:02},{}\n", day + 1, 100 + 10 * day));
    fs::write(folder.path().join("a.csv"), "day,y\n".to_owned() + &rows.collect::<String>()).unwrap();
    fs::write(folder.path().join("new.csv"), "day\n2024-05-01\n").unwrap();
    let trained = json(&mut within(&folder, "train mlp --data a.csv --target y --device cpu --out run"));
    assert!(trained["rmse"].as_f64() < Some(5.0) && trained["guessing_rmse"].as_f64() > Some(20.0), "{trained}");
    let value = json(&mut within(&folder, "predict run new.csv --device cpu"))["results"][0]["value"].as_f64().unwrap();
    assert!((390.0..410.0).contains(&value), "{value}");
}

#[test]
fn a_run_does_not_resume_after_any_change_to_what_it_reads() {
    let data = stripes(4, 4);
    let rows = (0..60).map(|row| format!("{},{},{}\n", noise(row), ["Ulm", "Ayr"][row % 2], noise(row + 1)));
    fs::write(data.path().join("a.csv"), "x,town,y\n".to_owned() + &rows.collect::<String>()).unwrap();
    fs::write(data.path().join("a.txt"), "to be or not\n".repeat(20)).unwrap();
    let runs = [
        ("mlp --data .", "train-images-idx3-ubyte"),
        ("mlp --data .", "t10k-labels-idx1-ubyte"),
        ("mlp --data a.csv --target y", "a.csv"),
        ("gpt-tiny --data a.txt --context 8", "a.txt"),
    ];
    for (number, (words, file)) in runs.into_iter().enumerate() {
        json(&mut within(&data, &format!("train {words} --steps 1 --device cpu --out run{number}")));
        // Two bytes near the end change places, which changes no statistic of images or text.
        let mut bytes = fs::read(data.path().join(file)).unwrap();
        let end = bytes.len();
        bytes.swap(end - 2, end - 3);
        fs::write(data.path().join(file), bytes).unwrap();
        expect_error(1, &mut within(&data, &format!("train --resume run{number}")), &["data_checksum was"]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_million_rows_are_predicted_in_under_200_mb() {
    use std::io::{BufRead, BufReader};

    let folder = tempfile::tempdir().unwrap();
    let table = |count: usize| {
        let rows = (0..count).map(|row| format!("{}.25,{},{}\n", noise(row), noise(row + 7), ["a", "b"][row % 2]));
        "x,z,y\n".to_owned() + &rows.collect::<String>()
    };
    fs::write(folder.path().join("a.csv"), table(100)).unwrap();
    fs::write(folder.path().join("new.csv"), table(1_000_000)).unwrap();
    json(&mut within(&folder, "train mlp --data a.csv --target y --steps 1 --device cpu --out run"));
    let mut predict = within(&folder, "predict run new.csv --top 1 --device cpu");
    let mut child = predict.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::null()).spawn().unwrap();
    // Once it prints, the work is done, and the full pipe keeps it alive.
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "new.csv, line 2");
    let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    assert_eq!(lines.count(), 2 * 1_000_000 - 1);
    assert!(child.wait().unwrap().success() && peak.unwrap() < 200_000, "{peak:?} kB");
}
