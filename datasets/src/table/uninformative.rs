//! Columns from which a model could learn nothing, or only the order of the file.

use super::number::parse;
use super::sheet::Sheet;
use crate::Decimal;

/// Fewer rows than this may count up by chance.
const FEWEST_NUMBERED: usize = 21;
/// The last word in the name of a column of identifiers.
const IDENTIFIERS: [&str; 7] = ["id", "index", "idx", "row", "no", "nr", "#"];

/// Whether every row has the same value.
pub fn is_constant(sheet: &Sheet, column: usize, decimal: Decimal) -> bool {
    let first = sheet.row(0).cell(column);
    let number = parse(first, decimal);
    sheet.cells(column).all(|cell| cell == first || number.is_some() && parse(cell, decimal) == number)
}

/// Whether each row has a whole number of its own, and either the name says that these are identifiers, or they count up
/// with few gaps. A count from further on than 1 may be of years, which say something about a quantity.
pub fn numbers_the_rows(sheet: &Sheet, column: usize, decimal: Decimal, has_classes: bool) -> bool {
    let whole = sheet.cells(column).map(|cell| parse(cell, decimal).filter(|number| number.fract() == 0.0));
    let Some(mut numbers) = whole.collect::<Option<Vec<_>>>().filter(|numbers| numbers.len() >= FEWEST_NUMBERED) else {
        return false;
    };
    let is_in_order = numbers.is_sorted();
    numbers.sort_unstable_by(f64::total_cmp);
    let (first, last) = (numbers[0], numbers[numbers.len() - 1]);
    let counts_up =
        last - first < 1.1 * numbers.len() as f64 && ((0.0..=1.0).contains(&first) || has_classes && is_in_order);
    numbers.is_sorted_by(|a, b| a < b) && (counts_up || is_identifier(&sheet.names[column]))
}

fn is_identifier(name: &str) -> bool {
    let last = name.trim_end_matches('.').rsplit([' ', '_', '-', '.']).next().unwrap_or_default();
    IDENTIFIERS.iter().any(|word| last.eq_ignore_ascii_case(word)) || name.ends_with("Id")
}
