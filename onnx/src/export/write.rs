//! Writes a graph with its weights: first into a temporary folder, where it is checked, and then to its place.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use prost::Message;
use tefra::{Error, Result};
use tempfile::TempDir;

use super::merge::Merged;
use crate::array::data_type;
use crate::proto::{MAX_FILE_BYTES, ModelProto, OperatorSetIdProto, StringStringEntryProto, TensorProto};

/// With more bytes of weights than this, the rest might not fit beside them in one file.
const MAX_INLINE_BYTES: usize = MAX_FILE_BYTES as usize - (128 << 20);

/// Each external tensor starts at a page, so that a runtime can map it.
const PAGE_BYTES: usize = 4096;

/// An opset, the version of the format that goes with it, and the operators that need it. The oldest that will do is taken.
const OPSETS: [(i64, i64, &[&str]); 3] =
    [(23, 11, &["Attention", "RMSNormalization"]), (21, 10, &["GroupNormalization"]), (20, 9, &[])];

pub struct Staged {
    folder: TempDir,
    /// The model's own comes last.
    destinations: Vec<PathBuf>,
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(path, format_args!("cannot be written: {cause}"))
}

pub fn stage(Merged { mut graph, weights }: Merged, path: &Path) -> Result<Staged> {
    let name = path.file_name().ok_or_else(|| Error::io(path, "is no name for a file"))?;
    let folder = tempfile::tempdir_in(path.with_file_name(".")).map_err(unwritable(path))?;
    let (mut staged, data_name) =
        (Staged { folder, destinations: vec![path.into()] }, format!("{}.data", name.display()));
    let mut data = None;
    if weights.iter().map(|(_, tensor)| tensor.numel() * tensor.dtype().size()).sum::<usize>() > MAX_INLINE_BYTES {
        staged.destinations.insert(0, path.with_file_name(&data_name));
        data = Some((File::create(staged.folder.path().join(&data_name)).map_err(unwritable(path))?, 0));
    }
    for (name, tensor) in weights {
        let (dims, mut bytes) = (tensor.shape().iter().map(|&size| size as i64).collect(), tensor.to_bytes()?);
        let mut proto = TensorProto { name, dims, data_type: data_type(tensor.dtype()), ..TensorProto::default() };
        match data.as_mut().filter(|_| bytes.len() >= PAGE_BYTES) {
            Some((file, offset)) => {
                let entries = [
                    ("location", data_name.clone()),
                    ("offset", offset.to_string()),
                    ("length", bytes.len().to_string()),
                ];
                proto.external_data =
                    entries.map(|(key, value)| StringStringEntryProto { key: key.into(), value }).into();
                proto.is_external = true;
                bytes.resize(bytes.len().next_multiple_of(PAGE_BYTES), 0);
                file.write_all(&bytes).map_err(unwritable(path))?;
                *offset += bytes.len();
            }
            None => proto.raw_data = Some(bytes.into()),
        }
        graph.initializer.push(proto);
    }
    let is_needed = |operators: &[&str]| {
        operators.is_empty() || graph.node.iter().any(|node| operators.contains(&&node.op_type[..]))
    };
    let (version, ir_version, _) =
        OPSETS.into_iter().find(|opset| is_needed(opset.2)).expect("the last needs no operator");
    let model = ModelProto {
        ir_version,
        producer_name: "tefra".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: Some(graph),
        opset_import: vec![OperatorSetIdProto { domain: String::new(), version }],
        functions: Vec::new(),
    };
    fs::write(staged.model(), model.encode_to_vec()).map_err(unwritable(path))?;
    Ok(staged)
}

impl Staged {
    fn source(&self, destination: &Path) -> PathBuf {
        self.folder.path().join(destination.file_name().expect("it was checked"))
    }

    pub fn model(&self) -> PathBuf {
        self.source(self.destinations.last().expect("there is the model"))
    }

    pub fn publish(self) -> Result<()> {
        self.destinations.iter().try_for_each(|path| {
            let copy = |to: &mut dyn Write| io::copy(&mut File::open(self.source(path))?, to).map(drop);
            tefra_files::write_output(path, copy).map_err(unwritable(path))
        })
    }
}
