//! One IDX file: two zero bytes, a type, a rank, big-endian `u32` sizes, and big-endian elements in row-major order.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;
use tefra::{Error, Result};

use crate::files::read_up_to;
use crate::spool::{Spool, Store};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The most items along the first axis, and the most elements in one of them.
const MAX_COUNT: usize = 1 << 28;
const MAX_BYTES: u64 = 1 << 40;
const PIECE_BYTES: usize = 1 << 20;

/// A type of element.
#[derive(Clone, Copy)]
struct IdxType {
    code: u8,
    size: usize,
    from_bits: fn(u64) -> f64,
}

const UNSIGNED_BYTE: u8 = 0x08;
const TYPES: [IdxType; 6] = [
    IdxType { code: UNSIGNED_BYTE, size: 1, from_bits: |bits| f64::from(bits as u8) },
    IdxType { code: 0x09, size: 1, from_bits: |bits| f64::from(bits as i8) },
    IdxType { code: 0x0b, size: 2, from_bits: |bits| f64::from(bits as i16) },
    IdxType { code: 0x0c, size: 4, from_bits: |bits| f64::from(bits as i32) },
    IdxType { code: 0x0d, size: 4, from_bits: |bits| f64::from(f32::from_bits(bits as u32)) },
    IdxType { code: 0x0e, size: 8, from_bits: f64::from_bits },
];

/// A file's contents: unpacked if they begin as gzip does, whatever the file is called.
pub fn unpacked<'a>(mut file: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let start = read_up_to(&mut file, GZIP_MAGIC.len())?;
    let is_gzip = start == GZIP_MAGIC;
    let whole = io::Cursor::new(start).chain(file);
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) })
}

/// Tells damage to a gzip stream from a failure of the system.
pub fn read_error(path: &Path, cause: io::Error) -> Error {
    use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
    match cause.kind() {
        UnexpectedEof | InvalidData | InvalidInput => {
            Error::invalid_file(path, format_args!("the gzip data is damaged or cut short ({cause}); get it again"))
        }
        _ => Error::io(path, cause),
    }
}

/// The array in a file.
pub struct IdxArray {
    pub path: PathBuf,
    pub shape: Vec<usize>,
    element: IdxType,
    pub bytes: Store<u8>,
}

impl IdxArray {
    pub fn open(path: &Path, memory: usize) -> Result<Self> {
        Self::read(File::open(path).map_err(|cause| Error::io(path, cause))?, path, memory)
    }

    /// Reads to the end, and keeps more than `memory` bytes on disk. `path` is for messages.
    pub fn read(file: impl Read, path: &Path, memory: usize) -> Result<Self> {
        let mut contents = unpacked(file).map_err(|cause| read_error(path, cause))?;
        let mut next = |limit| read_up_to(&mut contents, limit).map_err(|cause| read_error(path, cause));

        let magic = next(4)?;
        let (element, rank) = parse_magic(&magic).map_err(|cause| Error::invalid_file(path, cause))?;
        let sizes = next(4 * rank)?;
        if sizes.len() < 4 * rank {
            return Err(Error::invalid_file(path, "the file ends within its IDX header; get it again"));
        }
        let shape: Vec<_> = sizes.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();

        let promised = |what: &dyn Display| {
            Error::invalid_file(path, format_args!("the IDX header gives the shape {shape:?}, {what}"))
        };
        let expected = shape.iter().try_fold(element.size, |bytes, &size| bytes.checked_mul(size));
        let expected = expected.ok_or_else(|| promised(&"which no file can hold; the header is damaged"))?;
        let count = shape.first().copied().unwrap_or(1);
        if count > MAX_COUNT || expected / element.size / count.max(1) > MAX_COUNT || expected as u64 > MAX_BYTES {
            let limits = "at most 2^28 items of 2^28 elements, and 1 TiB in all";
            return Err(promised(&format_args!(
                "but a file may have {limits}; is the header damaged or not big-endian?"
            )));
        }
        let mut bytes = Spool::new(if expected > memory { 0 } else { memory });
        while bytes.len() < expected {
            let (found, piece) = (bytes.len(), next(PIECE_BYTES.min(expected - bytes.len()))?);
            if piece.is_empty() {
                let advice = "the file is cut short, or its header is damaged or not big-endian";
                return Err(promised(&format_args!("which takes {expected} bytes, but {found} follow; {advice}")));
            }
            bytes.extend(&piece)?;
        }
        // Reading on also makes gzip check its checksum.
        if !next(1)?.is_empty() {
            return Err(promised(&format_args!("which takes {expected} bytes, but more follow; the file is damaged")));
        }
        Ok(Self { path: path.into(), shape, element, bytes: bytes.finish()? })
    }

    /// An error about this file.
    pub fn invalid(&self, cause: impl Display) -> Error {
        Error::invalid_file(&self.path, cause)
    }

    /// One element, exactly, by its place in row-major order.
    pub fn number(&self, place: usize) -> f64 {
        let IdxType { size, from_bits, .. } = self.element;
        from_bits(self.bytes[place * size..][..size].iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte)))
    }

    /// Whether the elements are unsigned bytes.
    pub fn holds_bytes(&self) -> bool {
        self.element.code == UNSIGNED_BYTE
    }
}

fn parse_magic(magic: &[u8]) -> Result<(IdxType, usize), String> {
    let type_of = |code| TYPES.into_iter().find(|known| known.code == code);
    if let [0, 0, code, rank] = *magic
        && let Some(element) = type_of(code)
    {
        return Ok((element, rank.into()));
    }
    let hint = match magic {
        [] => return Err("the file is empty; expected IDX data".into()),
        [0] | [0, 0] | [0, 0, _] => return Err("the file ends within its IDX header; get it again".into()),
        [b'P', b'K', ..] => "; it is a zip archive, so unpack it",
        [b'<', ..] => "; it looks like a web page, so a download may have failed",
        b"vers" => "; it looks like a Git LFS pointer, so run `git lfs pull`",
        [0x1f, 0x8b, ..] => "; it was gzipped twice, so unpack it once",
        [_, code, 0, 0] if type_of(*code).is_some() => "; it was written little-endian, but IDX is big-endian",
        _ => "",
    };
    Err(format!("expected an IDX file, which begins like [00, 00, 08, 03], but it begins {magic:02x?}{hint}"))
}
