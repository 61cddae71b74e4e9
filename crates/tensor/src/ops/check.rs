//! The checks that many operations share, and their messages.

use tefra_graph::broadcasts_to;

use crate::args::{List, resolve_axis};
use crate::{Axis, Tensor};

impl Tensor {
    /// The size of one axis.
    #[track_caller]
    pub fn size(&self, axis: impl Axis) -> usize {
        self.shape()[self.existing_axis("size", axis)]
    }

    #[track_caller]
    pub(crate) fn axis(&self, name: &str, axis: impl Axis) -> usize {
        resolve_axis(name, axis.signed(), self.rank(), self.shape())
    }

    #[track_caller]
    pub(super) fn expect_float(&self, name: &str) {
        assert!(self.dtype().is_float(), "{name}: expected floats, but got {self:?}; convert it with to_dtype");
    }

    #[track_caller]
    pub(super) fn expect_same_dtype(&self, name: &str, other: &Self) {
        let same = self.dtype() == other.dtype();
        assert!(same, "{name}: {self:?} and {other:?} differ in dtype; convert one with to_dtype");
    }

    /// Panics unless this tensor, in its `role`, has a shape.
    #[track_caller]
    pub(super) fn expect_shape(&self, name: &str, role: &str, shape: &[usize]) {
        assert!(self.shape() == shape, "{name}: expected {role} of shape {shape:?}, but got {:?}", self.shape());
    }

    /// Panics unless this tensor, in its `role`, broadcasts to a shape without making it larger.
    #[track_caller]
    pub(super) fn expect_broadcasts_to(&self, name: &str, role: &str, shape: &[usize]) {
        let fits = broadcasts_to(self.shape(), shape);
        assert!(fits, "{name}: {role} of shape {:?} does not broadcast to shape {shape:?}", self.shape());
    }

    /// These integers as `i32` or `i64`, either of which holds any size that can be indexed.
    #[track_caller]
    pub(super) fn as_index(&self, name: &str) -> Self {
        assert!(self.dtype().is_integer(), "{name}: indices must be integers, but got {self:?}");
        self.to_dtype(self.accumulator())
    }

    /// Resolves an axis for an operation that takes no 0-dim tensor.
    #[track_caller]
    pub(super) fn existing_axis(&self, name: &str, axis: impl Axis) -> usize {
        assert!(self.rank() > 0, "{name}: a 0-dim tensor has no axes");
        self.axis(name, axis)
    }
}

/// A setting for each of `count` spatial axes, from one number for all or one for each, and none below `least`.
#[track_caller]
pub fn per_axis(name: &str, setting: &str, given: &List, count: usize, least: isize) -> Vec<usize> {
    assert!(given.len() == 1 || given.len() == count, "{name}: the {setting} {given:?} needs 1 or {count} entries");
    let fits = given.iter().all(|value| (least..=i32::MAX as isize).contains(value));
    assert!(fits, "{name}: the {setting} {given:?} must be at least {least}, and below 2^31");
    given.iter().cycle().take(count).map(|&value| value as usize).collect()
}
