//! Files of records: JSON Lines, a JSON array, or Parquet.

use std::fmt;
use std::path::Path;

use serde_json::{Deserializer, Value};
use tefra::{Error, Result};

use crate::charset::{TextEncoding, TextFile, newlines};
use crate::kind::has_ending;

/// All of a file's records are held in memory, so it may have only so much text.
const MAX_BYTES: usize = 2 << 30;

/// Where a record is in its file, counting from 1.
#[derive(Clone, Copy, Debug)]
pub enum Location {
    Line(usize),
    Record(usize),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(number) => write!(f, "line {number}"),
            Self::Record(number) => write!(f, "record {number}"),
        }
    }
}

type Visit<'a> = &'a mut dyn FnMut(Location, Value) -> Result<()>;

/// Gives each record in turn.
pub fn for_each(path: &Path, encoding: TextEncoding, visit: Visit<'_>) -> Result<()> {
    if has_ending(path, &["parquet"]) { read_parquet(path, visit) } else { read_json(path, encoding, visit) }
}

fn too_large(path: &Path) -> Error {
    Error::invalid_file(path, "expected at most 2 GiB of records, but it has more; take a part of it")
}

fn read_json(path: &Path, encoding: TextEncoding, visit: Visit<'_>) -> Result<()> {
    let mut text = String::new();
    TextFile::open(path, encoding)?.for_each_piece(&mut |piece| {
        text += piece;
        if text.len() > MAX_BYTES { Err(too_large(path)) } else { Ok(()) }
    })?;
    let (mut values, mut line, mut counted) = (Deserializer::from_str(&text).into_iter(), 1, 0);
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start().len();
        line += newlines(&text[std::mem::replace(&mut counted, start)..start]);
        match values.next() {
            None => return Ok(()),
            Some(Ok(Value::Array(records)))
                if text[..start].trim().is_empty() && text[values.byte_offset()..].trim().is_empty() =>
            {
                return (1..).zip(records).try_for_each(|(number, record)| visit(Location::Record(number), record));
            }
            Some(Ok(record)) => visit(Location::Line(line), record)?,
            Some(Err(cause)) => {
                return Err(Error::invalid_file(path, format_args!("what starts on line {line} is not JSON: {cause}")));
            }
        }
    }
}

#[cfg(feature = "parquet")]
fn read_parquet(path: &Path, visit: Visit<'_>) -> Result<()> {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use parquet::file::reader::{FileReader, SerializedFileReader};

    let damaged = |cause: &dyn fmt::Display| {
        Error::invalid_file(path, format_args!("not a Parquet file that can be read: {cause}"))
    };
    let file = std::fs::File::open(path).map_err(|cause| Error::io(path, cause))?;
    let read = || {
        let reader = SerializedFileReader::new(file).map_err(|cause| damaged(&cause))?;
        let mut bytes = 0;
        for (number, row) in (1..).zip(reader.get_row_iter(None).map_err(|cause| damaged(&cause))?) {
            let record = row.map_err(|cause| damaged(&cause))?.to_json_value();
            // A dictionary can make a small file stand for any amount of text.
            bytes += record.to_string().len();
            if bytes > MAX_BYTES {
                return Err(too_large(path));
            }
            visit(Location::Record(number), record)?;
        }
        Ok(())
    };
    // The crate panics over some files that contradict themselves.
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(damaged(&"its parts do not agree")))
}

#[cfg(not(feature = "parquet"))]
fn read_parquet(path: &Path, _: Visit<'_>) -> Result<()> {
    let advice = format_args!("to read {}, turn on the feature `parquet` of tefra-datasets", path.display());
    Err(Error::new(tefra::ErrorKind::Unsupported, advice))
}
