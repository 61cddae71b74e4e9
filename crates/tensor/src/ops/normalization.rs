//! Normalizations. Statistics are `f32`, and the input is the only full-size tensor that is saved for backward.

use smallvec::SmallVec;
use tefra_graph::Reduction::Sum;
use tefra_graph::Shape;

use super::mean_var::{MeanVar, centered};
use super::options::{BatchNormOptions, Normalize};
use super::promotion::{common_shape, floating, promote};
use super::reduction::ReduceDims;
use crate::args::constant;
use crate::autocast::upcast;
use crate::autograd::ToSave;
use crate::capture::Composite;
use crate::{Axes, Axis, Sizes, Tensor, is_grad_enabled, keepdim};

/// Which elements are normalized together, and how.
#[derive(Clone, Copy)]
struct Norm {
    dims: ReduceDims,
    /// Whether the mean is taken off.
    centers: bool,
    eps: f64,
}

#[derive(Clone)]
struct NormStats {
    mean: Option<Tensor>,
    rstd: Tensor,
}

impl NormStats {
    #[track_caller]
    fn normalized(&self, x: &Tensor) -> Tensor {
        centered(x, self.mean.as_ref()) * &self.rstd
    }
}

impl Norm {
    /// The statistics, and the biased variance.
    #[track_caller]
    fn statistics(self, x: &Tensor) -> (NormStats, Tensor) {
        let (mean, variance) = if self.centers {
            let MeanVar { mean, variance } = MeanVar::of(x, self.dims);
            (Some(mean), variance)
        } else {
            (None, self.dims.mean(&centered(x, None).square()))
        };
        (NormStats { mean, rstd: (&variance + self.eps).rsqrt() }, variance)
    }

    /// As [`Norm::statistics`], for the channels of `[batch, channels, ..]`. A batch too large for the cache is read
    /// only once: one kernel takes the mean and the variance of each chunk, and another merges them.
    #[track_caller]
    fn channel_statistics(self, x: &Tensor) -> (NormStats, Tensor) {
        let Some(chunks) = MeanVar::of_chunks(x) else { return self.statistics(x) };
        let MeanVar { mean, variance } = chunks.combined(0);
        let mut shape = Shape::from_elem(1, x.rank());
        shape[1] = x.shape()[1];
        let (mean, variance) = (mean.reshaped(&shape), variance.reshaped(&shape));
        (NormStats { mean: Some(mean), rstd: (&variance + self.eps).rsqrt() }, variance)
    }

    /// Normalizes, then applies a weight and a bias that broadcast to `x`.
    #[track_caller]
    fn apply(self, x: &Tensor, statistics: NormStats, [weight, bias]: [Option<Tensor>; 2]) -> Tensor {
        let dtype = upcast(x.dtype());
        let result = no_grad!(statistics.normalized(x).affine(weight.as_ref(), bias.as_ref()).to_dtype(dtype));
        let operands: SmallVec<[_; 3]> = [Some(x), weight.as_ref(), bias.as_ref()].into_iter().flatten().collect();
        let weighted = weight.is_some();
        let needs = move |operand| match operand {
            0 if weighted => ToSave::input(0) | ToSave::input(1),
            0 | 1 => ToSave::input(0),
            _ => ToSave::NOTHING,
        };
        result.with_grad_fn(&operands, ToSave::needed_by(&operands, needs), move |ctx| {
            let g = ctx.grad_output.to_f32();
            let statistics = || if is_grad_enabled() { self.statistics(&ctx.input(0)).0 } else { statistics.clone() };
            ctx.grad_inputs(|operand| match operand {
                0 => self.input_gradient(&g, &ctx.input(0), weighted.then(|| ctx.input(1)), &statistics()),
                1 if weighted => &g * statistics().normalized(&ctx.input(0)),
                _ => g.clone(),
            })
        })
    }

    fn input_gradient(self, g: &Tensor, x: &Tensor, weight: Option<Tensor>, statistics: &NormStats) -> Tensor {
        // As with `centered`, each use recomputes this, which would otherwise be stored beside the gradient.
        let g = || g.opaque().weighted(weight.as_ref());
        let along_output = self.dims.mean(&(g() * statistics.normalized(x)));
        let rest = if self.centers { g() - self.dims.mean(&g()) } else { g() };
        (rest - statistics.normalized(x) * along_output) * &statistics.rstd
    }

