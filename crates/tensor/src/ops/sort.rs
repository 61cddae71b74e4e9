//! Extremes with their positions, and sorting. NaN counts as larger than every number, and indices are `i64`.

use tefra_graph::{DType, Op, Reduction};

use super::options::Order;
use super::reduction::ReduceDims;
use crate::args::constant;
use crate::{Axes, Axis, Tensor};

impl Tensor {
    /// The index of the first largest element, or of the first NaN. Several axes count as one, in row-major order.
    #[track_caller]
    pub fn argmax(&self, axes: impl Axes) -> Self {
        let dims = ReduceDims::nonempty("argmax", self, &axes);
        dims.finish(&self.arg_extreme(Reduction::Max, dims), DType::I64)
    }

    /// The index of the first smallest element, or of the first NaN. Several axes count as one, in row-major order.
    #[track_caller]
    pub fn argmin(&self, axes: impl Axes) -> Self {
        let dims = ReduceDims::nonempty("argmin", self, &axes);
        dims.finish(&self.arg_extreme(Reduction::Min, dims), DType::I64)
    }

    /// The largest elements along one axis, and their indices. The first of equals gets the whole gradient.
    /// [`Tensor::amax`] takes any axes, and gives the values alone.
    #[track_caller]
    pub fn max(&self, axis: impl Axes) -> (Self, Self) {
        self.extreme("max", Reduction::Max, &axis)
    }

    /// The smallest elements along one axis, and their indices; see [`Tensor::max`].
    #[track_caller]
    pub fn min(&self, axis: impl Axes) -> (Self, Self) {
        self.extreme("min", Reduction::Min, &axis)
    }

    #[track_caller]
    fn extreme(&self, name: &str, op: Reduction, axis: &impl Axes) -> (Self, Self) {
        assert!(axis.axes().is_some_and(|axes| axes.len() == 1), "{name}: expected one axis; a{name} takes several");
        let dims = ReduceDims::nonempty(name, self, axis);
        self.picked(dims, &self.arg_extreme(op, dims))
    }

    /// The results of a reduction along one axis that chose an index, which still has that axis.
    #[track_caller]
    pub(super) fn picked(&self, dims: ReduceDims, index: &Self) -> (Self, Self) {
        let index = index.reshaped(if self.rank() == 0 { &[] } else { index.shape() });
        let values = match dims.axes.iter().next() {
            Some(axis) => self.gather_one(axis, &index),
            None => self.alias(),
        };
        (dims.finish(&values, self.dtype()), dims.finish(&index, DType::I64))
    }

    /// The `i32` position among the reduced axes, which are kept.
    #[track_caller]
    pub(super) fn arg_extreme(&self, op: Reduction, dims: ReduceDims) -> Self {
        let x = self.detach().comparable().to_dtype(self.accumulator());
        let sizes =
            self.shape().iter().enumerate().map(|(axis, &size)| if dims.axes.contains(axis) { size } else { 1 });
        let is_extreme = x.eq(dims.reduce(op, &x)).logical_or(x.isnan());
        dims.reduce(Reduction::Min, &is_extreme.where_cond(Self::iota(sizes.collect(), x.device()), constant(i32::MAX)))
    }

    /// The elements in ascending order along an axis, and where each came from. Equals keep their order.
    #[track_caller]
    pub fn sort(&self, axis: impl Axis) -> (Self, Self) {
        self.sort_with(axis, Order::Ascending)
    }

    /// As [`Tensor::sort`], in either order.
    #[track_caller]
    pub fn sort_with(&self, axis: impl Axis, order: Order) -> (Self, Self) {
        let axis = self.axis("sort", axis);
        self.sorted_prefix(axis, self.shape().get(axis).copied().unwrap_or(1), order)
    }

    /// The indices of [`Tensor::sort`].
    #[track_caller]
    pub fn argsort(&self, axis: impl Axis) -> Self {
        self.argsort_with(axis, Order::Ascending)
    }

    /// The indices of [`Tensor::sort_with`].
    #[track_caller]
    pub fn argsort_with(&self, axis: impl Axis, order: Order) -> Self {
        self.at_least_1d().sort_indices(self.axis("argsort", axis), order).reshaped(self.shape()).to_dtype(DType::I64)
    }

    /// The `k` largest elements along an axis, the largest first, and their indices.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let (values, indices) = Tensor::new([0.1, 0.7, 0.2], &Device::cpu()?).topk(2, -1);
    /// assert_eq!((values.to_vec::<f32>()?, indices.to_vec::<i64>()?), (vec![0.7, 0.2], vec![1, 2]));
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn topk(&self, k: usize, axis: impl Axis) -> (Self, Self) {
        self.topk_with(k, axis, Order::Descending)
    }

    /// The first `k` elements in an order, and their indices. [`Order::Ascending`] is PyTorch's `largest=False`.
    #[track_caller]
    pub fn topk_with(&self, k: usize, axis: impl Axis, order: Order) -> (Self, Self) {
        let (axis, shape) = (self.axis("topk", axis), self.shape());
        let size = shape.get(axis).copied().unwrap_or(1);
        assert!(k <= size, "topk: axis {axis} of shape {shape:?} has fewer than {k} elements");
        self.sorted_prefix(axis, k, order)
    }

    #[track_caller]
    fn sorted_prefix(&self, axis: usize, count: usize, order: Order) -> (Self, Self) {
        if self.rank() == 0 {
            return (self.alias(), Self::filled(0.into(), true, DType::I64, &[], self.device()));
        }
        let index = self.sort_indices(axis, order).leading(axis, count);
        (self.gathered(axis, &index), index.to_dtype(DType::I64))
    }

    #[track_caller]
    fn sort_indices(&self, axis: usize, order: Order) -> Self {
        let size = self.shape()[axis];
        assert!(i32::try_from(size).is_ok(), "sort: an axis of {size} is over the limit of 2^31 - 1");
        let (rows, descending) = (self.detach().transpose(axis, -1), order == Order::Descending);
        Self::primitive(Op::Argsort { descending }, &[&rows], DType::I32, rows.shape().into()).transpose(axis, -1)
    }
}
