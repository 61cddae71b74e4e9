//! Files of tensors, read one tensor at a time. Safetensors files are written too.
//!
//! The header is written here because the `safetensors` crate orders metadata by a hash map, so that its files differ
//! from run to run.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::{Value, json};
use tefra_files::Replacement;
use tefra_tensor::internal::{MAX_RANK, SiteGuard, narrow_f64};
use tefra_tensor::{DType, Device, Error, Result, Tensor};

use super::archive::{self, Member};
use super::cell::TensorSpec;
use super::state::{StateDict, naming};

const VERSION_KEY: &str = "tefra.version";
const VERSION: &str = "1";
const CHECKSUM_KEY: &str = "tefra.crc32";
/// The format keeps this name in the header for the metadata.
const METADATA_NAME: &str = "__metadata__";
/// The format's own bound.
const LARGEST_HEADER: u64 = 100_000_000;

/// An open file of tensors: safetensors, what `torch.save` writes, or NumPy's `.npz`, which is told by its contents. Its tensors
/// are read one at a time, so that each can be converted or quantized before the next takes memory.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    file: File,
    entries: BTreeMap<String, Entry>,
    metadata: BTreeMap<String, String>,
    stated_checksum: Option<String>,
}

#[derive(Debug)]
struct Entry {
    dtype: DType,
    shape: Vec<usize>,
    storage: Storage,
}

#[derive(Debug)]
enum Storage {
    Safetensors(Span),
    Archive(Member),
}

#[derive(Debug)]
struct Span {
    bytes: Range<u64>,
    /// Whether it is stored as `f64`, and narrowed as it is read.
    is_wide: bool,
    /// Once it has been read.
    crc: Option<u32>,
}

impl Span {
    fn read(&mut self, file: &mut File) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (self.bytes.end - self.bytes.start) as usize];
        file.seek(SeekFrom::Start(self.bytes.start)).and_then(|_| file.read_exact(&mut bytes))?;
        self.crc = Some(crc32fast::hash(&bytes));
        Ok(if self.is_wide { narrow_f64(&bytes) } else { bytes })
    }
}

fn unreadable(path: &Path, name: &str, cause: impl std::fmt::Display) -> Error {
    Error::io(path, format_args!("the tensor {name:?} cannot be read: {cause}"))
}

