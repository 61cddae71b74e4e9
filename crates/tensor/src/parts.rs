//! Tensors that lie end to end in one vector.

use crate::Tensor;
use crate::half_copy::HalfLink;
use crate::primitives::Span;

/// The tensors' elements, end to end. They must have one dtype and one device.
#[track_caller]
pub fn joined<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Tensor {
    let mut vectors = Vec::new();
    for tensor in tensors {
        vectors.push(tensor.detach().reshaped(&[tensor.numel()]));
    }
    Tensor::cat(&vectors, 0)
}

/// The elements of a vector from `start` on, in the shape of `like`, whose gradient they also share. The start is part of
/// the plan, so kernels know how it is aligned.
#[track_caller]
pub fn part(whole: &Tensor, start: usize, like: &Tensor) -> Tensor {
    let half = HalfLink::of_part(whole, start, like);
    Tensor { tape: like.tape.clone(), half, ..elements(whole, start, like.shape()) }
}

/// The elements of a vector from `start` on, in a shape, with no gradient.
#[track_caller]
pub(crate) fn elements(whole: &Tensor, start: usize, shape: &[usize]) -> Tensor {
    whole.detach().sliced(Span::fixed(0, start), shape.iter().product()).reshaped(shape)
}
