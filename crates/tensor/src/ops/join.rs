//! Joining, splitting, repeating and padding.

use std::borrow::Borrow;

use tefra_graph::{DType, Op, Shape};

use super::options::PadMode;
use super::promotion::promote;
use crate::args::{constant, resolve_axis, resolve_shape};
use crate::primitives::SliceSpec;
use crate::{Axes, Axis, Operand, Scalar, Sizes, Tensor};

impl Tensor {
    /// Tensors one after another along an axis, in their common dtype. Their other sizes must be equal; as in PyTorch, a
    /// tensor of shape `[0]` goes with any.
    #[track_caller]
    pub fn cat(tensors: impl IntoIterator<Item = impl Borrow<Self>>, axis: impl Axis) -> Self {
        let mut parts: Vec<Self> = tensors.into_iter().map(|tensor| tensor.borrow().clone()).collect();
        assert!(!parts.is_empty(), "cat: there are no tensors");
        let dtype = parts.iter().map(Self::dtype).fold(DType::Bool, promote);
        let model = parts.iter().find(|part| part.shape() != [0]).cloned();
        let (mut shape, axis) = match model {
            Some(model) => (model.data.shape.clone(), model.existing_axis("cat", axis)),
            None => (parts[0].data.shape.clone(), 0),
        };
        let mut total = 0_usize;
        for part in &mut parts {
            if part.shape() == [0] {
                *part = part.reshaped(&[&shape[..axis], &[0], &shape[axis + 1..]].concat());
            }
            let fits = part.rank() == shape.len() && part.shape_with(axis, shape[axis]) == shape;
            assert!(fits, "cat: shapes {shape:?} and {:?} differ off axis {axis}", part.shape());
            total = total.saturating_add(part.shape()[axis]);
            *part = part.to_dtype(dtype);
        }
        shape[axis] = total;
        match &parts[..] {
            [only] => only.clone(),
            _ => Self::primitive(Op::Concat(axis), &parts.iter().collect::<Vec<_>>(), dtype, shape),
        }
    }

    /// Tensors of one shape, along a new axis.
    #[track_caller]
    pub fn stack(tensors: impl IntoIterator<Item = impl Borrow<Self>>, axis: impl Axis) -> Self {
        let mut parts: Vec<Self> = tensors.into_iter().map(|tensor| tensor.borrow().clone()).collect();
        assert!(!parts.is_empty(), "stack: there are no tensors");
        let shape = parts[0].data.shape.clone();
        let axis = resolve_axis("stack", axis.signed(), shape.len() + 1, &shape);
        for part in &mut parts {
            part.expect_shape("stack", "each tensor to be", &shape);
            *part = part.unsqueeze(axis);
        }
        Self::cat(parts, axis)
    }

    /// Pieces of `size` along an axis; the last may be shorter.
    #[track_caller]
    pub fn split(&self, size: usize, axis: impl Axis) -> Vec<Self> {
        let (axis, shape) = (self.existing_axis("split", axis), self.shape());
        assert!(size > 0 || shape[axis] == 0, "split: pieces of size 0 cannot make axis {axis} of shape {shape:?}");
        let count = shape[axis].div_ceil(size.max(1)).max(1);
        self.pieces(axis, (0..count).map(|piece| size.min(shape[axis] - piece * size)).collect())
    }

    /// Pieces of these sizes, which add up to that of the axis.
    #[track_caller]
    pub fn split_with_sizes(&self, sizes: impl Sizes, axis: impl Axis) -> Vec<Self> {
        let (axis, sizes, shape) = (self.existing_axis("split", axis), sizes.list(), self.shape());
        let total = sizes.iter().try_fold(0_usize, |total, &size| total.checked_add(size.try_into().ok()?));
        assert!(total == Some(shape[axis]), "split: the sizes {sizes:?} do not make axis {axis} of shape {shape:?}");
        self.pieces(axis, sizes.iter().map(|&size| size as usize).collect())
    }

