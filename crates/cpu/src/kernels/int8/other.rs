//! Processors that have only plain arithmetic.

use super::microkernel::Routines;

pub const DOT_FEATURES: &[&str] = &[];

pub fn has_dot_feature(_: &str) -> bool {
    false
}

pub fn vector_feature() -> Option<&'static str> {
    None
}

pub fn dot_routines<const LEFT_SIGNED: bool>() -> Option<Routines> {
    None
}

pub use dot_routines as vector_routines;
