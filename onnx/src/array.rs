//! Tensors as a file stores them: their dtypes, and their bytes within the file or beside it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use prost::Message;
use prost::bytes::Bytes;
use tefra::{DType, Device, Error, Result, Tensor};
use tefra_tensor::internal::{MAX_RANK, narrow_f64};

use crate::error::{invalid, unsupported, within};
use crate::proto::{MAX_FILE_BYTES, TensorProto};

const DOUBLE: i32 = 11;

/// The format's `DataType`, from 1 on.
const DATA_TYPES: [(&str, Option<DType>); 23] = [
    ("FLOAT", Some(DType::F32)),
    ("UINT8", Some(DType::U8)),
    ("INT8", Some(DType::I8)),
    ("UINT16", Some(DType::U16)),
    ("INT16", Some(DType::I16)),
    ("INT32", Some(DType::I32)),
    ("INT64", Some(DType::I64)),
    ("STRING", None),
    ("BOOL", Some(DType::Bool)),
    ("FLOAT16", Some(DType::F16)),
    ("DOUBLE", None),
    ("UINT32", Some(DType::U32)),
    ("UINT64", Some(DType::U64)),
    ("COMPLEX64", None),
    ("COMPLEX128", None),
    ("BFLOAT16", Some(DType::BF16)),
    ("FLOAT8E4M3FN", None),
    ("FLOAT8E4M3FNUZ", None),
    ("FLOAT8E5M2", None),
    ("FLOAT8E5M2FNUZ", None),
    ("UINT4", None),
    ("INT4", None),
    ("FLOAT4E2M1", None),
];

/// The dtype of a `DataType`, or else its name.
pub fn dtype_or_name(code: i64) -> Result<DType, String> {
    match usize::try_from(code).ok().and_then(|code| DATA_TYPES.get(code.checked_sub(1)?)) {
        Some(&(name, dtype)) => dtype.ok_or_else(|| format!("the data type {name}")),
        None => Err(format!("the data type number {code}")),
    }
}

pub fn dtype_of(code: i64) -> Result<DType> {
    dtype_or_name(code).map_err(unsupported)
}

pub fn data_type(dtype: DType) -> i32 {
    DATA_TYPES.iter().position(|row| row.1 == Some(dtype)).expect("ONNX has each of Tefra's dtypes") as i32 + 1
}

/// A stored tensor, whose size has been checked against what backs it.
#[derive(Clone, Debug)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Whether it is stored as `DOUBLE`, and narrowed as it is read.
    is_wide: bool,
    storage: Storage,
}

#[derive(Clone, Debug)]
enum Storage {
    Inline(Bytes),
    External { file: PathBuf, offset: u64, length: usize },
}

impl Array {
    pub fn new(dtype: DType, shape: Vec<usize>, bytes: Vec<u8>) -> Self {
        Self { dtype, shape, is_wide: false, storage: Storage::Inline(bytes.into()) }
    }

    /// The inner error is the name of a data type that Tefra lacks.
    pub fn decode(proto: &TensorProto, files: &mut DataFiles) -> Result<Result<Self, String>> {
        let is_wide = proto.data_type == DOUBLE;
        let dtype = match dtype_or_name(proto.data_type.into()) {
            _ if is_wide => DType::F32,
            Ok(dtype) => dtype,
            Err(name) => return Ok(Err(name)),
        };
        let TensorProto { name, dims, .. } = proto;
        ensure!(dims.len() <= MAX_RANK, "the tensor {name:?} has {} axes, and the limit is {MAX_RANK}", dims.len());
        let shape: Option<Vec<usize>> = dims.iter().map(|&size| size.try_into().ok()).collect();
        let Some((count, shape)) = shape.and_then(|shape| Some((tefra_graph::element_count(&shape)?, shape))) else {
            return Err(invalid(format_args!("the tensor {name:?} has the shape {dims:?}")));
        };
        let needed = count.saturating_mul(if is_wide { 8 } else { dtype.size() });
        let storage = if proto.is_external {
            files.locate(proto, needed).map_err(|error| within(format_args!("the tensor {name:?}"), error))?
        } else {
            let bytes = proto.raw_data.clone().unwrap_or_else(|| typed_bytes(proto, dtype).into());
            ensure!(
                bytes.len() == needed,
                "the tensor {name:?} of shape {dims:?} takes {needed} bytes, but has {}",
                bytes.len()
            );
            Storage::Inline(bytes)
        };
        Ok(Ok(Self { dtype, shape, is_wide, storage }))
    }

    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements, little-endian.
    pub fn bytes(&self) -> Result<Bytes> {
        let stored = match &self.storage {
            Storage::Inline(bytes) => bytes.clone(),
            Storage::External { file, offset, length } => {
                let mut bytes = vec![0; *length];
                let read =
                    |mut file: File| file.seek(SeekFrom::Start(*offset)).and_then(|_| file.read_exact(&mut bytes));
                File::open(file).and_then(read).map_err(|cause| Error::io(file, cause))?;
                bytes.into()
            }
        };
        Ok(if self.is_wide { narrow_f64(&stored).into() } else { stored })
    }

