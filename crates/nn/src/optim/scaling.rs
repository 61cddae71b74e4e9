//! Loss scaling. The scale, and whether a step is skipped, stay on the device.

use tefra_tensor::internal::{commit, evaluate_apart, gradient_map};
use tefra_tensor::{DType, Device, Gradients, Result, Scalar, Tensor};

use super::clip::joint_norm;
use super::engine::Pairs;

/// The scale stays a power of two in this range, so scaling and unscaling are exact.
const SCALES: std::ops::RangeInclusive<f64> = 1.0 / (1 << 24) as f64..=(1_u64 << 48) as f64;

pub fn is_scale(scale: f64) -> bool {
    SCALES.contains(&scale) && scale.to_bits().trailing_zeros() >= f64::MANTISSA_DIGITS - 1
}

/// Where the scale starts, and after how many good steps in a row it doubles.
#[derive(Clone, Copy, PartialEq)]
pub struct Policy {
    pub initial: f64,
    pub growth_interval: u32,
}

impl Policy {
    #[track_caller]
    pub fn new(initial: f64, growth_interval: u32) -> Self {
        assert!(is_scale(initial), "loss_scaling: expected a power of two from 2^-24 to 2^48, but got {initial}");
        let is_count = (1..=i32::MAX as u32).contains(&growth_interval);
        assert!(is_count, "loss_scaling: expected an interval from 1 to 2^31 - 1, but got {growth_interval}");
        Self { initial, growth_interval }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self { initial: 65_536.0, growth_interval: 2000 }
    }
}

/// The state of an optimizer's loss scaling, as 0-dim tensors that can be logged without waiting.
#[derive(Clone, Debug)]
pub struct LossScale {
    scale: Tensor,
    /// Steps since the scale last changed.
    streak: Tensor,
    skipped: Tensor,
}

/// A number in memory, so that the first step has the plan of all the others.
pub fn stored(value: impl Into<Scalar>, dtype: DType, device: &Device) -> Tensor {
    // After a failure the tensor carries the error.
    evaluate_apart(device, || Tensor::zeros((), device).to_dtype(dtype).full_like(value)).0
}

/// From buffers with their values before the step, the same with their values after it, which are those again if it is
/// skipped. Without loss scaling no step is, and there are none.
#[track_caller]
pub(super) fn undone_unless(finite: Option<&Tensor>, buffers: Pairs) -> Result<Pairs> {
    let Some(finite) = finite else { return Ok(Pairs::new()) };
    let mut settled = Pairs::with_capacity(buffers.len());
    for (cell, before) in buffers {
        let now = cell.value();
        settled.push((cell, commit(&finite.to_device(&now.device()).where_cond(&now, &before), &now)?));
    }
    Ok(settled)
}

impl LossScale {
    pub(super) fn new(scale: f64, [streak, skipped]: [i32; 2], device: &Device) -> Self {
        let [streak, skipped] = [streak, skipped].map(|count| stored(count, DType::I32, device));
        Self { scale: stored(scale, DType::F32, device), streak, skipped }
    }

    /// What the next loss is multiplied by, as `f32`.
    pub fn scale(&self) -> &Tensor {
        &self.scale
    }

    /// The number of steps that changed nothing because a gradient was not finite, as `i32`.
    pub fn skipped_steps(&self) -> &Tensor {
        &self.skipped
    }

    pub(super) fn streak(&self) -> &Tensor {
        &self.streak
    }

    /// The gradients of the loss itself, in `f32`, computed at the scale.
    #[track_caller]
    pub(super) fn backward(&self, loss: &Tensor) -> Gradients {
        let mut gradients = (loss.to_dtype(DType::F32) * self.scale.to_device(&loss.device())).backward();
        let inverse = self.scale.reciprocal();
        for gradient in gradient_map(&mut gradients).values_mut() {
            *gradient = gradient.to_dtype(DType::F32) * inverse.to_device(&gradient.device());
        }
        gradients
    }

    /// Whether a step with these gradients may be taken, and the state after it.
    #[track_caller]
    pub(super) fn after<'a>(
        &self,
        policy: Policy,
        gradients: impl Iterator<Item = &'a Tensor>,
    ) -> Result<(Tensor, Self)> {
        let device = self.scale.device();
        // Clipping needs the same norm, which is then computed once.
        let finite = joint_norm(gradients).unwrap_or_else(|| self.scale.clone()).to_device(&device).isfinite();
        let streak = &self.streak + 1;
        let grows = streak.ge(i64::from(policy.growth_interval));
        let factor = finite.where_cond(grows.where_cond(2.0, 1.0), 0.5);
        let scale = (&self.scale * factor).maximum(*SCALES.start()).minimum(*SCALES.end());
        let next = Self {
            scale: commit(&scale, &self.scale)?,
            streak: commit(&finite.logical_and(grows.logical_not()).where_cond(streak, 0), &self.streak)?,
            skipped: commit(&finite.where_cond(&self.skipped, &self.skipped + 1), &self.skipped)?,
        };
        Ok((finite, next))
    }
}
