//! The operations that scripts call, under PyTorch's names. Each checks its arguments and composes primitives.
//!
//! Every function between a script and the recorder is `#[track_caller]`, and calls no operation inside a closure without
//! a [`crate::context::SiteGuard`], so that panics and profiles name the script's line.

/// Evaluates an expression under `no_grad`, keeping the caller's line, which a closure would lose.
macro_rules! no_grad {
    ($work:expr) => {{
        let _no_grad = crate::context::GradModeGuard::set(false);
        $work
    }};
}

mod activation;
mod arithmetic;
mod attention;
mod check;
mod classification;
mod convolution;
mod creation;
mod display;
mod division;
mod einsum;
mod elementwise;
mod flash;
mod gather;
pub mod index;
mod integer;
mod interpolate;
mod join;
mod linalg;
mod logarithm;
mod loss;
mod mean_var;
mod nested;
mod normalization;
mod npy;
mod operators;
pub mod options;
mod pooling;
mod promotion;
mod random;
pub mod recurrence;
mod reduction;
mod softmax;
mod sort;
mod transfer;
mod unsigned;
mod view;

pub use nested::NestedArray;
