use super::{Scratch, assert_close, assert_error, assert_noted, device, mutations, utf16};
use crate::{Decimal, Splits, Table, TableEncoding, TableOptions, Task};

const CLEAN: &str = "size,town,kind\n1000.5,K\u{f6}ln,b\n1000.5,Ulm,a\n1002.5,Ulm,b\n1002.5,K\u{f6}ln,a\n";
const INPUTS: [f32; 12] = [-1.0, 1.0, 0.0, -1.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0, 1.0, 0.0];

fn options() -> TableOptions {
    TableOptions::new("kind").held_out(0.0)
}

fn open_with(contents: impl AsRef<[u8]>, options: &TableOptions) -> tefra::Result<Splits<Table>> {
    Table::open(Scratch::new().write("a.csv", contents), options)
}

fn open(contents: impl AsRef<[u8]>) -> tefra::Result<Splits<Table>> {
    open_with(contents, &options())
}

#[track_caller]
fn assert_is_clean(contents: impl AsRef<[u8]>) -> Vec<String> {
    let data = open(contents).unwrap();
    let (inputs, classes) = data.train.all(&device()).unwrap();
    assert_close(&inputs, &INPUTS);
    assert_eq!(classes.to_vec::<i64>().unwrap(), [1, 0, 1, 0]);
    data.notes
}

