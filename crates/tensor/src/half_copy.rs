//! Half-precision copies of `f32` weights, which autocast reads in place of casting.
//!
//! A copy is linked to a handle, and a handle's value never changes, so a copy cannot be stale: whatever gives a parameter
//! another value gives it a handle with no link. The link is weak. Whoever made the copy decides how long it lives.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tefra_graph::{DType, Op};
use tefra_runtime::Value;

use crate::context::{current_site, is_grad_enabled};
use crate::tensor::Data;
use crate::{Tensor, parts};

/// What a weight's handle knows about its casts.
#[derive(Clone, Default)]
pub struct HalfLink {
    /// The dtype of the latest cast in a pass that computes gradients. All values of a parameter share it.
    requested: Arc<Mutex<Option<DType>>>,
    copy: Weak<Data>,
    /// Set if the copy is a vector, which has this weight's elements from here on.
    start: Option<usize>,
}

impl HalfLink {
    /// The link of a part of `whole`, whose casts are reported where those of `like` are.
    pub fn of_part(whole: &Tensor, start: usize, like: &Tensor) -> Option<Arc<Self>> {
        let own = like.half.as_ref()?;
        Some(match &whole.half {
            Some(link) => Arc::new(Self { copy: link.copy.clone(), start: Some(start), ..Self::clone(own) }),
            None => own.clone(),
        })
    }

    /// The copy, unless it has been dropped or its flush failed.
    fn computed(&self) -> Option<Arc<Data>> {
        self.copy.upgrade().filter(|copy| matches!(copy.result.get(), Some(Ok(_))))
    }
}

/// Learns whether autocast casts one parameter.
#[derive(Default)]
pub struct CastWatch(Arc<HalfLink>);

impl CastWatch {
    /// The same tensor, whose casts are reported here.
    pub fn watch(&self, mut value: Tensor) -> Tensor {
        value.half = Some(match value.half.take() {
            Some(link) => Arc::new(HalfLink { requested: self.0.requested.clone(), ..HalfLink::clone(&link) }),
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
    // A kernel writes in place only over what it loads. A commit would load it too, but could fall back to it.
    let copy = match old {
        Some(old) => Tensor::full((), true, &weight.device()).where_cond(&cast, old),
        None => cast,
    };
    let link = HalfLink { copy: Arc::downgrade(&copy.data), ..HalfLink::default() };
    (Tensor { half: Some(link.into()), ..weight }, copy)
}

/// The copy that is linked to a whole weight, unless views of it are still held, which rule out an update in place.
pub fn replaceable_half_copy(weight: &Tensor) -> Option<Tensor> {
    let copy = weight.half.as_ref().filter(|link| link.start.is_none())?.computed()?;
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
        let copy = match link.start {
            Some(start) => parts::elements(&stored, start, self.shape()),
            None => stored,
        };
        let is_tracked = Self::any_tracked(&[self]);
        Some(if is_tracked { copy.with_primitive_rule(Op::Cast, 0, &[self], current_site()) } else { copy })
    }
}
