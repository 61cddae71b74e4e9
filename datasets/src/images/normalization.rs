//! The mean and the deviation that pixels are measured against.

use serde::{Deserialize, Serialize};
use tefra::{Error, Result, Tensor};

use crate::messages::invalid;

/// The mean and the standard deviation of each channel. A batch holds `(pixel - mean) / deviation`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Normalization {
    mean: Vec<f32>,
    deviation: Vec<f32>,
}

#[derive(Deserialize)]
struct Unchecked {
    mean: Vec<f32>,
    deviation: Vec<f32>,
}

impl TryFrom<Unchecked> for Normalization {
    type Error = Error;

    fn try_from(unchecked: Unchecked) -> Result<Self> {
        Self::new(&unchecked.mean, &unchecked.deviation)
    }
}

impl Normalization {
    /// A finite mean and a positive deviation for each channel, for pixels from 0 to 1.
    pub fn new(mean: &[f32], deviation: &[f32]) -> Result<Self> {
        let is_sound = |(mean, &deviation): (&f32, &f32)| mean.is_finite() && deviation.is_normal() && deviation > 0.0;
        if mean.is_empty() || mean.len() != deviation.len() || !mean.iter().zip(deviation).all(is_sound) {
            let expected = "a finite mean and a positive deviation for each channel";
            return Err(invalid(format_args!("expected {expected}, but they are {mean:?} and {deviation:?}")));
        }
        Ok(Self { mean: mean.into(), deviation: deviation.into() })
    }

    /// Each channel's mean. Pixels that are bytes count as fractions of 255.
    pub fn mean(&self) -> &[f32] {
        &self.mean
    }

    /// Each channel's standard deviation, or 1 for a channel that never varies.
    pub fn deviation(&self) -> &[f32] {
        &self.deviation
    }

    /// Turns normalized images, `[.., channels, height, width]`, back into pixels from 0 to 1.
    ///
    /// # Panics
    /// If they have another number of channels.
    #[track_caller]
    pub fn denormalize(&self, images: &Tensor) -> Tensor {
        let channels = self.mean.len();
        let fits = matches!(images.shape(), [.., given, _, _] if *given == channels);
        assert!(fits, "denormalize: expected [.., {channels}, height, width], but got {images:?}");
        let [mean, deviation] =
            [&self.mean, &self.deviation].map(|values| Tensor::from_slice(values, [channels, 1, 1], &images.device()));
        images * deviation + mean
    }

    pub(crate) fn none(channels: usize) -> Self {
        Self { mean: vec![0.0; channels], deviation: vec![1.0; channels] }
    }

    pub(crate) fn of_bytes(bytes: &[u8], [channels, height, width]: [usize; 3]) -> Self {
        Self::of_channels(channels, |channel| {
            let mut counts = [0_u64; 256];
            for plane in bytes.chunks(height * width).skip(channel).step_by(channels) {
                for &byte in plane {
                    counts[usize::from(byte)] += 1;
                }
            }
            moments(counts.iter().enumerate().map(|(byte, &count)| (byte as f64 / 255.0, count as f64)))
        })
    }

    pub(crate) fn of_floats(floats: &[f32], [channels, height, width]: [usize; 3]) -> Self {
        Self::of_channels(channels, |channel| {
            let planes = floats.chunks(height * width).skip(channel).step_by(channels);
            moments(planes.flatten().map(|&pixel| (f64::from(pixel), 1.0)))
        })
    }

    fn of_channels(channels: usize, moments: impl Fn(usize) -> (f32, f32)) -> Self {
        let (mean, deviation) = (0..channels).map(moments).unzip();
        Self { mean, deviation }
    }

    /// Adds one image to a batch. A byte stands for itself divided by 255.
    pub(crate) fn append_bytes(&self, image: &[u8], batch: &mut Vec<f32>) {
        for (channel, plane) in image.chunks_exact(image.len() / self.mean.len()).enumerate() {
            let (mean, deviation) = (self.mean[channel], self.deviation[channel]);
            let (scale, shift) = (1.0 / (255.0 * deviation), mean / deviation);
            batch.extend(plane.iter().map(|&byte| f32::from(byte) * scale - shift));
        }
    }

    pub(crate) fn append_floats(&self, image: &[f32], batch: &mut Vec<f32>) {
        for (channel, plane) in image.chunks_exact(image.len() / self.mean.len()).enumerate() {
            let (mean, deviation) = (self.mean[channel], self.deviation[channel]);
            batch.extend(plane.iter().map(|pixel| (pixel - mean) / deviation));
        }
    }
}

/// The mean and the deviation of values that each occur a number of times.
fn moments(values: impl Iterator<Item = (f64, f64)> + Clone) -> (f32, f32) {
    let total = values.clone().map(|(_, count)| count).sum::<f64>().max(1.0);
    let mean = values.clone().map(|(value, count)| value * count).sum::<f64>() / total;
    let variance = values.map(|(value, count)| (value - mean).powi(2) * count).sum::<f64>() / total;
    // Rounding in the mean can leave a constant channel with a trace of variance.
    let varies = variance.sqrt() > mean.abs() * f64::from(f32::EPSILON) + f64::from(f32::MIN_POSITIVE);
    (mean as f32, if varies { variance.sqrt() as f32 } else { 1.0 })
}
