//! Softmax and its logarithm. Each is one row kernel, forward and backward, and keeps only its output.

use tefra_graph::Reduction::{Max, Sum};

use super::reduction::Over;
use crate::args::constant;
use crate::autocast::precise;
use crate::autograd::Needs;
use crate::{Axis, Tensor, keepdim};

impl Tensor {
    /// `exp(x) / sum(exp(x))` along an axis, without overflow.
    #[track_caller]
    pub fn softmax(&self, axis: impl Axis) -> Self {
        self.expect_float("softmax");
        let over = Over::new("softmax", self, &keepdim(axis.signed()));
        let powers = untracked!((self.widened() - over.kept(Max, self)).exp());
        self.normalized(&powers, over.kept(Sum, &powers), over)
    }

    /// As softmax along the last axis, but a row of nothing but negative infinity gives zeros.
    #[track_caller]
    pub(super) fn masked_softmax(&self) -> Self {
        let over = Over::new("softmax", self, &keepdim(-1));
        let powers = untracked!((self.widened() - over.kept(Max, self).maximum(constant(f32::MIN))).exp());
        // Any other row holds a power of exactly 1.
        self.normalized(&powers, over.kept(Sum, &powers).maximum(constant(1)), over)
    }

    /// Divides once a row: an exact quotient for each element would cost as much again as its power. The total is
    /// between 1 and the row's length, so its reciprocal neither overflows nor loses bits.
    #[track_caller]
    fn normalized(&self, powers: &Self, total: Self, over: Over) -> Self {
        (powers * (1.0 / total)).to_dtype(precise(self.dtype())).with_rule(
            &[self],
            |_| Needs::OUTPUT,
            move |back| {
                let (g, y) = (back.gradient.widened(), back.output().widened());
                back.each(|_| (&g - over.kept(Sum, &(&g * &y))) * &y)
            },
        )
    }

    /// The logarithm of [`Tensor::softmax`], accurate where that underflows.
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Axis) -> Self {
        self.expect_float("log_softmax");
        let over = Over::new("log_softmax", self, &keepdim(axis.signed()));
        let shifted = untracked!(self.widened() - over.kept(Max, self));
        (&shifted - over.kept(Sum, &shifted.exp()).log()).to_dtype(precise(self.dtype())).with_rule(
            &[self],
            |_| Needs::OUTPUT,
            move |back| {
                let g = back.gradient.widened();
                back.each(|_| &g - back.output().opaque().widened().exp() * over.kept(Sum, &g))
            },
        )
    }
}
