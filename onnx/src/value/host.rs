//! Small arrays on the host, and the arithmetic that exporters do on sizes.

use tefra::{DType, Device, Result, Tensor, bf16, f16};

use crate::array::Array;

/// An element. Bools are integers, and a `u64` is its bits.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Number {
    Int(i64),
    Float(f64),
}

use Number::{Float, Int};

impl Number {
    pub fn int(self) -> i64 {
        match self {
            Int(value) => value,
            Float(value) => value as i64,
        }
    }

    pub fn float(self) -> f64 {
        match self {
            Int(value) => value as f64,
            Float(value) => value,
        }
    }

    /// As a device converts it.
    fn cast(self, dtype: DType) -> Option<Self> {
        Some(match (dtype, self) {
            (DType::Bool, _) => Int((self.float() != 0.0).into()),
            (DType::I64, _) => Int(self.int()),
            (DType::I32, Int(value)) => Int((value as i32).into()),
            (DType::I32, Float(value)) => Int((value as i32).into()),
            (DType::F32, _) => Float((self.float() as f32).into()),
            _ => return None,
        })
    }

    fn decode(dtype: DType, bytes: &[u8]) -> Self {
        let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match dtype {
            DType::F32 => Float(f32::from_bits(bits as u32).into()),
            DType::F16 => Float(f16::from_bits(bits as u16).into()),
            DType::BF16 => Float(bf16::from_bits(bits as u16).into()),
            _ => Int(dtype.encode_integer(bits as i64) as i64),
        }
    }

    fn encode(self, dtype: DType) -> impl Iterator<Item = u8> {
        let bits = match dtype {
            DType::F32 => (self.float() as f32).to_bits().into(),
            DType::F16 => f16::from_f64(self.float()).to_bits().into(),
            DType::BF16 => bf16::from_f64(self.float()).to_bits().into(),
            _ => self.int() as u64,
        };
        bits.to_le_bytes().into_iter().take(dtype.size())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// In row-major order.
    pub numbers: Vec<Number>,
}

impl Host {
    /// The most elements of a value that stays on the host.
    pub const MAX_ELEMENTS: usize = 64;

    /// The most that are read from a device to steer an operator.
    pub const MAX_READ: usize = 1 << 16;

    pub fn scalar(dtype: DType, number: Number) -> Self {
        Self { dtype, shape: Vec::new(), numbers: vec![number] }
    }

    pub fn ints(values: impl IntoIterator<Item = i64>) -> Self {
        let numbers = Vec::from_iter(values.into_iter().map(Int));
        Self { dtype: DType::I64, shape: vec![numbers.len()], numbers }
    }

    pub fn sizes(sizes: &[usize]) -> Self {
        Self::ints(sizes.iter().map(|&size| size as i64))
    }

    pub fn from_bytes(dtype: DType, shape: Vec<usize>, bytes: &[u8]) -> Self {
        Self { dtype, shape, numbers: bytes.chunks(dtype.size()).map(|bytes| Number::decode(dtype, bytes)).collect() }
    }

    /// `None` if it is too large.
    pub fn of(array: &Array) -> Result<Option<Self>> {
        let is_small = array.numel() <= Self::MAX_ELEMENTS;
        is_small.then(|| Ok(Self::from_bytes(array.dtype, array.shape.clone(), &array.bytes()?))).transpose()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.numbers.iter().flat_map(|number| number.encode(self.dtype)).collect()
    }

    /// One number everywhere takes no memory on the device, and no copy.
    pub fn upload(&self, device: &Device) -> Tensor {
        let bytes = self.to_bytes();
        let is_uniform = bytes.chunks(self.dtype.size()).all(|element| bytes.starts_with(element));
        match self.numbers.first().copied().filter(|_| is_uniform) {
            Some(Int(value)) if self.dtype == DType::Bool => Tensor::full(&self.shape, value != 0, device),
            Some(Int(value)) => Tensor::full(&self.shape, value, device).to_dtype(self.dtype),
            Some(Float(value)) => Tensor::full(&self.shape, value, device).to_dtype(self.dtype),
            None => Tensor::from_bytes(&bytes, self.dtype, &self.shape, device),
        }
    }

    pub fn strides(&self) -> Vec<isize> {
        (1..=self.shape.len()).map(|axis| self.shape[axis..].iter().product::<usize>() as isize).collect()
    }

    pub fn view(&self, shape: Vec<usize>, offset: isize, strides: &[isize]) -> Self {
        let element = |mut position: usize| {
            let mut offset = offset;
            for (size, stride) in shape.iter().zip(strides).rev() {
                offset += (position % size) as isize * stride;
                position /= size;
            }
            self.numbers[offset as usize]
        };
        Self { dtype: self.dtype, numbers: (0..shape.iter().product()).map(element).collect(), shape }
    }