impl TensorFile {
    /// Reads the header.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut file = File::open(path).map_err(|cause| Error::io(path, cause))?;
        let mut start = Vec::new();
        (&file).take(9).read_to_end(&mut start).and_then(|_| file.rewind()).map_err(|cause| Error::io(path, cause))?;
        let is_archive = archive::is_archive(&start) && start.get(8) != Some(&b'{');
        let opened = if is_archive { Self::open_archive(path, file) } else { Self::open_safetensors(path, file) }?;
        let is_too_large = |shape: &[usize]| shape.len() > MAX_RANK || tefra_graph::element_count(shape).is_none();
        if let Some((name, _, shape)) = opened.listing().find(|(.., shape)| is_too_large(shape)) {
            return Err(Error::invalid_file(
                path,
                format_args!("the tensor {name:?} has the shape {shape:?}, which is too large"),
            ));
        }
        Ok(opened)
    }

    fn open_archive(path: &Path, file: File) -> Result<Self> {
        let entry = |(name, member): (String, Member)| {
            let (dtype, shape) = member.spec().map_err(|cause| format!("the tensor {name:?}: {cause}"))?;
            Ok((name, Entry { dtype, shape, storage: Storage::Archive(member) }))
        };
        let entries = archive::members(path, &file).and_then(|members| members.into_iter().map(entry).collect());
        let entries = entries.map_err(|cause| Error::invalid_file(path, cause))?;
        Ok(Self { path: path.into(), file, entries, metadata: BTreeMap::new(), stated_checksum: None })
    }

    fn open_safetensors(path: &Path, mut file: File) -> Result<Self> {
        let header = read_header(path, &mut file)?;
        let start = file.stream_position().map_err(|cause| Error::io(path, cause))?;
        let mut metadata: BTreeMap<_, _> = header.metadata().clone().into_iter().flatten().collect();
        if let Some(version) = metadata.remove(VERSION_KEY).filter(|version| version != VERSION) {
            let message = format!("its format version is {version:?}, and this Tefra reads {VERSION}; use a newer one");
            return Err(Error::invalid_file(path, message));
        }
        let mut entries = BTreeMap::new();
        for (name, entry) in BTreeMap::from_iter(header.tensors()) {
            let refused = |cause: String| Error::invalid_file(path, format_args!("the tensor {name:?} {cause}"));
            let is_wide = entry.dtype == Dtype::F64;
            // The format's names for Tefra's dtypes are Tefra's own, in capitals.
            let stored = format!("{:?}", if is_wide { Dtype::F32 } else { entry.dtype }).to_lowercase();
            let Some(&dtype) = DType::ALL.iter().find(|dtype| dtype.name() == stored) else {
                return Err(refused(format!("is {:?}, which Tefra does not have; convert it first", entry.dtype)));
            };
            let bytes = start + entry.data_offsets.0 as u64..start + entry.data_offsets.1 as u64;
            entries.insert(
                name,
                Entry {
                    dtype,
                    shape: entry.shape.clone(),
                    storage: Storage::Safetensors(Span { bytes, is_wide, crc: None }),
                },
            );
        }
        Ok(Self { path: path.into(), file, entries, stated_checksum: metadata.remove(CHECKSUM_KEY), metadata })
    }

    /// Each tensor's name, dtype and shape, in the order of the names.
    pub fn listing(&self) -> impl Iterator<Item = (&str, DType, &[usize])> {
        self.entries.iter().map(|(name, entry)| (&name[..], entry.dtype, &entry.shape[..]))
    }

    /// Reads a tensor onto a device, if the file has one of that name.
    #[track_caller]
    pub fn read(&mut self, name: &str, device: &Device) -> Result<Option<Tensor>> {
        let _site = SiteGuard::here();
        let Some(Entry { dtype, shape, storage }) = self.entries.get_mut(name) else { return Ok(None) };
        let tensor = match storage {
            Storage::Safetensors(span) => {
                let bytes = span.read(&mut self.file).map_err(|cause| unreadable(&self.path, name, cause))?;
                Tensor::from_bytes(&bytes, *dtype, &*shape, device)
            }
            Storage::Archive(member) => member.read(device).map_err(|cause| unreadable(&self.path, name, cause))?,
        };
        TensorSpec::of(&tensor).convert(&tensor).map(Some).map_err(|error| naming(&self.path, &error))
    }

    /// The note under a key.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// Closes the file. If it has a checksum, this fails unless its tensors, read or not, still give that.
    pub fn finish(mut self) -> Result<()> {
        let Some(stated) = self.stated_checksum.take() else { return Ok(()) };
        let mut sum = 0_u32;
        for (name, entry) in &mut self.entries {
            let Storage::Safetensors(span) = &mut entry.storage else { continue };
            if span.crc.is_none() {
                span.read(&mut self.file).map_err(|cause| unreadable(&self.path, name, cause))?;
            }
            sum = span.crc.into_iter().fold(sum, u32::wrapping_add);
        }
        let found = Checksum(sum).text();
        let message = format!(
            "it is damaged: the checksum of its tensors is {found}, but it was written with {stated:?}; \
             a tool that changes tensors on purpose must drop `{CHECKSUM_KEY}` from the metadata"
        );
        if found == stated { Ok(()) } else { Err(Error::invalid_file(&self.path, message)) }
    }
}

