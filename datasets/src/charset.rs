//! Text from the bytes of a file, read in pieces so that size does not matter.

use std::cell::Cell;
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use encoding_rs::{DecoderResult, Encoding, UTF_8};
use serde::{Deserialize, Serialize};
use tefra::{Error, Result};

use crate::files::{read_up_to, regular_file_length};
use crate::messages::{invalid, quoted};

const PIECE_BYTES: usize = 1 << 16;
const NAME_THE_ENCODING: &str = "name the file's encoding with --encoding, such as windows-1252 or utf-16le";

/// The encoding of a file that has no byte order mark. The default is UTF-8.
///
/// It parses from any label of the WHATWG Encoding Standard.
///
/// ```
/// let encoding: tefra_datasets::TextEncoding = "latin1".parse()?;
/// assert_eq!(encoding.to_string(), "windows-1252");
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TextEncoding(&'static Encoding);

impl Default for TextEncoding {
    fn default() -> Self {
        Self(UTF_8)
    }
}

impl FromStr for TextEncoding {
    type Err = Error;

    fn from_str(label: &str) -> Result<Self> {
        Encoding::for_label_no_replacement(label.as_bytes()).map(Self).ok_or_else(|| {
            let examples = "utf-8, utf-16le, windows-1252, shift_jis or gbk";
            invalid(format_args!("there is no encoding {}; expected one such as {examples}", quoted(label)))
        })
    }
}

impl TryFrom<String> for TextEncoding {
    type Error = Error;

    fn try_from(label: String) -> Result<Self> {
        label.parse()
    }
}

impl From<TextEncoding> for String {
    fn from(encoding: TextEncoding) -> Self {
        encoding.to_string()
    }
}

impl fmt::Display for TextEncoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.name())
    }
}

/// A text file. Its text has no byte order mark, and every line ends in `\n` alone.
pub struct TextFile {
    path: PathBuf,
    encoding: TextEncoding,
    bytes: u64,
    /// Whether a line that has been read ended in `\r\n` or `\r`.
    pub has_returns: Cell<bool>,
}

impl TextFile {
    pub fn open(path: &Path, encoding: TextEncoding) -> Result<Self> {
        let bytes = regular_file_length(path).map_err(|cause| Error::io(path, cause))?;
        let start = File::open(path).and_then(|file| read_up_to(file, 64)).map_err(|cause| Error::io(path, cause))?;
        if let Some(advice) = other_format(&start) {
            return Err(Error::invalid_file(path, format_args!("expected text, but this is {advice}")));
        }
        Ok(Self { path: path.into(), encoding, bytes, has_returns: false.into() })
    }

    /// Gives the whole text, in order.
    pub fn for_each_piece(&self, visit: &mut dyn FnMut(&str) -> Result<()>) -> Result<()> {
        let unreadable = |cause| Error::io(&self.path, cause);
        let mut file = File::open(&self.path).map_err(unreadable)?;
        // A byte order mark overrules the decoder's own encoding.
        let mut decoder = self.encoding.0.new_decoder();
        let (mut lines, mut piece, mut total) = (Lines::default(), String::with_capacity(PIECE_BYTES), 0);
        loop {
            let bytes = read_up_to(&mut file, PIECE_BYTES).map_err(unreadable)?;
            total += bytes.len() as u64;
            let mut rest = &bytes[..];
            loop {
                piece.clear();
                let (outcome, read) = decoder.decode_to_string_without_replacement(rest, &mut piece, bytes.is_empty());
                rest = &rest[read..];
                self.has_returns.set(self.has_returns.get() || piece.contains('\r'));
                visit(&lines.take(&piece).map_err(|cause| Error::invalid_file(&self.path, cause))?)?;
                match outcome {
                    DecoderResult::InputEmpty => break,
                    DecoderResult::OutputFull => {}
                    DecoderResult::Malformed(..) => {
                        let (line, name) = (lines.ended + 1, decoder.encoding().name());
                        let cause = format!("line {line} is not valid {name}; mend it, or {NAME_THE_ENCODING}");
                        return Err(Error::invalid_file(&self.path, cause));
                    }
                }
            }
            if bytes.is_empty() {
                let changed = || Error::io(&self.path, "the file changed while it was being read; try again");
                return if total == self.bytes { Ok(()) } else { Err(changed()) };
            }
        }
    }
}

/// The line ends of a text so far.
#[derive(Default)]
struct Lines {
    ended: usize,
    after_return: bool,
}

impl Lines {
    /// Returns the piece with plain line ends.
    fn take(&mut self, piece: &str) -> Result<String, String> {
        let rest = piece.strip_prefix('\n').filter(|_| self.after_return).unwrap_or(piece);
        if !piece.is_empty() {
            self.after_return = piece.ends_with('\r');
        }
        let plain = rest.replace("\r\n", "\n").replace('\r', "\n");
        if let Some(at) = plain.find('\0') {
            let line = self.ended + newlines(&plain[..at]) + 1;
            let advice = format!("unless it is binary or damaged, {NAME_THE_ENCODING}");
            return Err(format!("expected text, but line {line} holds a zero byte; {advice}"));
        }
        self.ended += newlines(&plain);
        Ok(plain)
    }
}

pub fn newlines(text: &str) -> usize {
    text.matches('\n').count()
}

/// What a file that is given in place of text really is, and what to do.
fn other_format(start: &[u8]) -> Option<&'static str> {
    const FORMATS: [(&[u8], &str); 10] = [
        (b"PK\x03\x04", "a zip archive or an Office file; unpack it, or save it as CSV or plain text"),
        (b"\xd0\xcf\x11\xe0", "an Office file; save it as CSV or plain text"),
        (b"\x1f\x8b", "a gzip file; unpack it"),
        (b"%PDF-", "a PDF file; save it as plain text"),
        (b"PAR1\x15", "a Parquet file; save it as CSV"),
        (b"\x89PNG", "an image; give the folder that has a folder of images for each class"),
        (b"\xff\xd8\xff", "an image; give the folder that has a folder of images for each class"),
        (b"\xff\xfe\0\0", "UTF-32; save it as UTF-8"),
        (b"\0\0\xfe\xff", "UTF-32; save it as UTF-8"),
        (b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"),
    ];
    FORMATS.iter().find(|(magic, _)| start.starts_with(magic)).map(|&(_, advice)| advice)
}