    /// Batch normalization's form of [`Norm::apply`]. Its weight is constant over what is normalized together, so two
    /// sums give all three gradients.
    #[track_caller]
    fn apply_per_channel(self, x: &Tensor, statistics: NormStats, weight: &Tensor, bias: &Tensor) -> Tensor {
        let result = no_grad!(statistics.normalized(x).affine(Some(weight), Some(bias)).to_dtype(x.dtype()));
        result.with_grad_fn(&[x, weight, bias], ToSave::input(0) | ToSave::input(1), move |ctx| {
            let (g, x) = (ctx.grad_output.to_f32(), ctx.input(0));
            let statistics = if is_grad_enabled() { self.channel_statistics(&x).0 } else { statistics.clone() };
            let sums = [&g * statistics.normalized(&x), g.clone()].map(|terms| self.dims.reduce(Sum, &terms));
            ctx.grad_inputs(|operand| {
                if operand > 0 {
                    return sums[operand - 1].clone();
                }
                let [along_output, mean] = sums.each_ref().map(|sum| sum / constant(self.dims.count));
                let scale = &statistics.rstd * ctx.input(1).to_f32();
                (&g - mean - statistics.normalized(&x) * along_output) * scale
            })
        })
    }

    /// As [`Norm::statistics`], for `[batch, groups, channels, pixels]`. Each channel is reduced by itself first, which
    /// gives a GPU enough rows, and reads memory in order whether channels come first or last.
    #[track_caller]
    fn group_statistics(self, x: &Tensor) -> NormStats {
        let MeanVar { mean, variance } = MeanVar::of(x, ReduceDims::with_keepdim(x, [3])).combined(2);
        NormStats { mean: Some(mean), rstd: (variance + self.eps).rsqrt() }
    }

    /// Group normalization's form of [`Norm::apply`]: two sums over each channel's pixels give all three gradients.
    #[track_caller]
    fn apply_per_group(self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
        let (statistics, dtype) = (self.group_statistics(&x.detach()), upcast(x.dtype()));
        let result = no_grad!(statistics.normalized(x).affine(Some(weight), Some(bias)).to_dtype(dtype));
        result.with_grad_fn(&[x, weight, bias], ToSave::input(0) | ToSave::input(1), move |ctx| {
            let (g, x) = (|| ctx.grad_output.opaque().to_f32(), ctx.input(0));
            let statistics = if is_grad_enabled() { self.group_statistics(&x) } else { statistics.clone() };
            let sums = [g() * statistics.normalized(&x), g()].map(|terms| terms.sum(keepdim(3)));
            ctx.grad_inputs(|operand| {
                if operand > 0 {
                    return sums[operand - 1].clone();
                }
                let weight = ctx.input(1).to_f32();
                let [along_output, mean] =
                    sums.each_ref().map(|sum| (sum * &weight).sum(keepdim(2)) / constant(self.dims.count));
                (g() * weight - mean - statistics.normalized(&x) * along_output) * &statistics.rstd
            })
        })
    }
}

/// Moves a running mean and variance toward a mean and a biased variance of `count` values.
#[track_caller]
fn update_running(running: (&mut Tensor, &mut Tensor), [mean, variance]: [&Tensor; 2], count: usize, momentum: f64) {
    let unbiased = variance * constant(count as f64 / (count - 1) as f64);
    for (running, batch) in [(running.0, mean), (running.1, &unbiased)] {
        let updated = running.detach().to_f32() * (1.0 - momentum) + batch.flat() * momentum;
        *running = updated.to_dtype(running.dtype());
    }
}

/// A weight and a bias, checked to have one shape and given another.
#[track_caller]
fn reshape_affine(
    name: &str,
    affine: [Option<&Tensor>; 2],
    expected: &[usize],
    shape: &[usize],
) -> [Option<Tensor>; 2] {
    let mut reshaped = [None, None];
    for (index, role) in ["a weight", "a bias"].into_iter().enumerate() {
        let Some(tensor) = affine[index] else { continue };
        tensor.expect_float(name);
        tensor.expect_shape(name, role, expected);
        reshaped[index] = Some(tensor.reshaped(shape));
    }
    reshaped
}

impl Tensor {
    #[track_caller]
    fn affine(&self, weight: Option<&Self>, bias: Option<&Self>) -> Self {
        match bias {
            Some(bias) => self.weighted(weight) + bias.to_f32(),
            None => self.weighted(weight),
        }
    }

    /// Brings the last axes, whose sizes are `normalized_shape`, to mean 0 and variance 1; then applies a weight and a
    /// bias of that shape. PyTorch's default for `eps` is 1e-5.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let y = Tensor::new([[1.0, 3.0], [10.0, 30.0]], &Device::cpu()?).layer_norm(2, None, None, 0.0);
    /// assert_eq!(y.to_vec::<f32>()?, [-1.0, 1.0, -1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn layer_norm(
        &self,
        normalized_shape: impl Sizes,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Self {
        self.norm_of_last_axes("layer_norm", &normalized_shape, [weight, bias], true, eps)
    }

