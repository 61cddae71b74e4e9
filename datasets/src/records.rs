//! Files of records: JSON Lines, a JSON array, or Parquet.

use std::fmt;
use std::path::Path;

use serde::de::{Deserializer as _, SeqAccess, Visitor};
use serde_json::{Deserializer, Value};
use tefra::{Error, Result};

use crate::charset::{TextEncoding, TextFile};
use crate::kind::has_ending;
use crate::spool::Spool;

/// More text than this waits on disk, where a pass keeps about so many records in memory.
const MEMORY: usize = 4 << 20;
const RESIDENT_RECORDS: usize = 1 << 12;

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

/// Gives each record in turn, in flat memory. It is an error if they come to more than `max_bytes` of text.
pub fn for_each(path: &Path, encoding: TextEncoding, max_bytes: usize, visit: Visit<'_>) -> Result<()> {
    if has_ending(path, &["parquet"]) {
        return read_parquet(path, max_bytes, visit);
    }
    let mut text = Spool::new(MEMORY);
    TextFile::open(path, encoding)?.for_each_piece(&mut |piece| match text.len() + piece.len() > max_bytes {
        true => Err(too_large(path, max_bytes)),
        false => text.extend(piece.as_bytes()),
    })?;
    let (text, mut count) = (text.finish()?, 0_usize);
    let visit = &mut |location, record| {
        count += 1;
        if count.is_multiple_of(RESIDENT_RECORDS) {
            text.release_pages();
        }
        visit(location, record)
    };
    if text.trim_ascii_start().starts_with(b"[") {
        read_array(path, &text, visit)
    } else {
        read_lines(path, &text, visit)
    }
}

fn too_large(path: &Path, max_bytes: usize) -> Error {
    let cause = format_args!("expected at most {} GiB of records, but it has more; take a part of it", max_bytes >> 30);
    Error::invalid_file(path, cause)
}

fn read_lines(path: &Path, text: &[u8], visit: Visit<'_>) -> Result<()> {
    let (mut values, mut line, mut counted) = (Deserializer::from_slice(text).into_iter(), 1, 0);
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_ascii_start().len();
        line += text[std::mem::replace(&mut counted, start)..start].iter().filter(|&&byte| byte == b'\n').count();
        let not_json =
            |cause| Error::invalid_file(path, format_args!("what starts on line {line} is not JSON: {cause}"));
        let Some(record) = values.next() else { return Ok(()) };
        visit(Location::Line(line), record.map_err(not_json)?)?;
    }
}

fn read_array(path: &Path, text: &[u8], visit: Visit<'_>) -> Result<()> {
    struct Elements<'a, 'b>(Visit<'a>, &'b mut Result<()>);

    impl<'de> Visitor<'de> for Elements<'_, '_> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an array of records")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut records: A) -> Result<(), A::Error> {
            for number in 1.. {
                let Some(record) = records.next_element()?.filter(|_| self.1.is_ok()) else { break };
                *self.1 = (self.0)(Location::Record(number), record);
            }
            Ok(())
        }
    }
    let (mut parser, mut visited) = (Deserializer::from_slice(text), Ok(()));
    let parsed = parser.deserialize_seq(Elements(visit, &mut visited)).and_then(|()| parser.end());
    visited?;
    parsed.map_err(|cause| Error::invalid_file(path, format_args!("it is not one JSON array of records: {cause}")))
}

#[cfg(feature = "parquet")]
fn read_parquet(path: &Path, max_bytes: usize, visit: Visit<'_>) -> Result<()> {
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
            if bytes > max_bytes {
                return Err(too_large(path, max_bytes));
            }
            visit(Location::Record(number), record)?;
        }
        Ok(())
    };
    // The crate panics over some files that contradict themselves.
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(damaged(&"its parts do not agree")))
}

#[cfg(not(feature = "parquet"))]
fn read_parquet(path: &Path, _: usize, _: Visit<'_>) -> Result<()> {
    let advice = format_args!("to read {}, turn on the feature `parquet` of tefra-datasets", path.display());
    Err(Error::new(tefra::ErrorKind::Unsupported, advice))
}
