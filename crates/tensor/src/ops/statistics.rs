//! Order statistics, searching and counting. NaN counts as larger than every number, and indices are `i64`.

use tefra_graph::{DType, Op, Reduction, Shape};

use super::options::{Bincount, QuantileMethod, SearchSorted};
use super::promotion::result_type;
use super::reduction::ReduceDims;
use crate::args::{Arg, constant};
use crate::autograd::ToSave;
use crate::{Axes, Operand, Result, Tensor};

impl Tensor {
    /// The `k`-th smallest element along one axis, counting from 1, and its index.
    #[track_caller]
    pub fn kthvalue(&self, k: usize, axis: impl Axes) -> (Self, Self) {
        let dims = ReduceDims::of_one_axis("kthvalue", self, &axis);
        assert!((1..=dims.count).contains(&k), "kthvalue: expected a k from 1 to {}, but got {k}", dims.count);
        self.picked(dims, &self.ranked(dims, k - 1))
    }

    /// The middle element along one axis, or the smaller of the two, and its index. With a NaN, it is the first NaN.
    #[track_caller]
    pub fn median(&self, axis: impl Axes) -> (Self, Self) {
        let dims = ReduceDims::of_one_axis("median", self, &axis);
        let mut index = self.ranked(dims, (dims.count - 1) / 2);
        if let Some(axis) = dims.axes.iter().next().filter(|_| self.dtype().is_float()) {
            let nan =
                dims.reduce(Reduction::Min, &self.isnan().where_cond(self.arange_along(axis), constant(i32::MAX)));
            index = nan.lt(constant(i32::MAX)).where_cond(&nan, index);
        }
        self.picked(dims, &index)
    }

    /// The `i32` index of the element that sorting would put at a position. Its axis is kept.
    #[track_caller]
    fn ranked(&self, dims: ReduceDims, position: usize) -> Self {
        let axis = dims.axes.iter().next().unwrap_or(0);
        let rows = self.detach().as_rows(axis);
        let shape = rows.shape_with(rows.rank() - 1, 1);
        Self::primitive(Op::Argselect(position), &[&rows], DType::I32, shape).transpose(axis, -1)
    }

