//! Half-precision copies of `f32` weights, which autocast reads in place of casting.
//!
//! A copy is linked to a tensor handle, whose value never changes, so it cannot be stale: assigning to a parameter
//! gives it a handle with no link. The link is weak, so whoever made the copy decides how long it lives.

use std::sync::Arc;

use tefra_graph::{DType, Op};
use tefra_runtime::Value;

use crate::context::{current_site, is_grad_enabled};
use crate::stream::TensorData;
use crate::tensor::{HalfCopyLink, Tensor};

impl HalfCopyLink {
    /// The copy, unless it has been dropped or its flush failed.
    fn computed(&self) -> Option<Arc<TensorData>> {
        self.copy.upgrade().filter(|copy| matches!(copy.result.get(), Some(Ok(_))))
    }
}

/// Records whether autocast casts one parameter.
#[derive(Default)]
pub struct CastTracker(Arc<HalfCopyLink>);

impl CastTracker {
    /// The same tensor, whose casts are reported here.
    pub fn watch(&self, mut value: Tensor) -> Tensor {
        value.half = Some(match value.half.take() {
            Some(link) => Arc::new(HalfCopyLink { requested: self.0.requested.clone(), ..HalfCopyLink::clone(&link) }),
            None => self.0.clone(),
        });
        value
    }

    /// The dtype to which it was cast since the last call, if it was.
    pub fn take(&self) -> Option<DType> {
        self.0.requested.lock().take()
    }
}

/// A cast of `weight` to a half type, and the weight linked to it for as long as the cast is held.
///
/// With `old`, the cast takes that tensor's memory if nothing else holds it.
#[track_caller]
pub fn with_half_copy(weight: &Tensor, dtype: DType, old: Option<&Tensor>) -> (Tensor, Tensor) {
    let weight = weight.detach();
    let cast = weight.to_dtype(dtype);
    // A kernel can write in place only over a buffer that it loads, hence the select. A commit would load it too, but
    // could fall back to the stale copy.
    let copy = match old {
        Some(old) => Tensor::full((), true, &weight.device()).where_cond(&cast, old),
        None => cast,
    };
    let link = HalfCopyLink { copy: Arc::downgrade(&copy.data), ..HalfCopyLink::default() };
    (Tensor { half: Some(link.into()), ..weight }, copy)
}

/// The copy that is linked to a whole weight, unless views of it are still held, which rule out an update in place.
pub fn replaceable_half_copy(weight: &Tensor) -> Option<Tensor> {
    let copy = weight.half.as_ref().filter(|link| link.offset.is_none())?.computed()?;
    let is_shared = copy.result.get()?.as_ref().is_ok_and(Value::shares_memory);
    (!is_shared).then(|| copy.into())
}

impl Tensor {
    /// What `to_dtype` would give, gradient included, if this is a weight with a copy in that half type.
    #[track_caller]
    pub(crate) fn half_copy(&self, dtype: DType) -> Option<Self> {
        // The cast of a bias is fused into the kernel that adds it.
        let link = self.half.as_ref().filter(|_| self.dtype() == DType::F32 && self.rank() >= 2)?;
        if is_grad_enabled() {
            *link.requested.lock() = Some(dtype);
        }
        let stored = Self::from(link.computed().filter(|copy| copy.dtype == dtype)?);
        let copy = match link.offset {
            Some(offset) => stored.view_at(offset, self.shape()),
            None => stored,
        };
        let needs_grad = Self::needs_grad(&[self]);
        Some(if needs_grad { copy.with_primitive_grad_fn(Op::Cast, 0, &[self], current_site()) } else { copy })
    }
}
