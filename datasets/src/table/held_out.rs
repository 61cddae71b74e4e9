//! Which rows are held out. A row's side follows from the values that a model is given, however they are written, and
//! neither from its place, its target, nor the columns that are left out.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use tefra::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::date::{DateOrder, days};
use super::number::{Notation, is_missing, parse};
use super::sheet::Sheet;
use crate::Decimal;
use crate::shuffle::split_mix;
use crate::split::{Parts, Split};

/// The most different values of each input, and the fewest rows for each combination of them, in a table of repeats.
const FEW_VALUES: usize = 20;
const ROWS_FOR_EACH: usize = 10;

/// What decides a row's side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HeldOutBy {
    /// Its inputs, so that equal rows are on one side.
    Content,
    /// Its inputs, its target, and the number of equal rows before it. Where the inputs have few combinations, equal rows
    /// are separate observations, and to hold them out together would hide a whole case from the model.
    Repeat,
}

/// A column as a model knows it, and where it is in a sheet.
pub struct SheetColumn<'a> {
    pub name: &'a str,
    pub place: usize,
    pub notation: Option<Notation>,
}

impl SheetColumn<'_> {
    fn digest(&self, cell: &str, decimal: Decimal) -> u64 {
        let number = match self.notation {
            Some(Notation::Date(order)) => days(cell, order.unwrap_or(DateOrder::DayFirst)),
            _ => parse(cell, decimal),
        };
        let name = xxh3_64(self.name.as_bytes());
        match number {
            Some(number) => xxh3_64_with_seed(&number.to_le_bytes(), name),
            None if is_missing(cell) => name,
            None => xxh3_64_with_seed(cell.to_lowercase().as_bytes(), name),
        }
    }
}

impl HeldOutBy {
    /// The rule that suits a table to train on.
    pub fn suiting(sheet: &Sheet, inputs: &[SheetColumn], decimal: Decimal) -> Self {
        let mut combinations = 1_usize;
        for input in inputs {
            let mut different = HashSet::new();
            for cell in sheet.cells(input.place) {
                different.insert(input.digest(cell, decimal));
                if different.len() > FEW_VALUES {
                    return Self::Content;
                }
            }
            combinations = combinations.saturating_mul(different.len());
        }
        if combinations <= sheet.len() / ROWS_FOR_EACH { Self::Repeat } else { Self::Content }
    }

    pub fn split(
        self,
        sheet: &Sheet,
        inputs: &[SheetColumn],
        target: &SheetColumn,
        decimal: Decimal,
        split: Split,
    ) -> Result<Parts> {
        let mut repeats = HashMap::<u64, u64>::new();
        let digests = sheet.rows().map(|row| {
            let of = |source: &SheetColumn| source.digest(row.cell(source.place), decimal);
            let content = inputs.iter().map(of).fold(0, u64::wrapping_add);
            if self == Self::Content {
                return content;
            }
            let whole = content.wrapping_add(of(target));
            split_mix(whole, *repeats.entry(whole).and_modify(|earlier| *earlier += 1).or_default())
        });
        split.by_content(&Vec::from_iter(digests))
    }
}
