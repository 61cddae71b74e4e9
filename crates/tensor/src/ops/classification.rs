//! Losses and accuracy over classes. The classes are axis 1, or axis 0 of a single sample.

use tefra_graph::DType;
use tefra_graph::Reduction::{Max, Sum};
use tefra_graph::Unary::FastExp;

use super::options::{CrossEntropy, NllLoss, Reduction};
use super::reduction::ReduceDims;
use crate::args::constant;
use crate::autocast::upcast;
use crate::autograd::ToSave;
use crate::{Tensor, is_grad_enabled};

/// The class axis of some scores.
#[track_caller]
fn classes(name: &str, scores: &Tensor) -> (usize, ReduceDims) {
    scores.expect_float(name);
    assert!(scores.rank() > 0, "{name}: the scores need an axis of classes, but they are 0-dim");
    let axis = usize::from(scores.rank() > 1);
    (axis, ReduceDims { keepdim: false, ..ReduceDims::with_keepdim(scores, [axis]) })
}

/// The weights of the classes, along their axis.
#[track_caller]
fn class_weights(name: &str, scores: &Tensor, weight: Option<&Tensor>) -> Option<Tensor> {
    let ((axis, dims), weight) = (classes(name, scores), weight?);
    weight.expect_shape(name, "a weight", &[dims.count]);
    Some(weight.to_f32().along(axis, scores.rank()))
}

/// Labels, with an axis of size 1 where the scores have their classes.
#[derive(Clone)]
struct Labels {
    axis: usize,
    dims: ReduceDims,
    /// Checked, and zero where the sample does not count.
    index: Tensor,
    is_counted: Tensor,
}

impl Labels {
    #[track_caller]
    fn new(name: &str, scores: &Tensor, labels: &Tensor, ignore_index: i64) -> Self {
        let (axis, dims) = classes(name, scores);
        let mut expected = scores.data.shape.clone();
        expected.remove(axis);
        assert!(
            labels.shape() == &expected[..] || (scores.rank() == 1 && labels.shape() == [1]),
            "{name}: scores of shape {:?} have their classes on axis {axis} and need labels of shape {expected:?}, \
             but got {:?}",
            scores.shape(),
            labels.shape()
        );
        let labels = labels.as_index(name).reshaped(&scores.shape_with(axis, 1));
        let is_counted = labels.ne(ignore_index);
        Self { axis, dims, index: is_counted.where_cond(&labels, constant(0)).checked_index(dims.count), is_counted }
    }

    /// What the sum of the losses is divided by, if anything.
    #[track_caller]
    fn divisor(&self, reduction: Reduction, weights: Option<&Tensor>) -> Option<Tensor> {
        match (reduction, weights) {
            (Reduction::Mean, None) => Some(self.is_counted.sum_to_size(&[]).to_f32()),
            (Reduction::Mean, Some(weights)) => Some(self.is_counted.where_cond(weights, constant(0)).sum_to_size(&[])),
            (Reduction::BatchMean, _) => {
                Some(Tensor::filled(self.index.size(0).into(), true, DType::F32, &[], self.index.device()))
            }
            _ => None,
        }
    }

    #[track_caller]
    fn reduce(&self, losses: &Tensor, reduction: Reduction, divisor: Option<&Tensor>, dtype: DType) -> Tensor {
        let losses = self.is_counted.where_cond(losses, constant(0));
        match (reduction, divisor) {
            (Reduction::None, _) => self.dims.finish(&losses, dtype),
            (_, None) => losses.sum_to_size(&[]).to_dtype(dtype),
            (_, Some(divisor)) => (losses.sum_to_size(&[]) / divisor).to_dtype(dtype),
        }
    }

    /// The general loss, from `f32` logarithms of probabilities.
    #[track_caller]
    fn loss(&self, logs: &Tensor, weights: Option<Tensor>, smoothing: Option<f64>, reduction: Reduction) -> Tensor {
        let mut losses = -logs.gather_one(self.axis, &self.index);
        let mut own_weight = None;
        if let Some(weights) = &weights {
            losses *= &*own_weight.insert(weights.gathered(self.axis, &self.index));
        }
        if let Some(smoothing) = smoothing {
            let spread = self.dims.mean(&logs.weighted(weights.as_ref()));
            // Without smoothing, a class that is ruled out with negative infinity must not matter.
            let spread = Tensor::full((), smoothing > 0.0, &logs.device()).where_cond(spread, constant(0));
            losses = losses * (1.0 - smoothing) - spread * smoothing;
        }
        self.reduce(&losses, reduction, self.divisor(reduction, own_weight.as_ref()).as_ref(), DType::F32)
    }

