//! Numbers as spreadsheets write them.

use serde::{Deserialize, Serialize};
use tefra::Result;

use super::cells::Row;
use super::date::{DateOrder, days};
use super::sheet::Sheet;
use crate::Decimal;
use crate::messages::quoted;

/// What stands for a number that is not known, in any case.
const MISSING: [&str; 13] =
    ["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", "-", "\u{2014}"];
const UNITS: [char; 7] = ['%', '$', '€', '£', '¥', '₹', '₩'];
const MINUS: [char; 3] = ['-', '\u{2212}', '\u{2013}'];
/// Marks that only ever group thousands.
const GROUPING: [char; 5] = [' ', '\u{202f}', '\u{2009}', '\'', '\u{2019}'];

pub fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|missing| cell.eq_ignore_ascii_case(missing))
}

/// Whether a cell among words is missing. "None" and "-" may well be classes.
pub fn is_missing_word(cell: &str) -> bool {
    is_missing(cell) && cell != "-" && !cell.eq_ignore_ascii_case("none")
}

/// Whether a cell is a number with either decimal mark.
pub fn is_number(cell: &str) -> bool {
    parse(cell, Decimal::Point).or_else(|| parse(cell, Decimal::Comma)).is_some()
}

/// A finite number, perhaps with groups of thousands, a currency, a percent sign, or brackets for minus.
pub fn parse(cell: &str, decimal: Decimal) -> Option<f64> {
    // Nearly every cell is plain, and needs none of the rest.
    let is_plain = |byte: u8| byte.is_ascii_digit() || byte == b'-' || byte == b'.' && decimal == Decimal::Point;
    let value = if cell.bytes().all(is_plain) { cell.parse().ok() } else { None };
    // Adding zero makes -0 into 0.
    value.or_else(|| parse_formatted(cell, decimal)).filter(|value| value.is_finite()).map(|value| value + 0.0)
}

fn parse_formatted(cell: &str, decimal: Decimal) -> Option<f64> {
    // Spreadsheets keep digits as text with a leading apostrophe, or as a formula.
    let cell =
        cell.strip_prefix("=\"").and_then(|cell| cell.strip_suffix('"')).or(cell.strip_prefix('\'')).unwrap_or(cell);
    let bare = cell.replacen(UNITS, "", 1);
    let bare = bare.trim();
    let bracketed = bare.strip_prefix('(').and_then(|bare| bare.strip_suffix(')'));
    let (sign, digits) = match bracketed.or(bare.strip_prefix(MINUS)).or(bare.strip_suffix('-')) {
        Some(digits) => (-1.0, digits),
        None => (1.0, bare.strip_prefix('+').unwrap_or(bare)),
    };
    let digits = digits.trim();
    if !cell.contains(digits) {
        return None;
    }
    let (mark, other_mark) = match decimal {
        Decimal::Point => ('.', ','),
        Decimal::Comma => (',', '.'),
    };
    let (mantissa, exponent) = digits.split_once(['e', 'E']).unwrap_or((digits, "0"));
    let (whole, fraction) = mantissa.split_once(mark).unwrap_or((mantissa, ""));
    let groups = Vec::from_iter(whole.split(|character| character == other_mark || GROUPING.contains(&character)));
    let is_grouped_well = match &groups[..] {
        // Indian numbers have groups of two before the last.
        [first, middle @ .., last] => {
            let middle_is_even = [2, 3].iter().any(|&len| middle.iter().all(|group| group.len() == len));
            (1..=3).contains(&first.len()) && !first.starts_with('0') && middle_is_even && last.len() == 3
        }
        _ => true,
    };
    let whole = groups.concat();
    if !is_grouped_well || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let exponent = i64::from(exponent.parse::<i32>().ok()?) - if cell.contains('%') { 2 } else { 0 };
    let value: f64 = format!("{whole}.{fraction}e{exponent}").parse().ok()?;
    Some(sign * value)
}

/// The mark that a cell can only be read with.
fn evidence(cell: &str) -> Option<Decimal> {
    if !cell.contains(['.', ',']) {
        return None;
    }
    match (parse(cell, Decimal::Point), parse(cell, Decimal::Comma)) {
        (Some(_), None) => Some(Decimal::Point),
        (None, Some(_)) => Some(Decimal::Comma),
        _ => None,
    }
}

