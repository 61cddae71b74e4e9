//! What a table's columns must not tell a model, and which rows are held out.

use std::collections::BTreeSet;

use super::{Scratch, assert_close, assert_error, assert_noted, device};
use crate::shuffle::below;
use crate::{Splits, Table, TableOptions};

fn csv(header: &str, rows: impl IntoIterator<Item = String>) -> String {
    rows.into_iter().fold(format!("{header}\n"), |text, row| text + &row + "\n")
}

fn open(text: &str, options: &TableOptions) -> tefra::Result<Splits<Table>> {
    Table::open(Scratch::new().write("a.csv", text), options)
}

/// All of a file whose target is `y`.
fn whole(text: &str) -> tefra::Result<Table> {
    open(text, &TableOptions::new("y").held_out(0.0)).map(|data| data.train)
}

fn inputs_like(trained: &Table, text: &str) -> tefra::Result<tefra::Tensor> {
    Ok(trained.encoding().read_inputs(Scratch::new().write("new.csv", text))?.inputs(&device()))
}

fn noise(row: usize) -> usize {
    below(1_000_000, 7, row as u64)
}

#[test]
fn a_rows_side_follows_from_its_inputs_whatever_is_done_to_the_file() {
    let rows = Vec::from_iter((0..1000).map(|row| (noise(row), ["a", "b"][row % 2])));
    // Row numbers, which are written anew each time, and then the input.
    let held_out = |rows: &[(usize, &str)], options: &TableOptions| {
        let text = csv("n,x,y", rows.iter().enumerate().map(|(number, (x, y))| format!("{number},{x}.0,{y}")));
        let data = open(&text, options).unwrap();
        let [train, test] =
            [&data.train, &data.test].map(|part| BTreeSet::from_iter(part.lines().iter().map(|line| rows[line - 2].0)));
        assert!(train.is_disjoint(&test));
        (test, data.train.encoding().clone())
    };
    let (before, encoding) = held_out(&rows, &TableOptions::new("y"));
    assert!((70..130).contains(&before.len()), "{}", before.len());
    let mut sorted = rows.clone();
    sorted.sort_by_key(|&(x, y)| (y, x));
    let relabelled = Vec::from_iter(rows.iter().map(|&(x, _)| (x, ["a", "b"][x % 2])));
    let first_trained = rows.iter().position(|(x, _)| !before.contains(x)).unwrap();
    let shorter = [&rows[..first_trained], &rows[first_trained + 1..]].concat();
    for rows in [sorted, relabelled, shorter, rows.repeat(5)] {
        for options in [TableOptions::encoded_as(&encoding), TableOptions::new("y").ignore(["n"])] {
            assert_eq!(held_out(&rows, &options).0, before);
        }
    }
    let reordered = csv("y;extra;x", rows.iter().map(|(x, y)| format!("{y};note;{x}")));
    let lines = open(&reordered, &TableOptions::encoded_as(&encoding)).unwrap().test.lines().to_vec();
    assert_eq!(BTreeSet::from_iter(lines.iter().map(|line| rows[line - 2].0)), before);
}

#[test]
fn inputs_with_few_combinations_have_each_of_them_on_both_sides() {
    let rows = (0..800).map(|row| format!("{},{},{}", ["f", "m"][row % 2], row / 2 % 2, ["no", "yes"][noise(row) % 2]));
    let data = open(&csv("sex,crew,y", rows), &TableOptions::new("y")).unwrap();
    for part in [&data.train, &data.test] {
        assert_eq!(BTreeSet::from_iter(part.lines().iter().map(|line| line % 4)).len(), 4);
    }
    assert!((50..110).contains(&data.test.len()), "{}", data.test.len());
}

#[test]
fn a_column_that_never_varies_in_training_has_no_say() {
    let table = whole("x,limit,kind,y\n1,50000,a,10\n3,50000.0,a,20.5\n").unwrap();
    assert_eq!(Vec::from_iter(table.encoding().columns()), ["x"]);
    assert_noted(table.notes(), &["\"limit\" is left out", "same in every row"]);
    let with_gaps = whole("x,limit,y\n1,50000,10\n3,,20.5\n").unwrap();
    assert_close(&inputs_like(&with_gaps, "x,limit\n3,50500").unwrap(), &[1.0, 0.0, 0.0]);
}

