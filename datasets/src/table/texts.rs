//! Tables whose inputs are texts, pairs of texts, or the paths of files.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use tefra::{Error, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::encoding::{places_among, remove_unlabelled};
use super::fit::classes_of;
use super::number::{Numbers, decimal_of, is_missing, is_missing_word, is_number};
use super::record_sheet::NESTED;
use super::sheet::{Cells, Sheet};
use super::text_columns::{Candidates, TEXT_NAMES};
use super::{Decimal, MEMORY_TO_PREDICT, Task};
use crate::kind::{RECORD_ENDINGS, TABLE_ENDINGS, has_ending};
use crate::messages::{ShortList, invalid, listed, quoted};
use crate::split::Split;
use crate::{ReadOptions, TextInput};

/// What a model is to say of each row.
#[derive(Clone, Debug, PartialEq)]
pub enum Targets {
    /// The classes' names, and each row's place among them.
    Classes(Vec<String>, Vec<usize>),
    /// Each row's number.
    Numbers(Vec<f32>),
}

/// The rows of a CSV, JSON Lines, JSON or Parquet file, with their inputs' columns and perhaps a target's. Any other file is
/// taken to have a text on each line. The rows wait on disk, so a file may be larger than memory.
///
/// ```no_run
/// use tefra_datasets::{ReadOptions, TextTable};
///
/// let mut table = TextTable::open("train.csv", &ReadOptions::new().target("category"))?;
/// let targets = table.targets(None)?;
/// let texts = Vec::from_iter(table.inputs());
/// # Ok::<(), tefra::Error>(())
/// ```
pub struct TextTable {
    sheet: Sheet,
    columns: Vec<usize>,
    target: Option<usize>,
    decimal: Option<Decimal>,
}

impl TextTable {
    /// Opens a table of texts, or of pairs. Unless the options name their columns, those are found by their names or their
    /// contents, and it is an error if that is unclear. If a target is named, rows without one are left out.
    pub fn open(path: impl AsRef<Path>, options: &ReadOptions) -> Result<Self> {
        let mut table = Self::read(path.as_ref(), options, 1..=2, |free| free.text_or_pair())?;
        if let Some(target) = table.target {
            remove_unlabelled(&mut table.sheet, target, is_missing_word)?;
        }
        let empty = table.sheet.rows().filter(|row| table.columns.iter().any(|&column| row.cell(column).is_empty()));
        table.sheet.note_lines("the text is empty", empty.map(|row| row.line).collect());
        Ok(table)
    }

    /// Opens a table of inputs that belong together, such as `anchor` and `positive`, and perhaps of a `negative` that does
    /// not. Rows that lack one are left out.
    pub fn open_pairs(path: impl AsRef<Path>, options: &ReadOptions) -> Result<Self> {
        Self::read(path.as_ref(), options, 2..=3, |free| free.matching_pair())?.without_gaps()
    }

    /// Opens a table whose input is the path of a recording, and whose target is what is said in it.
    pub fn open_transcripts(path: impl AsRef<Path>, options: &ReadOptions) -> Result<Self> {
        let mut table = Self::read(path.as_ref(), options, 1..=1, |free| Ok(vec![free.recordings()?]))?;
        let find = || Candidates::new(&table.sheet, Some(table.columns[0])).text("transcripts", "--target");
        let target = table.target.map_or_else(find, Ok)?;
        table.target = Some(target);
        table.check_cells(target)?;
        remove_unlabelled(&mut table.sheet, target, str::is_empty)?;
        table.without_gaps()
    }

    fn read(
        path: &Path,
        options: &ReadOptions,
        counts: std::ops::RangeInclusive<usize>,
        find: fn(Candidates<'_>) -> Result<Vec<usize>>,
    ) -> Result<Self> {
        let (named, count) = (&options.text_columns, options.text_columns.len());
        if count > 0 && !counts.contains(&count) {
            let expected = Vec::from_iter(counts.map(|count| count.to_string())).join(" or ");
            return Err(invalid(format_args!("--text-column names {}; expected {expected}", listed(named))));
        }
        let sheet = read_sheet(path, options)?;
        let target = options.target.as_ref().map(|name| sheet.column(name)).transpose()?;
        let column = |name: &String| {
            sheet
                .column(name)
                .map_err(|error| Error::new(error.kind(), format!("{error}; name one with --text-column")))
        };
        let columns = match count {
            0 => find(Candidates::new(&sheet, target))?,
            _ => named.iter().map(column).collect::<Result<_>>()?,
        };
        let all = Vec::from_iter(columns.iter().copied().chain(target));
        if let Some(at) = (1..all.len()).find(|&at| all[..at].contains(&all[at])) {
            return Err(sheet.invalid(format_args!("column {} is named twice", quoted(&sheet.names[all[at]]))));
        }
        let mut table = Self { sheet, columns, target, decimal: options.decimal };
        all.into_iter().try_for_each(|column| table.check_cells(column))?;
        if count == 0 && table.sheet.names != TEXT_NAMES[..1] {
            table.sheet.notes.push(format!("the inputs are read from {}", listed(table.column_names())));
        }
        Ok(table)
    }

    fn check_cells(&self, column: usize) -> Result<()> {
        let Some(row) = self.sheet.cells(column).position(|cell| cell == NESTED) else { return Ok(()) };
        let name = quoted(&self.sheet.names[column]);
        Err(self.invalid_row(row, format_args!("{name} is a list or an object; expected a text or a number")))
    }

    fn without_gaps(mut self) -> Result<Self> {
        self.columns.iter().try_for_each(|&column| remove_unlabelled(&mut self.sheet, column, str::is_empty))?;
        Ok(self)
    }

    /// The number of rows, which is at least 1.
    #[expect(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.sheet.len()
    }

