//! How the columns of a table become a model's inputs and outputs.

use std::collections::HashMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tefra::Result;

use super::cells::Row;
use super::date::order_of;
use super::held_out::{HeldOutBy, SheetColumn};
use super::number::{Notation, Numbers, decimal_of, is_missing, parse};
use super::sheet::Sheet;
use super::{EncodedRows, MEMORY, MEMORY_TO_PREDICT, Table, Value};
use crate::messages::{ShortList, listed, quoted};
use crate::split::{Parts, Split};
use crate::spool::Spool;
use crate::{Decimal, ReadOptions};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    #[serde(flatten)]
    pub kind: ColumnKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ColumnKind {
    /// Gives `(number - mean) / deviation`, or 0 where it is missing or the deviation is 0; and with `flags_missing`,
    /// then a 1 if it is missing.
    Number {
        mean: Exact,
        deviation: Exact,
        flags_missing: bool,
        /// A model of format 1 does not say.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        notation: Option<Notation>,
    },
    /// Gives an input for each category, of which one is 1.
    Category { categories: Vec<String> },
}

/// A number that is saved as text, which comes back to the last bit from any reader of JSON.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Exact(pub f64);

impl From<Exact> for String {
    fn from(number: Exact) -> Self {
        format!("{:?}", number.0)
    }
}

impl TryFrom<String> for Exact {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let number = text.parse().ok().filter(|number: &f64| number.is_finite());
        number.map(Self).ok_or_else(|| format!("expected a finite number, but found {}", quoted(&text)))
    }
}

impl Column {
    /// The number of inputs that it gives.
    pub fn width(&self) -> usize {
        match &self.kind {
            ColumnKind::Number { flags_missing, .. } => 1 + usize::from(*flags_missing),
            ColumnKind::Category { categories } => categories.len(),
        }
    }

    fn is_numeric(&self) -> bool {
        matches!(self.kind, ColumnKind::Number { .. })
    }

    /// Finds it in a sheet, whose dates may have another order than those that were trained on.
    fn source(&self, sheet: &Sheet) -> Result<SheetColumn<'_>> {
        let place = sheet.column(&self.name)?;
        let notation = match self.kind {
            ColumnKind::Number { notation: Some(Notation::Date(usual)), .. } => {
                Some(Notation::Date(order_of(sheet, place, usual)?))
            }
            ColumnKind::Number { notation, .. } => notation,
            ColumnKind::Category { .. } => None,
        };
        Ok(SheetColumn { name: &self.name, place, notation })
    }

    /// What gives a row's value: a standardized number or the place of a category, and NaN if there is none.
    fn reader<'a>(&'a self, sheet: &'a Sheet, source: &SheetColumn, decimal: Decimal) -> Reader<'a> {
        let column = source.place;
        match &self.kind {
            ColumnKind::Number { mean, deviation, .. } => {
                let advice = "the model was trained on such values, so mend the cell or empty it";
                let mut numbers = Numbers::new(sheet, column, decimal, source.notation, advice);
                Box::new(move |row| {
                    let number = numbers.read(row)?;
                    match if deviation.0 == 0.0 { number * 0.0 } else { (number - mean.0) / deviation.0 } as f32 {
                        value if value.is_finite() || number.is_nan() => Ok(value),
                        _ => Err(sheet.invalid_cell(row, column, "is too far from the numbers that were trained on")),
                    }
                })
            }
            ColumnKind::Category { categories } => {
                let place_of = places_among(categories, decimal);
                Box::new(move |row| Ok(place_of(row.cell(column)).map_or(Value::NAN, |place| place as Value)))
            }
        }
    }
}

type Reader<'a> = Box<dyn FnMut(Row) -> Result<Value> + 'a>;

