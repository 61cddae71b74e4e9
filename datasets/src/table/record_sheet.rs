//! Files that are not CSV, as sheets: records, whose keys are the columns, and lines of plain text.

use std::collections::HashMap;
use std::path::Path;

use csv::StringRecord;
use serde_json::Value;
use tefra::{Error, Result};

use super::cells::pack;
use super::sheet::{MAX_COLUMNS, MAX_ROWS, Sheet};
use crate::charset::{TextEncoding, TextFile};
use crate::messages::canonical;
use crate::records::{self, Location};
use crate::spool::Spool;

/// The cell of a list or an object. No text file holds it.
pub const NESTED: &str = "\0";
/// The cells wait on disk, which a small compressed file must not fill.
const MAX_BYTES: usize = 64 << 30;
const MAX_ROW_BYTES: usize = 16 << 20;

struct SheetWriter<'a> {
    path: &'a Path,
    packed: Spool<u8>,
    starts: Vec<usize>,
    memory: usize,
}

impl<'a> SheetWriter<'a> {
    fn new(path: &'a Path, memory: usize) -> Self {
        Self { path, packed: Spool::new(memory), starts: Vec::new(), memory }
    }

    fn check(&self, location: Location, bytes: usize) -> Result<()> {
        if bytes > MAX_ROW_BYTES || self.starts.len() == MAX_ROWS || self.packed.len() > MAX_BYTES {
            let cause = format!("{location}: expected at most {MAX_ROWS} rows, of 16 MiB each and 64 GiB in all");
            return Err(Error::invalid_file(self.path, cause));
        }
        Ok(())
    }

    fn push(&mut self, location: Location, cells: &StringRecord) -> Result<()> {
        self.check(location, cells.as_slice().len())?;
        let (Location::Line(number) | Location::Record(number)) = location;
        self.starts.push(self.packed.len());
        self.packed.extend(&pack(number, cells))
    }

    fn finish(self, names: Vec<String>) -> Result<Sheet> {
        if self.starts.is_empty() {
            return Err(Error::invalid_file(self.path, "expected rows of text, but the file is empty"));
        }
        Ok(Sheet::new(self.path, names, self.packed.finish()?, self.starts, self.memory))
    }
}

impl Sheet {
    /// A key that a record lacks, or that is `null`, is an empty cell.
    pub fn from_records(path: &Path, encoding: TextEncoding, memory: usize) -> Result<Self> {
        let (mut writer, mut names, mut unit) = (SheetWriter::new(path, memory), Vec::new(), "line");
        let mut columns = HashMap::new();
        records::for_each(path, encoding, MAX_BYTES, &mut |location, record| {
            let bad = |cause| Error::invalid_file(path, format_args!("{location}: {cause}"));
            let Value::Object(fields) = record else {
                return Err(bad("expected an object with a key for each column"));
            };
            let mut cells = Vec::new();
            for (name, value) in fields {
                let column = *columns.entry(name).or_insert_with_key(|name| {
                    names.push(canonical(name));
                    names.len() - 1
                });
                cells.resize(cells.len().max(column + 1), String::new());
                cells[column] = match value {
                    Value::Null => String::new(),
                    Value::String(text) => canonical(&text),
                    Value::Array(_) | Value::Object(_) => NESTED.into(),
                    Value::Bool(_) | Value::Number(_) => value.to_string(),
                };
            }
            if names.len() > MAX_COLUMNS {
                return Err(bad("expected at most 65,536 different keys"));
            }
            unit = if let Location::Record(_) = location { "record" } else { "line" };
            writer.push(location, &cells.into())
        })?;
        let mut sheet = writer.finish(names)?;
        sheet.unit = unit;
        Ok(sheet)
    }

    /// Each line is a row of one column, `text`.
    pub fn from_lines(path: &Path, encoding: TextEncoding, memory: usize) -> Result<Self> {
        let (mut writer, mut line) = (SheetWriter::new(path, memory), String::new());
        let next = |writer: &SheetWriter<'_>| Location::Line(writer.starts.len() + 1);
        let push = |writer: &mut SheetWriter<'_>, line: &str| writer.push(next(writer), &vec![canonical(line)].into());
        TextFile::open(path, encoding)?.for_each_piece(&mut |piece| {
            piece.split_inclusive('\n').try_for_each(|part| {
                line += part;
                writer.check(next(&writer), line.len())?;
                if part.ends_with('\n') { push(&mut writer, &std::mem::take(&mut line)) } else { Ok(()) }
            })
        })?;
        if !line.is_empty() {
            push(&mut writer, &line)?;
        }
        writer.finish(vec!["text".into()])
    }
}
