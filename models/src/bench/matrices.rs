//! The workloads that are one operation on square matrices.

use tefra::Result;
use tefra::prelude::*;

use super::{Step, Workload};
use crate::error::invalid;

/// The rows of the largest square matrix that has fewer than 2^31 elements, as a random tensor must.
const LARGEST_SIZE: usize = i32::MAX.isqrt() as usize;

impl Workload {
    /// The rows of its square matrices; `None` for a model.
    pub fn size(&self) -> Option<usize> {
        use Workload::*;
        match *self {
            Matmul(size) | Copy(size) | Chain(size) | LayerNorm(size) | Softmax(size) | AdamW(size) => Some(size),
            _ => None,
        }
    }

    /// For one that memory bounds, the bytes of a step if each operand is read once and each result written once.
    pub(super) fn least_bytes(&self, precision: DType) -> Option<usize> {
        let per_element = match self {
            Self::Copy(_) | Self::LayerNorm(_) | Self::Softmax(_) => 2 * precision.size(),
            Self::Chain(_) => 3 * precision.size(),
            Self::AdamW(_) => 6 * DType::F32.size() + precision.size(),
            _ => return None,
        };
        Some(per_element * self.size()?.pow(2))
    }
}

pub fn step(workload: Workload, size: usize, precision: DType, device: &Device) -> Result<Step> {
    if !(1..=LARGEST_SIZE).contains(&size) {
        return Err(invalid(format!("the size of the matrices is {size}; expected 1 to {LARGEST_SIZE}")));
    }
    let random = |shape: &[usize]| Tensor::randn(shape, device).to_dtype(precision);
    let x = random(&[size, size]);
    Ok(match workload {
        Workload::Matmul(_) => flushed([x, random(&[size, size])], |[x, y]| x.matmul(y)),
        Workload::Copy(_) => flushed([x], |[x]| -x),
        Workload::Chain(_) => flushed([x, random(&[size, size])], |[x, y]| (x * y + x).gelu() * 0.5 + y),
        Workload::Softmax(_) => flushed([x], |[x]| x.softmax(-1)),
        Workload::LayerNorm(_) => {
            flushed([x, random(&[size]), random(&[size])], move |[x, w, b]| x.layer_norm(size, Some(w), Some(b), 1e-5))
        }
        _ => {
            let mut weight = nn::Param::from_tensor(&Tensor::randn([size, size], device));
            let mut optimizer = optim::AdamW::new(1e-3);
            Box::new(move |_| {
                // The gradient is `x`. The loss is dropped, and so is not computed.
                let gradients = (weight.value() * &x).sum(..).backward();
                optimizer.step(&mut weight, gradients).map(|()| weight.value())
            })
        }
    })
}

fn flushed<const N: usize>(operands: [Tensor; N], operation: impl Fn(&[Tensor; N]) -> Tensor + Send + 'static) -> Step {
    Box::new(move |_| {
        let result = operation(&operands);
        tefra::flush().map(|()| result)
    })
}
