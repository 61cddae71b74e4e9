//! The cells of a table. In a CSV file the separator and the header are found, and what is no row of data is set aside.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use tefra::{Error, Result};

use super::cells::{Row, packed_rows};
use super::date::is_date;
use crate::charset::{TextEncoding, TextFile};
use crate::messages::{ShortList, canonical, listed, quoted};
use crate::spool::{Spool, Store};

pub const MAX_ROWS: usize = 1 << 30;
pub const MAX_COLUMNS: usize = 1 << 16;
const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header is among this many rows that are not blank.
const TOP_ROWS: usize = 100;
/// A line that is added to the text, and that only a quote left open can swallow. No text file holds it.
const END: &str = "\0";
/// Text without a separator or a line's end for this many bytes is no row, and is not held back further.
const LONGEST_CLUSTER: usize = 32 << 20;
/// A pass over a table on disk keeps about this many rows in memory.
const RESIDENT_ROWS: usize = 1 << 14;
const TOTALS: [&str; 7] = ["total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt"];

/// What a table's inputs are.
#[derive(Clone, Copy, PartialEq)]
pub enum Cells {
    /// Numbers, dates and categories.
    Values,
    /// Free text, which may be empty, or look like a comment or a remark.
    Prose,
}

/// Work on it goes through the rows in order and takes all columns at once, so that it need not fit in memory.
pub struct Sheet {
    path: PathBuf,
    pub separator: u8,
    /// What rows are numbered by: `line` or `record`.
    pub unit: &'static str,
    /// Each column's name, which may be empty.
    pub names: Vec<String>,
    packed: Store<u8>,
    /// Where each row of data is in `packed`.
    starts: Vec<usize>,
    pub notes: Vec<String>,
    /// The most bytes of one array to hold in memory.
    pub memory: usize,
}

impl Sheet {
    /// One of rows that are packed already.
    pub fn new(path: &Path, names: Vec<String>, packed: Store<u8>, starts: Vec<usize>, memory: usize) -> Self {
        Self { path: path.into(), separator: b',', unit: "line", names, packed, starts, notes: Vec::new(), memory }
    }

    /// The header is the row that has a column named `known`.
    pub fn read(path: &Path, known: &str, encoding: TextEncoding, memory: usize) -> Result<Self> {
        Self::read_as(path, Some(known), Cells::Values, encoding, memory)
    }

    /// If no column is known, the header is the first row.
    pub fn read_as(
        path: &Path,
        known: Option<&str>,
        cells: Cells,
        encoding: TextEncoding,
        memory: usize,
    ) -> Result<Self> {
        let invalid = |cause: String| Error::invalid_file(path, cause);
        let file = TextFile::open(path, encoding)?;
        let text = canonical_text(&file, memory)?;
        let (separator, top) = find_header(&text, known).map_err(invalid)?;
        let (mut packed, mut starts, mut keeps_blanks) = (Spool::new(memory), Vec::new(), false);
        for row in packed_rows(&text, separator) {
            let row = row.map_err(invalid)?;
            if Row::at(&row).width() == 0 && !keeps_blanks {
                continue;
            }
            // Where texts are the only column, a blank cell is an empty text.
            keeps_blanks |= starts.len() == top && cells == Cells::Prose && Row::at(&row).len() == 1;
            if starts.len() > MAX_ROWS {
                return Err(invalid(format!("expected at most {MAX_ROWS} rows")));
            }
            if starts.len().is_multiple_of(RESIDENT_ROWS) {
                text.release_pages();
            }
            starts.push(packed.len());
            packed.extend(&row)?;
        }
        let packed = packed.finish()?;
        let row = |start: usize| Row::at(&packed[start..]);
        if let Some(open) = starts.pop().map(row).filter(|last| last.cell(0) != END) {
            return Err(invalid(format!("line {}: a quote is opened and never closed", open.line)));
        }
        let above = starts.drain(..top).map(|start| row(start).line).collect();
        let header = row(starts[0]);
        let (names, line) = (header.cells().map(Into::into).collect(), header.line);
        starts.remove(0);
        let mut sheet = Self { separator, ..Self::new(path, names, packed, starts, memory) };
        sheet.note_lines("passed over, above the header", above);
        sheet.check_header(line)?;
        sheet.set_aside(cells);
        sheet.check_rows(line)?;
        Ok(sheet)
    }

