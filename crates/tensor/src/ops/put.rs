//! Writing slices and elements where indices or masks say. A bad index is an error from the read, as in `gather`.

use std::borrow::Borrow;

use tefra_graph::{DType, Reduction, Shape, broadcasts_to};

use super::options::{Rounding, ScatterReduce};
use super::promotion::common_shape;
use crate::args::constant;
use crate::autograd::ToSave;
use crate::{Axis, Operand, Result, Tensor};

impl Tensor {
    /// This tensor, with slice `i` of `source` in place of slice `index[i]` of an axis. Of repeats, the last stays.
    #[track_caller]
    pub fn index_copy(&self, axis: impl Axis, index: &Self, source: &Self) -> Self {
        let (axis, x, index) = (self.axis("index_copy", axis), self.at_least_1d(), index.index_vector("index_copy"));
        self.expect_same_dtype("index_copy", source);
        let source = source.at_least_1d();
        source.expect_shape("index_copy", "a source", &x.shape_with(axis, index.numel()));
        x.put_slices(axis, &index, &source).reshaped(self.shape())
    }

    /// This tensor, with a number or a 0-dim tensor throughout the slices of an axis that a vector of indices names.
    /// A negative index counts from the end.
    #[track_caller]
    pub fn index_fill(&self, axis: impl Axis, index: &Self, value: impl Operand) -> Self {
        let (axis, x) = (self.axis("index_fill", axis), self.at_least_1d());
        let index = index.index_vector("index_fill").wrapped_index(x.shape()[axis]);
        let is_named = index.occurrences(x.shape()[axis]).gt(constant(0));
        x.masked_fill(&is_named.along(axis, x.rank()), value).reshaped(self.shape())
    }

    /// What this tensor would be after Python's `x[indices] = values`, for tensors that index its first axes. A negative
    /// index counts from the end, and of repeats the last stays. A bool mask stands for its [`Tensor::nonzero`], and so
    /// is read.
    #[track_caller]
    pub fn index_put(&self, indices: impl IntoIterator<Item = impl Borrow<Self>>, values: &Self) -> Self {
        self.index_put_with(indices, values, false)
    }

    /// As [`Tensor::index_put`]. With `accumulate`, the values are added, repeats in their order.
    #[track_caller]
    pub fn index_put_with(
        &self,
        indices: impl IntoIterator<Item = impl Borrow<Self>>,
        values: &Self,
        accumulate: bool,
    ) -> Self {
        const NAME: &str = "index_put";
        self.expect_same_dtype(NAME, values);
        let (offsets, indexed) = match self.leading_offsets(indices.into_iter().map(|x| x.borrow().clone()).collect()) {
            Ok(found) => found,
            Err(error) => return self.failed_like(error, self.device()),
        };
        let (leading, rest) = self.shape().split_at(indexed);
        let shape = [offsets.shape(), rest].concat();
        let values = values.squeeze(Vec::from_iter(0..values.rank().saturating_sub(shape.len())));
        values.expect_broadcasts_to(NAME, "values", &shape);
        let width = rest.iter().product();
        let (rows, offsets) = (self.reshaped(&[leading.iter().product(), width]), offsets.flat());
        let values = values.expanded(&shape).reshaped(&[offsets.numel(), width]);
        let result =
            if accumulate { rows.index_add(0, &offsets, &values) } else { rows.put_slices(0, &offsets, &values) };
        result.reshaped(self.shape())
    }

    /// The row-major offsets within the first axes that some indices name, and the number of those axes.
    #[track_caller]
    fn leading_offsets(&self, indices: Vec<Self>) -> Result<(Self, usize)> {
        let (mut offsets, mut rest) = (self.zeros_of(&[]).detach().to_dtype(DType::I32), self.shape());
        for index in indices {
            let is_mask = index.dtype() == DType::Bool;
            let fits = if is_mask { rest.starts_with(index.shape()) } else { !rest.is_empty() };
            assert!(fits, "index_put: {index:?} does not fit the axes {rest:?} that are left of {:?}", self.shape());
            let (index, axes, size) = match is_mask {
                true => (index.flat().nonzero()?.flat(), index.rank(), index.numel()),
                false => (index.as_index("index_put"), 1, rest[0]),
            };
            common_shape("index_put", offsets.shape(), index.shape());
            (offsets, rest) = (offsets * constant(size) + index.wrapped_index(size), &rest[axes..]);
        }
        Ok((offsets, self.rank() - rest.len()))
    }

