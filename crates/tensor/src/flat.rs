//! Flat buffers: many tensors concatenated into one vector, and views of it.

use std::sync::Arc;

use crate::tensor::{HalfCopyLink, Tensor};

/// The tensors' elements in one vector, detached. They must have one dtype and one device.
#[track_caller]
pub fn flatten_tensors<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Tensor {
    let mut vectors = Vec::new();
    for tensor in tensors {
        vectors.push(tensor.detach().reshaped(&[tensor.numel()]));
    }
    Tensor::cat(&vectors, 0)
}

/// A view of a flat buffer that stands in for `like`: it has its shape and its autograd node, and its casts are reported
/// as that tensor's. The offset is a constant of the plan, so kernels know the alignment.
#[track_caller]
pub fn flat_view(flat: &Tensor, offset: usize, like: &Tensor) -> Tensor {
    let half = like.half.as_ref().map(|own| match &flat.half {
        Some(link) => {
            Arc::new(HalfCopyLink { copy: link.copy.clone(), offset: Some(offset), ..HalfCopyLink::clone(own) })
        }
        None => own.clone(),
    });
    Tensor { grad_node: like.grad_node.clone(), half, ..flat.view_at(offset, like.shape()) }
}
