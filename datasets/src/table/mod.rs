//! Tables with a column to predict: [`Table`] of numbers and categories, and [`TextTable`] of texts.

mod cells;
mod date;
mod encoding;
mod fit;
mod held_out;
mod number;
mod options;
mod record_sheet;
mod sheet;
mod text_columns;
mod texts;
mod uninformative;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use encoding::ColumnKind;
pub use encoding::TableEncoding;
pub use options::{Decimal, TableOptions, Task};
use tefra::{Device, Result, Tensor};
pub use texts::{Targets, TextTable};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::messages::{invalid, quoted};
use crate::spool::Store;
use crate::{Dataset, Splits};

/// A standardized number or the place of a category, and NaN where there is neither.
type Value = f32;

/// The most bytes of a table to hold in memory in one form, by default.
const MEMORY: usize = 256 << 20;
/// The same for rows to predict, which are read once and in order.
const MEMORY_TO_PREDICT: usize = 4 << 20;

/// The rows of a whole file.
struct EncodedRows {
    encoding: TableEncoding,
    /// By row, and then by column.
    values: Store<Value>,
    targets: Option<Vec<Value>>,
    notes: Vec<String>,
}

/// Rows of a CSV file, as numbers. Clones share them.
///
/// A batch is a pair: inputs as `f32` `[batch, features]`, and either classes as `i64` `[batch]` or standardized
/// numbers as `f32` `[batch, 1]`.
///
/// ```no_run
/// use tefra_datasets::{Table, TableOptions};
///
/// let data = Table::open("houses.csv", &TableOptions::new("price").ignore(["id"]))?;
/// for note in &data.notes {
///     eprintln!("{note}");
/// }
/// let new_rows = data.train.encoding().read_inputs("for-sale.csv")?;
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone)]
pub struct Table {
    file: Arc<EncodedRows>,
    /// Which of the file's rows these are, and their lines.
    rows: Arc<[usize]>,
    lines: Arc<[usize]>,
}

impl Table {
    /// Reads a file, and holds out part of its rows. A large one is kept on disk: see [`TableOptions::memory`].
    ///
    /// The file's separator, header and decimal mark are found from its contents. Where they cannot be, or a
    /// cell does not fit its column, the error names the line. [`Splits::notes`] says what was left out, filled in or
    /// inferred.
    pub fn open(path: impl AsRef<Path>, options: &TableOptions) -> Result<Splits<Self>> {
        let (whole, parts) = match &options.encoding {
            None => fit::fit(path.as_ref(), options)?,
            Some(encoding) => {
                encoding.read_labelled(path.as_ref(), options.reading.clone(), options.memory, Some(options.split))?
            }
        };
        let [train, test] = parts.map(|rows| Self {
            file: whole.file.clone(),
            lines: rows.iter().map(|&row| whole.lines[row]).collect(),
            rows: rows.into(),
        });
        let held_out = format!("{} of {} rows are held out", test.len(), whole.len());
        Ok(Splits { train, test, notes: [whole.notes(), &[held_out]].concat() })
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether there is no row.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// How the columns became numbers. Save it with a model.
    pub fn encoding(&self) -> &TableEncoding {
        &self.file.encoding
    }

    /// The line of the file that each row starts on, from 1.
    pub fn lines(&self) -> &[usize] {
        &self.lines
    }

    /// What was left out, filled in or inferred in reading the file, a sentence each.
    pub fn notes(&self) -> &[String] {
        &self.file.notes
    }

    /// A checksum of the inputs and targets of every row of the file, in both parts.
    pub fn checksum(&self) -> u64 {
        let targets = xxh3_64(bytemuck::cast_slice(self.file.targets.as_deref().unwrap_or_default()));
        xxh3_64_with_seed(bytemuck::cast_slice(&self.file.values), targets)
    }

    /// All inputs and targets as one batch.
    #[track_caller]
    pub fn all(&self, device: &Device) -> Result<(Tensor, Tensor)> {
        self.batch(&Vec::from_iter(0..self.len()), device)
    }

    /// The inputs of all rows, as `f32` `[rows, features]`.
    #[track_caller]
    pub fn inputs(&self, device: &Device) -> Tensor {
        self.inputs_of(&self.rows, device)
    }

    /// The inputs of some rows, for a table that is too large for [`Table::inputs`].
    ///
    /// # Panics
    /// If the range goes past the last row.
    #[track_caller]
    pub fn inputs_in(&self, rows: Range<usize>, device: &Device) -> Tensor {
        assert!(rows.end <= self.len(), "inputs_in: the rows {rows:?} were asked for, but there are {}", self.len());
        let inputs = self.inputs_of(&self.rows[rows], device);
        self.file.values.release_pages();
        inputs
    }

    #[track_caller]
    fn inputs_of(&self, rows: &[usize], device: &Device) -> Tensor {
        let features = self.encoding().features();
        let mut inputs = vec![0.0_f32; rows.len() * features];
        let (columns, mut at) = (&self.encoding().inputs, 0);
        for &row in rows {
            for (column, &value) in columns.iter().zip(&self.file.values[row * columns.len()..]) {
                match (&column.kind, value.is_nan()) {
                    (ColumnKind::Number { .. }, false) => inputs[at] = value,
                    (ColumnKind::Number { flags_missing: true, .. }, true) => inputs[at + 1] = 1.0,
                    (ColumnKind::Category { .. }, false) => inputs[at + value as usize] = 1.0,
                    (_, true) => {}
                }
                at += column.width();
            }
        }
        Tensor::from_slice(&inputs, [rows.len(), features], device)
    }
}

impl Dataset for Table {
    type Batch = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.len()
    }

    #[track_caller]
    fn batch(&self, indices: &[usize], device: &Device) -> Result<(Tensor, Tensor)> {
        crate::dataset::check_indices("row", indices, self.len());
        let Some(targets) = &self.file.targets else {
            let name = quoted(self.encoding().target());
            return Err(invalid(format_args!("these rows were read without the target {name}; use Table::inputs")));
        };
        let rows = Vec::from_iter(indices.iter().map(|&index| self.rows[index]));
        let targets = rows.iter().map(|&row| targets[row]);
        let targets = match self.encoding().class_names() {
            Some(_) => Tensor::from_slice(&Vec::from_iter(targets.map(|class| class as i64)), rows.len(), device),
            None => Tensor::from_slice(&Vec::from_iter(targets), [rows.len(), 1], device),
        };
        Ok((self.inputs_of(&rows, device), targets))
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (features, target) = (self.encoding().features(), self.encoding().target());
        f.debug_struct("Table").field("len", &self.len()).field("features", &features).field("target", &target).finish()
    }
}
