//! Tefra is a deep learning framework that trains on any Vulkan GPU, and fast on a plain CPU.
//!
//! ```
//! use tefra::prelude::*;
//!
//! let device = Device::cpu()?;
//! let x = Tensor::from_slice(&[1.0_f32, 2.0, 3.0], 3, &device).with_grad();
//! let gradients = x.square().sum(..).backward();
//! assert_eq!(gradients.get(&x).unwrap().to_vec::<f32>()?, [2.0, 4.0, 6.0]);
//! # Ok::<(), tefra::Error>(())
//! ```
//!
//! Operations are recorded, and run together when a value is read or an optimizer steps. A mistake in shapes, dtypes or
//! devices panics at your line; a failure of a file, of memory or of a device is an [`Error`].
//!
//! | To | See |
//! |---|---|
//! | Compute and differentiate | [`Tensor`], [`Device`], [`Gradients`], [`kernel`] for your own GLSL |
//! | Build and train a model | [`nn`], [`optim`], [`autocast`], [`ranks`] for several devices |
//! | Find where the time goes | [`profile`], [`decisions`], [`timers`], [`metrics`], [`bundle`] |
//! | Debug a run or a device | [`trace`], [`doctor`], [`log`] |
//! | Predict a run on other hardware | [`machine`] |
//!
//! Data and loaders are in the crate `tefra-datasets`; models, checkpoints from a hub and a trainer in `tefra-models`.
//! The other `tefra-*` crates, and whatever these pages leave out, are internal and may change in any release.

pub use tefra_derive::scoped;
pub use tefra_nn::{nn, optim};
pub use tefra_tensor::{
    Axes, Axis, DType, Device, Element, Error, ErrorKind, Grad, Gradients, KeepDim, NestedArray, Operand, RandomState,
    Result, Scalar, Sizes, Tensor, autocast, autocast_dtype, bf16, custom_gradient, f16, flush, index, is_grad_enabled,
    keepdim, no_grad, options, scope, seed,
};

/// What the macros, the command and the tests need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use tefra_nn::internal::enter;
    pub use tefra_ranks::{RankInfo, Transport};
    pub use tefra_runtime::parse_size;
    pub use tefra_tensor::internal::{FlushReason, SiteGuard, current_site, flush_because};
    pub use tefra_trace::{forbid_data, ignore_environment, parse_steps};
}

pub mod bundle;
pub mod decisions;
pub mod device;
pub mod doctor;
pub mod kernel;
pub mod log;
pub mod machine;
pub mod metrics;
pub mod profile;
pub mod ranks;
pub mod timers;
pub mod trace;

/// What nearly every script needs, and the options of operations.
pub mod prelude {
    pub use crate::index::{Ellipsis, NewAxis};
    pub use crate::nn::{Duplicate, Forward, Module};
    pub use crate::optim::{Optimizer, Schedule};
    pub use crate::options::*;
    pub use crate::{DType, Device, Gradients, Tensor, autocast, keepdim, nn, no_grad, optim};
}
