//! Systems on which neither memory nor threads can be bound.

use std::io::{ErrorKind, Result};
use std::ptr::NonNull;

pub fn map(_: usize, _: u32) -> Result<NonNull<u8>> {
    Err(ErrorKind::Unsupported.into())
}

/// # Safety
/// It does nothing.
pub unsafe fn unmap(_: NonNull<u8>, _: usize) {}

pub fn affinity() -> Result<Vec<usize>> {
    Err(ErrorKind::Unsupported.into())
}

pub fn confine(_: Option<&std::thread::JoinHandle<()>>, _: &[usize]) -> Result<()> {
    Err(ErrorKind::Unsupported.into())
}
