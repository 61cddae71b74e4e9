//! Activation functions. Each saves one tensor for its backward function, and computes half types in `f32`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use tefra_graph::Unary;

use super::options::{Approximate, Softplus};
use super::promotion::floating;
use crate::args::constant;
use crate::autograd::ToSave;
use crate::capture::Composite;
use crate::context::SiteGuard;
use crate::{Axis, Operand, Tensor};

/// `sqrt(2 / pi)`.
const GELU_SCALE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;
const SELU_ALPHA: f64 = 1.6732632423543772;
const SELU_SCALE: f64 = 1.0507009873554805;

/// The standard normal distribution function.
fn normal_cdf(x: &Tensor) -> Tensor {
    x.float_unary(Unary::NormalCdf)
}

/// Its approximation `(1 + tanh(u)) / 2`, as `sigmoid(2 u)`, which does not cancel in the lower tail.
fn tanh_normal_cdf(x: &Tensor) -> Tensor {
    (x * (x.square() * constant(2.0 * GELU_SCALE * GELU_CUBIC) + constant(2.0 * GELU_SCALE)))
        .float_unary(Unary::Logistic)
}

impl Tensor {
    /// The density of the standard normal distribution.
    pub(crate) fn normal_pdf(&self) -> Self {
        (self.square() * constant(-0.5)).float_unary(Unary::FastExp) * constant(GELU_SCALE / 2.0)
    }

    /// `max(x, 0)`.
    #[track_caller]
    pub fn relu(&self) -> Self {
        // The output shows where the input was positive, and the next layer saves it anyway.
        no_grad!(self.maximum(constant(false)))
            .with_unary_grad_fn(self, ToSave::OUTPUT, |ctx| {
                ctx.output().le(constant(0)).where_cond(constant(0), ctx.grad_output)
            })
            .captured_as(|| Composite::Relu, &[Some(self)])
    }

    /// `x` where it is positive, and `negative_slope * x` elsewhere. PyTorch's default slope is 0.01.
    #[track_caller]
    pub fn leaky_relu(&self, negative_slope: f64) -> Self {
        self.expect_float("leaky_relu");
        self.gt(constant(0)).where_cond(self, self * negative_slope)
    }

    /// `1 / (1 + e^-x)`.
    #[track_caller]
    pub fn sigmoid(&self) -> Self {
        no_grad!(((-self.to_f32()).exp() + constant(1)).reciprocal().to_dtype(floating(self.dtype())))
            .with_unary_grad_fn(self, ToSave::OUTPUT, |ctx| {
                let y = ctx.output().to_f32();
                ctx.grad_output.to_f32() * (-&y + constant(1)) * &y
            })
            .captured_as(|| Composite::Sigmoid, &[Some(self)])
    }

    /// `log(sigmoid(x))`, accurate in both tails.
    #[track_caller]
    pub fn logsigmoid(&self) -> Self {
        self.with_derivative(|x| x.minimum(constant(0)) - (-x.abs()).exp().log1p(), |x| (-x).sigmoid())
    }

    /// `x * sigmoid(x)`.
    #[track_caller]
    pub fn silu(&self) -> Self {
        self.expect_float("silu");
        self.with_derivative(
            |x| x * x.float_unary(Unary::Logistic),
            |x| {
                let gate = x.float_unary(Unary::Logistic);
                (x * (-&gate + constant(1)) + constant(1)) * gate
            },
        )
        .captured_as(|| Composite::Silu, &[Some(self)])
    }

    /// `x` times the probability that a standard normal number is below it.
    #[track_caller]
    pub fn gelu(&self) -> Self {
        self.gelu_with(Approximate::None)
    }

    /// As [`Tensor::gelu`], or its approximation.
    #[track_caller]
    pub fn gelu_with(&self, approximate: Approximate) -> Self {
        self.expect_float("gelu");
        match approximate {
            Approximate::None => self.with_derivative(|x| x * normal_cdf(x), |x| normal_cdf(x) + x * x.normal_pdf()),
            Approximate::Tanh => self.with_derivative(
                |x| x * tanh_normal_cdf(x),
                |x| {
                    let gate = tanh_normal_cdf(x);
                    let inner = x.square() * constant(6.0 * GELU_SCALE * GELU_CUBIC) + constant(2.0 * GELU_SCALE);
                    &gate * (-&gate + constant(1)) * x * inner + gate
                },
            ),
        }
        .captured_as(|| Composite::Gelu(approximate), &[Some(self)])
    }

    /// `log(1 + e^x)`.
    #[track_caller]
    pub fn softplus(&self) -> Self {
        self.softplus_with(Softplus::new())
    }

    /// `log(1 + e^(beta x)) / beta`.
    #[track_caller]
    pub fn softplus_with(&self, options: Softplus) -> Self {
        self.expect_float("softplus");
        let Softplus { beta, threshold } = options;
        self.with_derivative(
            |x| {
                let scaled = x * beta;
                scaled.gt(threshold).where_cond(x, (-&scaled).logsigmoid() / -beta)
            },
            move |x| {
                let scaled = x * beta;
                scaled.gt(threshold).where_cond(constant(1), scaled.sigmoid())
            },
        )
    }