    /// This tensor, with the elements of `source` in their order where a bool mask holds. The tensor and the mask
    /// broadcast. A source that is too short is an error from the read.
    #[track_caller]
    pub fn masked_scatter(&self, mask: &Self, source: &Self) -> Self {
        assert!(mask.dtype() == DType::Bool, "masked_scatter: the mask must be bool, but it is {mask:?}");
        self.expect_same_dtype("masked_scatter", source);
        let shape = common_shape("masked_scatter", self.shape(), mask.shape());
        let taken = mask.expanded(&shape).flat().to_dtype(DType::I32).scanned(Reduction::Sum);
        // What the mask leaves out reads an element too, so an empty source gets one that the mask cannot reach.
        let values = match source.numel() {
            0 => source.flat().pad([1, 0]).gathered(0, &taken),
            _ => source.flat().gathered(0, &(taken - constant(1)).maximum(constant(0))),
        };
        mask.where_cond(values.reshaped(&shape), self)
    }

    /// As [`Tensor::gather`], but the two broadcast off the axis, and a negative index counts from the end.
    #[track_caller]
    pub fn take_along_dim(&self, indices: &Self, axis: impl Axis) -> Self {
        const NAME: &str = "take_along_dim";
        let (axis, ours, theirs) = (self.axis(NAME, axis), self.shape(), indices.shape());
        assert!(ours.len() == theirs.len(), "{NAME}: shapes {ours:?} and {theirs:?} need as many axes");
        let (x, index) = (self.at_least_1d(), indices.as_index(NAME).at_least_1d());
        let mut shape: Shape = common_shape(NAME, &x.shape_with(axis, 1), &index.shape_with(axis, 1));
        shape[axis] = index.shape()[axis];
        let index = index.wrapped_index(x.shape()[axis]).expanded(&shape);
        let taken = x.expanded(&index.shape_with(axis, x.shape()[axis])).gathered(axis, &index);
        if self.rank() == 0 { taken.reshaped(&[]) } else { taken }
    }

    /// Each index of an axis as many times in a row as a vector of integers says, or as one integer says for all. It
    /// reads them, and a negative one is an error.
    #[track_caller]
    pub fn repeat_interleave_by(&self, repeats: &Self, axis: impl Axis) -> Result<Self> {
        const NAME: &str = "repeat_interleave";
        let axis = self.existing_axis(NAME, axis);
        let (repeats, size) = (repeats.index_vector(NAME), self.shape()[axis]);
        let fits = broadcasts_to(repeats.shape(), &[size]);
        assert!(fits, "{NAME}: expected 1 or {size} counts for shape {:?}, but got {repeats:?}", self.shape());
        let counts = repeats.checked_index(i32::MAX as usize).to_vec::<i32>()?;
        let runs = (0..size as i32).zip(counts.into_iter().cycle());
        let index = Vec::from_iter(runs.flat_map(|(at, count)| std::iter::repeat_n(at, count as usize)));
        Ok(self.index_select(axis, &Self::from_slice(&index, index.len(), &self.device())))
    }

    /// This tensor, with the elements of `src` combined into those that [`Tensor::gather`] would read.
    #[track_caller]
    pub fn scatter_reduce(&self, axis: impl Axis, index: &Self, src: &Self, reduce: ScatterReduce) -> Self {
        self.scatter_reduce_with(axis, index, src, reduce, true)
    }