    /// The number of rows of data.
    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn row(&self, row: usize) -> Row<'_> {
        Row::at(&self.packed[self.starts[row]..])
    }

    pub fn rows(&self) -> impl DoubleEndedIterator<Item = Row<'_>> + ExactSizeIterator + Clone {
        self.starts.iter().enumerate().map(|(number, &start)| row_in_pass(&self.packed, number, start))
    }

    /// The column with a name; failing that, the only one that has it in another case or with other spaces.
    pub fn column(&self, name: &str) -> Result<usize> {
        if let Some(column) = self.names.iter().position(|other| other == name && !name.is_empty()) {
            return Ok(column);
        }
        let alike = Vec::from_iter((0..self.names.len()).filter(|&column| is_alike(&self.names[column], name)));
        let found = alike.first().filter(|_| alike.len() == 1);
        found.copied().ok_or_else(|| self.invalid(no_column(name, self.names.iter().map(String::as_str))))
    }

    pub fn cells(&self, column: usize) -> impl Iterator<Item = &str> + Clone {
        self.rows().map(move |row| row.cell(column))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn invalid(&self, cause: impl Display) -> Error {
        Error::invalid_file(&self.path, cause)
    }

    /// An error that quotes a cell, and goes on with `cause`.
    pub fn invalid_cell(&self, row: Row, column: usize, cause: impl Display) -> Error {
        let (name, cell) = (quoted(&self.names[column]), quoted(row.cell(column)));
        self.invalid(format_args!("{} {}, column {name}: {cell} {cause}", self.unit, row.line))
    }

    /// Notes that something is so of some lines, if there are any.
    pub fn note_lines(&mut self, what: impl Display, lines: ShortList) {
        if lines.count > 0 {
            self.notes.push(format!("{what}: {}{} {lines}", self.unit, if lines.count == 1 { "" } else { "s" }));
        }
    }

    /// Takes rows out, with a note.
    pub fn remove(&mut self, why: impl Display, mut is_removed: impl FnMut(Row) -> bool) {
        let (packed, mut numbers) = (&self.packed, 0..);
        let goes = |start: &mut usize| is_removed(row_in_pass(packed, numbers.next().unwrap_or(0), *start));
        let lines = self.starts.extract_if(.., goes).map(|start| Row::at(&packed[start..]).line).collect();
        self.note_lines(why, lines);
    }

    fn check_header(&self, line: usize) -> Result<()> {
        let mut seen = HashSet::new();
        if self.names.len() > MAX_COLUMNS {
            return Err(self.invalid(format_args!("line {line}: expected at most {MAX_COLUMNS} columns")));
        }
        match self.names.iter().find(|&name| !name.is_empty() && !seen.insert(name)) {
            Some(name) => {
                Err(self.invalid(format_args!("line {line}: two columns are named {}; rename one", quoted(name))))
            }
            None => Ok(()),
        }
    }

    /// The number of columns up to the last that has a name.
    fn width(&self) -> usize {
        self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1)
    }

    fn set_aside(&mut self, cells: Cells) {
        let (names, width) = (self.names.clone(), self.width());
        self.remove("passed over, as repeats of the header", |row| row.cells().eq(&names));
        if names.iter().filter(|name| !name.is_empty()).count() < 2 {
            return;
        }
        let may_be_stray = |row: Row| cells == Cells::Values || row.len() < width;
        let is_comment =
            |row: Row| may_be_stray(row) && row.cell(0).starts_with('#') && (row.filled() == 1 || row.len() < width);
        let is_rule = |row: Row| {
            row.cells().all(|cell| cell.is_empty() || cell.len() > 2 && cell.trim_matches(['-', '=', ':']).is_empty())
        };
        self.remove("passed over, as comments or rules", |row| is_comment(row) || is_rule(row));

        let label = |row: Row| row.cells().find(|cell| !cell.is_empty()).unwrap_or_default().to_lowercase();
        let is_total = |row: Row| TOTALS.contains(&label(row).trim_end_matches(':'));
        let is_remark =
            |row: Row| may_be_stray(row) && row.width() == 1 && row.cell(0).contains(' ') && !is_date(row.cell(0));
        let end = self.rows().rposition(|row| !is_total(row) && !is_remark(row)).map_or(0, |last| last + 1);
        // Such a word further up is a category.
        let is_category = end < self.len() && self.rows().take(end).any(is_total);
        let first_line = self.rows().nth(end).map_or(usize::MAX, |row| row.line);
        let is_footer = |row: Row| row.line >= first_line && !(is_category && is_total(row));
        self.remove("passed over, as totals or remarks below the table", is_footer);
    }

    fn check_rows(&mut self, top: usize) -> Result<()> {
        let (columns, separator) = (self.width(), char::from(self.separator));
        for row in self.rows() {
            let (found, advice) = match row.width() {
                width if width > columns => {
                    (width, format!("name every column, and put quotes around a cell that holds {separator:?}"))
                }
                _ if row.len() < columns => {
                    (row.len(), format!("an empty cell needs its {separator:?}; or is the line cut short?"))
                }
                _ => continue,
            };
            let line = row.line;
            return Err(self.invalid(format_args!(
                "expected {columns} cells, as in the header on line {top}, but line {line} has {found}; {advice}"
            )));
        }
        // Two stray quotes make one cell of all the rows between them, which nothing else would show.
        let long = self.rows().filter(|row| row.cells().any(|cell| cell.contains('\n'))).map(|row| row.line);
        self.note_lines("a quoted cell runs over several lines", long.collect());
        if self.starts.is_empty() {
            return Err(self.invalid(format_args!("there is no row below the header on line {top}")));
        }
        Ok(())
    }
}