    /// Divides the last axes, whose sizes are `normalized_shape`, by their root mean square; then applies a weight of
    /// that shape. PyTorch's default for `eps` is `f32::EPSILON`.
    #[track_caller]
    pub fn rms_norm(&self, normalized_shape: impl Sizes, weight: Option<&Self>, eps: f64) -> Self {
        self.norm_of_last_axes("rms_norm", &normalized_shape, [weight, None], false, eps)
    }

    #[track_caller]
    fn norm_of_last_axes(
        &self,
        name: &str,
        sizes: &impl Sizes,
        affine: [Option<&Self>; 2],
        centers: bool,
        eps: f64,
    ) -> Self {
        self.expect_float(name);
        let (sizes, shape) = (sizes.list(), self.shape());
        let first = shape.len().saturating_sub(sizes.len());
        let last = &shape[first..];
        let fits = !sizes.is_empty() && last.list() == sizes;
        assert!(fits, "{name}: expected the sizes of one or more last axes of shape {shape:?}, but got {sizes:?}");
        let reshaped = reshape_affine(name, affine, last, last);
        let norm = Norm { dims: ReduceDims::with_keepdim(self, first..shape.len()), centers, eps };
        let composite = || if centers { Composite::LayerNorm(first, eps) } else { Composite::RmsNorm(first, eps) };
        norm.apply(self, norm.statistics(&self.detach()).0, reshaped)
            .captured_as(composite, &[Some(self), affine[0], affine[1]])
    }

    /// Brings each group of channels of each sample of `[batch, channels, ..]` to mean 0 and variance 1; then applies a
    /// weight and a bias `[channels]`. PyTorch's default for `eps` is 1e-5.
    #[track_caller]
    pub fn group_norm(&self, num_groups: usize, weight: Option<&Self>, bias: Option<&Self>, eps: f64) -> Self {
        const NAME: &str = "group_norm";
        // With fewer, the sums of each channel are not much smaller than the input.
        const MIN_PIXELS: usize = 16;
        self.expect_float(NAME);
        let shape = self.shape();
        let divides = shape.len() >= 2 && num_groups > 0 && shape[1].is_multiple_of(num_groups);
        assert!(divides, "{NAME}: axis 1 of shape {shape:?} does not make {num_groups} groups of channels");
        let (channels, grouped) = (&shape[1..2], [num_groups, shape[1] / num_groups, 1]);
        let x = self.reshaped(&[shape[0], grouped[0], grouped[1], shape[2..].iter().product()]);
        let affine = reshape_affine(NAME, [weight, bias], channels, &grouped);
        let norm = Norm { dims: ReduceDims::with_keepdim(&x, [2, 3]), centers: true, eps };
        match affine {
            [Some(weight), Some(bias)] if x.size(3) >= MIN_PIXELS && x.numel() > 0 => {
                norm.apply_per_group(&x, &weight, &bias)
            }
            _ => norm.apply(&x, norm.statistics(&x.detach()).0, affine),
        }
        .reshaped(shape)
        .captured_as(|| Composite::GroupNorm(num_groups, eps), &[Some(self), weight, bias])
    }

    /// Brings each channel of `[batch, channels, ..]` to mean 0 and variance 1; then applies a weight and a bias
    /// `[channels]`.
    ///
    /// In training the statistics are the batch's, and the handles in `running`, a mean and a variance, are pointed at
    /// their updated values. Otherwise `running` gives the statistics.
    #[track_caller]
    pub fn batch_norm(
        &self,
        running: Option<(&mut Self, &mut Self)>,
        weight: Option<&Self>,
        bias: Option<&Self>,
        options: BatchNormOptions,
    ) -> Self {
        const NAME: &str = "batch_norm";
        let (BatchNormOptions { training, momentum, eps }, shape) = (options, self.shape());
        self.expect_float(NAME);
        assert!(training || running.is_some(), "{NAME}: outside training, it needs running statistics");
        if shape == [0] {
            return self.alias();
        }
        assert!(shape.len() >= 2, "{NAME}: expected [batch, channels, ..], but the shape is {shape:?}");
        let (channels, mut channel_shape) = (&shape[1..2], vec![1; shape.len()]);
        channel_shape[1] = shape[1];
        let given = [weight, bias];
        let [weight, bias] = reshape_affine(NAME, given, channels, &channel_shape);
        for statistic in running.iter().flat_map(|(mean, variance)| [mean, variance]) {
            statistic.expect_float(NAME);
            statistic.expect_shape(NAME, "running statistics", channels);
        }
        if let Some((mean, variance)) = running.as_ref().filter(|_| !training) {
            let scale = (variance.to_f32().reshaped(&channel_shape) + eps).rsqrt().weighted(weight.as_ref());
            let centered = self.to_f32() - mean.to_f32().reshaped(&channel_shape);
            let result = centered.affine(Some(&scale), bias.as_ref()).to_dtype(self.dtype());
            return result.captured_as(
                || Composite::BatchNorm(eps),
                &[Some(self), given[0], given[1], Some(mean), Some(variance)],
            );
        }

        let dims = ReduceDims::with_keepdim(self, (0..shape.len()).filter(|&axis| axis != 1));
        assert!(
            dims.count != 1,
            "{NAME}: training needs more than one value for each channel, but the shape is {shape:?}"
        );
        let norm = Norm { dims, centers: true, eps };
        let (statistics, variance) = norm.channel_statistics(&self.detach());
        if let (Some(running), Some(mean), 1..) = (running, &statistics.mean, dims.count) {
            update_running(running, [mean, &variance], dims.count, momentum);
        }
        let zeros = self.zeros_of(&channel_shape);
        let weight = weight.unwrap_or_else(|| zeros.ones_like());
        norm.apply_per_channel(self, statistics, &weight, bias.as_ref().unwrap_or(&zeros))
    }

