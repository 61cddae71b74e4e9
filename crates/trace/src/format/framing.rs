//! Frames as bytes: a preamble, and then a checksummed header and payload for each.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};

use bincode::config::Config;
use serde::{Deserialize, Serialize};
use tefra_runtime::{Error, ErrorKind, Result};

use super::{
    Call, Decided, Device, Flush, Id, Nanos, Node, Outcome, Plan, Rank, Site, Slot, Span, Start, Submission, Text,
};

const MAGIC: [u8; 8] = *b"TEFRATRC";
/// The version that is written, and the newest that is read.
pub const VERSION: u32 = 1;
/// The magic number, the version, and their checksum.
const PREAMBLE_BYTES: usize = 16;
/// The kind, the payload's length, its checksum, and the checksum of those. With a checksum of its own, a damaged length
/// cannot pass for a file that was cut short.
const HEADER_BYTES: usize = 20;
/// A reader skips a kind that it does not know if this bit is set, and refuses the file if not.
const SKIPPABLE: u32 = 1 << 31;
const TENSOR: u32 = 8;

fn config() -> impl Config {
    bincode::config::standard().with_limit::<{ 1 << 31 }>()
}

/// A value in the encoding of payloads.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, config()).expect("the format's types can be encoded")
}

fn decode<'a, T: Deserialize<'a>>(payload: &'a [u8]) -> Result<T, String> {
    match bincode::serde::borrow_decode_from_slice(payload, config()) {
        Ok((value, used)) if used == payload.len() => Ok(value),
        Ok((_, used)) => Err(format!("{} of its bytes are left over", payload.len() - used)),
        Err(error) => Err(format!("it cannot be decoded ({error})")),
    }
}

fn write_with_checksum(out: &mut impl Write, fields: &[&[u8]]) -> io::Result<()> {
    let bytes = fields.concat();
    out.write_all(&bytes)?;
    out.write_all(&crc32fast::hash(&bytes).to_le_bytes())
}

