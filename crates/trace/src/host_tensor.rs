//! A tensor's elements on the host.

use half::{bf16, f16};
use tefra_graph::{DType, Site};
use tefra_runtime::{Device, Error, ErrorKind, Result, Value};
use xxhash_rust::xxh3::xxh3_64;

use crate::format::Digest;
use crate::format::framing::zeroed;

/// The number of elements in a digest.
const SAMPLE: usize = 4;
/// The most bytes of a broadcast view that are read. It takes no memory on its device, so no device's limit bounds the
/// copy.
const LARGEST_BROADCAST: u64 = 4 << 30;

/// Dense, row-major elements.
#[derive(Clone)]
pub struct HostTensor {
    pub dtype: DType,
    pub bytes: Vec<u8>,
}

impl HostTensor {
    /// Waits for a value, and copies it.
    pub fn read(value: &Value) -> Result<Self> {
        let (dense, held) = (value.dense_bytes(), value.held_bytes());
        if dense as u64 > LARGEST_BROADCAST.max(held as u64) {
            let message =
                format!("a result broadcasts {held} bytes to {dense}, and at most {LARGEST_BROADCAST} are read");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut bytes = zeroed(dense)?;
        value.peek(&mut bytes)?;
        Ok(Self { dtype: value.dtype(), bytes })
    }

    pub fn read_all(values: &[Value]) -> Result<Vec<Self>> {
        values.iter().map(Self::read).collect()
    }

    pub fn upload(&self, device: Device, site: Site) -> Result<Value> {
        Value::upload(device, self.dtype, &self.bytes, site)
    }

    pub fn upload_all(arrays: &[Self], device: Device, site: Site) -> Result<Vec<Value>> {
        arrays.iter().map(|array| array.upload(device, site)).collect()
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    #[inline]
    fn element<const N: usize>(&self, index: usize) -> [u8; N] {
        self.bytes.as_chunks().0[index]
    }

    #[inline]
    pub fn get(&self, index: usize) -> f64 {
        match self.dtype {
            DType::F32 => f32::from_le_bytes(self.element(index)).into(),
            DType::F16 => f16::from_le_bytes(self.element(index)).into(),
            DType::BF16 => bf16::from_le_bytes(self.element(index)).into(),
            DType::I64 => i64::from_le_bytes(self.element(index)) as f64,
            DType::I32 => i32::from_le_bytes(self.element(index)).into(),
            DType::U64 => u64::from_le_bytes(self.element(index)) as f64,
            DType::U32 => u32::from_le_bytes(self.element(index)).into(),
            DType::I16 => i16::from_le_bytes(self.element(index)).into(),
            DType::U16 => u16::from_le_bytes(self.element(index)).into(),
            DType::I8 => i8::from_le_bytes(self.element(index)).into(),
            _ => self.bytes[index].into(),
        }
    }

    pub fn numbers(&self) -> impl Iterator<Item = f64> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// A float tensor with a function applied to each element, and rounded again; any other as it is.
    pub fn map_floats(&self, function: impl FnMut(f64) -> f64) -> Self {
        let numbers = self.numbers().map(function);
        let bytes = match self.dtype {
            DType::F16 => numbers.flat_map(|number| f16::from_f64(number).to_le_bytes()).collect(),
            DType::BF16 => numbers.flat_map(|number| bf16::from_f64(number).to_le_bytes()).collect(),
            DType::F32 => numbers.flat_map(|number| (number as f32).to_le_bytes()).collect(),
            _ => self.bytes.clone(),
        };
        Self { dtype: self.dtype, bytes }
    }

    pub fn is_finite(&self) -> bool {
        !self.dtype.is_float() || self.numbers().all(f64::is_finite)
    }

    /// Whether an element has the same bits in both. All NaNs count as one: no device promises their payloads.
    pub fn same_at(&self, other: &Self, index: usize) -> bool {
        let range = index * self.dtype.size()..(index + 1) * self.dtype.size();
        self.bytes[range.clone()] == other.bytes[range] || (self.get(index).is_nan() && other.get(index).is_nan())
    }

    pub fn same_bits(&self, other: &Self) -> bool {
        self.bytes == other.bytes || (0..self.len()).all(|index| self.same_at(other, index))
    }

    pub fn digest(&self) -> Digest {
        let (mut squares, mut non_finite) = (0.0, 0);
        for number in self.numbers() {
            if number.is_finite() {
                squares += number * number;
            } else {
                non_finite += 1;
            }
        }
        let checksum = if non_finite == 0 {
            xxh3_64(&self.bytes)
        } else {
            let mut bytes = self.bytes.clone();
            let elements = bytes.chunks_exact_mut(self.dtype.size()).zip(self.numbers());
            elements.filter(|(_, number)| number.is_nan()).for_each(|(element, _)| element.fill(u8::MAX));
            xxh3_64(&bytes)
        };
        let taken = self.len().min(SAMPLE);
        let sample = (0..taken).map(|place| self.get(place * self.len() / taken)).collect();
        Digest { checksum, norm: squares.sqrt(), non_finite, sample }
    }
}

/// The distance between two elements: zero if both are the same special value, and infinite if only one is special.
pub fn distance(a: f64, b: f64) -> f64 {
    if a == b || (a.is_nan() && b.is_nan()) {
        0.0
    } else if a.is_finite() && b.is_finite() {
        (a - b).abs()
    } else {
        f64::INFINITY
    }
}

/// The Euclidean distance between two sequences.
pub fn euclidean(a: impl Iterator<Item = f64>, b: impl Iterator<Item = f64>) -> f64 {
    a.zip(b).map(|(a, b)| distance(a, b).powi(2)).sum::<f64>().sqrt()
}

/// An error relative to a size; zero where there is no error.
pub fn relative(error: f64, size: f64) -> f64 {
    match error {
        0.0 => 0.0,
        _ if error.is_finite() => error / size.abs(),
        _ => f64::INFINITY,
    }
}

impl Digest {
    /// An estimate of how far apart two tensors of `count` elements are, relative to the larger.
    pub fn difference(&self, other: &Self, count: usize) -> f64 {
        if self.non_finite != other.non_finite {
            return f64::INFINITY;
        }
        let sampled = euclidean(self.sample.iter().copied(), other.sample.iter().copied());
        let whole = sampled * (count as f64 / self.sample.len().max(1) as f64).sqrt();
        relative(whole.max(distance(self.norm, other.norm)), self.norm.max(other.norm))
    }
}
