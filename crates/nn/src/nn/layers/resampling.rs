//! Layers that change the resolution of `[batch, channels, ..]`.

use tefra_tensor::Tensor;
use tefra_tensor::options::{Interpolate, Interpolation, Resize};

use crate::nn::{Forward, Module};

#[derive(Clone, Debug)]
enum Target {
    Size(Vec<usize>),
    ScaleFactor(Vec<f64>),
}

/// [`Tensor::interpolate_with`] as a layer.
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// assert_eq!(nn::Upsample::new(2.0).forward(&Tensor::zeros([8, 3, 7, 7], &device)).shape(), [8, 3, 14, 14]);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone, Debug, Module)]
pub struct Upsample {
    #[module(skip)]
    target: Target,
    #[module(skip)]
    options: Interpolate,
}

impl Upsample {
    /// Scales each spatial axis by this factor.
    pub fn new(scale_factor: impl Into<f64>) -> Self {
        Self::to(Resize::ScaleFactor(&[scale_factor.into()]))
    }

    /// Resizes to given sizes, or by a factor for each axis.
    pub fn to(resize: Resize<'_>) -> Self {
        let target = match resize {
            Resize::Size(sizes) => Target::Size(sizes.into()),
            Resize::ScaleFactor(factors) => Target::ScaleFactor(factors.into()),
            _ => unreachable!("a resizing has sizes or factors"),
        };
        Self { target, options: Interpolate::new() }
    }

    settings! {
        /// Sets how values between the input's are found: the nearest by default.
        mode(Interpolation);
        /// Sets whether the centres of the corner elements coincide: not by default.
        align_corners(bool);
    }
}

impl Forward for Upsample {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let resize = match &self.target {
            Target::Size(sizes) => Resize::Size(sizes),
            Target::ScaleFactor(factors) => Resize::ScaleFactor(factors),
        };
        input.interpolate_with(resize, self.options.clone())
    }
}
