//! Tefra's layers, LoRA, quantization, optimizers and weight files, all written in ordinary tensor operations.
//! This crate knows no plan, no back end and no model family.

// The derive macro's output names the facade, whose `nn` and `internal` are this crate's.
extern crate self as tefra;

pub mod nn;
pub mod optim;

/// What the macros expand to.
#[doc(hidden)]
pub mod internal {
    pub use crate::nn::visitor::enter;
}
