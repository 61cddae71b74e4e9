//! Contractions over any axes, and the cross product.

use tefra_graph::Shape;

use super::promotion::common_shape;
use crate::args::resolve_axes;
use crate::{Axis, Sizes, Tensor, keepdim};

/// The axes that a list names, in its order, and the others.
#[track_caller]
fn contracted(x: &Tensor, axes: &impl Sizes) -> (Shape, Shape) {
    let given = axes.list();
    let set = resolve_axes("tensordot", Some(given.clone()), x.shape());
    assert!(x.rank() > 0 || given.is_empty(), "tensordot: a 0-dim tensor has no axes");
    let named = given.iter().map(|axis| axis.rem_euclid(x.rank() as isize) as usize).collect();
    (named, (0..x.rank()).filter(|&axis| !set.contains(axis)).collect())
}

impl Tensor {
    /// The sums of products over pairs of axes, one of each tensor. The other axes follow each other, this tensor's
    /// first.
    #[track_caller]
    pub fn tensordot(&self, other: &Self, axes: impl Sizes, other_axes: impl Sizes) -> Self {
        let ((ours, rows), (theirs, columns)) = (contracted(self, &axes), contracted(other, &other_axes));
        let (mut a, mut b) = (self.alias(), other.alias());
        let shapes = format_args!(
            "the axes {ours:?} of shape {:?} do not match {theirs:?} of {:?}",
            self.shape(),
            other.shape()
        );
        assert!(ours.len() == theirs.len(), "tensordot: {shapes}");
        for (&left, &right) in ours.iter().zip(&theirs) {
            // An axis of size 1 broadcasts, so the other is summed first.
            match (a.shape()[left], b.shape()[right]) {
                (first, second) if first == second => {}
                (_, 1) => a = a.sum(keepdim(left)).to_dtype(self.dtype()),
                (1, _) => b = b.sum(keepdim(right)).to_dtype(other.dtype()),
                _ => panic!("tensordot: {shapes}"),
            }
        }
        let sizes = |x: &Self, axes: &[usize]| Shape::from_iter(axes.iter().map(|&axis| x.shape()[axis]));
        let [m, k, n] = [sizes(&a, &rows), sizes(&a, &ours), sizes(&b, &columns)];
        let left = a.permuted(&[&rows[..], &ours].concat()).reshaped(&[m.iter().product(), k.iter().product()]);
        let right = b.permuted(&[&theirs[..], &columns].concat()).reshaped(&[k.iter().product(), n.iter().product()]);
        left.matmul(&right).reshaped(&[&m[..], &n].concat())
    }

    /// The cross product of the vectors along an axis of size 3. The other axes broadcast.
    #[track_caller]
    pub fn cross(&self, other: &Self, axis: impl Axis) -> Self {
        let (axis, ours, theirs) = (self.existing_axis("cross", axis), self.shape(), other.shape());
        let fits = ours.len() == theirs.len() && ours[axis] == 3 && theirs[axis] == 3;
        assert!(fits, "cross: shapes {ours:?} and {theirs:?} need as many axes, and 3 elements along axis {axis}");
        common_shape("cross", ours, theirs);
        self.expect_same_dtype("cross", other);
        let (a, b) =
            (self.to_dtype(self.accumulator()).split(1, axis), other.to_dtype(self.accumulator()).split(1, axis));
        let parts = [&a[1] * &b[2] - &a[2] * &b[1], &a[2] * &b[0] - &a[0] * &b[2], &a[0] * &b[1] - &a[1] * &b[0]];
        Self::cat(parts, axis).to_dtype(self.dtype())
    }
}