/// The row with this number in a pass over them all.
fn row_in_pass(packed: &Store<u8>, number: usize, start: usize) -> Row<'_> {
    if number.is_multiple_of(RESIDENT_ROWS) {
        packed.release_pages();
    }
    Row::at(&packed[start..])
}

/// The file's text with one spelling for what looks the same, and then a line of [`END`].
fn canonical_text(file: &TextFile, memory: usize) -> Result<Store<u8>> {
    let (mut text, mut waiting) = (Spool::new(memory), String::new());
    file.for_each_piece(&mut |piece| {
        // An accent may come in the piece after its letter, but nothing joins an ASCII character to what is before it.
        let (early, late) = piece.split_at(piece.rfind(|character: char| character.is_ascii()).unwrap_or(0));
        waiting.push_str(early);
        if late.starts_with(|character: char| character.is_ascii()) || waiting.len() > LONGEST_CLUSTER {
            text.extend(canonical(&std::mem::take(&mut waiting)).as_bytes())?;
        }
        waiting.push_str(late);
        Ok(())
    })?;
    text.extend([&canonical(&waiting), "\n", END].concat().as_bytes())?;
    text.finish()
}

/// The separator, and the number of rows above the header.
fn find_header(text: &[u8], known: Option<&str>) -> Result<(u8, usize), String> {
    let filled = |separator| packed_rows(text, separator).map_while(Result::ok).filter(|row| Row::at(row).width() > 0);
    let top = |separator| Vec::from_iter(filled(separator).take(TOP_ROWS));
    let packed = SEPARATORS.map(top);
    let tops = packed
        .each_ref()
        .map(|top| Vec::from_iter(top.iter().map(|row| Row::at(row)).filter(|row| row.cell(0) != END)));
    let headers = SEPARATORS.iter().zip(&tops).filter_map(|(&separator, top)| {
        let Some(known) = known else { return Some((top.first()?.filled(), separator, 0)) };
        let mut naming = top.iter().enumerate().filter(|(_, row)| row.cells().any(|cell| is_alike(cell, known)));
        // A title can name the column too, but it fills few cells.
        let (first, width) = (naming.clone().next()?, usual_width(top));
        let (place, header) = naming.find(|(_, row)| row.filled() * 2 > width).unwrap_or(first);
        Some((header.filled(), separator, place))
    });
    if let Some((_, separator, place)) = headers.min_by_key(|&(filled, ..)| Reverse(filled)) {
        return Ok((separator, place));
    }
    let likely_headers = tops.iter().filter_map(|top| {
        let width = usual_width(top);
        top.iter().find(|row| row.filled() * 2 > width)
    });
    match likely_headers.min_by_key(|row| (Reverse(row.filled().min(2)), row.line, Reverse(row.filled()))) {
        Some(row) => {
            Err(format!("{} (if line {} is the header)", no_column(known.unwrap_or_default(), row.cells()), row.line))
        }
        None => {
            let too_long = packed_rows(text, SEPARATORS[0]).next().and_then(Result::err);
            Err(too_long.unwrap_or_else(|| "expected a table, but the file is empty".into()))
        }
    }
}

fn usual_width(rows: &[Row]) -> usize {
    let mut counts = BTreeMap::new();
    for row in rows {
        *counts.entry(row.width()).or_insert(0) += 1;
    }
    counts.into_iter().max_by_key(|&(_, count)| count).map_or(0, |(width, _)| width)
}

pub fn is_alike(cell: &str, name: &str) -> bool {
    let plain = |text: &str| {
        Vec::from_iter(canonical(text).split([' ', '_', '\n']).filter(|word| !word.is_empty()).map(str::to_lowercase))
    };
    !cell.is_empty() && plain(cell) == plain(name)
}

fn no_column<'a>(name: &str, names: impl Iterator<Item = &'a str>) -> String {
    let names = listed(names.map(|name| String::from_iter(name.chars().take(60))));
    format!("there is no column {}; the columns are {names}", quoted(name))
}
