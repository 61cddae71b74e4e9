//! The rows of a CSV text, packed so that any number of them can be walked again and again.
//!
//! A packed row is its line as a `u64`, its number of cells and the end of each as `u32`s, and then the cells' text.

use std::io::Read;

use csv::{ReaderBuilder, StringRecord};

/// Without a limit, a quote that is left open would bring the rest of a file into memory.
const MAX_ROW_BYTES: u64 = 16 << 20;

/// A view of a packed row, which may be followed by others.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// Where it starts in the file, from 1.
    pub line: usize,
    ends: &'a [[u8; 4]],
    text: &'a [u8],
}

impl<'a> Row<'a> {
    pub fn at(packed: &'a [u8]) -> Self {
        let (line, rest) = packed.split_first_chunk().expect("a packed row has a line");
        let (count, rest) = rest.split_first_chunk().expect("a packed row has a count");
        let (ends, text) = rest.split_at(4 * u32::from_ne_bytes(*count) as usize);
        Self { line: u64::from_ne_bytes(*line) as usize, ends: ends.as_chunks().0, text }
    }

    /// The number of cells, filled or not.
    pub fn len(self) -> usize {
        self.ends.len()
    }

    /// Empty past the last.
    pub fn cell(self, column: usize) -> &'a str {
        let Some(&end) = self.ends.get(column) else { return "" };
        let start = column.checked_sub(1).map_or(0, |before| u32::from_ne_bytes(self.ends[before]));
        str::from_utf8(&self.text[start as usize..u32::from_ne_bytes(end) as usize]).expect("cells are packed as text")
    }

    pub fn cells(self) -> impl DoubleEndedIterator<Item = &'a str> + ExactSizeIterator {
        (0..self.len()).map(move |column| self.cell(column))
    }

    pub fn filled(self) -> usize {
        self.cells().filter(|cell| !cell.is_empty()).count()
    }

    /// The number of cells up to the last that is filled.
    pub fn width(self) -> usize {
        self.cells().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }
}

/// The rows of a UTF-8 text but its empty lines, each packed; or in place of one that is too long, the reason.
pub fn packed_rows(text: &[u8], separator: u8) -> impl Iterator<Item = Result<Vec<u8>, String>> {
    let mut reader =
        ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.take(0));
    let (mut counted, mut line, mut cells) = (0, 1, StringRecord::new());
    std::iter::from_fn(move || {
        // The parser's position is before the empty lines that it skips.
        let before = reader.position().byte() as usize;
        let start = before + text[before..].iter().take_while(|&&byte| byte == b'\n').count();
        line += text[counted..start].iter().filter(|&&byte| byte == b'\n').count();
        counted = start;
        reader.get_mut().set_limit(MAX_ROW_BYTES + (start - before) as u64);
        let outcome = reader.read_record(&mut cells);
        if reader.get_ref().limit() == 0 {
            return Some(Err(format!("line {line}: expected a row of at most 16 MiB; is a quote left open?")));
        }
        outcome.expect("whole UTF-8 with any number of cells always parses").then(|| Ok(pack(line, &cells)))
    })
}

pub fn pack(line: usize, cells: &StringRecord) -> Vec<u8> {
    let mut packed = Vec::with_capacity(12 + 4 * cells.len() + cells.as_slice().len());
    packed.extend((line as u64).to_ne_bytes());
    packed.extend((cells.len() as u32).to_ne_bytes());
    let text_start = packed.len() + 4 * cells.len();
    packed.resize(text_start, 0);
    for (column, cell) in cells.iter().enumerate() {
        packed.extend_from_slice(trimmed(cell).as_bytes());
        let end = (packed.len() - text_start) as u32;
        packed[12 + 4 * column..][..4].copy_from_slice(&end.to_ne_bytes());
    }
    packed
}

/// Without the spaces around it, or the quotes that such spaces hid from the parser.
fn trimmed(raw: &str) -> &str {
    let cell =
        raw.trim_matches(|character: char| character.is_whitespace() || matches!(character, '\u{feff}' | '\u{200b}'));
    let unquoted = cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"'));
    unquoted.filter(|_| raw.starts_with(' ')).map_or(cell, str::trim)
}