/// The decimal mark of a file's columns of numbers: the chosen one, or else the one that all of them agree with.
///
/// There is none if no cell depends on it. `usual` settles a file in which every cell can be read both ways.
pub fn decimal_of(
    sheet: &mut Sheet,
    columns: &[usize],
    chosen: Option<Decimal>,
    usual: Option<Decimal>,
) -> Result<Option<Decimal>> {
    if chosen.is_some() {
        return Ok(chosen);
    }
    let cells = sheet.rows().flat_map(|row| columns.iter().map(move |&column| (row, column)));
    let mut telling = cells.clone().filter_map(|(row, column)| Some((evidence(row.cell(column))?, row, column)));
    if let Some((decimal, first, first_column)) = telling.next() {
        if let Some((_, row, column)) = telling.find(|&(other, ..)| other != decimal) {
            let (earlier, line) = (quoted(first.cell(first_column)), first.line);
            let cause = format!("has another decimal mark than {earlier} on line {line}; write all numbers in one way");
            return Err(sheet.invalid_cell(row, column, cause));
        }
        drop((telling, cells));
        if decimal == Decimal::Comma {
            sheet.notes.push("numbers are read with a decimal comma".into());
        }
        return Ok(Some(decimal));
    }
    // Where commas part the cells, a point is a decimal point.
    let doubtful: &[char] = if sheet.separator == b',' { &[','] } else { &[',', '.'] };
    let is_doubtful = |cell: &str| cell.contains(doubtful) && is_number(cell);
    drop(telling);
    let Some((row, column)) = { cells }.find(|(row, column)| is_doubtful(row.cell(*column))) else {
        return Ok(None);
    };
    let Some(decimal) = usual else {
        let cause =
            "could have a decimal mark or a mark for thousands; say which with --decimal point or --decimal comma";
        return Err(sheet.invalid_cell(row, column, cause));
    };
    let (cell, line) = (row.cell(column), row.line);
    let value = parse(cell, decimal).unwrap_or(f64::NAN);
    sheet.notes.push(format!("{} on line {line} is read as {value}, as it would be in the model's data", quoted(cell)));
    Ok(Some(decimal))
}

/// How the numbers of a column are written.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notation {
    Plain,
    /// With `%` or a currency's sign.
    Unit(char),
    /// Dates, as days; with their order, if the column showed one.
    Date(Option<DateOrder>),
}

impl Notation {
    /// Whether numbers written in the two ways are on one scale. A bare number may be in any currency.
    fn agrees_with(self, other: Self) -> bool {
        match (self, other) {
            (Self::Plain, Self::Unit(unit)) | (Self::Unit(unit), Self::Plain) => unit != '%',
            _ => self == other,
        }
    }

    fn described(self) -> String {
        if let Self::Unit(unit) = self { format!("is in {unit}") } else { "has no unit".into() }
    }
}

/// Reads the cells of one column of numbers or dates, and holds them to one unit.
pub struct Numbers<'a> {
    sheet: &'a Sheet,
    column: usize,
    decimal: Decimal,
    /// For a cell that is neither a number nor missing.
    advice: &'static str,
    /// What the column is known to hold: dates, or what a model was trained on.
    expected: Option<Notation>,
    /// That of the cells so far, with the line that set it.
    found: Option<(Notation, usize)>,
}

impl<'a> Numbers<'a> {
    pub fn new(
        sheet: &'a Sheet,
        column: usize,
        decimal: Decimal,
        expected: Option<Notation>,
        advice: &'static str,
    ) -> Self {
        Self { sheet, column, decimal, advice, expected, found: None }
    }

    /// How the cells so far were written.
    pub fn notation(&self) -> Notation {
        self.expected.or(self.found.map(|(notation, _)| notation)).unwrap_or(Notation::Plain)
    }

    /// The row's number, or NaN if it is missing.
    pub fn read(&mut self, row: Row) -> Result<f64> {
        let cell = row.cell(self.column);
        if is_missing(cell) {
            return Ok(f64::NAN);
        }
        let invalid = |cause: String| self.sheet.invalid_cell(row, self.column, cause);
        if let Some(Notation::Date(order)) = self.expected {
            let days = days(cell, order.unwrap_or(DateOrder::DayFirst));
            return days.ok_or_else(|| invalid(format!("is not a date; {}", self.advice)));
        }
        let Some(value) = parse(cell, self.decimal).filter(|value| value.abs() <= f64::from(f32::MAX)) else {
            let why = if is_number(cell) { "is too large, or has the wrong decimal mark" } else { "is not a number" };
            return Err(invalid(format!("{why}; {}", self.advice)));
        };
        let own = cell.chars().find(|character| UNITS.contains(character)).map_or(Notation::Plain, Notation::Unit);
        // Zero is the same in every unit.
        if value == 0.0 && own == Notation::Plain {
            return Ok(value);
        }
        let differs = |other: Notation, whose: String| {
            invalid(format!("{}, but {whose} {}; use one unit", own.described(), other.described()))
        };
        if let Some(trained) = self.expected.filter(|trained| !trained.agrees_with(own)) {
            return Err(differs(trained, "the model's data".into()));
        }
        match self.found {
            Some((first, line)) if !first.agrees_with(own) => return Err(differs(first, format!("line {line}"))),
            Some((first, _)) if first == own || own == Notation::Plain => {}
            _ => self.found = Some((own, row.line)),
        }
        Ok(value)
    }
}