#[test]
fn files_as_people_save_them_give_the_clean_result() {
    let german = CLEAN.replace(',', ";").replace('.', ",");
    let texts = [
        CLEAN.into(),
        CLEAN.trim_end().into(),
        CLEAN.replacen('\u{f6}', "o\u{308}", 1),
        CLEAN.replace("Ulm,a", "Neu Ulm,a").replace("Ulm,b", "Neu\u{a0}Ulm,b"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n,,\n"),
        CLEAN.replace('\n', ",,\n"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " | "),
        CLEAN.replace("Ulm", " \"Ulm\"").replace("kind", " Kind "),
        CLEAN.replace("100", "\"$1,00").replace(".5", ".5\""),
        CLEAN.replace("100", "\"100").replace(".5", ",5\""),
        german.replace("100", "1.00"),
        german.replace("100", "1\u{a0}00"),
        format!("sep=;\nSales, by kind;;\n;;\n{german}"),
        format!("kind,,\n{CLEAN}"),
    ];
    for text in texts {
        assert_is_clean(text);
    }
    assert_is_clean(utf16(&format!("\u{feff}{german}"), u16::to_le_bytes));
    let western = encoding_rs::WINDOWS_1252.encode(CLEAN).0;
    assert_error(open(&western), &["line 2", "--encoding"]);
    let named = open_with(&western, &options().encoding("latin1".parse().unwrap())).unwrap();
    assert_eq!(named.train.encoding(), open(CLEAN).unwrap().train.encoding());
}

#[test]
fn whatever_is_set_aside_is_noted_with_its_line() {
    let cases = [
        (format!("Report\n\n{CLEAN}"), "above the header: line 1"),
        (format!("{CLEAN}\nTotal,,4\nMade by hand\n"), "below the table: lines 7, 8"),
        (format!("{CLEAN}size,town,kind\n"), "header: line 6"),
        (format!("{CLEAN}# done\n"), "rules: line 6"),
        (format!("{CLEAN}\n\n7,Bonn,\n"), "column \"kind\": line 8"),
        (CLEAN.replace("size", ",size").replace("100", "0,100"), "column 1 is left out"),
    ];
    for (text, note) in cases {
        assert_noted(&assert_is_clean(text), &[note]);
    }
}

#[test]
fn what_cannot_be_settled_is_refused_with_its_line() {
    let cases: [(String, &[&str]); 13] = [
        (String::new(), &["empty"]),
        ("size,kind\n".into(), &["no row below"]),
        (CLEAN.replace("kind", "sort"), &["no column \"kind\"", "\"size\", \"town\", \"sort\""]),
        (CLEAN.replace("town", "size"), &["line 1", "two columns"]),
        (CLEAN.replace("Ulm,a", "Ulm,Donau,a"), &["line 3 has 4"]),
        (CLEAN.replace("Ulm,b", "b"), &["line 4 has 2"]),
        (CLEAN.replace("Ulm,a", "Ulm,\"a"), &["line 3", "never closed"]),
        (CLEAN.replacen("1002.5", "1oo2.5", 1), &["line 4, column \"size\": \"1oo2.5\" is not a number"]),
        (CLEAN.replacen("1002.5", "inf", 1), &["line 4", "\"inf\""]),
        (CLEAN.replacen("1002.5", "\"1002,5\"", 1), &["line 4", "another decimal mark", "line 2"]),
        (CLEAN.replace("1000", "$1000").replace("1002", "\u{20ac}1002"), &["line 4", "one unit"]),
        ("size;kind\n1;a\n1.234;b".into(), &["line 3", "--decimal"]),
        ("size,kind\n1,a\n2,a".into(), &["two or more classes"]),
    ];
    for (text, parts) in cases {
        assert_error(open(text), parts);
    }
    assert_error(open(b"PK\x03\x04"), &["save it as CSV"]);
    assert_error(open_with(CLEAN, &options().ignore(["id"])), &["no column \"id\""]);
}

/// The number that a cell is read as.
fn number(cell: &str, decimal: Decimal) -> tefra::Result<f64> {
    let data = open_with(format!("x;kind\n1;{cell}"), &options().task(Task::Numbers).decimal(decimal))?;
    Ok(data.train.encoding().to_number(0.0))
}

#[test]
fn numbers_are_read_as_spreadsheets_write_them() {
    let cases = [
        ("1,234", 1234.0),
        ("-.5", -0.5),
        ("\u{2212}2", -2.0),
        ("($3.50)", -3.5),
        ("12.5 %", 0.125),
        ("1E+3", 1e3),
        ("1'000", 1e3),
        ("4-", -4.0),
    ];
    for (cell, value) in cases {
        assert_eq!(number(cell, Decimal::Point).unwrap(), value);
    }
    assert_eq!(number("1,234", Decimal::Comma).unwrap(), 1.234);
    for cell in ["1,23", "0,123", "1.2.3", "2024-01-02", "1$2", ".", "--1", "1e99", "1e", "0x10"] {
        assert_error(number(cell, Decimal::Point), &["line 2", cell]);
    }
}

#[test]
fn an_empty_cell_is_the_mean_and_is_flagged() {
    let data = open("size,town,kind\n1,,a\n,x,b\n3,x,a\nN/A,x,b").unwrap();
    let expected = [[-1.0, 0.0, 1.0, 0.0], [0.0, 1.0, 0.0, 1.0], [1.0, 0.0, 0.0, 1.0], [0.0, 1.0, 0.0, 1.0]];
    assert_close(&data.train.inputs(&device()), expected.as_flattened());
    assert_noted(&data.notes, &["\"size\"", "mean", "lines 3, 5"]);
}

#[test]
fn few_whole_numbers_are_classes_unless_the_task_says_otherwise() {
    let text = "x,kind\n1,10\n2,2\n3,10.0\n4,2";
    assert_eq!(open(text).unwrap().train.encoding().class_names().unwrap(), ["2", "10"]);
    let table = open_with(text, &options().task(Task::Numbers)).unwrap().train;
    let (targets, encoding) = (table.all(&device()).unwrap().1, table.encoding());
    assert_close(&targets, &[1.0, -1.0, 1.0, -1.0]);
    assert_eq!(
        (targets.shape(), encoding.outputs(), encoding.scale(), encoding.to_number(1.0)),
        (&[4, 1][..], 1, 4.0, 10.0)
    );
}

fn many_rows() -> String {
    "name,code,kind\n".to_owned() + &String::from_iter((0..40).map(|row| format!("n{row},{},{}\n", row * row, row % 2)))
}

#[test]
fn names_are_left_out_unless_they_are_called_categories() {
    let data = open(many_rows()).unwrap();
    assert_eq!(Vec::from_iter(data.train.encoding().columns()), ["code"]);
    assert_noted(&data.notes, &["\"name\" is left out", "40 different"]);
    let kept = open_with(many_rows(), &options().categorical(["name", "code"])).unwrap();
    assert_eq!(kept.train.encoding().features(), 80);
}

#[test]
fn only_training_rows_are_measured_and_a_model_gets_the_same_split() {
    let data = open_with(many_rows(), &TableOptions::new("kind")).unwrap();
    assert!(!data.test.is_empty() && data.train.len() + data.test.len() == 40);
    assert!(data.train.inputs(&device()).to_vec::<f32>().unwrap().iter().sum::<f32>().abs() < 1e-4);
    let again = open_with(many_rows(), &TableOptions::encoded_as(data.train.encoding())).unwrap();
    assert_eq!(again.test.lines(), data.test.lines());
}

#[test]
fn a_saved_encoding_reads_new_rows_by_name() {
    let (scratch, table) = (Scratch::new(), open(CLEAN).unwrap().train);
    let encoding: TableEncoding = serde_json::from_str(&serde_json::to_string(table.encoding()).unwrap()).unwrap();
    assert_eq!(&encoding, table.encoding());
    let new = encoding.read_inputs(scratch.write("new.csv", "id;town;size\n1;ULM;1004,5\n\n2;Bonn;\n")).unwrap();
    assert_close(&new.inputs(&device()), &[3.0, 0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_eq!(new.lines(), [2, 4]);
    assert_noted(new.notes(), &["\"town\"", "did not meet", "line 4"]);
    assert_error(new.all(&device()), &["without the target"]);
    assert_error(encoding.read_inputs(scratch.write("new.csv", "size,x\n1,2")), &["no column \"town\""]);
    assert_error(
        encoding.read(scratch.write("new.csv", CLEAN.replace("Ulm,a", "Ulm,c"))),
        &["line 3", "\"c\" is not among"],
    );
}

#[test]
fn a_damaged_table_gives_finite_numbers_or_is_named() {
    for file in mutations(CLEAN.as_bytes(), b",;\"\n\r .-e9#\0\xff", 400) {
        match open(file) {
            Ok(data) => {
                assert!(data.train.inputs(&device()).to_vec::<f32>().unwrap().iter().all(|input| input.is_finite()))
            }
            error => assert_error(error, &["a.csv: "]),
        }
    }
}

#[test]
fn a_table_that_is_larger_than_its_memory_gives_the_same_batches_from_disk() {
    // An accent follows its letter across the pieces that the file is read in.
    let top = "size,town,kind\n1,".to_owned();
    let padded = format!("{top}{}Ko\u{308}ln,a\n", " ".repeat((1 << 16) - top.len() - 2));
    let row = |row: usize| format!("{},{},{}\n", ["", "2.5", "7"][row % 3], ["K\u{f6}ln", "Ulm"][row % 2], row % 5 < 2);
    let text = padded + &String::from_iter((0..200).map(row)) + "Total,,\n";
    let options = TableOptions::new("kind");
    let (streamed, held) =
        (open_with(&text, &options.clone().memory(64)).unwrap(), open_with(&text, &options).unwrap());
    assert_noted(&streamed.notes, &["read from disk"]);
    assert_eq!((streamed.notes.len(), held.train.encoding().features()), (held.notes.len() + 1, 4));
    for (streamed, held) in [(&streamed.train, &held.train), (&streamed.test, &held.test)] {
        assert!(streamed.encoding() == held.encoding() && streamed.lines() == held.lines());
        let [streamed, held] = [streamed, held].map(|table| table.all(&device()).unwrap());
        assert_eq!(streamed.0.to_vec::<f32>().unwrap(), held.0.to_vec::<f32>().unwrap());
        assert_eq!(streamed.1.to_vec::<i64>().unwrap(), held.1.to_vec::<i64>().unwrap());
    }
    let all = held.train.inputs(&device()).to_vec::<f32>().unwrap();
    assert_close(&streamed.train.inputs_in(3..5, &device()), &all[12..20]);
}

#[test]
fn a_quote_left_open_in_a_large_table_is_refused_at_the_limit_of_a_row() {
    let text = format!("{CLEAN}7,\"{}", "Ulm,a\n7,".repeat(17 << 17));
    assert_error(open(text), &["line 6", "16 MiB", "quote"]);
}
