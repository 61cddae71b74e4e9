//! Eager tensors: the recorder, its scopes, automatic differentiation, and when to flush. This crate knows no kernel and
//! no back end.

mod args;
mod autocast;
mod autograd;
mod context;
mod device;
mod element;
mod generator;
mod half_copy;
pub mod kernel;
mod ops;
mod parts;
mod placement;
mod primitives;
mod read;
mod spares;
mod stream;
mod tensor;

pub use args::{Axes, Axis, KeepDim, Operand, Scalar, Sizes, keepdim};
pub use autocast::{autocast, autocast_dtype};
pub use autograd::{Grad, Gradients, custom_gradient};
pub use context::{is_grad_enabled, no_grad, scope};
pub use device::{Device, flush};
pub use element::Element;
pub use generator::{RandomState, seed};
pub use half::{bf16, f16};
pub use ops::{NestedArray, index, options};
pub use tefra_graph::DType;
pub use tefra_runtime::{Error, ErrorKind, Result};
pub use tensor::Tensor;

/// What Tefra's other crates need, and scripts do not.
#[doc(hidden)]
pub mod internal {
    pub use tefra_decisions::FlushReason;
    pub use tefra_runtime::Receipt;

    pub use crate::args::MAX_RANK;
    pub use crate::autocast::AutocastGuard;
    pub use crate::autograd::{backward_by_leaf, fresh_id, gradient_map, leaf, leaf_id};
    pub use crate::context::{ScopeGuard, SiteGuard, current_site, enter_label, enter_module};
    pub use crate::device::{evaluate_apart, flush_because, next_launch, runtime_device, wrap_device};
    pub use crate::half_copy::{CastWatch, replaceable_half_copy, with_half_copy};
    pub use crate::parts::{joined, part};
    pub use crate::primitives::commit;
    pub use crate::read::export;
}
