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
mod antialias;
mod arithmetic;
mod attention;
mod bag;
mod check;
mod classification;
pub(crate) mod convolution;
mod convolution3d;
mod creation;
mod ctc;
mod display;
mod distance;
mod division;
mod einsum;
mod elementwise;
mod factor;
mod flash;
mod fourier;
mod gather;
mod grid;
pub mod index;
mod integer;
mod interpolate;
mod join;
mod linalg;
mod logarithm;
mod loss;
mod mean_var;
mod missing;
mod nested;
mod normalization;
pub(crate) mod npy;
mod operators;
pub mod options;
mod pairwise;
mod patches;
mod pooling;
mod products;
mod promotion;
mod put;
mod random;
mod rearrange;
pub mod recurrence;
mod reduction;
mod scan;
mod softmax;
mod solve;
mod sort;
mod sparse;
mod special;
mod statistics;
mod transfer;
mod trigonometry;
mod unsigned;
mod view;

pub use nested::NestedArray;