impl StateDict {
    /// Reads a safetensors, `.pt`, `.pth`, `.bin` or `.npz` file onto a device, as [`TensorFile`] does. The file is closed before this returns.
    #[track_caller]
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        Self::load_with(path, device, |_, tensor| Ok(tensor))
    }

    /// As [`StateDict::load`], for tensors that would not all fit in memory. `map` gets each as it is read, and what it gives
    /// is kept in its place.
    #[track_caller]
    pub fn load_with(
        path: impl AsRef<Path>,
        device: &Device,
        mut map: impl FnMut(&str, Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let (_site, mut file, mut tensors) = (SiteGuard::here(), TensorFile::open(path)?, BTreeMap::new());
        for name in Vec::from_iter(file.entries.keys().cloned()) {
            let tensor = file.read(&name, device)?.map(|tensor| map(&name, tensor)).transpose()?;
            tensors.extend(tensor.map(|tensor| (name, tensor)));
        }
        let metadata = std::mem::take(&mut file.metadata);
        file.finish().map(|()| Self { tensors, metadata })
    }

    /// Writes a safetensors file. An older file stays whole until the new one is, and the same content gives the same
    /// bytes.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, |_| None)
    }

    /// As [`StateDict::save`], for tensors that would not all fit in memory. `make` is asked for each name as its turn comes,
    /// and what it gives is written in the place of this one's tensor, which can be an expanded scalar.
    ///
    /// # Panics
    /// If the two differ in shape or dtype.
    #[track_caller]
    pub fn save_with(&self, path: impl AsRef<Path>, mut make: impl FnMut(&str) -> Option<Tensor>) -> Result<()> {
        let (_site, path) = (SiteGuard::here(), path.as_ref());
        if self.get(METADATA_NAME).is_some() {
            return Err(Error::invalid_file(path, format_args!("no tensor may be named `{METADATA_NAME}`")));
        }
        // The widest first, so that each is aligned for a reader that maps the file.
        let mut tensors: Vec<_> = self.iter().collect();
        tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));

        let failed = |cause: io::Error| Error::io(path, format_args!("cannot be written: {cause}"));
        let file = Replacement::of(path).map_err(failed)?;
        let mut checksum = Checksum::default();
        file.file().write_all(&header(&tensors, &self.metadata, &checksum)).map_err(failed)?;
        for &(name, listed) in &tensors {
            let tensor = make(name).unwrap_or_else(|| listed.clone());
            let fits = (tensor.shape(), tensor.dtype()) == (listed.shape(), listed.dtype());
            assert!(fits, "save_with: `{name}` is listed as {listed:?}, but was made as {tensor:?}");
            let bytes = tensor.to_bytes().map_err(|error| naming(path, &error))?;
            checksum.add(&bytes);
            file.file().write_all(&bytes).map_err(failed)?;
        }
        file.file().rewind().map_err(failed)?;
        file.file().write_all(&header(&tensors, &self.metadata, &checksum)).map_err(failed)?;
        file.finish().map_err(failed)
    }
}

/// The sum of the tensors' CRC-32s. Another tool may reorder or rename them without breaking it.
#[derive(Default)]
struct Checksum(u32);

impl Checksum {
    fn add(&mut self, bytes: &[u8]) {
        self.0 = self.0.wrapping_add(crc32fast::hash(bytes));
    }

    fn text(&self) -> String {
        format!("{:08x}", self.0)
    }
}

/// The length and the header, padded to a multiple of eight bytes. Its size does not depend on the checksum.
fn header(tensors: &[(&str, &Tensor)], notes: &BTreeMap<String, String>, checksum: &Checksum) -> Vec<u8> {
    let mut metadata = notes.clone();
    // `transformers` refuses a file that does not say whose layouts it follows.
    metadata.entry("format".into()).or_insert_with(|| "pt".into());
    metadata.extend([(VERSION_KEY.into(), VERSION.into()), (CHECKSUM_KEY.into(), checksum.text())]);
    let mut entries = BTreeMap::<&str, Value>::from([(METADATA_NAME, json!(metadata))]);
    let mut start = 0;
    for (name, tensor) in tensors {
        let end = start + tensor.numel() * tensor.dtype().size();
        let dtype = tensor.dtype().name().to_uppercase();
        entries.insert(name, json!({ "data_offsets": [start, end], "dtype": dtype, "shape": tensor.shape() }));
        start = end;
    }
    let mut text = serde_json::to_vec(&entries).expect("the keys are strings");
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

fn read_header(path: &Path, file: &mut File) -> Result<Metadata> {
    let failed = |cause: io::Error| Error::io(path, cause);
    let damaged = |cause: String| Error::invalid_file(path, format_args!("not a whole safetensors file: {cause}"));
    let size = file.metadata().map_err(failed)?.len();
    let mut length = [0; 8];
    if size < 8 {
        return Err(damaged(format!("it has only {size} bytes")));
    }
    file.read_exact(&mut length).map_err(failed)?;
    let header_size = u64::from_le_bytes(length);
    if header_size > LARGEST_HEADER.min(size - 8) {
        return Err(damaged(match &length {
            b"version " => "it is a Git LFS pointer; fetch the file that it points to".into(),
            _ => format!("its header claims {header_size} bytes, and the file has {size}"),
        }));
    }
    let mut text = vec![0; header_size as usize];
    file.read_exact(&mut text).map_err(failed)?;
    let header: Metadata = serde_json::from_slice(&text).map_err(|cause| damaged(format!("in its header, {cause}")))?;
    let (promised, present) = (header.data_len() as u64, size - 8 - header_size);
    if promised != present {
        return Err(damaged(format!("its header lists {promised} bytes of tensors, but {present} follow")));
    }
    Ok(header)
}
