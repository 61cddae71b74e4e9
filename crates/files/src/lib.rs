//! Writes files atomically, and decides which existing ones an output may replace. This crate knows no format beyond
//! how its files begin.

mod guard;
mod replace;

pub use guard::{OutputKind, check_output, unused_name};
pub use replace::{Replacement, remove_partial_files, replace, write_output};
