//! Processors that have only plain arithmetic.

use super::microkernel::Microkernels;

pub const DOT_FEATURES: &[&str] = &[];

pub fn has_dot_feature(_: &str) -> bool {
    false
}

pub fn vector_feature() -> Option<&'static str> {
    None
}

pub fn dot_microkernels<const LEFT_SIGNED: bool>() -> Option<Microkernels> {
    None
}

pub use dot_microkernels as vector_microkernels;
