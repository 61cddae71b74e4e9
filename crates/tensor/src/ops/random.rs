//! Random tensors, from the thread's generator; see [`crate::seed`].

use std::f64::consts::TAU;

use tefra_graph::{DType, Shape};

use super::options::Order;
use crate::args::{constant, resolve_shape};
use crate::{Device, Sizes, Tensor, keepdim};

impl Tensor {
    /// `f32`, uniform in `[0, 1)`.
    #[track_caller]
    pub fn rand(shape: impl Sizes, device: &Device) -> Self {
        Self::random(DType::F32, resolve_shape("rand", &shape.list()), *device)
    }

    /// `f32`, from the standard normal distribution.
    #[track_caller]
    pub fn randn(shape: impl Sizes, device: &Device) -> Self {
        // The Box-Muller transform.
        let shape = resolve_shape("randn", &shape.list());
        let radius = ((-Self::rand(&shape[..], device)).log1p() * constant(-2)).sqrt();
        radius * (Self::rand(&shape[..], device) * constant(TAU)).cos()
    }

    /// As [`Tensor::rand`], with this float tensor's shape, dtype and device.
    #[track_caller]
    pub fn rand_like(&self) -> Self {
        self.expect_float("rand_like");
        let uniform = Self::rand(self.shape(), &self.device());
        let steps = match self.dtype() {
            DType::F16 => 1 << half::f16::MANTISSA_DIGITS,
            DType::BF16 => 1 << half::bf16::MANTISSA_DIGITS,
            _ => return uniform,
        };
        // Rounding to the nearest would reach 1.
        ((uniform * constant(steps)).floor() / constant(steps)).to_dtype(self.dtype())
    }

    /// As [`Tensor::randn`], with this float tensor's shape, dtype and device.
    #[track_caller]
    pub fn randn_like(&self) -> Self {
        self.expect_float("randn_like");
        Self::randn(self.shape(), &self.device()).to_dtype(self.dtype())
    }

    /// `i64`, uniform in `low..high`. Each is 63 random bits modulo the width of the range.
    #[track_caller]
    pub fn randint(low: i64, high: i64, shape: impl Sizes, device: &Device) -> Self {
        let Some(width @ 1..) = high.checked_sub(low) else {
            panic!("randint: the range {low}..{high} must hold from 1 to 2^63 - 1 integers")
        };
        Self::random_63_bits(resolve_shape("randint", &shape.list()), *device).fmod(width) + low
    }

    /// The `i64` integers `0..count`, in a random order.
    #[track_caller]
    pub fn randperm(count: usize, device: &Device) -> Self {
        Self::random_63_bits(resolve_shape("randperm", &count.list()), *device).argsort(0)
    }

    #[track_caller]
    fn random_63_bits(shape: Shape, device: Device) -> Self {
        let high = Self::random(DType::I32, shape.clone(), device).to_dtype(DType::I64);
        let bits = high * constant(1_i64 << 32) + Self::random(DType::I32, shape, device).to_dtype(DType::I64);
        bits.lt(constant(0)).where_cond(&bits + constant(i64::MIN), &bits)
    }

    /// 1 with the probability that each element gives, and otherwise 0, in its dtype. An element that is no probability
    /// gives NaN.
    #[track_caller]
    pub fn bernoulli(&self) -> Self {
        self.expect_float("bernoulli");
        let drawn = Self::rand(self.shape(), &self.device()).lt(self.detach().to_f32()).to_dtype(self.dtype());
        self.is_probability().where_cond(drawn, constant(f64::NAN))
    }

    #[track_caller]
    pub(super) fn is_probability(&self) -> Self {
        self.ge(constant(0)).logical_and(self.le(constant(1)))
    }

    /// `num_samples` different `i64` indices of the last axis, drawn in proportion to these weights.
    ///
    /// A weight that is negative or not finite, or too few that are positive, make the read fail: it reports index -1
    /// at the caller's line.
    #[track_caller]
    pub fn multinomial(&self, num_samples: usize) -> Self {
        self.multinomial_with(num_samples, false)
    }

    /// As [`Tensor::multinomial`]. With `replacement`, an index may be drawn many times.
    #[track_caller]
    pub fn multinomial_with(&self, num_samples: usize, replacement: bool) -> Self {
        self.expect_float("multinomial");
        let (last, weights, shape) = (self.existing_axis("multinomial", -1), self.detach().to_f32(), self.shape());
        let enough = shape[last] > 0 && (replacement || num_samples <= shape[last]);
        assert!(enough, "multinomial: cannot draw {num_samples} indices from the last axis of shape {shape:?}");
        let drawn = if replacement && num_samples > 1 {
            weights.draw_with_replacement(num_samples)
        } else {
            // The Gumbel top-k trick: the largest perturbed log-weights are a sample without replacement.
            let uniform = Self::rand(shape, &self.device()).maximum(constant(f32::EPSILON / 4.0));
            let speed = weights.log() - (-uniform.log()).log();
            if num_samples == 1 { speed.argmax(keepdim(last)) } else { speed.topk(num_samples, last).1 }
        };
        let are_weights = weights.ge(constant(0)).logical_and(weights.isfinite()).all(keepdim(last));
        let is_valid = are_weights.logical_and(weights.gathered(last, &drawn).gt(constant(0)));
        is_valid.where_cond(drawn, constant(-1)).checked_index(shape[last]).to_dtype(DType::I64)
    }

    /// A binary search of the running sums, for each sample.
    #[track_caller]
    fn draw_with_replacement(&self, count: usize) -> Self {
        let (last, size) = (self.rank() - 1, self.size(-1));
        // Sums are rounded by chunks, and so may step at a weight of zero. Sorted to the end, those are out of reach.
        let (weights, origins) = self.sort_with(last, Order::Descending);
        let last_positive = (weights.gt(constant(0)).sum(keepdim(last)).to_dtype(DType::I32) - constant(1)).relu();
        let sums = weights.cumsum(last);
        let target = Self::rand(&self.shape_with(last, count)[..], &self.device()) * sums.narrow(last, -1, 1);
        let mut passed = last_positive.zeros_of(target.shape());
        for bit in (0..size.next_power_of_two().ilog2()).rev() {
            let probe = (&passed + constant((1 << bit) - 1)).minimum(&last_positive);
            passed = sums.gathered(last, &probe).le(&target).where_cond(probe + constant(1), &passed);
        }
        origins.gathered(last, &passed.minimum(last_positive))
    }

    /// Zeros each element with probability `p`, and divides the rest by `1 - p`. It always drops: a layer knows whether
    /// it is training.
    #[track_caller]
    pub fn dropout(&self, p: f64) -> Self {
        self.dropped("dropout", p, self.shape())
    }

    /// As [`Tensor::dropout`], for whole channels of `[batch, channels, ..]`.
    #[track_caller]
    pub fn dropout2d(&self, p: f64) -> Self {
        let mut draws = self.data.shape.clone();
        assert!(draws.len() > 2, "dropout2d: expected [batch, channels, ..], but the shape is {draws:?}");
        draws[2..].fill(1);
        self.dropped("dropout2d", p, &draws)
    }

    /// Dropout by a mask of the shape `draws`, which broadcasts.
    #[track_caller]
    fn dropped(&self, name: &str, p: f64, draws: &[usize]) -> Self {
        self.expect_float(name);
        assert!((0.0..=1.0).contains(&p), "{name}: the probability must be from 0 to 1, but is {p}");
        if p == 0.0 {
            return self.alias();
        }
        let scale = if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 };
        Self::rand(draws, &self.device()).ge(p).where_cond(self * scale, constant(0))
    }
}