#[test]
fn row_numbers_are_left_out_and_other_whole_numbers_are_not() {
    let kept = |name: &str, value: fn(usize) -> usize, y: fn(usize) -> usize, options: TableOptions| {
        let text = csv(&format!("{name},x,y"), (0..100).map(|row| format!("{},{},{}", value(row), noise(row), y(row))));
        open(&text, &options).unwrap().train.encoding().features() == 2
    };
    let (class, quantity, plain) = ((|row| row / 50) as fn(usize) -> usize, noise, || TableOptions::new("y"));
    assert!(!kept("a", |row| row, class, plain()));
    assert!(!kept("a", |row| 100 - row, quantity, plain()));
    assert!(!kept("a", |row| 5001 + row + row / 40, class, plain()));
    assert!(!kept("customer_id", |row| 900 + 17 * row, quantity, plain()));
    assert!(kept("year", |row| 1920 + row, quantity, plain()));
    assert!(kept("age", |row| row % 60, class, plain()));
    assert!(kept("day", |row| row, quantity, plain().numeric(["day"])));
    assert_error(
        whole(&csv("a,y", (0..100).map(|row| format!("{row},{}", row / 50)))),
        &["no column to learn", "--numeric"],
    );
}

#[test]
fn units_must_agree_within_a_column_and_with_training() {
    let trained = |cells: [&str; 2]| whole(&format!("x,y\n{},1.5\n{},2.5\n", cells[0], cells[1]));
    for (cells, new) in [(["12%", "14%"], "12"), (["$12", "$14"], "\u{a5}12"), (["12", "14"], "12%")] {
        assert_error(
            inputs_like(&trained(cells).unwrap(), &format!("x\n{}\n{new}", cells[0])),
            &["line 3", "one unit"],
        );
        assert_error(inputs_like(&trained(cells).unwrap(), &format!("x\n{new}")), &["line 2", "the model's data"]);
        assert_error(trained([cells[0], new]), &["line 3", "line 2", "one unit"]);
    }
    assert_close(&inputs_like(&trained(["$12", "14"]).unwrap(), "x\n15\n$15").unwrap(), &[2.0, 2.0]);
    assert_close(&inputs_like(&trained(["0", "10%"]).unwrap(), "x\n0\n15%").unwrap(), &[-1.0, 2.0]);
}

#[test]
fn dates_are_numbers_however_they_are_written() {
    // The mean is the 29th of February, and the deviation one day.
    let trained = whole("when,y\n2024-02-28,1.5\n2024-03-01,2.5\n").unwrap();
    let cases = [
        ("2024-03-13", 13.0),
        ("2024/3/13", 13.0),
        ("13.03.2024", 13.0),
        ("3/13/2024", 13.0),
        ("13/03/24", 13.0),
        ("13-Mar-24", 13.0),
        ("\"March 13, 2024\"", 13.0),
        ("2024-03", 1.0),
        ("2024-03-01 18:00", 1.75),
        ("3/13/2024 6:00:00 PM", 13.75),
        ("2024-03-01T12:00:00.000+06:00", 1.25),
    ];
    for (cell, days) in cases {
        assert_close(&inputs_like(&trained, &format!("when,y\n{cell},")).unwrap(), &[days]);
    }
    assert_error(inputs_like(&trained, "when\n2024-02-30"), &["line 2", "not a date"]);
    assert_error(inputs_like(&trained, "when\n01/02/2024"), &["line 2", "day or the month"]);
    assert_error(whole("when,y\n01/02/2024,1.5\n03/04/2024,2.5"), &["line 2", "day or the month"]);
    assert_error(whole("when,y\n13/02/2024,1.5\n02/14/2024,2.5"), &["line 3", "another order", "line 2"]);
    let day_first = whole("when,y\n28/02/2024,1.5\n01/03/2024,2.5\n").unwrap();
    assert_close(&inputs_like(&day_first, "when\n02/03/2024").unwrap(), &[2.0]);
}

#[test]
fn what_stands_for_a_missing_value_is_no_class() {
    let table = whole("x,y\n1,mild\n2,NA\n3,?\n4,none\n5,n/a\n").unwrap();
    assert_eq!(table.encoding().class_names().unwrap(), ["mild", "none"]);
    assert_noted(table.notes(), &["want of a value", "lines 3, 4, 6"]);
}