    /// As [`Tensor::scatter_reduce`]. Without `include_self`, an element that the index names takes no part itself.
    #[track_caller]
    pub fn scatter_reduce_with(
        &self,
        axis: impl Axis,
        index: &Self,
        src: &Self,
        reduce: ScatterReduce,
        include_self: bool,
    ) -> Self {
        const NAME: &str = "scatter_reduce";
        let (offsets, size) = (self.scatter_offsets(NAME, self.axis(NAME, axis), index), self.numel());
        let x = self.flat().to_dtype(self.accumulator());
        let source = self.scatter_source(NAME, index, src).to_dtype(self.accumulator());
        let counts = offsets.occurrences(size);
        let takes_part = if include_self { Self::full((), true, &self.device()) } else { counts.eq(constant(0)) };
        let sums = takes_part.where_cond(&x, constant(0)) + source.combined(Reduction::Sum, &offsets, size);
        let result = match reduce {
            ScatterReduce::Sum => sums,
            ScatterReduce::Mean if self.dtype().is_float() => sums / (counts + takes_part),
            ScatterReduce::Mean => sums.div_with(counts + takes_part, Rounding::Floor),
            ScatterReduce::Prod => {
                takes_part.where_cond(&x, constant(1)) * source.combined(Reduction::Prod, &offsets, size)
            }
            ScatterReduce::Amax | ScatterReduce::Amin => {
                let op = if reduce == ScatterReduce::Amax { Reduction::Max } else { Reduction::Min };
                let [x, source] = [x.to_dtype(self.dtype()).comparable(), source.to_dtype(self.dtype()).comparable()];
                x.scattered_extreme(op, offsets, &source, takes_part).uncompared(self.dtype())
            }
        };
        result.to_dtype(self.dtype()).reshaped(self.shape())
    }

    /// The extreme of each element of this vector, where it takes part, and of its sources.
    #[track_caller]
    fn scattered_extreme(&self, op: Reduction, offsets: Self, source: &Self, takes_part: Self) -> Self {
        let extreme = no_grad!({
            let others = source.combined(op, &offsets, self.numel());
            takes_part.where_cond(super::arithmetic::binary(op.binary(), self.arg(), others.arg()), &others)
        });
        extreme.with_grad_fn(&[self, source], ToSave::ALL, move |ctx| {
            let extreme = ctx.output();
            let chosen =
                [ctx.input(0).eq(&extreme).logical_and(&takes_part), ctx.input(1).eq(extreme.gathered(0, &offsets))];
            let share = ctx.grad_output / (chosen[1].combined(Reduction::Sum, &offsets, extreme.numel()) + &chosen[0]);
            let shares = [share.clone(), share.gathered(0, &offsets)];
            ctx.grad_inputs(|operand| chosen[operand].where_cond(&shares[operand], constant(0)))
        })
    }

    /// A vector of `size`, in which each element of this one is combined into the place that `index` gives it.
    #[track_caller]
    pub(super) fn combined(&self, op: Reduction, index: &Self, size: usize) -> Self {
        self.unsqueeze(1).scattered(op, index, size).flat()
    }

    /// How often each of `0..size` is in this vector of indices, as `i32`.
    #[track_caller]
    pub(super) fn occurrences(&self, size: usize) -> Self {
        Self::filled(1.into(), true, DType::I32, self.shape(), self.device()).combined(Reduction::Sum, self, size)
    }

    /// This tensor with the slices of `source` in place of those that a vector of indices names.
    #[track_caller]
    pub(super) fn put_slices(&self, axis: usize, index: &Self, source: &Self) -> Self {
        if index.numel() == 0 {
            return self.index_add(axis, index, source);
        }
        assert!(self.shape()[axis] > 0, "axis {axis} of shape {:?} is empty, so no index fits it", self.shape());
        let (order, index, rank) = (index.arange_along(0), index.clone(), self.rank());
        let last = order.combined(Reduction::Max, &index, self.shape()[axis]);
        let written = source.detach().index_select(axis, &last.maximum(constant(0)));
        let stays = last.gathered(0, &index).eq(order).along(axis, rank);
        let written = written.with_unary_grad_fn(source, ToSave::NOTHING, move |ctx| {
            stays.where_cond(ctx.grad_output.index_select(axis, &index), constant(0))
        });
        last.ge(constant(0)).along(axis, rank).where_cond(written, self)
    }

    /// A vector of integers, or a 0-dim one, as a vector of indices.
    #[track_caller]
    fn index_vector(&self, name: &str) -> Self {
        assert!(self.rank() <= 1, "{name}: expected a vector of integers, but the shape is {:?}", self.shape());
        self.as_index(name).flat()
    }

    /// As [`Self::checked_index`], where a negative index counts from the end.
    #[track_caller]
    pub(super) fn wrapped_index(&self, size: usize) -> Self {
        let wraps = self.lt(constant(0)).logical_and(self.ge(constant(-(size as i64))));
        wraps.where_cond(self + constant(size), self).checked_index(size)
    }
}
