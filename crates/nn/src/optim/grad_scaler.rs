//! Dynamic loss scaling, as PyTorch's `GradScaler`. The scale, and whether a step is skipped, stay on the device.

use tefra_tensor::internal::{commit, evaluate_eagerly, gradient_map};
use tefra_tensor::{DType, Device, Gradients, Result, Scalar, Tensor};

use super::clip::total_norm;
use super::param_state::CellValues;

/// The scale stays a power of two in this range, so scaling and unscaling are exact.
const SCALES: std::ops::RangeInclusive<f64> = 1.0 / (1 << 24) as f64..=(1_u64 << 48) as f64;

pub fn is_scale(scale: f64) -> bool {
    SCALES.contains(&scale) && scale.to_bits().trailing_zeros() >= f64::MANTISSA_DIGITS - 1
}

/// Where the scale starts, and after how many good steps in a row it doubles.
#[derive(Clone, Copy, PartialEq)]
pub struct ScalerConfig {
    pub init_scale: f64,
    pub growth_interval: u32,
}

impl ScalerConfig {
    #[track_caller]
    pub fn new(init_scale: f64, growth_interval: u32) -> Self {
        assert!(is_scale(init_scale), "loss_scaling: expected a power of two from 2^-24 to 2^48, but got {init_scale}");
        let is_count = (1..=i32::MAX as u32).contains(&growth_interval);
        assert!(is_count, "loss_scaling: expected an interval from 1 to 2^31 - 1, but got {growth_interval}");
        Self { init_scale, growth_interval }
    }
}

impl Default for ScalerConfig {
    fn default() -> Self {
        Self { init_scale: 65_536.0, growth_interval: 2000 }
    }
}

/// The state of an optimizer's loss scaling, as 0-dim tensors that can be logged without waiting.
#[derive(Clone, Debug)]
pub struct LossScale {
    scale: Tensor,
    /// Steps since the scale last changed.
    pub(super) growth_tracker: Tensor,
    skipped: Tensor,
}

/// A scalar in device memory rather than a constant, so that the first step has the same plan as all later ones.
pub fn device_scalar(value: impl Into<Scalar>, dtype: DType, device: &Device) -> Tensor {
    // After a failure the tensor carries the error.
    evaluate_eagerly(device, || Tensor::zeros((), device).to_dtype(dtype).full_like(value))
}

/// Takes buffers with their values from before the step, and returns them with the values to store: the old ones if the
/// step is skipped. Without loss scaling no step is skipped, and it returns nothing.
#[track_caller]
pub(super) fn restore_buffers_if_skipped(finite: Option<&Tensor>, buffers: CellValues) -> Result<CellValues> {
    let Some(finite) = finite else { return Ok(CellValues::new()) };
    let mut restored = CellValues::with_capacity(buffers.len());
    for (cell, before) in buffers {
        let now = cell.value();
        restored.push((cell, commit(&finite.to_device(&now.device()).where_cond(&now, &before), &now)?));
    }
    Ok(restored)
}

impl LossScale {
    pub(super) fn new(scale: f64, [growth_tracker, skipped]: [i32; 2], device: &Device) -> Self {
        let [growth_tracker, skipped] = [growth_tracker, skipped].map(|count| device_scalar(count, DType::I32, device));
        Self { scale: device_scalar(scale, DType::F32, device), growth_tracker, skipped }
    }

    /// What the next loss is multiplied by, as `f32`.
    pub fn scale(&self) -> &Tensor {
        &self.scale
    }

    /// The number of steps that changed nothing because a gradient was not finite, as `i32`.
    pub fn skipped_steps(&self) -> &Tensor {
        &self.skipped
    }

    /// Scales the loss, runs the backward pass, and unscales the gradients in `f32`.
    #[track_caller]
    pub(super) fn backward(&self, loss: &Tensor) -> Gradients {
        let mut gradients = (loss.to_dtype(DType::F32) * self.scale.to_device(&loss.device())).backward();
        let inverse = self.scale.reciprocal();
        for gradient in gradient_map(&mut gradients).values_mut() {
            *gradient = gradient.to_dtype(DType::F32) * inverse.to_device(&gradient.device());
        }
        gradients
    }

    /// Whether all these gradients are finite, and the scaler's state after the step.
    #[track_caller]
    pub(super) fn update<'a>(
        &self,
        config: ScalerConfig,
        gradients: impl Iterator<Item = &'a Tensor>,
    ) -> Result<(Tensor, Self)> {
        let device = self.scale.device();
        // Clipping needs the same norm, which is then computed once.
        let finite = total_norm(gradients).unwrap_or_else(|| self.scale.clone()).to_device(&device).isfinite();
        let growth_tracker = &self.growth_tracker + 1;
        let grows = growth_tracker.ge(i64::from(config.growth_interval));
        let factor = finite.where_cond(grows.where_cond(2.0, 1.0), 0.5);
        let scale = (&self.scale * factor).maximum(*SCALES.start()).minimum(*SCALES.end());
        let scale = commit(&scale, &self.scale)?;
        let growth_tracker = finite.logical_and(grows.logical_not()).where_cond(growth_tracker, 0);
        let growth_tracker = commit(&growth_tracker, &self.growth_tracker)?;
        let skipped = commit(&finite.where_cond(&self.skipped, &self.skipped + 1), &self.skipped)?;
        Ok((finite, Self { scale, growth_tracker, skipped }))
    }
}