    /// The names of the inputs' columns.
    pub fn column_names(&self) -> Vec<String> {
        self.columns.iter().map(|&column| self.sheet.names[column].clone()).collect()
    }

    /// The name of the target's column.
    pub fn target_name(&self) -> Option<&str> {
        self.target.map(|column| &self.sheet.names[column][..])
    }

    /// What was passed over or inferred, a sentence each.
    pub fn notes(&self) -> &[String] {
        &self.sheet.notes
    }

    /// The line on which each row starts, from 1. In Parquet or a JSON array, the number of its record.
    pub fn lines(&self) -> impl Iterator<Item = usize> {
        self.sheet.rows().map(|row| row.line)
    }

    /// Each row's text, or pair.
    pub fn inputs(&self) -> impl Iterator<Item = TextInput> {
        self.sheet.rows().map(|row| TextInput {
            text: row.cell(self.columns[0]).into(),
            pair: self.columns.get(1).map(|&column| row.cell(column).into()),
        })
    }

    /// The cells of the first, second or third of the inputs' columns.
    pub fn texts(&self, input: usize) -> impl Iterator<Item = &str> {
        self.sheet.cells(self.columns[input])
    }

    /// The same as paths, which start from the table's folder.
    pub fn files(&self, input: usize) -> impl Iterator<Item = PathBuf> {
        let folder = self.sheet.path().parent().unwrap_or(Path::new(""));
        self.texts(input).map(|cell| folder.join(cell))
    }

    /// The target's cells as they are written; none if there is no target.
    pub fn target_texts(&self) -> impl Iterator<Item = &str> {
        self.target.into_iter().flat_map(|column| self.sheet.cells(column))
    }

    /// The rows to train on, and about a tenth to hold out. A row's side follows from its first input alone.
    pub fn split(&self) -> Result<[Vec<usize>; 2]> {
        Split::default().by_content(&Vec::from_iter(self.texts(0).map(|text| xxh3_64(text.to_lowercase().as_bytes()))))
    }

    /// An error that names a row's line.
    pub fn invalid_row(&self, row: usize, cause: impl Display) -> Error {
        self.sheet.invalid(format_args!("{} {}: {cause}", self.sheet.unit, self.sheet.row(row).line))
    }

    /// Adds a note.
    pub fn note(&mut self, note: String) {
        self.sheet.notes.push(note);
    }

    /// Adds a note that something is so of some rows, if there are any.
    pub fn note_rows(&mut self, what: impl Display, rows: impl IntoIterator<Item = usize>) {
        let lines = ShortList::from_iter(rows.into_iter().map(|row| self.sheet.row(row).line));
        self.sheet.note_lines(what, lines);
    }

    fn target_column(&self) -> Result<usize> {
        let names = || listed(&self.sheet.names);
        self.target.ok_or_else(|| self.sheet.invalid(format!("name the column to predict with --target: {}", names())))
    }

    /// The target's values. Unless the task is given, words are classes, and so are whole numbers that are few or that count
    /// up from 0 or 1. Other numbers are quantities.
    pub fn targets(&mut self, task: Option<Task>) -> Result<Targets> {
        let target = self.target_column()?;
        let numeric = self.sheet.cells(target).filter(|cell| is_number(cell) || is_missing(cell)).count();
        let are_numbers =
            task == Some(Task::Numbers) || numeric == self.len() || task.is_none() && 2 * numeric > self.len();
        let numbers = are_numbers.then(|| self.numbers(target)).transpose()?;
        let task = task.or(numbers.as_deref().filter(|numbers| are_class_numbers(numbers)).map(|_| Task::Classes));
        let (name, classes) =
            (quoted(&self.sheet.names[target]), classes_of(&self.sheet, target, numbers.as_deref(), task)?);
        let Some(classes) = classes else {
            self.sheet.notes.push(format!("the target {name} is read as a number"));
            return Ok(Targets::Numbers(numbers.into_iter().flatten().map(|number| number as f32).collect()));
        };
        self.sheet.notes.push(format!("the target {name} is read as the classes {}", listed(&classes)));
        self.targets_among(&classes)
    }

