//! NumPy's `.npy` files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use half::f16;
use npyz::{AutoSerialize, Endianness, NpyHeader, Order, TypeChar, TypeStr, WriteOptions, WriterBuilder};
use tefra_graph::{DType, Shape, element_count};

use crate::args::MAX_RANK;
use crate::{Device, Element, Error, ErrorKind, Result, Tensor};

/// NumPy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;

/// A file's contents, checked.
#[derive(Debug)]
pub struct NpyArray {
    element: TypeStr,
    /// The sizes in the order of the data, which under Fortran's is the reverse of the array's.
    stored_shape: Shape,
    order: Order,
    /// Little-endian.
    data: Vec<u8>,
}

/// Refuses a header that would make the parser allocate what the file does not hold, recurse deeply, or overflow.
fn check_header(file: &[u8]) -> Result<(), &'static str> {
    let (length, rest) = match file.strip_prefix(b"\x93NUMPY").ok_or("it is not an .npy file")? {
        [1, _, a, b, rest @ ..] => (u16::from_le_bytes([*a, *b]).into(), rest),
        [_, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest),
        _ => return Err("its header is cut short"),
    };
    let text =
        rest.get(..length).filter(|_| length <= MAX_HEADER_BYTES).ok_or("its header is cut short, or too long")?;
    if text.iter().filter(|byte| b"([{".contains(byte)).count() > 2 {
        return Err("it holds records, not plain numbers");
    }
    let number = |digits: &[u8]| str::from_utf8(digits).ok()?.parse::<usize>().ok();
    let numbers = text.split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty()).map(number);
    let sizes: Option<Vec<_>> = numbers.collect();
    sizes.and_then(|sizes| element_count(&sizes)).map(drop).ok_or("its shape is too large")
}

/// The bytes of some `f64` as those of the nearest `f32`.
pub fn narrow_f64(bytes: &[u8]) -> Vec<u8> {
    bytes.as_chunks().0.iter().flat_map(|&wide| (f64::from_le_bytes(wide) as f32).to_le_bytes()).collect()
}

impl NpyArray {
    /// Parses a whole file.
    pub fn from_bytes(file: Vec<u8>) -> Result<Self, String> {
        Self::parse(file, |bytes, _| Ok(bytes.len() as u64))
    }

    /// Its dtype, in which `f64` has become `f32`, and its shape.
    pub fn spec(&self) -> Result<(DType, Vec<usize>), String> {
        let dtype = self.dtype().or(self.holds(TypeChar::Float, 8).then_some(DType::F32));
        let mut shape = self.stored_shape.to_vec();
        if self.order == Order::Fortran {
            shape.reverse();
        }
        Ok((dtype.ok_or_else(|| format!("its elements are {}, which cannot be read", self.element))?, shape))
    }

    /// As a tensor of that dtype.
    #[track_caller]
    pub fn narrowed(&self, device: &Device) -> Result<Tensor, String> {
        let narrowed = self.dtype().is_none().then(|| narrow_f64(&self.data));
        Ok(self.upload(self.spec()?.0, narrowed.as_ref().unwrap_or(&self.data), device))
    }

