//! Reductions. Each takes its axes as one integer, a list, or `..` for all, inside [`crate::keepdim`] or not.

use tefra_graph::{AxisSet, DType, Op, Reduction, Shape};

use super::promotion::floating;
use crate::args::{constant, resolve_axes};
use crate::autocast::upcast;
use crate::autograd::ToSave;
use crate::{Axes, Axis, Tensor};

/// The resolved axes of a reduction.
#[derive(Clone, Copy)]
pub(super) struct ReduceDims {
    pub axes: AxisSet,
    pub keepdim: bool,
    /// The number of elements that become one.
    pub count: usize,
}

impl ReduceDims {
    #[track_caller]
    pub fn new(name: &str, x: &Tensor, axes: &impl Axes) -> Self {
        let (keepdim, axes) = (axes.keeps(), resolve_axes(name, axes.axes(), x.shape()));
        Self { axes, keepdim, count: axes.iter().map(|axis| x.shape()[axis]).product() }
    }

    pub fn with_keepdim(x: &Tensor, axes: impl IntoIterator<Item = usize>) -> Self {
        let axes = AxisSet::from_iter(axes);
        Self { axes, keepdim: true, count: axes.iter().map(|axis| x.shape()[axis]).product() }
    }

    /// For a reduction that has no value without elements.
    #[track_caller]
    pub fn nonempty(name: &str, x: &Tensor, axes: &impl Axes) -> Self {
        let dims = Self::new(name, x, axes);
        assert!(dims.count > 0, "{name}: a reduced axis of shape {:?} has no elements", x.shape());
        dims
    }

    /// For a reduction that gives an index along its axis.
    #[track_caller]
    pub fn of_one_axis(name: &str, x: &Tensor, axis: &impl Axes) -> Self {
        let is_one = axis.axes().is_some_and(|axes| axes.len() == 1);
        assert!(is_one, "{name}: expected one axis of shape {:?}; flatten several into one", x.shape());
        Self::nonempty(name, x, axis)
    }

    /// The reduction in its accumulator's dtype, with its axes kept.
    #[track_caller]
    pub fn reduce(self, op: Reduction, x: &Tensor) -> Tensor {
        x.reduced(op, self.axes, true)
    }

    /// The mean in `f32`, with its axes kept.
    #[track_caller]
    pub fn mean(self, x: &Tensor) -> Tensor {
        self.reduce(Reduction::Sum, x) / constant(self.count)
    }

    /// Converts a result with its axes kept to the requested shape and a dtype.
    #[track_caller]
    pub fn finish(self, kept: &Tensor, dtype: DType) -> Tensor {
        let sizes = kept.shape().iter().enumerate().filter(|&(axis, _)| self.keepdim || !self.axes.contains(axis));
        kept.reshaped(&sizes.map(|(_, &size)| size).collect::<Shape>()).to_dtype(dtype)
    }

    #[track_caller]
    fn apply(self, op: Reduction, x: &Tensor, dtype: DType) -> Tensor {
        x.reduced(op, self.axes, self.keepdim).to_dtype(dtype)
    }
}

