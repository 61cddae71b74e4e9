//! Eager tensors: the operations that scripts call, the recorder, autograd, and when to flush. This crate knows no kernel
//! and no back end.
//!
//! The path of `a + b`, from the script to the runtime:
//!
//! | Step | Where |
//! |---|---|
//! | Check the operands, promote their dtypes and broadcast their shapes | `ops/operators.rs`, `ops/arithmetic.rs` |
//! | Record a primitive | `Tensor::record`, in `primitives.rs` |
//! | Add its node to the pending graph of this thread's stream | `Stream::record`, in `stream.rs` |
//! | If an input requires a gradient, put a `grad_fn` and its saved tensors on the tape | `autograd/node.rs` |
//! | On `backward`, run each `grad_fn`, which records more operations | `autograd/engine.rs`, `autograd/derivatives.rs` |
//! | On a read or an optimizer step, hand the graph to the runtime | `Stream::flush`, in `stream.rs` |

#[macro_use]
mod guard;

mod args;
mod autocast;
mod autograd;
mod capture;
mod context;
mod device;
mod element;
mod filled;
mod flat;
mod flush;
mod free_list;
mod generator;
mod half_copy;
mod head_start;
pub mod kernel;
mod ops;
mod placement;
mod primitives;
mod read;
mod stream;
mod tensor;

pub use args::{Axes, Axis, KeepDim, Operand, Scalar, Sizes, keepdim};
pub use autocast::{autocast, autocast_dtype};
pub use autograd::{Grad, Gradients, custom_gradient};
pub use context::{is_grad_enabled, no_grad, scope};
pub use device::Device;
pub use element::Element;
pub use flush::flush;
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
    pub use crate::autograd::{backward_with_grad_hook, fresh_id, gradient_map, leaf, leaf_id};
    pub use crate::capture::{Capture, Captured, Composite, Origin, WindowAxis, capture, identity};
    pub use crate::context::{ScopeGuard, SiteGuard, current_site, enter_label, enter_module};
    pub use crate::device::{runtime_device, wrap_device};
    pub use crate::flat::{flat_view, flatten_tensors};
    pub use crate::flush::{evaluate_eagerly, flush_because, flush_silently, next_launch};
    pub use crate::half_copy::{CastTracker, replaceable_half_copy, with_half_copy};
    pub use crate::ops::npy::{NpyArray, narrow_f64};
    pub use crate::ops::recurrence::{RecurrenceOperands, recur, valid_times};
    pub use crate::primitives::commit;
    pub use crate::read::export;
}