    /// At most `chunks` pieces along an axis, equally long but for the last.
    #[track_caller]
    pub fn chunk(&self, chunks: usize, axis: impl Axis) -> Vec<Self> {
        assert!(chunks > 0, "chunk: the number of chunks must be positive");
        let axis = self.existing_axis("chunk", axis);
        match self.shape()[axis] {
            0 => self.pieces(axis, vec![0; chunks]),
            size => self.split(size.div_ceil(chunks), axis),
        }
    }

    /// Each index of an axis, which is removed.
    #[track_caller]
    pub fn unbind(&self, axis: impl Axis) -> Vec<Self> {
        let axis = self.existing_axis("unbind", axis);
        let mut pieces = self.pieces(axis, vec![1; self.shape()[axis]]);
        for piece in &mut pieces {
            *piece = piece.squeeze(axis);
        }
        pieces
    }

    #[track_caller]
    fn pieces(&self, axis: usize, sizes: Vec<usize>) -> Vec<Self> {
        let (mut pieces, mut start) = (Vec::with_capacity(sizes.len()), 0);
        for size in sizes {
            pieces.push(self.sliced(SliceSpec::fixed(axis, start), size));
            start += size;
        }
        pieces
    }

    /// The whole tensor tiled so many times along each axis. Extra counts add axes in front.
    #[track_caller]
    pub fn repeat(&self, repeats: impl Sizes) -> Self {
        let repeats = resolve_shape("repeat", &repeats.list());
        assert!(repeats.len() >= self.rank(), "repeat: {repeats:?} has fewer counts than shape {:?}", self.shape());
        let mut result = self.reshaped(&[&vec![1; repeats.len() - self.rank()], self.shape()].concat());
        for (axis, &count) in repeats.iter().enumerate() {
            result = result.repeated(axis, axis, count);
        }
        result
    }

    /// Each index of an axis `repeats` times in a row.
    #[track_caller]
    pub fn repeat_interleave(&self, repeats: usize, axis: impl Axis) -> Self {
        let axis = self.existing_axis("repeat_interleave", axis);
        self.repeated(axis, axis + 1, repeats)
    }

    /// Merges an axis with a new one of `count` copies, which stands at `place`, just before or after it.
    #[track_caller]
    fn repeated(&self, axis: usize, place: usize, count: usize) -> Self {
        if count == 1 {
            return self.alias();
        }
        let lifted = self.unsqueeze(place);
        lifted.expanded(&lifted.shape_with(place, count)).flatten(axis, axis + 1)
    }

    /// The elements shifted along some axes, those that fall off coming in at the other end. With `..`, one shift
    /// applies to the flattened tensor.
    #[track_caller]
    pub fn roll(&self, shifts: impl Sizes, axes: impl Axes) -> Self {
        assert!(!axes.keeps(), "roll: keepdim is for reductions");
        let (mut result, axes) = match axes.axes().filter(|axes| !axes.is_empty()) {
            Some(axes) => (self.alias(), axes),
            None => (self.flat(), 0.list()),
        };
        let shifts = shifts.list();
        assert!(shifts.len() == axes.len(), "roll: the shifts {shifts:?} do not match the axes {axes:?}");
        for (&shift, &axis) in shifts.iter().zip(&axes) {
            let axis = result.existing_axis("roll", axis);
            let size = result.shape()[axis];
            // A window of two copies, so that the shift is no part of the structure.
            let start = size - shift.rem_euclid(size.max(1) as isize) as usize;
            result = Self::cat([&result, &result], axis).narrow(axis, start, size);
        }
        result.reshaped(self.shape())
    }

    /// Zeros above a diagonal of the last two axes: 0 is the main one, and 1 the next above it.
    #[track_caller]
    pub fn tril(&self, diagonal: impl Axis) -> Self {
        self.diagonals("tril").le(saturated(diagonal)).where_cond(self, constant(false))
    }

    /// Zeros below a diagonal of the last two axes: 0 is the main one, and 1 the next above it.
    #[track_caller]
    pub fn triu(&self, diagonal: impl Axis) -> Self {
        self.diagonals("triu").ge(saturated(diagonal)).where_cond(self, constant(false))
    }