/// How a table's columns become numbers for a model. Save it with the model, and read new rows through it.
///
/// A column of numbers is standardized by the mean and deviation of the training rows. An empty cell counts as the
/// mean, and if training met one, a further input says so. A column of text gives an input for each category.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableEncoding {
    pub(super) inputs: Vec<Column>,
    pub(super) target: Column,
    /// That of the training data, if it showed one.
    pub(super) decimal: Option<Decimal>,
    /// A model of format 1 has none, and held rows out by their position.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) held_out_by: Option<HeldOutBy>,
}

impl TableEncoding {
    /// The number of a model's inputs.
    pub fn features(&self) -> usize {
        self.inputs.iter().map(Column::width).sum()
    }

    /// The number of a model's outputs: one for each class, or one for a number.
    pub fn outputs(&self) -> usize {
        self.class_names().map_or(1, <[_]>::len)
    }

    /// The names of the columns that a model reads, in the order of its inputs.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().map(|column| column.name.as_str())
    }

    /// The name of the column to predict.
    pub fn target(&self) -> &str {
        &self.target.name
    }

    /// The name of each class, unless the target is a number.
    pub fn class_names(&self) -> Option<&[String]> {
        match &self.target.kind {
            ColumnKind::Category { categories } => Some(categories),
            ColumnKind::Number { .. } => None,
        }
    }

    /// A model's output in the units of the target, which batches hold standardized. For classes it changes nothing.
    pub fn to_number(&self, output: f32) -> f64 {
        match self.target.kind {
            ColumnKind::Number { mean, deviation, .. } => f64::from(output) * deviation.0 + mean.0,
            ColumnKind::Category { .. } => f64::from(output),
        }
    }

    /// What an error of 1 in a model's output is in the units of the target.
    pub fn scale(&self) -> f64 {
        match self.target.kind {
            ColumnKind::Number { deviation, .. } => deviation.0,
            ColumnKind::Category { .. } => 1.0,
        }
    }

    /// Every row of a file that has a target, to evaluate a model on. Columns are found by name, in any order.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Table> {
        self.read_with(path, ReadOptions::new())
    }

    /// As [`TableEncoding::read`], in another encoding or with a chosen decimal mark.
    pub fn read_with(&self, path: impl AsRef<Path>, options: ReadOptions) -> Result<Table> {
        Ok(self.read_labelled(path.as_ref(), options, MEMORY, None)?.0)
    }

    /// Every row of a file that need not have the target, to predict it. Only [`Table::inputs`] gives its rows.
    pub fn read_inputs(&self, path: impl AsRef<Path>) -> Result<Table> {
        self.read_inputs_with(path, ReadOptions::new())
    }

    /// As [`TableEncoding::read_inputs`], in another encoding or with a chosen decimal mark.
    pub fn read_inputs_with(&self, path: impl AsRef<Path>, options: ReadOptions) -> Result<Table> {
        let known = self.columns().next().unwrap_or(self.target());
        let sheet = Sheet::read(path.as_ref(), known, options.encoding, MEMORY_TO_PREDICT)?;
        Ok(self.encode(sheet, false, options.decimal, None)?.0)
    }

    pub(super) fn read_labelled(
        &self,
        path: &Path,
        options: ReadOptions,
        memory: usize,
        split: Option<Split>,
    ) -> Result<(Table, Parts)> {
        let mut sheet = Sheet::read(path, self.target(), options.encoding, memory)?;
        let target = sheet.column(self.target())?;
        let is_class = |cell: &str| self.class_names().is_some_and(|classes| classes.iter().any(|class| class == cell));
        remove_unlabelled(&mut sheet, target, |cell| is_missing(cell) && !is_class(cell))?;
        self.encode(sheet, true, options.decimal, split)
    }

    /// The rows, and their parts if there is a split, which needs the target.
    pub(super) fn encode(
        &self,
        mut sheet: Sheet,
        with_target: bool,
        decimal: Option<Decimal>,
        split: Option<Split>,
    ) -> Result<(Table, Parts)> {
        let columns = Vec::from_iter(self.inputs.iter().chain(with_target.then_some(&self.target)));
        let sources = columns.iter().map(|column| column.source(&sheet)).collect::<Result<Vec<_>>>()?;
        let numeric =
            Vec::from_iter((0..columns.len()).filter(|&at| columns[at].is_numeric()).map(|at| sources[at].place));
        let decimal = decimal_of(&mut sheet, &numeric, decimal, self.decimal)?.unwrap_or(Decimal::Point);

        let mut readers =
            Vec::from_iter(columns.iter().zip(&sources).map(|(column, source)| column.reader(&sheet, source, decimal)));
        let (mut values, mut row_values) = (Spool::new(sheet.memory), Vec::new());
        let (mut targets, mut lines, mut gaps) =
            (Vec::new(), Vec::new(), vec![ShortList::default(); self.inputs.len()]);
        for row in sheet.rows() {
            row_values.clear();
            for read in &mut readers {
                row_values.push(read(row)?);
            }
            let (inputs, target) = row_values.split_at(self.inputs.len());
            if target.iter().any(|target| target.is_nan()) {
                let classes = listed(self.class_names().unwrap_or_default());
                let cause = format!("is not among the model's classes, which are {classes}");
                return Err(sheet.invalid_cell(row, sources[self.inputs.len()].place, cause));
            }
            gaps.iter_mut().zip(inputs).filter(|(_, value)| value.is_nan()).for_each(|(gaps, _)| gaps.push(row.line));
            values.extend(inputs)?;
            targets.extend(target);
            lines.push(row.line);
        }
        drop(readers);
        let parts = match (split, self.held_out_by) {
            (None, _) => Parts::default(),
            (Some(split), Some(rule)) => {
                let (target, inputs) = sources.split_last().expect("the target is among them");
                rule.split(&sheet, inputs, target, decimal, split)?
            }
            (Some(split), None) => {
                let class = |&target: &Value| if self.class_names().is_some() { target as usize } else { 0 };
                split.by_position(&Vec::from_iter(targets.iter().map(class)))?
            }
        };
        for (column, gaps) in self.inputs.iter().zip(gaps) {
            let what = if column.is_numeric() {
                "no number, so the mean is used"
            } else {
                "a value that training did not meet, so no category is set"
            };
            sheet.note_lines(format_args!("column {} has {what}", quoted(&column.name)), gaps);
        }
        let (values, mut notes) = (values.finish()?, sheet.notes);
        if with_target && values.is_mapped() {
            notes.push("the rows are too many to hold in memory, so batches are read from disk".into());
        }
        let file = EncodedRows { encoding: self.clone(), values, targets: with_target.then_some(targets), notes };
        Ok((Table { file: file.into(), rows: (0..lines.len()).collect(), lines: lines.into() }, parts))
    }
}

