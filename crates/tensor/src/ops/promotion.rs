//! PyTorch's rules for operands of different dtypes and shapes.

use std::borrow::Cow;

use tefra_graph::{DType, Shape, broadcast};

use crate::args::Arg;
use crate::{Device, Tensor};

/// Bools, then integers, then floats.
fn category(dtype: DType) -> u8 {
    u8::from(dtype.is_integer()) + 2 * u8::from(dtype.is_float())
}

/// The smallest dtype that holds both.
#[track_caller]
pub fn promote(a: DType, b: DType) -> DType {
    match (a, b) {
        (DType::F16, DType::BF16) | (DType::BF16, DType::F16) => DType::F32,
        _ if a.is_integer() && b.is_integer() && a.is_unsigned() != b.is_unsigned() => {
            let (unsigned, signed) = if a.is_unsigned() { (a, b) } else { (b, a) };
            match unsigned.size() {
                size if size < signed.size() => signed,
                // For u8 and i8, PyTorch gives i16.
                1 | 2 => DType::I32,
                4 => DType::I64,
                _ => panic!("no dtype holds both {a} and {b}; convert one with to_dtype"),
            }
        }
        _ => std::cmp::max_by_key(a, b, |&dtype| (category(dtype), dtype.size())),
    }
}

/// The dtype of a result. A 0-dim tensor, and still more a number, widens it only if it is of a higher category.
#[track_caller]
#[inline]
pub fn result_type(a: &Arg<'_>, b: &Arg<'_>) -> DType {
    match (a, b) {
        (Arg::Tensor(a), Arg::Tensor(b)) if a.dtype() == b.dtype() => a.dtype(),
        _ => result_type_of(&[a, b]),
    }
}

/// As [`result_type`], of any number of operands.
#[track_caller]
pub fn result_type_of(operands: &[&Arg<'_>]) -> DType {
    // Of tensors with axes, of 0-dim ones, and of numbers.
    let mut widest = [DType::Bool; 3];
    for operand in operands {
        let (kind, dtype) = match operand {
            Arg::Tensor(tensor) => (usize::from(tensor.rank() == 0), tensor.dtype()),
            Arg::Scalar(value) | Arg::Constant(value) => (2, value.dtype()),
        };
        widest[kind] = promote(widest[kind], dtype);
    }
    widest.into_iter().fold(DType::Bool, |strong, weak| if category(weak) > category(strong) { weak } else { strong })
}

/// The dtype itself if it is a float, and otherwise `F32`.
pub fn floating(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F32 }
}

/// The shape that two broadcast to.
#[track_caller]
pub fn common_shape(name: &str, a: &[usize], b: &[usize]) -> Shape {
    let Some(shape) = broadcast(a, b) else {
        panic!("{name}: shapes {a:?} and {b:?} do not broadcast; from the last axis on, sizes must be equal or 1")
    };
    shape
}

/// One shape from several lists of sizes.
pub fn concat_shapes(parts: &[&[usize]]) -> Shape {
    parts.iter().copied().flatten().copied().collect()
}

impl Arg<'_> {
    /// The operand as a tensor of a dtype. A number becomes a 0-dim one on `device`.
    #[track_caller]
    pub(crate) fn to_tensor(&self, dtype: DType, device: Device) -> Cow<'_, Tensor> {
        match self {
            Self::Tensor(tensor) if tensor.dtype() == dtype => Cow::Borrowed(tensor),
            Self::Tensor(tensor) => Cow::Owned(tensor.to_dtype(dtype)),
            Self::Scalar(value) | Self::Constant(value) => {
                assert!(
                    value.fits(dtype),
                    "the number {value:?} does not fit in {dtype}; convert the tensor with to_dtype first"
                );
                Cow::Owned(Tensor::filled(*value, matches!(self, Self::Constant(_)), dtype, &[], device))
            }
        }
    }

    pub(crate) fn tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }
}