    /// The diagonal that each element lies on.
    #[track_caller]
    pub(super) fn diagonals(&self, name: &str) -> Self {
        assert!(self.rank() >= 2, "{name}: expected at least 2 axes, but the shape is {:?}", self.shape());
        self.arange_along(self.rank() - 1) - self.arange_along(self.rank() - 2)
    }

    /// Zeros around the last axes. `pad` holds a pair (before, after) for each, the last axis first. A negative entry
    /// cuts.
    #[track_caller]
    pub fn pad(&self, pad: impl Sizes) -> Self {
        self.pad_with(pad, PadMode::Constant(0.into()))
    }

    /// As [`Tensor::pad`], with something other than zeros.
    #[track_caller]
    pub fn pad_with(&self, pad: impl Sizes, mode: PadMode) -> Self {
        let (pad, shape) = (pad.list(), self.shape());
        let paired = pad.len().is_multiple_of(2) && pad.len() <= 2 * self.rank();
        assert!(paired, "pad: {pad:?} must hold two entries for each of the last axes of shape {shape:?}");
        let mut result = self.alias();
        for (axis, pair) in (0..self.rank()).rev().zip(pad.chunks(2)) {
            let added = [pair[0].max(0) as usize, pair[1].max(0) as usize];
            let cut = [pair[0].min(0).unsigned_abs(), pair[1].min(0).unsigned_abs()];
            // As in PyTorch, a mirror sees what is cut from the far side, and a circle does not.
            result = match mode {
                PadMode::Reflect | PadMode::Replicate => result.extended(axis, added, mode).cut(axis, cut),
                _ => result.cut(axis, cut).extended(axis, added, mode),
            };
        }
        result
    }

    #[track_caller]
    fn cut(&self, axis: usize, [before, after]: [usize; 2]) -> Self {
        let (size, cut) = (self.shape()[axis], before.saturating_add(after));
        assert!(cut <= size, "pad: cannot cut {before} and {after} from axis {axis} of shape {:?}", self.shape());
        if cut == 0 { self.alias() } else { self.sliced(SliceSpec::fixed(axis, before), size - cut) }
    }

    /// This tensor with something before and after it along an axis.
    #[track_caller]
    pub(super) fn extended(&self, axis: usize, [before, after]: [usize; 2], mode: PadMode) -> Self {
        let (size, most) = (self.shape()[axis], before.max(after));
        let fits = match mode {
            PadMode::Constant(_) => true,
            PadMode::Reflect => most < size,
            PadMode::Replicate => size > 0,
            PadMode::Circular => most <= size,
        };
        assert!(fits, "pad: axis {axis} of shape {:?} is too short for {mode:?} padding of {most}", self.shape());
        let mut parts = vec![self.alias()];
        for (count, is_before) in [(before, true), (after, false)].into_iter().filter(|&(count, _)| count > 0) {
            let shape: Shape = self.shape_with(axis, count);
            let from = |start| SliceSpec::fixed(axis, start);
            let part = match mode {
                PadMode::Constant(value) => Scalar::arg(&value).to_tensor(self.dtype(), self.device()).expanded(&shape),
                PadMode::Reflect => {
                    self.sliced(SliceSpec { step: -1, ..from(if is_before { count } else { size - 2 }) }, count)
                }
                PadMode::Replicate => self.sliced(from(if is_before { 0 } else { size - 1 }), 1).expanded(&shape),
                PadMode::Circular => self.sliced(from(if is_before { size - count } else { 0 }), count),
            };
            parts.insert(if is_before { 0 } else { parts.len() }, part);
        }
        Self::cat(parts, axis)
    }
}

/// A diagonal's number as `i32`. Those beyond are all outside any matrix.
fn saturated(diagonal: impl Axis) -> i32 {
    diagonal.signed().clamp(i32::MIN as isize, i32::MAX as isize) as i32
}
