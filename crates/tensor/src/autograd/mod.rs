//! Autograd: reverse-mode differentiation. Backward functions record ordinary operations, so gradients fuse, and can be
//! differentiated again.
//!
//! From the bottom up: `saved_tensor` and `node` are the tape, `derivatives` has each primitive's backward function, and
//! `engine` runs them. `backward`, `grad` and `grad_hook` are the ways to start it. `checkpoint` only installs hooks.

mod accumulator;
mod backward;
mod checkpoint;
mod derivatives;
mod engine;
mod grad;
mod grad_hook;
mod node;
mod saved_tensor;

pub use backward::{Gradients, gradient_map};
pub use derivatives::conv_gradient_pass;
pub use grad::{Grad, custom_gradient};
pub use grad_hook::backward_with_grad_hook;
pub use node::{BackwardCtx, GradInputs, GradNode, ToSave, fresh_id, leaf, leaf_id};