    // ANCHOR: mish
    /// `x * tanh(softplus(x))`.
    #[track_caller]
    pub fn mish(&self) -> Self {
        self.expect_float("mish");
        self.with_derivative(
            |x| x * x.softplus().tanh(),
            |x| {
                let gate = x.softplus().tanh();
                x * x.sigmoid() * (-gate.square() + constant(1)) + gate
            },
        )
    }
    // ANCHOR_END: mish

    /// `x` where it is positive, and `e^x - 1` elsewhere.
    #[track_caller]
    pub fn elu(&self) -> Self {
        self.elu_with(1.0)
    }

    /// `x` where it is positive, and `alpha * (e^x - 1)` elsewhere.
    #[track_caller]
    pub fn elu_with(&self, alpha: f64) -> Self {
        self.expect_float("elu");
        self.with_derivative(
            |x| x.gt(constant(0)).where_cond(x, x.expm1() * alpha),
            move |x| x.gt(constant(0)).where_cond(constant(1), x.clamp_max(constant(0)).exp() * alpha),
        )
    }

    /// The scaled [`Tensor::elu`] that keeps a mean of 0 and a variance of 1.
    #[track_caller]
    pub fn selu(&self) -> Self {
        self.expect_float("selu");
        (self.to_f32().elu_with(SELU_ALPHA) * constant(SELU_SCALE)).to_dtype(self.dtype())
    }

    /// `x` held between 0 and 6.
    #[track_caller]
    pub fn relu6(&self) -> Self {
        self.hardtanh(0.0, 6.0)
    }

    /// As [`Tensor::leaky_relu`], with a learnable slope: one, or one for each channel of `[batch, channels, ..]`.
    #[track_caller]
    pub fn prelu(&self, weight: &Self) -> Self {
        self.expect_float("prelu");
        weight.expect_float("prelu");
        let channels = self.shape().get(1).copied().unwrap_or(1);
        let fits = weight.rank() <= 1 && [1, channels].contains(&weight.numel());
        assert!(fits, "prelu: shape {:?} takes 1 or {channels} slopes, but got {:?}", self.shape(), weight.shape());
        self.gt(constant(0)).where_cond(self, (self * weight.along(1, self.rank())).to_dtype(self.dtype()))
    }

    /// `clamp(x + 3, 0, 6) / 6`.
    #[track_caller]
    pub fn hardsigmoid(&self) -> Self {
        self.expect_float("hardsigmoid");
        self.with_derivative(
            |x| (x + constant(3)).relu6() * constant(1.0 / 6.0),
            |x| x.abs().lt(constant(3)).where_cond(constant(1.0 / 6.0), constant(0.0)),
        )
    }

    /// `x * clamp(x + 3, 0, 6) / 6`.
    #[track_caller]
    pub fn hardswish(&self) -> Self {
        self.expect_float("hardswish");
        self.with_derivative(
            |x| x * (x + constant(3)).clamp(constant(0), constant(6)) / constant(6),
            |x| {
                let above = x.ge(constant(3)).where_cond(constant(1), x / constant(3) + constant(0.5));
                x.le(constant(-3)).where_cond(constant(0), above)
            },
        )
    }

    /// As [`Tensor::clamp`], in this tensor's dtype and with no gradient at the bounds. PyTorch's defaults are -1 and 1.
    #[track_caller]
    pub fn hardtanh(&self, min_val: f64, max_val: f64) -> Self {
        assert!(min_val <= max_val, "hardtanh: the lower bound {min_val} is above the upper bound {max_val}");
        let bounds =
            move |x: &Self| [min_val, max_val].map(|bound| bound.arg().to_tensor(x.dtype(), x.device()).into_owned());
        let _site = SiteGuard::here();
        let [min, max] = bounds(self);
        let result = no_grad!(self.le(&min).where_cond(&min, self.ge(&max).where_cond(&max, self)));
        result.with_unary_grad_fn(self, ToSave::OUTPUT, move |ctx| {
            let y = ctx.output();
            let [min, max] = bounds(&y);
            y.le(min).where_cond(constant(0), y.ge(max).where_cond(constant(0), ctx.grad_output))
        })
    }

    /// The first half of an axis times the sigmoid of the second.
    #[track_caller]
    pub fn glu(&self, axis: impl Axis) -> Self {
        self.expect_float("glu");
        let (axis, shape) = (self.existing_axis("glu", axis), self.shape());
        assert!(shape[axis].is_multiple_of(2), "glu: axis {axis} of shape {shape:?} cannot be halved");
        let halves = self.to_f32().chunk(2, axis);
        (&halves[0] * halves[1].sigmoid()).to_dtype(self.dtype())
    }
}
