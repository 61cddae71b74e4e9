//! Parameters that lie end to end in one vector, so that one operation can update them all.

use std::sync::Arc;

use parking_lot::Mutex;
use tefra_tensor::Tensor;
use tefra_tensor::internal::{evaluate_eagerly, flat_view};

/// The vector. It is always computed, or a commit.
pub type FlatParams = Arc<Mutex<Tensor>>;

/// One parameter's place there.
#[derive(Clone)]
pub struct FlatSlice {
    pub flat: FlatParams,
    pub start: usize,
    /// Has its shape, and no memory. Every use shares this one's place on the tape, so gradients add up in the order
    /// that they would for a parameter that stands alone.
    pub like: Tensor,
}

impl FlatSlice {
    #[track_caller]
    pub fn value(&self) -> Tensor {
        flat_view(&self.flat.lock().clone(), self.start, &self.like)
    }

    /// The value as a computed view. It carries any error.
    #[track_caller]
    pub fn computed(&self) -> Tensor {
        let whole = self.flat.lock().clone();
        computed_slice(&whole, self.start, self.like.shape())
    }
}

/// A computed view of a vector's elements from `start` on. One plan serves every start.
#[track_caller]
pub fn computed_slice(whole: &Tensor, start: usize, shape: &[usize]) -> Tensor {
    evaluate_eagerly(&whole.device(), || whole.narrow(0, start, shape.iter().product::<usize>()).reshape(shape))
}