/// What gives the category of a cell. A number may be written in any way, so `1.0` is the category `1`; and a
/// word in any case, if that leaves one category, since spreadsheets turn `true` into `TRUE`.
pub fn places_among(categories: &[String], decimal: Decimal) -> impl Fn(&str) -> Option<usize> {
    let places: HashMap<&str, usize> = categories.iter().map(String::as_str).zip(0..).collect();
    let mut in_any_case = HashMap::new();
    for (place, category) in categories.iter().enumerate() {
        in_any_case.entry(category.to_lowercase()).and_modify(|only| *only = None).or_insert(Some(place));
    }
    move |cell| {
        let place = places.get(cell).or_else(|| places.get(parse(cell, decimal)?.to_string().as_str()));
        place.copied().or_else(|| *in_any_case.get(&cell.to_lowercase())?)
    }
}

/// Takes out the rows that have no target.
pub fn remove_unlabelled(sheet: &mut Sheet, target: usize, is_missing: impl Fn(&str) -> bool) -> Result<()> {
    let name = quoted(&sheet.names[target]);
    sheet.remove(format_args!("left out, for want of a value in column {name}"), |row| is_missing(row.cell(target)));
    if sheet.len() == 0 {
        return Err(sheet.invalid(format_args!("no row has a value in column {name}")));
    }
    Ok(())
}
