//! Telling what a name or a path holds.

use std::fmt;
use std::path::Path;

use tefra::{Error, Result};

/// Which reader takes some data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DataKind {
    /// For [`Images::open`](crate::Images::open).
    Images,
    /// For [`Text::open`](crate::Text::open).
    Text,
    /// For [`Table::open`](crate::Table::open).
    Table,
    /// For [`ChatReader::open`](crate::ChatReader::open).
    Records,
}

/// Spreadsheets count as tables, so that the reader of tables can say how to export them.
pub const TABLE_ENDINGS: [&str; 5] = ["csv", "tsv", "xlsx", "xls", "ods"];
pub const RECORD_ENDINGS: [&str; 4] = ["json", "jsonl", "ndjson", "parquet"];

impl DataKind {
    /// The kind of what `--data` names, without reading it.
    ///
    /// `fashion-mini`, `fashion-mnist` and any folder are images; a file that ends in `.csv` or `.tsv` is a table;
    /// one in `.jsonl`, `.json` or `.parquet` holds records; `shakespeare` and any other file are text.
    /// A path that is also one of those names is written `./shakespeare`.
    pub fn of(source: impl AsRef<Path>) -> Result<Self> {
        let source = source.as_ref();
        match source.to_str() {
            Some("fashion-mini" | "fashion-mnist") => return Ok(Self::Images),
            Some("shakespeare") => return Ok(Self::Text),
            _ => {}
        }
        match source.metadata() {
            Ok(found) if found.is_dir() => Ok(Self::Images),
            Ok(_) if has_ending(source, &TABLE_ENDINGS) => Ok(Self::Table),
            Ok(_) if has_ending(source, &RECORD_ENDINGS) => Ok(Self::Records),
            Ok(_) => Ok(Self::Text),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Err(Error::io(
                source,
                "there is no such folder or file; the built-in data are fashion-mini, fashion-mnist and shakespeare",
            )),
            Err(cause) => Err(Error::io(source, cause)),
        }
    }
}

impl fmt::Display for DataKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Images => "images",
            Self::Text => "text",
            Self::Table => "a table",
            Self::Records => "records",
        })
    }
}

/// Whether a file's name has one of these endings, in any case.
pub fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|found| endings.iter().any(|ending| found.eq_ignore_ascii_case(ending)))
}