    /// The value below which a share `q` of the elements over some axes lie, interpolated linearly; NaN if any is.
    /// `q` is a number or a 0-dim tensor, or a vector, which becomes the first axis of the result.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// assert_eq!(Tensor::new([4.0, 1.0, 2.0], &Device::cpu()?).quantile(0.75, ..).item::<f32>()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn quantile(&self, q: impl Operand, axes: impl Axes) -> Self {
        self.quantile_with(q, axes, QuantileMethod::Linear)
    }

    /// As [`Tensor::quantile`], with another value between two elements.
    #[track_caller]
    pub fn quantile_with(&self, q: impl Operand, axes: impl Axes, method: QuantileMethod) -> Self {
        self.expect_float("quantile");
        let dims = ReduceDims::nonempty("quantile", self, &axes);
        let (below, fraction) = self.quantile_ranks(q.arg(), dims.count);
        let (reduced, kept): (Shape, Shape) = (0..self.rank()).partition(|&axis| dims.axes.contains(axis));
        let rows = self.to_f32().permuted(&[&kept[..], &reduced].concat());
        let rows = rows.reshaped(&[self.numel() / dims.count, dims.count]);
        let order = rows.argsort(1);
        let (lower, share) = (below.flat(), fraction.flat());
        let higher = &lower + share.gt(constant(0));
        let values = match method {
            QuantileMethod::Linear => rows.at_ranks(&order, &lower).lerp(&rows.at_ranks(&order, &higher), &share),
            QuantileMethod::Midpoint => rows.at_ranks(&order, &lower).lerp(&rows.at_ranks(&order, &higher), 0.5),
            QuantileMethod::Lower => rows.at_ranks(&order, &lower),
            QuantileMethod::Higher => rows.at_ranks(&order, &higher),
            QuantileMethod::Nearest => {
                let to_even = share.eq(constant(0.5)).logical_and(lower.bitwise_and(constant(1)));
                rows.at_ranks(&order, &(&lower + share.gt(constant(0.5)).logical_or(to_even)))
            }
        };
        // Whatever the method, `q` gets a gradient, if only of zero.
        let values = values.clone().with_grad_fn(&[&values, &share], ToSave::NOTHING, |ctx| {
            ctx.grad_inputs(|at| if at == 0 { ctx.grad_output.clone() } else { ctx.grad_output.zeros_like() })
        });
        let values = rows.isnan().any(crate::keepdim(1)).where_cond(constant(f64::NAN), values);
        let sizes = (0..self.rank()).filter_map(|axis| match dims.axes.contains(axis) {
            true => dims.keepdim.then_some(1),
            false => Some(self.shape()[axis]),
        });
        values.t().reshaped(&Shape::from_iter(below.shape().iter().copied().chain(sizes))).to_dtype(self.dtype())
    }

    /// The rank at or below each quantile of `count` elements, and how far the quantile lies beyond it.
    #[track_caller]
    fn quantile_ranks(&self, q: Arg<'_>, count: usize) -> (Self, Self) {
        let (last, device) = ((count - 1) as f64, &self.device());
        match q {
            Arg::Tensor(q) => {
                q.expect_float("quantile");
                assert!(q.rank() <= 1, "quantile: q must be a number or a vector, but its shape is {:?}", q.shape());
                let rank = q.to_f32() * last;
                let below = rank.detach().floor();
                let index = below.to_dtype(DType::I32).minimum(constant(count - 1));
                (q.is_probability().where_cond(index, constant(-1)).checked_index(count), rank - below)
            }
            Arg::Scalar(q) | Arg::Constant(q) => {
                let q = q.to_f64();
                assert!((0.0..=1.0).contains(&q), "quantile: q must be from 0 to 1, but is {q}");
                (Self::full((), (q * last) as i64, device), Self::full((), (q * last).fract(), device))
            }
        }
    }

    /// The elements of each row at some ranks, given the indices that sort the rows.
    #[track_caller]
    fn at_ranks(&self, order: &Self, ranks: &Self) -> Self {
        self.gather(1, &order.index_select(1, ranks))
    }

    /// For each of the values, the first place in the last axis of this sorted tensor at which inserting it would keep
    /// the order. This tensor is a vector, or else it and the values differ only in their last sizes.
    #[track_caller]
    pub fn searchsorted(&self, values: impl Operand) -> Self {
        self.searchsorted_with(values, SearchSorted::new())
    }

    /// As [`Tensor::searchsorted`], for the last such place or through a sorter.
    #[track_caller]
    pub fn searchsorted_with(&self, values: impl Operand, options: SearchSorted) -> Self {
        const NAME: &str = "searchsorted";
        let (last, values) = (self.existing_axis(NAME, -1), values.arg());
        let dtype = result_type(&self.arg(), &values);
        let (mut sorted, values) = (self.detach().to_dtype(dtype), values.to_tensor(dtype, self.device()).detach());
        let (ours, theirs) = (self.shape(), values.shape());
        let fits = last == 0 || (theirs.len() == ours.len() && theirs[..last] == ours[..last]);
        assert!(fits, "{NAME}: shapes {ours:?} and {theirs:?} may differ only in their last sizes");
        if let Some(sorter) = &options.sorter {
            sorter.expect_shape(NAME, "a sorter", ours);
            sorted = sorted.gathered(last, &sorter.as_index(NAME));
        }
        let sought = if last == 0 { values.flat() } else { values.clone() };
        // A bisection whose steps follow from the length alone. The place is at most `left` beyond `passed`.
        let (mut passed, mut left) = (sought.zeros_like().to_dtype(DType::I32), ours[last]);
        while left > 0 {
            let step = (left / 2).max(1);
            let probe = sorted.gathered(last, &(&passed + constant(step - 1)));
            let is_before = if options.right { probe.le(&sought) } else { probe.lt(&sought) };
            passed = is_before.where_cond(&passed + constant(step), &passed);
            left -= step;
        }
        sought.isnan().where_cond(constant(ours[last]), passed).reshaped(theirs).to_dtype(DType::I64)
    }

    /// How often each number from 0 to the largest occurs in this vector of integers. It reads the largest, and a
    /// negative one is an error.
    #[track_caller]
    pub fn bincount(&self) -> Result<Self> {
        self.bincount_with(Bincount::new())
    }

    /// As [`Tensor::bincount`]. With weights, the result has their float dtype, or `f32`.
    #[track_caller]
    pub fn bincount_with(&self, options: Bincount) -> Result<Self> {
        assert!(self.rank() == 1, "bincount: expected a vector, but the shape is {:?}", self.shape());
        let index = self.as_index("bincount").checked_index(i32::MAX as usize);
        let (weights, dtype) = match &options.weights {
            Some(weights) => (weights.to_f32(), super::promotion::floating(weights.dtype())),
            None => (index.ones_like(), DType::I64),
        };
        weights.expect_shape("bincount", "weights", self.shape());
        let needed = if self.numel() == 0 { 0 } else { index.amax(..).item::<i32>()? as usize + 1 };
        Ok(weights.unsqueeze(1).scattered(Reduction::Sum, &index, needed.max(options.minlength)).flat().to_dtype(dtype))
    }

    /// The number of nonzero elements over some axes, as `i64`.
    #[track_caller]
    pub fn count_nonzero(&self, axes: impl Axes) -> Self {
        let dims = ReduceDims::new("count_nonzero", self, &axes);
        dims.finish(&self.to_dtype(DType::Bool).count(dims), DType::I64)
    }

    /// How many of these bools hold, with the axes kept.
    #[track_caller]
    pub(super) fn count(&self, dims: ReduceDims) -> Self {
        let dtype = if i32::try_from(dims.count).is_ok() { DType::I32 } else { DType::I64 };
        dims.reduce(Reduction::Sum, &self.to_dtype(dtype))
    }
}