fn has_valid_checksum(bytes: &[u8]) -> bool {
    bytes.split_last_chunk().is_some_and(|(fields, checksum)| crc32fast::hash(fields) == u32::from_le_bytes(*checksum))
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

/// Writes what a file begins with.
pub fn write_preamble(out: &mut impl Write) -> io::Result<()> {
    write_with_checksum(out, &[&MAGIC, &VERSION.to_le_bytes()])
}

fn write_payload(out: &mut impl Write, kind: u32, parts: &[&[u8]]) -> io::Result<()> {
    let mut checksum = crc32fast::Hasher::new();
    parts.iter().for_each(|part| checksum.update(part));
    let length: u64 = parts.iter().map(|part| part.len() as u64).sum();
    write_with_checksum(out, &[&kind.to_le_bytes(), &length.to_le_bytes(), &checksum.finalize().to_le_bytes()])?;
    parts.iter().try_for_each(|part| out.write_all(part))
}

macro_rules! frames {
    ($($(#[$doc:meta])* $kind:literal => $variant:ident($body:ty),)*) => {
        /// What a file is a sequence of.
        #[derive(Clone, Debug)]
        pub enum Frame {
            /// Dense, row-major, little-endian elements.
            Tensor(Id, Vec<u8>),
            $($(#[$doc])* $variant($body),)*
        }

        impl Frame {
            /// Writes the frame with its header.
            pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
                match self {
                    Self::Tensor(id, elements) => write_payload(out, TENSOR, &[&id.to_le_bytes(), elements]),
                    $(Self::$variant(body) => write_payload(out, $kind, &[&encode(body)]),)*
                }
            }

            fn is_known(kind: u32) -> bool {
                [$($kind),*].contains(&kind)
            }

            fn decode(kind: u32, mut payload: Vec<u8>) -> Result<Self, String> {
                match kind {
                    TENSOR => {
                        let id = Id::from_le_bytes(*payload.first_chunk().ok_or("it is a tensor with no id")?);
                        payload.drain(..size_of::<Id>());
                        Ok(Self::Tensor(id, payload))
                    }
                    $($kind => decode(&payload).map(Self::$variant),)*
                    _ => Err(format!("its kind, {kind}, needs a newer Tefra than {}", env!("CARGO_PKG_VERSION"))),
                }
            }
        }
    };
}

frames! {
    1 => Start(Start),
    2 => Device((Id, Device)),
    3 => Site((Id, Site)),
    4 => Graph((Id, Vec<Node>)),
    /// The site of each node of a graph.
    5 => Sites((Id, Vec<Id>)),
    6 => Call((Id, Call)),
    7 => Plan((Id, Plan)),
    /// The program has an optimizer.
    9 => Training(()),
    10 => Flush(Flush),
    11 => Outcome(Outcome),
    /// The last flush failed.
    12 => Failure(Text),
    /// The program read a value.
    13 => Read(Slot),
    /// Every slot is emptied.
    14 => Forget(()),
    15 => Submission(Submission),
    16 => Span(Span),
    17 => End(Nanos),
    /// What is in the first slot of each pair goes to the second.
    18 => Move(Vec<(Slot, Slot)>),
    0x8000_0018 => Rank(Rank),
    0x8000_0019 => Decided(Decided),
}

/// Whether a reader wants the frames that hold tensors.
#[derive(Clone, Copy, PartialEq)]
pub enum Tensors {
    Read,
    Skip,
}

/// Reads a file's frames one at a time.
pub struct Frames {
    path: PathBuf,
    file: BufReader<File>,
    /// The size of the file, or of as much of it as is to be read.
    pub length: u64,
    /// The end of the last whole frame.
    pub position: u64,
    /// Where the last frame began.
    pub offset: u64,
    pub version: u32,
}

impl Frames {
    /// Opens a file, of which at most `limit` bytes are to be read.
    pub fn open(path: &Path, limit: u64) -> Result<Self> {
        let file = File::open(path).map_err(|error| Error::io(path, error))?;
        let length = file.metadata().map_err(|error| Error::io(path, error))?.len().min(limit);
        let (file, position) = (BufReader::new(file), PREAMBLE_BYTES as u64);
        let mut frames = Self { path: path.into(), file, length, position, offset: 0, version: 0 };
        let invalid = |cause: &str| Err(Error::invalid_file(path, cause));
        if length < position {
            return invalid(&format!("it is not a Tefra trace: it has only {length} bytes"));
        }
        let mut preamble = [0; PREAMBLE_BYTES];
        frames.fill(&mut preamble)?;
        frames.version = u32::from_le_bytes(field(&preamble, MAGIC.len()));
        if preamble[..MAGIC.len()] != MAGIC {
            return invalid("it is not a Tefra trace: the magic number at offset 0 is not `TEFRATRC`");
        }
        if !has_valid_checksum(&preamble) {
            return invalid("it is damaged: the version at offset 8 does not match its checksum");
        }
        if !(1..=VERSION).contains(&frames.version) {
            let (theirs, tefra) = (frames.version, env!("CARGO_PKG_VERSION"));
            return invalid(&format!(
                "it has trace format version {theirs}, but Tefra {tefra} reads up to version {VERSION}; use a newer Tefra"
            ));
        }
        Ok(frames)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact(bytes).map_err(|error| Error::io(&self.path, error))
    }

    /// An error about the frame at an offset.
    pub fn invalid(&self, offset: u64, cause: impl std::fmt::Display) -> Error {
        Error::invalid_file(&self.path, format_args!("the frame at offset {offset} is invalid: {cause}"))
    }

    fn damaged(&self, part: &str) -> Error {
        let cause =
            format!("it is damaged: the {part} of the frame at offset {} does not match its checksum", self.offset);
        Error::invalid_file(&self.path, cause)
    }

    /// Makes the frame at this offset the next.
    pub fn seek(&mut self, offset: u64) -> Result<()> {
        self.position = offset;
        self.file.seek(io::SeekFrom::Start(offset)).map(drop).map_err(|error| Error::io(&self.path, error))
    }

    /// The next frame; `None` if no whole one is left.
    pub fn next(&mut self, tensors: Tensors) -> Result<Option<Frame>> {
        loop {
            let Some(room) = self.length.checked_sub(self.position + HEADER_BYTES as u64) else { return Ok(None) };
            let mut header = [0; HEADER_BYTES];
            self.fill(&mut header)?;
            self.offset = self.position;
            if !has_valid_checksum(&header) {
                return Err(self.damaged("header"));
            }
            let (kind, length) = (u32::from_le_bytes(field(&header, 0)), u64::from_le_bytes(field(&header, 4)));
            if length > room {
                return self.seek(self.position).map(|()| None);
            }
            self.position += HEADER_BYTES as u64 + length;
            if kind == TENSOR && tensors == Tensors::Skip {
                self.file.seek_relative(length as i64).map_err(|error| Error::io(&self.path, error))?;
                continue;
            }
            let mut payload = zeroed(length as usize)?;
            self.fill(&mut payload)?;
            if crc32fast::hash(&payload) != u32::from_le_bytes(field(&header, 12)) {
                return Err(self.damaged("payload"));
            }
            if kind & SKIPPABLE == 0 || Frame::is_known(kind) {
                return Frame::decode(kind, payload).map(Some).map_err(|cause| self.invalid(self.offset, cause));
            }
        }
    }
}

/// Zeroed bytes, or an error where `vec!` would abort.
pub fn zeroed(bytes: usize) -> Result<Vec<u8>> {
    let message = || format!("out of memory on the host: a trace needs {bytes} bytes at once");
    bytemuck::try_zeroed_vec(bytes).map_err(|()| Error::new(ErrorKind::OutOfMemory, message()))
}
