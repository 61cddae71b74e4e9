//! Choices about how a table is read.

use serde::{Deserialize, Serialize};

use crate::split::Split;
use crate::{ReadOptions, TableEncoding, TextEncoding};

/// What a model is to predict of a table's target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Task {
    /// Which of its different values a row has.
    Classes,
    /// A quantity.
    Numbers,
}

/// The mark before the fraction of a number. The other mark may group thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Decimal {
    /// `1,234.5`
    Point,
    /// `1.234,5`
    Comma,
}

/// Choices for [`Table::open`](crate::Table::open).
#[derive(Clone, Debug)]
pub struct TableOptions {
    pub(super) target: String,
    pub(super) task: Option<Task>,
    pub(super) ignored: Vec<String>,
    pub(super) categorical: Vec<String>,
    pub(super) numeric: Vec<String>,
    pub(super) reading: ReadOptions,
    pub(super) split: Split,
    pub(super) encoding: Option<TableEncoding>,
    pub(super) memory: usize,
}

impl TableOptions {
    /// Predicts the column with this name from the others.
    pub fn new(target: impl Into<String>) -> Self {
        Self {
            target: target.into(),
            task: None,
            ignored: Vec::new(),
            categorical: Vec::new(),
            numeric: Vec::new(),
            reading: ReadOptions::new(),
            split: Split::default(),
            encoding: None,
            memory: super::MEMORY,
        }
    }

    /// Reads the columns as a trained model needs them. The target, the task and the kinds of column are the model's.
    pub fn encoded_as(encoding: &TableEncoding) -> Self {
        Self { encoding: Some(encoding.clone()), ..Self::new(encoding.target()) }
    }

    /// Says what the target is. By default it is classes if it is text, or at most 20 different whole numbers with two
    /// or more rows to each on average; and otherwise numbers.
    #[must_use]
    pub fn task(self, task: Task) -> Self {
        Self { task: Some(task), ..self }
    }

    /// Leaves out these columns.
    #[must_use]
    pub fn ignore(mut self, columns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.ignored.extend(columns.into_iter().map(Into::into));
        self
    }

    /// Reads these columns as categories even where they look like numbers, as postcodes do.
    #[must_use]
    pub fn categorical(mut self, columns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.categorical.extend(columns.into_iter().map(Into::into));
        self
    }

    /// Keeps these columns as numbers even where they look like row numbers, as a count of days does.
    #[must_use]
    pub fn numeric(mut self, columns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.numeric.extend(columns.into_iter().map(Into::into));
        self
    }

    /// Says how numbers are written. By default the file's own numbers must settle it.
    #[must_use]
    pub fn decimal(self, decimal: Decimal) -> Self {
        Self { reading: self.reading.decimal(decimal), ..self }
    }

    /// Sets the encoding of a file that has no byte order mark. The default is UTF-8.
    #[must_use]
    pub fn encoding(self, encoding: TextEncoding) -> Self {
        Self { reading: self.reading.encoding(encoding), ..self }
    }

    /// Sets both the encoding and the decimal mark.
    #[must_use]
    pub fn reading(self, reading: ReadOptions) -> Self {
        Self { reading, ..self }
    }

    /// Each row's chance of being held out, from 0 to 1. The default is 0.1. Its side follows from its inputs alone.
    #[must_use]
    pub fn held_out(self, fraction: f64) -> Self {
        Self { split: Split { fraction, ..self.split }, ..self }
    }

    /// The most bytes to hold in memory of each of the file's text, its cells and its numbers. More go to a temporary
    /// file in the cache, with the same result. The default is 256 MiB.
    #[must_use]
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: bytes, ..self }
    }

    /// Holds out nothing that training might not have.
    #[doc(hidden)]
    #[must_use]
    pub fn for_scoring(self) -> Self {
        Self { split: Split { is_for_scoring: true, ..self.split }, ..self }
    }

    /// Whether to read the table as a run of format 1 did.
    #[doc(hidden)]
    #[must_use]
    pub fn format_1(self, is_format_1: bool) -> Self {
        Self { split: Split { is_format_1, ..self.split }, ..self }
    }

    /// The seed that picks what is held out. The default is 0, whatever [`tefra::seed`] was given.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { split: Split { seed, ..self.split }, ..self }
    }
}
