//! Losses that compare element by element. One of the input and the target may broadcast to the other, unless it says
//! otherwise.

use tefra_graph::DType;

use super::options::{Bce, BceWithLogits, HuberLoss, KlDiv, Reduction, SmoothL1Loss};
use super::promotion::{common_shape, result_type};
use crate::args::constant;
use crate::autocast::upcast;
use crate::autograd::ToSave;
use crate::{Operand, Tensor};

/// Declares losses with their default options, under which each is the mean over the elements.
macro_rules! mean_losses {
    ($($(#[$doc:meta])* $name:ident => $with:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, target: &Self) -> Self {
            self.$with(target, Reduction::Mean)
        }
    )*};
}

impl Tensor {
    mean_losses! {
        /// The mean of `(self - target)^2`.
        mse_loss => mse_loss_with;
        /// The mean of `|self - target|`.
        l1_loss => l1_loss_with;
        /// The mean of `d^2 / 2` for distances `d` up to 1, and of `d - 1/2` beyond.
        huber_loss => huber_loss_with;
        /// The same as [`Tensor::huber_loss`]. They differ away from their defaults.
        smooth_l1_loss => smooth_l1_loss_with;
        /// The mean cross-entropy of probabilities against targets of the same shape. Logarithms count as at least -100,
        /// and an input or a target that is no probability gives NaN.
        binary_cross_entropy => binary_cross_entropy_with;
        /// [`Tensor::binary_cross_entropy`] of the sigmoid of these logits, accurate however large they are.
        binary_cross_entropy_with_logits => binary_cross_entropy_with_logits_with;
        /// The mean over all elements of `target * (log(target) - self)`, where this tensor holds log-probabilities.
        kl_div => kl_div_with;
    }

    /// The input and the target in `f32`, and the dtype of their loss.
    #[track_caller]
    fn loss_operands(&self, name: &str, target: &Self) -> (Self, Self, DType) {
        self.expect_float(name);
        let (ours, theirs) = (self.shape(), target.shape());
        let common = common_shape(name, ours, theirs);
        assert!(
            common.iter().product::<usize>() <= self.numel().max(target.numel()),
            "{name}: an input of shape {ours:?} and a target of shape {theirs:?} would both be broadcast, to {common:?}; \
             give them one shape with squeeze or reshape, or with expand if every pair is meant"
        );
        (self.to_f32(), target.to_f32(), upcast(result_type(&self.arg(), &target.arg())))
    }

    /// As [`Tensor::mse_loss`], with any reduction.
    #[track_caller]
    pub fn mse_loss_with(&self, target: &Self, reduction: Reduction) -> Self {
        let (x, target, dtype) = self.loss_operands("mse_loss", target);
        (x - target).square().reduce_losses(reduction, dtype)
    }

    /// As [`Tensor::l1_loss`], with any reduction.
    #[track_caller]
    pub fn l1_loss_with(&self, target: &Self, reduction: Reduction) -> Self {
        let (x, target, dtype) = self.loss_operands("l1_loss", target);
        (x - target).abs().reduce_losses(reduction, dtype)
    }

    /// `d^2 / 2` for distances `d` up to `delta`, and `delta * (d - delta / 2)` beyond.
    #[track_caller]
    pub fn huber_loss_with(&self, target: &Self, options: impl Into<HuberLoss>) -> Self {
        let HuberLoss { delta, reduction } = options.into();
        let (x, target, dtype) = self.loss_operands("huber_loss", target);
        assert!(delta > 0.0, "huber_loss: delta must be positive, but is {delta}");
        (x - target).huber(delta, 1.0, delta).reduce_losses(reduction, dtype)
    }

    /// `d^2 / (2 beta)` for distances `d` up to `beta`, and `d - beta / 2` beyond.
    #[track_caller]
    pub fn smooth_l1_loss_with(&self, target: &Self, options: impl Into<SmoothL1Loss>) -> Self {
        let SmoothL1Loss { beta, reduction } = options.into();
        assert!(beta >= 0.0, "smooth_l1_loss: beta must not be negative, but is {beta}");
        let (x, target, dtype) = self.loss_operands("smooth_l1_loss", target);
        (x - target).huber(beta, if beta > 0.0 { 1.0 / beta } else { 0.0 }, 1.0).reduce_losses(reduction, dtype)
    }

    /// A parabola within `bend` of zero, and straight lines outside.
    #[track_caller]
    fn huber(&self, bend: f64, curvature: f64, slope: f64) -> Self {
        let distance = self.abs();
        distance.lt(bend).where_cond(self.square() * (curvature / 2.0), (&distance - bend / 2.0) * slope)
    }

    /// As [`Tensor::binary_cross_entropy`], with weights or another reduction.
    #[track_caller]
    pub fn binary_cross_entropy_with(&self, target: &Self, options: impl Into<Bce>) -> Self {
        let options = options.into();
        let (x, target, dtype) = self.binary_operands("binary_cross_entropy", target, &[&options.weight]);
        let losses = no_grad!({
            let (yes, no) = (x.log().maximum(constant(-100)), (-&x).log1p().maximum(constant(-100)));
            target.is_probability().where_cond((&target - constant(1)) * no - &target * yes, constant(f64::NAN))
        });
        let losses = losses.with_grad_fn(&[&x, &target], ToSave::input(0) | ToSave::input(1), |ctx| {
            let (g, x) = (ctx.grad_output, ctx.input(0));
            ctx.grad_inputs(|operand| match operand {
                0 => g * (&x - ctx.input(1)) / ((-&x + constant(1)) * &x).clamp_min(constant(1e-12)),
                _ => g * ((-&x).log1p() - x.log()),
            })
        });
        losses.weighted(options.weight.as_ref()).reduce_losses(options.reduction, dtype)
    }

    /// As [`Tensor::binary_cross_entropy_with_logits`], with weights or another reduction.
    #[track_caller]
    pub fn binary_cross_entropy_with_logits_with(&self, target: &Self, options: impl Into<BceWithLogits>) -> Self {
        let BceWithLogits { weight, pos_weight, reduction } = options.into();
        let (x, target, dtype) =
            self.binary_operands("binary_cross_entropy_with_logits", target, &[&weight, &pos_weight]);
        let losses =
            (&target - constant(1)) * (-&x).logsigmoid() - target.weighted(pos_weight.as_ref()) * x.logsigmoid();
        losses.weighted(weight.as_ref()).reduce_losses(reduction, dtype)
    }

    #[track_caller]
    fn binary_operands(&self, name: &str, target: &Self, weights: &[&Option<Self>]) -> (Self, Self, DType) {
        target.expect_shape(name, "a target", self.shape());
        for weight in weights.iter().copied().flatten() {
            weight.expect_broadcasts_to(name, "a weight", self.shape());
        }
        self.loss_operands(name, target)
    }

    /// As [`Tensor::kl_div`], with another reduction or a target of logarithms.
    #[track_caller]
    pub fn kl_div_with(&self, target: &Self, options: impl Into<KlDiv>) -> Self {
        let options = options.into();
        let (x, target, dtype) = self.loss_operands("kl_div", target);
        let losses = if options.log_target {
            target.exp() * (&target - x)
        } else {
            &target * (target.eq(constant(0)).where_cond(constant(1), &target).log() - x)
        };
        match options.reduction {
            // The batch size is the input's, even where it was broadcast to the target.
            Reduction::BatchMean => (losses.sum(..) / constant(self.at_least_1d().size(0))).to_dtype(dtype),
            reduction => losses.reduce_losses(reduction, dtype),
        }
    }
}
