//! Runs plans on the processor, with the widest SIMD that it has and a private pool of threads. This crate knows
//! nothing of how plans are made, of gradients or of decisions.
//!
//! Each step becomes a kernel, which cuts the positions into tasks, and a register program for its fused expression,
//! which the kernel runs over each block while that is in cache. A result's bits never depend on the instruction set,
//! the number of threads, the layouts or the blocking.
#![allow(unsafe_code)]

mod backend;
mod bounds;
mod context;
mod element;
mod expr;
mod isa;
mod kernel;
mod kernels;
mod math;
mod memory;
mod numa;
#[cfg_attr(target_os = "linux", path = "os/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "os/other.rs")]
mod os;
mod system;
#[cfg(test)]
mod tests;
mod threads;
mod tile;
mod transfer;
mod view;

pub use backend::open;
pub use numa::{check_node, numa_nodes};
pub use system::report;
