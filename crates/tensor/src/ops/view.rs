//! Views, which copy nothing.

use tefra_graph::{Op, Shape, broadcasts_to};

use super::promotion::concat_shapes;
use crate::args::{List, resolve_axes, resolve_axis, resolve_shape};
use crate::primitives::SliceSpec;
use crate::{Axes, Axis, Sizes, Tensor};

impl Tensor {
    /// The same elements in another shape. One size may be -1, for whatever is left.
    #[track_caller]
    pub fn reshape(&self, shape: impl Sizes) -> Self {
        self.reshaped(&infer_sizes("reshape", self.shape(), &shape.list(), self.numel()))
    }

    /// Merges the axes from `start` to `end`, both included.
    #[track_caller]
    pub fn flatten(&self, start: impl Axis, end: impl Axis) -> Self {
        let (start, end, shape) = (self.axis("flatten", start), self.axis("flatten", end), self.shape());
        assert!(start <= end, "flatten: axis {start} comes after axis {end} in shape {shape:?}");
        let shape = if shape.is_empty() { &[1] } else { shape };
        self.reshaped(&concat_shapes(&[&shape[..start], &[shape[start..=end].iter().product()], &shape[end + 1..]]))
    }

    /// The axes in another order.
    #[track_caller]
    pub fn permute(&self, axes: impl Sizes) -> Self {
        let axes = axes.list();
        assert!(axes.len() == self.rank(), "permute: {axes:?} does not name each axis of shape {:?}", self.shape());
        resolve_axes("permute", Some(axes.clone()), self.shape());
        self.permuted(&axes.iter().map(|axis| axis.rem_euclid(self.rank() as isize) as usize).collect::<Shape>())
    }

    /// Two axes swapped.
    #[track_caller]
    pub fn transpose(&self, a: impl Axis, b: impl Axis) -> Self {
        let (a, b) = (self.axis("transpose", a), self.axis("transpose", b));
        let mut order: Shape = (0..self.rank()).collect();
        if a != b {
            order.swap(a, b);
        }
        self.permuted(&order)
    }

    /// Repeats axes of size 1, and adds axes in front. A size of -1 keeps an axis as it is.
    #[track_caller]
    pub fn expand(&self, shape: impl Sizes) -> Self {
        let given = shape.list();
        let mut sizes = given.clone();
        for (size, &own) in sizes.iter_mut().rev().zip(self.shape().iter().rev()).filter(|(size, _)| **size == -1) {
            *size = own as isize;
        }
        let shape = resolve_shape("expand", &sizes);
        let fits = broadcasts_to(self.shape(), &shape);
        assert!(fits, "expand: shape {:?} does not broadcast to {given:?}; only sizes of 1 can grow", self.shape());
        self.expanded(&shape)
    }

    /// The order reversed along some axes.
    #[track_caller]
    pub fn flip(&self, axes: impl Sizes) -> Self {
        let mut result = self.alias();
        for axis in resolve_axes("flip", Some(axes.list()), self.shape()).iter() {
            let size = self.shape()[axis];
            result = result.sliced(SliceSpec { step: -1, ..SliceSpec::fixed(axis, size.saturating_sub(1)) }, size);
        }
        result
    }

    /// A matrix transposed; a vector or a 0-dim tensor as it is.
    #[track_caller]
    pub fn t(&self) -> Self {
        assert!(self.rank() <= 2, "t: expected at most 2 axes, but the shape is {:?}; use transpose", self.shape());
        self.transpose(0, -1)
    }

    /// One axis moved to another place, the rest keeping their order.
    #[track_caller]
    pub fn movedim(&self, source: impl Axis, destination: impl Axis) -> Self {
        let (source, destination) = (self.axis("movedim", source), self.axis("movedim", destination));
        let mut order: Shape = (0..self.rank()).filter(|&axis| axis != source).collect();
        if self.rank() > 0 {
            order.insert(destination, source);
        }
        self.permuted(&order)
    }

    /// Removes those of these axes that have size 1; with `..`, all that have.
    #[track_caller]
    pub fn squeeze(&self, axes: impl Axes) -> Self {
        assert!(!axes.keeps(), "squeeze: keepdim is for reductions");
        let axes = resolve_axes("squeeze", axes.axes(), self.shape());
        let kept = self.shape().iter().enumerate().filter(|&(axis, &size)| size != 1 || !axes.contains(axis));
        self.reshaped(&kept.map(|(_, &size)| size).collect::<Shape>())
    }

