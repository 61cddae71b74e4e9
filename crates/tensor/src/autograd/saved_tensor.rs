//! The tensors that a backward function saves from the forward pass, and a hook that can save something cheaper in their
//! place, as PyTorch's `saved_tensors_hooks` do.

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;

use crate::Tensor;
use crate::stream::TensorData;

/// Returns a stand-in for a tensor that is being saved, or `None` to save the tensor itself.
pub type PackHook = fn(&Arc<TensorData>) -> Option<Arc<dyn Packed>>;

/// State that [`Packed::unpack`] may keep until the backward pass ends.
pub type UnpackCache = Option<Box<dyn Any>>;

/// A stand-in for a saved tensor.
pub trait Packed: Send + Sync {
    /// The tensor, for a backward function that has received `grad_output`.
    fn unpack(&self, grad_output: &Tensor, cache: &mut UnpackCache) -> Arc<TensorData>;
}

thread_local! {
    static PACK_HOOK: Cell<Option<PackHook>> = const { Cell::new(None) };
}

thread_local_guard! {
    /// Installs a pack hook on this thread until it is dropped.
    pub struct PackGuard(PACK_HOOK: Option<PackHook>)
}

#[derive(Clone)]
pub enum SavedTensor {
    Plain(Arc<TensorData>),
    Packed(Arc<dyn Packed>),
}

impl SavedTensor {
    pub fn new(data: &Arc<TensorData>) -> Self {
        PACK_HOOK.get().and_then(|pack| pack(data)).map_or_else(|| Self::Plain(data.clone()), Self::Packed)
    }

    pub fn unpack(&self, grad_output: &Tensor, cache: &mut UnpackCache) -> Arc<TensorData> {
        match self {
            Self::Plain(data) => data.clone(),
            Self::Packed(packed) => packed.unpack(grad_output, cache),
        }
    }
}