    /// A copy in memory, whose bytes cost nothing to ask for again.
    pub fn loaded(&self) -> Result<Self> {
        Ok(Self { is_wide: false, storage: Storage::Inline(self.bytes()?), ..self.clone() })
    }

    #[track_caller]
    pub fn upload(&self, device: &Device) -> Result<Tensor> {
        Tensor::from_bytes(&self.bytes()?, self.dtype, &self.shape, device).into_result()
    }
}

/// The elements of a tensor that has them in a list of numbers.
fn typed_bytes(proto: &TensorProto, dtype: DType) -> Vec<u8> {
    let low_bytes = |bits: u64| bits.to_le_bytes().into_iter().take(dtype.size());
    match dtype {
        _ if proto.data_type == DOUBLE => proto.double_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
        DType::F32 => proto.float_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
        DType::I64 => proto.int64_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
        DType::U32 | DType::U64 => proto.uint64_data.iter().copied().flat_map(low_bytes).collect(),
        _ => proto.int32_data.iter().map(|&x| x as u64).flat_map(low_bytes).collect(),
    }
}

/// The files of external data beside a model.
pub struct DataFiles {
    model: PathBuf,
    /// The bytes of each that no tensor has claimed. Tensors may not together be larger than their file.
    unclaimed: HashMap<PathBuf, u64>,
}

impl DataFiles {
    pub fn beside(model: &Path) -> Self {
        Self { model: model.into(), unclaimed: HashMap::new() }
    }

    fn locate(&mut self, proto: &TensorProto, length: usize) -> Result<Storage> {
        let entry = |key| proto.external_data.iter().find(|entry| entry.key == key).map(|entry| &entry.value[..]);
        let number = |key| {
            let parse = |text: &str| text.parse::<u64>().map_err(|_| invalid(format_args!("its {key} is {text:?}")));
            entry(key).map(parse).transpose()
        };
        let (file, offset) = (self.resolve(entry("location").unwrap_or_default())?, number("offset")?.unwrap_or(0));
        let stated = number("length")?.unwrap_or(length as u64);
        ensure!(stated == length as u64, "its shape takes {length} bytes, but its length is {stated}");
        let size = file.metadata().map_err(|cause| Error::io(&file, cause))?.len();
        let (name, end) = (file.display(), offset.saturating_add(stated));
        ensure!(end <= size, "it ends at byte {end} of {name}, which has only {size}");
        let unclaimed = self.unclaimed.entry(file.clone()).or_insert(size);
        ensure!(stated <= *unclaimed, "with the tensors before it, it takes more than the {size} bytes of {name}");
        *unclaimed -= stated;
        Ok(Storage::External { file, offset, length })
    }

    /// A link may lead to the folder that the model's own link does, as in the hub's cache, and to no other.
    fn resolve(&self, location: &str) -> Result<PathBuf> {
        let is_below =
            Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_below && !location.is_empty(), "its data is at {location:?}, which is outside the model's folder");
        let canonical = |path: &Path| path.canonicalize().map_err(|cause| Error::io(path, cause));
        let folder = canonical(&self.model.with_file_name("."))?;
        let (file, model) = (canonical(&folder.join(location))?, canonical(&self.model)?);
        let is_inside = file.starts_with(folder) || file.parent() == model.parent();
        ensure!(is_inside && file.is_file(), "its data is at {location:?}, which is no file in the model's folder");
        Ok(file)
    }
}

/// The bytes of a file of Protocol Buffers.
pub fn read_message(path: &Path) -> Result<Bytes> {
    let mut bytes = Vec::new();
    let read = |file: File| match file.metadata()?.len() {
        size if size > MAX_FILE_BYTES => Ok(size),
        _ => file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map(|size| size as u64),
    };
    if File::open(path).and_then(read).map_err(|cause| Error::io(path, cause))? > MAX_FILE_BYTES {
        return Err(Error::invalid_file(path, "it is over the 2 GiB that an ONNX file can have"));
    }
    Ok(bytes.into())
}

/// Reads a file that holds one `TensorProto`, such as the `input_0.pb` of a model's test data.
#[track_caller]
pub fn read_tensor(path: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
    let path = path.as_ref();
    let proto = TensorProto::decode(read_message(path)?).map_err(|cause| Error::invalid_file(path, cause))?;
    let array = Array::decode(&proto, &mut DataFiles::beside(path)).and_then(|array| array.map_err(unsupported));
    array.map_err(|error| within(path.display(), error))?.upload(device)
}