    /// Adds an axis of size 1, which is `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Axis) -> Self {
        let mut shape = self.data.shape.clone();
        shape.insert(resolve_axis("unsqueeze", axis.signed(), self.rank() + 1, self.shape()), 1);
        self.reshaped(&shape)
    }

    /// Splits an axis into several. One size may be -1.
    #[track_caller]
    pub fn unflatten(&self, axis: impl Axis, sizes: impl Sizes) -> Self {
        let (axis, given, shape) = (self.existing_axis("unflatten", axis), sizes.list(), self.shape());
        let sizes = infer_sizes("unflatten", shape, &given, shape[axis]);
        self.reshaped(&concat_shapes(&[&shape[..axis], &sizes, &shape[axis + 1..]]))
    }

    /// `length` consecutive indices of an axis. A negative `start` counts from the end.
    #[track_caller]
    pub fn narrow(&self, axis: impl Axis, start: impl Axis, length: usize) -> Self {
        self.sliced(self.runtime_slice("narrow", axis, start, length), length)
    }

    /// This tensor with `part` in place of `self.narrow(axis, start, part.size(axis))`.
    #[track_caller]
    pub fn slice_scatter(&self, axis: impl Axis, start: impl Axis, part: &Self) -> Self {
        let (axis, shape) = (self.existing_axis("slice_scatter", axis), self.shape());
        let fits = part.rank() == self.rank() && part.shape_with(axis, shape[axis])[..] == *shape;
        assert!(fits, "slice_scatter: shapes {shape:?} and {:?} differ off axis {axis}", part.shape());
        self.expect_same_dtype("slice_scatter", part);
        self.overwritten(self.runtime_slice("slice_scatter", axis, start, part.shape()[axis]), part)
    }

    #[track_caller]
    fn runtime_slice(&self, name: &str, axis: impl Axis, start: impl Axis, length: usize) -> SliceSpec {
        let (axis, given, shape) = (self.existing_axis(name, axis), start.signed(), self.shape());
        let start = if given < 0 { given + shape[axis] as isize } else { given };
        let fits = start >= 0 && (start as usize).saturating_add(length) <= shape[axis];
        assert!(fits, "{name}: {length} indices from {given} do not fit in axis {axis} of shape {shape:?}");
        SliceSpec { axis, start: start as usize, step: 1, moving: true }
    }

    /// One index of an axis, which is removed. A negative index counts from the end.
    #[track_caller]
    pub fn select(&self, axis: impl Axis, index: impl Axis) -> Self {
        let (axis, index) = (self.existing_axis("select", axis), index.signed());
        let size = self.shape()[axis] as isize;
        let shape = self.shape();
        assert!((-size..size).contains(&index), "select: index {index} is outside axis {axis} of shape {shape:?}");
        self.narrow(axis, index, 1).squeeze(axis)
    }

    /// Sliding windows of `size` elements of an axis, `step` apart. The position within a window is a new last axis.
    #[track_caller]
    pub fn unfold(&self, axis: impl Axis, size: usize, step: usize) -> Self {
        let (axis, x) = (self.axis("unfold", axis), self.at_least_1d());
        assert!(step > 0, "unfold: the step must be positive");
        assert!(size <= x.shape()[axis], "unfold: a window of {size} is longer than axis {axis} of {:?}", self.shape());
        if self.rank() == 0 {
            return x.leading(0, size);
        }
        let mut shape = x.shape_with(axis, (x.shape()[axis] - size) / step + 1);
        shape.push(size);
        x.unary_op(Op::Unfold { axis, step: step.min(x.shape()[axis] + 1) }, shape)
    }

    /// The diagonal of the first two axes, as a new last axis.
    #[track_caller]
    pub fn diagonal(&self) -> Self {
        self.diagonal_with(0, 0, 1)
    }

    /// The elements whose index along `dim2` is `offset` more than that along `dim1`, as a new last axis.
    #[track_caller]
    pub fn diagonal_with(&self, offset: impl Axis, dim1: impl Axis, dim2: impl Axis) -> Self {
        let (first, second, offset) = (self.axis("diagonal", dim1), self.axis("diagonal", dim2), offset.signed());
        assert!(first != second, "diagonal: both axes are axis {first} of shape {:?}", self.shape());
        let (rows, columns) = (self.shape()[first], self.shape()[second]);
        let (row, column) = if offset < 0 { (offset.unsigned_abs(), 0) } else { (0, offset as usize) };
        let count = rows.saturating_sub(row).min(columns.saturating_sub(column));
        let others = (0..self.rank()).filter(|&axis| axis != first && axis != second);
        let flat = self.permuted(&others.chain([first, second]).collect::<Shape>()).flatten(-2, -1);
        let start = if count == 0 { 0 } else { row * columns + column };
        flat.sliced(SliceSpec { axis: self.rank() - 2, start, step: columns as isize + 1, moving: true }, count)
    }

    /// The first `count` indices of an axis.
    #[track_caller]
    pub(super) fn leading(&self, axis: usize, count: usize) -> Self {
        if count == self.shape()[axis] { self.alias() } else { self.sliced(SliceSpec::fixed(axis, 0), count) }
    }

    /// A 0-dim tensor as a vector, for operations along an axis, which accept one.
    #[track_caller]
    pub(super) fn at_least_1d(&self) -> Self {
        if self.rank() == 0 { self.reshaped(&[1]) } else { self.alias() }
    }

    /// The elements as a vector.
    #[track_caller]
    pub(super) fn flat(&self) -> Self {
        self.reshaped(&[self.numel()])
    }

    /// A vector as `axis` of a tensor of some rank, whose other sizes are 1.
    #[track_caller]
    pub(super) fn along(&self, axis: usize, rank: usize) -> Self {
        self.reshaped(&(0..rank).map(|other| if other == axis { self.numel() } else { 1 }).collect::<Shape>())
    }
}

/// Sizes that hold `count` elements of `from`, with a -1 among them worked out.
#[track_caller]
fn infer_sizes(name: &str, from: &[usize], given: &List, count: usize) -> Shape {
    let mut sizes = given.clone();
    let free = sizes.iter().position(|&size| size == -1);
    free.into_iter().for_each(|axis| sizes[axis] = 1);
    assert!(sizes.iter().all(|&size| size >= 0), "{name}: in {given:?}, only one size may be negative, and only -1");
    let mut shape = resolve_shape(name, &sizes);
    if let Some(axis) = free {
        let known: usize = shape.iter().product();
        assert!(known > 0, "{name}: from {from:?} to {given:?}, the -1 could be any size");
        shape[axis] = count / known;
    }
    let fits = shape.iter().product::<usize>() == count;
    assert!(fits, "{name}: {count} elements of shape {from:?} do not fit shape {given:?}");
    shape
}