    /// Cross-entropy without weights or smoothing. One row kernel gives the losses and, in the same flush, the gradient.
    #[track_caller]
    fn fused_cross_entropy(self, logits: &Tensor, reduction: Reduction) -> Tensor {
        let (x, divisor) = (logits.detach(), self.divisor(reduction, None));
        let largest = self.dims.reduce(Max, &x);
        let total = self.dims.reduce(Sum, &(x.to_f32() - &largest).float_unary(FastExp));
        // A sum picks the label's score, where a gather would keep the gradient from overwriting the logits.
        let label_logit = x.arange_along(self.axis).eq(&self.index).where_cond(x.opaque().to_f32(), constant(0));
        let losses = total.log() - (self.dims.reduce(Sum, &label_logit) - &largest);
        let loss = self.reduce(&losses, reduction, divisor.as_ref(), upcast(x.dtype()));
        loss.with_unary_grad_fn(logits, ToSave::input(0), move |ctx| {
            let x = ctx.input(0).opaque().to_f32();
            let probabilities = if is_grad_enabled() {
                x.softmax(self.axis)
            } else {
                (&x - &largest).float_unary(FastExp) * (1.0 / &total)
            };
            let g = ctx.grad_output.to_f32();
            let scale = match (reduction, &divisor) {
                (Reduction::None, _) => g.reshaped(self.index.shape()),
                (_, None) => g,
                (_, Some(divisor)) => g / divisor,
            };
            let errors = probabilities - x.arange_along(self.axis).eq(&self.index);
            self.is_counted.where_cond(&errors * &scale, constant(0))
        })
    }
}

impl Tensor {
    /// The mean cross-entropy of logits `[batch, classes, ..]`, against integer labels `[batch, ..]` or against
    /// probabilities of the logits' shape. Samples labelled -100 do not count; any other label that is no class is an
    /// error from the next read or optimizer step.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let device = Device::cpu()?;
    /// let loss = Tensor::zeros([2, 4], &device).cross_entropy(&Tensor::new([3, 0], &device));
    /// assert!((loss.item::<f32>()? - 4_f32.ln()).abs() < 1e-6);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn cross_entropy(&self, target: &Self) -> Self {
        self.cross_entropy_with(target, CrossEntropy::new())
    }

    /// As [`Tensor::cross_entropy`], with class weights, smoothing or another reduction.
    #[track_caller]
    pub fn cross_entropy_with(&self, target: &Self, options: impl Into<CrossEntropy>) -> Self {
        const NAME: &str = "cross_entropy";
        let CrossEntropy { weight, ignore_index, reduction, label_smoothing } = options.into();
        let smoothing = label_smoothing.unwrap_or(0.0);
        assert!((0.0..=1.0).contains(&smoothing), "{NAME}: label_smoothing must be from 0 to 1, but is {smoothing}");
        let ((axis, dims), weights) = (classes(NAME, self), class_weights(NAME, self, weight.as_ref()));
        if target.dtype().is_float() {
            target.expect_shape(NAME, "integer labels, or probabilities", self.shape());
            assert!(ignore_index < 0, "{NAME}: ignore_index is for labels, but the target holds probabilities");
            let target = target.to_f32() * (1.0 - smoothing) + smoothing / dims.count as f64;
            let terms = (self.to_f32().log_softmax(axis) * target).weighted(weights.as_ref());
            return dims.finish(&-dims.reduce(Sum, &terms), DType::F32).reduce_losses(reduction, self.dtype());
        }
        let labels = Labels::new(NAME, self, target, ignore_index);
        if weights.is_none() && label_smoothing.is_none() {
            return labels.fused_cross_entropy(self, reduction);
        }
        let logs = self.to_f32().log_softmax(axis);
        labels.loss(&logs, weights, label_smoothing, reduction).to_dtype(upcast(self.dtype()))
    }

    /// The mean of minus the element that each label names, of log-probabilities `[batch, classes, ..]`.
    #[track_caller]
    pub fn nll_loss(&self, target: &Self) -> Self {
        self.nll_loss_with(target, NllLoss::new())
    }

    /// As [`Tensor::nll_loss`], with class weights or another reduction.
    #[track_caller]
    pub fn nll_loss_with(&self, target: &Self, options: impl Into<NllLoss>) -> Self {
        let options = options.into();
        let weights = class_weights("nll_loss", self, options.weight.as_ref());
        let labels = Labels::new("nll_loss", self, target, options.ignore_index);
        labels.loss(&self.to_f32(), weights, None, options.reduction).to_dtype(upcast(self.dtype()))
    }

    /// The fraction of samples whose largest score is that of their label, as a 0-dim `f32` tensor. Shapes and labels
    /// are as for [`Tensor::cross_entropy`].
    #[track_caller]
    pub fn accuracy(&self, labels: &Self) -> Self {
        let labels = Labels::new("accuracy", self, labels, CrossEntropy::new().ignore_index);
        let hits = self.arg_extreme(Max, labels.dims).eq(&labels.index).to_f32();
        labels.reduce(&hits, Reduction::Mean, labels.divisor(Reduction::Mean, None).as_ref(), DType::F32)
    }

    /// This `f32` tensor times a weight, if there is one.
    #[track_caller]
    pub(super) fn weighted(&self, weight: Option<&Self>) -> Self {
        match weight {
            Some(weight) => self * weight.to_f32(),
            None => self.alias(),
        }
    }

    /// The result of a loss, from the `f32` losses of its elements.
    #[track_caller]
    pub(super) fn reduce_losses(&self, reduction: Reduction, dtype: DType) -> Self {
        let reduced = match reduction {
            Reduction::None => self.alias(),
            Reduction::Mean => self.mean(..),
            Reduction::Sum => self.sum(..),
            Reduction::BatchMean => self.sum(..) / constant(self.shape().first().copied().unwrap_or(1)),
        };
        reduced.to_dtype(upcast(dtype))
    }
}