    /// `None` if it does not broadcast, or the result is too large.
    pub fn broadcast(&self, shape: &[usize]) -> Option<Self> {
        let is_small = tefra_graph::element_count(shape)? <= Self::MAX_ELEMENTS;
        (is_small && tefra_graph::broadcasts_to(&self.shape, shape)).then(|| {
            let own =
                self.strides().into_iter().zip(&self.shape).map(|(stride, &size)| if size == 1 { 0 } else { stride });
            let strides = Vec::from_iter(std::iter::repeat_n(0, shape.len() - self.shape.len()).chain(own));
            self.view(shape.into(), 0, &strides)
        })
    }

    /// `None` for a dtype that sizes are not computed in.
    pub fn cast(&self, dtype: DType) -> Option<Self> {
        let numbers = self.numbers.iter().map(|number| number.cast(dtype)).collect::<Option<_>>()?;
        (self.dtype != DType::U64).then(|| Self { dtype, shape: self.shape.clone(), numbers })
    }

    /// The result of an element-wise operator, if it is one that is computed here. The device computes or refuses the rest.
    pub fn compute(op_type: &str, operands: &[&Self]) -> Option<Self> {
        let shape = operands.iter().try_fold(Default::default(), |shape: tefra_graph::Shape, operand| {
            tefra_graph::broadcast(&shape, &operand.shape)
        })?;
        let dtype = operands.last()?.dtype;
        let is_alike = operands[usize::from(op_type == "Where")..].iter().all(|operand| operand.dtype == dtype);
        if !is_alike || !matches!(dtype, DType::I64 | DType::I32 | DType::F32 | DType::Bool) {
            return None;
        }
        let is_comparison = matches!(op_type, "Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual");
        let dtype = if is_comparison { DType::Bool } else { dtype };
        let operands = operands.iter().map(|operand| operand.broadcast(&shape)).collect::<Option<Vec<_>>>()?;
        let element = |at: usize| apply(op_type, &Vec::from_iter(operands.iter().map(|x| x.numbers[at])))?.cast(dtype);
        let numbers: Vec<_> = (0..operands[0].numbers.len()).map(element).collect::<Option<_>>()?;
        (!numbers.is_empty()).then(|| Self { dtype, shape: shape.to_vec(), numbers })
    }
}

fn apply(op_type: &str, operands: &[Number]) -> Option<Number> {
    let flag = |holds: bool| Int(holds.into());
    Some(match (op_type, operands) {
        ("Where", &[Int(condition), a, b]) => [a, b][usize::from(condition == 0)],
        ("Equal", [a, b]) => flag(a == b),
        ("Less", [a, b]) | ("Greater", [b, a]) => flag(a < b),
        ("LessOrEqual", [a, b]) | ("GreaterOrEqual", [b, a]) => flag(a <= b),
        ("Not", &[Int(a)]) => flag(a == 0),
        ("And", &[Int(a), Int(b)]) => Int(a & b),
        ("Or", &[Int(a), Int(b)]) => Int(a | b),
        ("Neg", &[Int(a)]) => Int(a.wrapping_neg()),
        ("Abs", &[Int(a)]) => Int(a.wrapping_abs()),
        ("Add", &[Int(a), Int(b)]) => Int(a.wrapping_add(b)),
        ("Sub", &[Int(a), Int(b)]) => Int(a.wrapping_sub(b)),
        ("Mul", &[Int(a), Int(b)]) => Int(a.wrapping_mul(b)),
        ("Div", &[Int(a), Int(b)]) => Int(a.checked_div(b)?),
        // With these signs, both kinds of remainder are the same.
        ("Mod", &[Int(a @ 0..), Int(b @ 1..)]) => Int(a % b),
        ("Min", &[Int(a), Int(b)]) => Int(a.min(b)),
        ("Max", &[Int(a), Int(b)]) => Int(a.max(b)),
        ("Neg", &[Float(a)]) => Float(-a),
        ("Sqrt", &[Float(a)]) => Float(a.sqrt()),
        ("Reciprocal", &[Float(a)]) => Float(a.recip()),
        ("Floor", &[Float(a)]) => Float(a.floor()),
        ("Ceil", &[Float(a)]) => Float(a.ceil()),
        ("Add", &[Float(a), Float(b)]) => Float(a + b),
        ("Sub", &[Float(a), Float(b)]) => Float(a - b),
        ("Mul", &[Float(a), Float(b)]) => Float(a * b),
        ("Div", &[Float(a), Float(b)]) => Float(a / b),
        ("Pow", &[Float(a), Float(b)]) => Float(a.powf(b)),
        _ => return None,
    })
}