impl Tensor {
    /// The sum over some axes, or over all with `..`. Integers and bools add up in `i64`, and half types in `f32`.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let x = Tensor::new([[1.0, 2.0], [3.0, 4.0]], &Device::cpu()?);
    /// assert_eq!(x.sum(..).item::<f32>()?, 10.0);
    /// assert_eq!(x.sum(0).to_vec::<f32>()?, [4.0, 6.0]);
    /// assert_eq!(x.sum(keepdim(-1)).shape(), [2, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn sum(&self, axes: impl Axes) -> Self {
        let x = self.in_sum_dtype();
        ReduceDims::new("sum", self, &axes).apply(Reduction::Sum, &x, x.dtype())
    }

    /// The product. Integers and bools multiply in `i64`, and half types in `f32`.
    #[track_caller]
    pub fn prod(&self, axes: impl Axes) -> Self {
        let x = self.in_sum_dtype();
        ReduceDims::new("prod", self, &axes).apply(Reduction::Prod, &x, x.dtype())
    }

    /// The mean of floats; NaN of none.
    #[track_caller]
    pub fn mean(&self, axes: impl Axes) -> Self {
        self.expect_float("mean");
        let dims = ReduceDims::new("mean", self, &axes);
        (dims.apply(Reduction::Sum, self, DType::F32) / constant(dims.count)).to_dtype(self.dtype())
    }

    /// The largest element, or NaN if there is one. Equals share the gradient.
    #[track_caller]
    pub fn amax(&self, axes: impl Axes) -> Self {
        ReduceDims::nonempty("amax", self, &axes).apply(Reduction::Max, self, self.dtype())
    }

    /// The smallest element, or NaN if there is one. Equals share the gradient.
    #[track_caller]
    pub fn amin(&self, axes: impl Axes) -> Self {
        ReduceDims::nonempty("amin", self, &axes).apply(Reduction::Min, self, self.dtype())
    }

    /// Whether some element is nonzero.
    #[track_caller]
    pub fn any(&self, axes: impl Axes) -> Self {
        let dims = ReduceDims::new("any", self, &axes);
        dims.apply(Reduction::Max, &self.to_dtype(DType::Bool), DType::I32).gt(constant(0))
    }

    /// Whether every element is nonzero.
    #[track_caller]
    pub fn all(&self, axes: impl Axes) -> Self {
        let dims = ReduceDims::new("all", self, &axes);
        dims.apply(Reduction::Min, &self.to_dtype(DType::Bool), DType::I32).gt(constant(0))
    }

    /// `log(sum(exp(x)))`, without overflow.
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Axes) -> Self {
        let (dims, x) = (ReduceDims::new("logsumexp", self, &axes), self.to_f32());
        let largest = dims.reduce(Reduction::Max, &x.detach());
        let shift = largest.isinf().where_cond(constant(0), &largest);
        dims.finish(&(dims.reduce(Reduction::Sum, &(x - &shift).exp()).log() + shift), upcast(floating(self.dtype())))
    }

    /// The unbiased variance, which divides by `n - 1`.
    #[track_caller]
    pub fn var(&self, axes: impl Axes) -> Self {
        self.var_with(axes, 1.0)
    }

    /// The variance, dividing by `n - correction`.
    #[track_caller]
    pub fn var_with(&self, axes: impl Axes, correction: f64) -> Self {
        self.expect_float("var");
        let dims = ReduceDims::new("var", self, &axes);
        dims.finish(&self.variance(dims, correction), upcast(self.dtype()))
    }

    /// The square root of [`Tensor::var`].
    #[track_caller]
    pub fn std(&self, axes: impl Axes) -> Self {
        self.std_with(axes, 1.0)
    }

    /// The square root of [`Tensor::var_with`]. Where it is zero, so is the gradient.
    #[track_caller]
    pub fn std_with(&self, axes: impl Axes, correction: f64) -> Self {
        self.expect_float("std");
        let dims = ReduceDims::new("std", self, &axes);
        dims.finish(&self.variance(dims, correction).root(), upcast(self.dtype()))
    }

    #[track_caller]
    fn variance(&self, dims: ReduceDims, correction: f64) -> Self {
        let x = self.to_f32();
        let centered = &x - dims.mean(&x);
        // The mean of what is left is the rounding error of the first, which would count as variance.
        dims.reduce(Reduction::Sum, &(&centered - dims.mean(&centered.detach())).square())
            / (dims.count as f64 - correction).max(0.0)
    }

    /// The square root, with a gradient of zero at zero.
    #[track_caller]
    fn root(&self) -> Self {
        let is_zero = self.eq(constant(0));
        is_zero.where_cond(constant(0), is_zero.where_cond(constant(1), self).sqrt())
    }

    /// The Euclidean norm. Where it is zero, so is the gradient.
    #[track_caller]
    pub fn vector_norm(&self, axes: impl Axes) -> Self {
        self.vector_norm_with(axes, 2.0)
    }

    /// `sum(|x|^ord)^(1 / ord)`. Order 0 counts the nonzeros, and the infinities give the largest and smallest `|x|`.
    #[track_caller]
    pub fn vector_norm_with(&self, axes: impl Axes, ord: f64) -> Self {
        self.expect_float("vector_norm");
        let needs_elements = ord < 0.0 || ord.is_infinite();
        let dims = if needs_elements {
            ReduceDims::nonempty("vector_norm", self, &axes)
        } else {
            ReduceDims::new("vector_norm", self, &axes)
        };
        let x = self.to_f32();
        let norm = match ord {
            0.0 => dims.reduce(Reduction::Sum, &x.ne(constant(0))).to_f32().with_zero_gradient(&[&x]),
            1.0 => dims.reduce(Reduction::Sum, &x.abs()),
            2.0 => dims.reduce(Reduction::Sum, &x.square()).root(),
            f64::INFINITY => dims.reduce(Reduction::Max, &x.abs()),
            f64::NEG_INFINITY => dims.reduce(Reduction::Min, &x.abs()),
            _ => no_grad!(dims.reduce(Reduction::Sum, &x.abs().pow(ord)).pow(1.0 / ord)).with_unary_grad_fn(
                &x,
                ToSave::input(0) | ToSave::OUTPUT,
                move |ctx| {
                    let (x, norm) = (ctx.input(0), ctx.output());
                    let flat = x.eq(constant(0)).logical_or(norm.eq(constant(0)));
                    let share = flat.where_cond(constant(1), x.abs()) / flat.where_cond(constant(1), norm);
                    flat.where_cond(constant(0), ctx.grad_output * x.sign() * share.pow(ord - 1.0))
                },
            ),
        };
        dims.finish(&norm, upcast(self.dtype()))
    }

    /// The running sums along an axis, in the dtypes of [`Tensor::sum`].
    #[track_caller]
    pub fn cumsum(&self, axis: impl Axis) -> Self {
        let (axis, x) = (self.axis("cumsum", axis), self.in_sum_dtype());
        let rows = x.to_dtype(x.accumulator()).at_least_1d().transpose(axis, -1);
        rows.unary_op(Op::Cumsum, rows.shape().into()).transpose(axis, -1).reshaped(self.shape()).to_dtype(x.dtype())
    }

    #[track_caller]
    pub(super) fn in_sum_dtype(&self) -> Self {
        self.to_dtype(if self.dtype().is_float() { upcast(self.dtype()) } else { DType::I64 })
    }

    /// Undoes a broadcast from `shape`, by adding up; a float result may be wider than this tensor.
    #[track_caller]
    pub(crate) fn sum_to_size(&self, shape: &[usize]) -> Self {
        if self.shape() == shape {
            return self.alias();
        }
        let added = self.rank() - shape.len();
        let axes: AxisSet =
            (0..self.rank()).filter(|&axis| axis < added || shape[axis - added] != self.shape()[axis]).collect();
        self.to_dtype(self.accumulator()).unary_op(Op::Reduce(Reduction::Sum, axes), shape.into())
    }
}