    /// As [`Tensor::batch_norm`], but in training each channel of each sample has statistics of its own. The running
    /// ones move toward their mean over the batch. Without running statistics, it is always in training.
    #[track_caller]
    pub fn instance_norm(
        &self,
        running: Option<(&mut Self, &mut Self)>,
        weight: Option<&Self>,
        bias: Option<&Self>,
        options: BatchNormOptions,
    ) -> Self {
        const NAME: &str = "instance_norm";
        self.expect_float(NAME);
        let &[batch, channels, _, ..] = self.shape() else {
            panic!("{NAME}: expected [batch, channels, ..] with at least 3 axes, but the shape is {:?}", self.shape())
        };
        let affine = reshape_affine(NAME, [weight, bias], &[channels], &[channels, 1]);
        for statistic in running.iter().flat_map(|(mean, variance)| [mean, variance]) {
            statistic.expect_shape(NAME, "running statistics", &[channels]);
        }
        if running.is_some() && !options.training {
            return self.batch_norm(running, weight, bias, options);
        }
        let x = self.flatten(2, -1);
        let norm = Norm { dims: ReduceDims::with_keepdim(&x, [2]), centers: true, eps: options.eps };
        assert!(norm.dims.count != 1, "{NAME}: each channel needs several values, but the shape is {:?}", self.shape());
        let (statistics, variance) = norm.statistics(&x.detach());
        if let (Some(running), Some(mean), 1.., 1..) = (running, &statistics.mean, batch, norm.dims.count) {
            update_running(running, [&mean.mean(0), &variance.mean(0)], norm.dims.count, options.momentum);
        }
        norm.apply(&x, statistics, affine)
            .reshaped(self.shape())
            .captured_as(|| Composite::GroupNorm(channels, options.eps), &[Some(self), weight, bias])
    }

    /// Divided by the Euclidean norm over some axes, or by 1e-12 where that is less.
    #[track_caller]
    pub fn normalize(&self, axes: impl Axes) -> Self {
        self.normalize_with(axes, Normalize::new())
    }

    /// As [`Tensor::normalize`], with any norm.
    #[track_caller]
    pub fn normalize_with(&self, axes: impl Axes, options: Normalize) -> Self {
        self.expect_float("normalize");
        let x = self.to_f32();
        (&x / x.vector_norm_with(keepdim(axes), options.p).clamp_min(options.eps)).to_dtype(upcast(self.dtype()))
    }

    /// The cosine of the angle between vectors along an axis of two tensors, which broadcast.
    #[track_caller]
    pub fn cosine_similarity(&self, other: &Self, axis: impl Axis) -> Self {
        self.cosine_similarity_with(other, axis, 1e-8)
    }

    /// As [`Tensor::cosine_similarity`], where each length counts as at least `eps`, which is otherwise 1e-8.
    #[track_caller]
    pub fn cosine_similarity_with(&self, other: &Self, axis: impl Axis, eps: f64) -> Self {
        let shape = common_shape("cosine_similarity", self.shape(), other.shape());
        let mut units = [self.to_f32().expanded(&shape), other.to_f32().expanded(&shape)];
        let axis = units[0].axis("cosine_similarity", axis);
        for x in &mut units {
            // As in PyTorch, the gradient does not see the bound.
            let length = x.vector_norm(keepdim(axis));
            *x /= (&length - length.detach()) + length.detach().maximum(eps);
        }
        (&units[0] * &units[1]).sum(axis).to_dtype(upcast(floating(promote(self.dtype(), other.dtype()))))
    }
}
