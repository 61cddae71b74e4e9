//! Running products, extremes and sums of exponentials along an axis. Each is a few scans, whatever its length.

use tefra_graph::{DType, Op, Reduction};

use super::options::PadMode;
use super::promotion::floating;
use crate::args::constant;
use crate::autocast::upcast;
use crate::autograd::ToSave;
use crate::{Axis, Tensor};

impl Tensor {
    /// The running products along an axis, in the dtypes of [`Tensor::prod`].
    #[track_caller]
    pub fn cumprod(&self, axis: impl Axis) -> Self {
        let (axis, x) = (self.axis("cumprod", axis), self.in_sum_dtype());
        let rows = x.to_dtype(x.accumulator()).as_rows(axis);
        // The product of the elements before, times what those after pass back: no zero is divided by.
        let products = rows.scanned(Reduction::Prod).with_unary_grad_fn(&rows, ToSave::ALL, |ctx| {
            ctx.output().delayed(1.0) * passed_back(&ctx.input(0), ctx.grad_output)
        });
        products.like_rows_of(self, axis).to_dtype(x.dtype())
    }

    /// The largest element so far along an axis, and its index. Of equals the last counts, and NaN is the largest.
    #[track_caller]
    pub fn cummax(&self, axis: impl Axis) -> (Self, Self) {
        self.running_extreme(Reduction::Max, self.axis("cummax", axis))
    }

    /// The smallest element so far along an axis, and its index. Of equals the last counts, and NaN is the smallest.
    #[track_caller]
    pub fn cummin(&self, axis: impl Axis) -> (Self, Self) {
        self.running_extreme(Reduction::Min, self.axis("cummin", axis))
    }

    #[track_caller]
    fn running_extreme(&self, op: Reduction, axis: usize) -> (Self, Self) {
        let (rows, last) = (self.as_rows(axis), self.rank().saturating_sub(1));
        let keys = rows.detach().comparable().to_dtype(self.accumulator());
        let extremes = keys.scanned(op);
        let is_record = keys.eq(&extremes).logical_or(keys.isnan());
        let index = is_record.where_cond(keys.arange_along(last), constant(0)).scanned(Reduction::Max);
        let values = extremes.uncompared(self.dtype()).with_gradient_of(&rows.gathered(last, &index));
        (values.like_rows_of(self, axis), index.like_rows_of(self, axis).to_dtype(DType::I64))
    }

    /// `log(cumsum(exp(x)))` along an axis, without overflow.
    #[track_caller]
    pub fn logcumsumexp(&self, axis: impl Axis) -> Self {
        let axis = self.axis("logcumsumexp", axis);
        let rows = self.to_f32().as_rows(axis);
        // Each sum is kept in units of its largest term, and is converted when a larger one comes.
        let shift = rows.scanned(Reduction::Max).clamp(constant(f32::MIN), constant(f32::MAX));
        let sums = linear_scan(&(shift.delayed(f64::NEG_INFINITY) - &shift).exp(), &(&rows - &shift).exp());
        (sums.log() + shift).like_rows_of(self, axis).to_dtype(upcast(floating(self.dtype())))
    }

    /// The scan of the last axis, detached.
    #[track_caller]
    pub(super) fn scanned(&self, op: Reduction) -> Self {
        self.detach().unary_op(Op::Scan(op), self.shape().into())
    }

    /// Each element one place later on the last axis, after a first one.
    #[track_caller]
    pub(super) fn delayed(&self, first: f64) -> Self {
        if self.numel() == 0 { self.alias() } else { self.pad_with([1, -1], PadMode::Constant(first.into())) }
    }

    /// This tensor with an axis last. A 0-dim one becomes a vector.
    #[track_caller]
    pub(super) fn as_rows(&self, axis: usize) -> Self {
        self.at_least_1d().transpose(axis, -1)
    }

    /// Undoes the [`Self::as_rows`] of a tensor.
    #[track_caller]
    fn like_rows_of(&self, original: &Self, axis: usize) -> Self {
        self.transpose(axis, -1).reshaped(original.shape())
    }
}

/// `y[i] = factors[i] * y[i - 1] + terms[i]` along the last axis.
#[track_caller]
fn linear_scan(factors: &Tensor, terms: &Tensor) -> Tensor {
    let sums = no_grad!(Tensor::primitive(Op::LinearScan, &[factors, terms], DType::F32, terms.shape().into()));
    let to_save = if factors.requires_grad() { ToSave::input(0) | ToSave::OUTPUT } else { ToSave::input(0) };
    sums.with_grad_fn(&[factors, terms], to_save, |ctx| {
        let of_terms = passed_back(&ctx.input(0), ctx.grad_output);
        ctx.grad_inputs(|operand| if operand == 0 { &of_terms * ctx.output().delayed(0.0) } else { of_terms.clone() })
    })
}

/// The transpose of [`linear_scan`]: `r[i] = factors[i + 1] * r[i + 1] + gradient[i]`.
fn passed_back(factors: &Tensor, gradient: &Tensor) -> Tensor {
    linear_scan(&factors.flip(-1).delayed(0.0), &gradient.flip(-1)).flip(-1)
}