    /// `file` is the start of a file, with at least its header. `read_rest` adds to it, given the size that it should have, and
    /// returns the size that it has.
    fn parse(mut file: Vec<u8>, read_rest: impl FnOnce(&mut Vec<u8>, u64) -> io::Result<u64>) -> Result<Self, String> {
        check_header(&file)?;
        let mut rest = &file[..];
        let header = NpyHeader::from_reader(&mut rest).map_err(|error| format!("its header is damaged: {error}"))?;
        let npyz::DType::Plain(element) = header.dtype() else {
            return Err("it holds records, not plain numbers".into());
        };
        let mut stored_shape: Shape = header.shape().iter().map(|&size| size as usize).collect();
        let size = element.num_bytes().filter(|size| (1..=8).contains(size) && !element.uses_pickled_array());
        let size = size.ok_or_else(|| format!("its elements are {element}, not plain numbers"))?;
        let count = element_count(&stored_shape).filter(|_| stored_shape.len() <= MAX_RANK);
        let needed = size * count.ok_or_else(|| format!("its shape {stored_shape:?} is too large"))?;
        let start = file.len() - rest.len();
        let held = read_rest(&mut file, (start + needed) as u64)
            .map_err(|error| error.to_string())?
            .saturating_sub(start as u64);
        if held != needed as u64 {
            return Err(format!("{element} of shape {stored_shape:?} takes {needed} bytes, but it holds {held}"));
        }
        file.drain(..start);
        if element.endianness() == Endianness::Big {
            file.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        if header.order() == Order::Fortran {
            stored_shape.reverse();
        }
        Ok(Self { element, stored_shape, order: header.order(), data: file })
    }

    /// The dtype that is stored, if there is such a one.
    fn dtype(&self) -> Option<DType> {
        let type_char = |dtype: DType| match dtype {
            DType::Bool => TypeChar::Bool,
            _ if dtype.is_float() => TypeChar::Float,
            _ if dtype.is_unsigned() => TypeChar::Uint,
            _ => TypeChar::Int,
        };
        DType::ALL.iter().copied().find(|&dtype| dtype != DType::BF16 && self.holds(type_char(dtype), dtype.size()))
    }

    fn holds(&self, type_char: TypeChar, size: usize) -> bool {
        (self.element.type_char(), self.element.size_field()) == (type_char, size as u64)
    }

    #[track_caller]
    fn upload(&self, dtype: DType, data: &[u8], device: &Device) -> Tensor {
        let stored = Tensor::from_bytes(data, dtype, &self.stored_shape[..], device);
        match self.order {
            Order::C => stored,
            Order::Fortran => stored.permuted(&(0..stored.rank()).rev().collect::<Shape>()),
        }
    }

    fn read(path: &Path) -> Result<Self> {
        let (file, mut start) = (File::open(path).map_err(|error| Error::io(path, error))?, Vec::new());
        (&file).take(12 + MAX_HEADER_BYTES as u64).read_to_end(&mut start).map_err(|error| Error::io(path, error))?;
        let read_rest = |bytes: &mut Vec<u8>, size: u64| match file.metadata()? {
            found if found.is_file() && found.len() != size => Ok(found.len()),
            _ => (&file)
                .take((size + 1).saturating_sub(bytes.len() as u64))
                .read_to_end(bytes)
                .map(|_| bytes.len() as u64),
        };
        Self::parse(start, read_rest).map_err(|cause| Error::invalid_file(path, cause))
    }
}

impl Tensor {
    /// Reads a NumPy `.npy` file, in either byte order and either axis order. Its elements must be of one of the dtypes;
    /// for others, such as NumPy's default `float64`, use [`Tensor::load_npy_with`].
    #[track_caller]
    pub fn load_npy(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let array = NpyArray::read(path.as_ref())?;
        let Some(dtype) = array.dtype() else {
            let cause = format!("its elements are {}, which is no dtype; load_npy_with converts them", array.element);
            return Err(Error::invalid_file(path, cause));
        };
        Ok(array.upload(dtype, &array.data, device))
    }

    /// As [`Tensor::load_npy`], converted to a dtype. It also reads `float64` (through `f32`).
    #[track_caller]
    pub fn load_npy_with(path: impl AsRef<Path>, dtype: DType, device: &Device) -> Result<Self> {
        let array = NpyArray::read(path.as_ref())?;
        Ok(array.narrowed(device).map_err(|cause| Error::invalid_file(path, cause))?.to_dtype(dtype))
    }

    /// Writes a NumPy `.npy` file. One that is already there stays whole until the new one is complete. The format has no
    /// `bf16`, so that is an error.
    #[track_caller]
    pub fn save_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        match self.dtype() {
            DType::Bool => self.save_as::<bool>(path),
            DType::U8 => self.save_as::<u8>(path),
            DType::I8 => self.save_as::<i8>(path),
            DType::I32 => self.save_as::<i32>(path),
            DType::I64 => self.save_as::<i64>(path),
            DType::I16 => self.save_as::<i16>(path),
            DType::U16 => self.save_as::<u16>(path),
            DType::U32 => self.save_as::<u32>(path),
            DType::U64 => self.save_as::<u64>(path),
            DType::F16 => self.save_as::<f16>(path),
            DType::F32 => self.save_as::<f32>(path),
            other => {
                let message = format!("{}: .npy has no {other}; call to_dtype(DType::F32) first", path.display());
                Err(Error::new(ErrorKind::Unsupported, message))
            }
        }
    }

    #[track_caller]
    fn save_as<T: Element + AutoSerialize>(&self, path: &Path) -> Result<()> {
        let (elements, shape) = (self.to_vec::<T>()?, self.shape().iter().map(|&size| size as u64).collect::<Vec<_>>());
        let write = |to: &mut dyn io::Write| {
            let mut writer = WriteOptions::new().default_dtype().shape(&shape).writer(to).begin_nd()?;
            writer.extend(elements)?;
            writer.finish()
        };
        tefra_files::write_output(path, write).map_err(|error| Error::io(path, error))
    }
}
