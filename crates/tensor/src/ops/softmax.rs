//! Softmax and its logarithm. Each is one row kernel, forward and backward, and saves only its output.

use tefra_graph::Reduction::{Max, Sum};

use super::reduction::ReduceDims;
use crate::args::constant;
use crate::autocast::upcast;
use crate::autograd::ToSave;
use crate::capture::Composite;
use crate::{Axis, Tensor, keepdim};

impl Tensor {
    /// `exp(x) / sum(exp(x))` along an axis, without overflow.
    #[track_caller]
    pub fn softmax(&self, axis: impl Axis) -> Self {
        self.expect_float("softmax");
        let dims = ReduceDims::new("softmax", self, &keepdim(axis.signed()));
        let exps = no_grad!((self.to_f32() - dims.reduce(Max, self)).exp());
        self.normalized(&exps, dims.reduce(Sum, &exps), dims)
            .captured_as(|| Composite::Softmax(axis.signed()), &[Some(self)])
    }

    /// As softmax along the last axis, but a row of nothing but negative infinity gives zeros.
    #[track_caller]
    pub(super) fn masked_softmax(&self) -> Self {
        let dims = ReduceDims::new("softmax", self, &keepdim(-1));
        let exps = no_grad!((self.to_f32() - dims.reduce(Max, self).maximum(constant(f32::MIN))).exp());
        // Any other row holds an exponential of exactly 1.
        self.normalized(&exps, dims.reduce(Sum, &exps).maximum(constant(1)), dims)
    }

    /// Divides once a row: an exact division for each element would cost as much as its exponential. The total is
    /// between 1 and the row's length, so its reciprocal neither overflows nor loses bits.
    #[track_caller]
    fn normalized(&self, exps: &Self, total: Self, dims: ReduceDims) -> Self {
        (exps * (1.0 / total)).to_dtype(upcast(self.dtype())).with_unary_grad_fn(self, ToSave::OUTPUT, move |ctx| {
            let (g, y) = (ctx.grad_output.to_f32(), ctx.output().to_f32());
            (&g - dims.reduce(Sum, &(&g * &y))) * &y
        })
    }

    /// The logarithm of [`Tensor::softmax`], accurate where that underflows.
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Axis) -> Self {
        self.expect_float("log_softmax");
        let dims = ReduceDims::new("log_softmax", self, &keepdim(axis.signed()));
        let shifted = no_grad!(self.to_f32() - dims.reduce(Max, self));
        let logs = &shifted - dims.reduce(Sum, &shifted.exp()).log();
        logs.to_dtype(upcast(self.dtype()))
            .with_unary_grad_fn(self, ToSave::OUTPUT, move |ctx| {
                let g = ctx.grad_output.to_f32();
                &g - ctx.output().opaque().to_f32().exp() * dims.reduce(Sum, &g)
            })
            .captured_as(|| Composite::LogSoftmax(axis.signed()), &[Some(self)])
    }
}