    /// The target's values as these classes. Where no class has a number for a name, the cells may all be the classes' places.
    /// Any other label is an error that gives its line.
    pub fn targets_among(&mut self, classes: &[String]) -> Result<Targets> {
        let target = self.target_column()?;
        let place = |cell: &str| cell.parse().ok().filter(|&place: &usize| place < classes.len());
        if !classes.iter().any(|class| is_number(class)) && self.sheet.cells(target).all(is_number) {
            let beyond = |row| {
                self.sheet.invalid_cell(row, target, format!("numbers none of the model's {} classes", classes.len()))
            };
            let places = self
                .sheet
                .rows()
                .map(|row| place(row.cell(target)).ok_or_else(|| beyond(row)))
                .collect::<Result<_>>()?;
            self.sheet.notes.push(format!("the labels are taken to number the classes {} from 0", listed(classes)));
            return Ok(Targets::Classes(classes.into(), places));
        }
        let is_numeric = self.sheet.cells(target).all(is_number);
        let decimal = if is_numeric { self.decimal(target)? } else { Decimal::Point };
        let place = places_among(classes, decimal);
        let unknown = |row| {
            self.sheet.invalid_cell(
                row,
                target,
                format!("is none of the model's classes, which are {}", listed(classes)),
            )
        };
        let places = self.sheet.rows().map(|row| place(row.cell(target)).ok_or_else(|| unknown(row)));
        Ok(Targets::Classes(classes.into(), places.collect::<Result<_>>()?))
    }

    fn decimal(&mut self, target: usize) -> Result<Decimal> {
        self.decimal = decimal_of(&mut self.sheet, &[target], self.decimal, None)?;
        Ok(self.decimal.unwrap_or(Decimal::Point))
    }

    fn numbers(&mut self, target: usize) -> Result<Vec<f64>> {
        remove_unlabelled(&mut self.sheet, target, is_missing)?;
        let decimal = self.decimal(target)?;
        let mut reader = Numbers::new(&self.sheet, target, decimal, None, "mend the cell, or give --task classes");
        self.sheet.rows().map(|row| reader.read(row)).collect()
    }
}

/// Whether these are all the whole numbers from 0 or 1 to the largest, each twice on average.
fn are_class_numbers(numbers: &[f64]) -> bool {
    let mut different = numbers.to_vec();
    different.sort_by(f64::total_cmp);
    different.dedup();
    let counts_from = |first: u32| different.iter().zip(first..).all(|(&number, count)| number == f64::from(count));
    2 * different.len() <= numbers.len() && (counts_from(0) || counts_from(1))
}

fn read_sheet(path: &Path, options: &ReadOptions) -> Result<Sheet> {
    let (encoding, memory) = (options.encoding, MEMORY_TO_PREDICT);
    let known = options.target.as_ref().or(options.text_columns.first());
    if has_ending(path, &RECORD_ENDINGS) {
        return Sheet::from_records(path, encoding, memory);
    }
    if !has_ending(path, &TABLE_ENDINGS) && known.is_none() {
        return Sheet::from_lines(path, encoding, memory);
    }
    let read = |known| Sheet::read_as(path, known, Cells::Prose, encoding, memory);
    if let Some(name) = known {
        return read(Some(name));
    }
    // Under a title, the header can be told only by a name in common use.
    let under_title = || read(Some(TEXT_NAMES[0]));
    let sheet = match read(None) {
        Ok(sheet) if sheet.names.len() == 1 => {
            under_title().ok().filter(|other| other.names.len() > 1).unwrap_or(sheet)
        }
        first => first.or_else(|error| under_title().map_err(|_| error))?,
    };
    match &sheet.names[..] {
        [name] if name.split(' ').count() > 2 || name.ends_with(['.', '?', '!']) => Err(sheet.invalid(format_args!(
            "is {} a header or a text? Name the column with --text-column, or add a line `text` above",
            quoted(name)
        ))),
        _ => Ok(sheet),
    }
}

impl fmt::Debug for TextTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("TextTable");
        fields
            .field("rows", &self.len())
            .field("inputs", &self.column_names())
            .field("target", &self.target_name())
            .finish()
    }
}
