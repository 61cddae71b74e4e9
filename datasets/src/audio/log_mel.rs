//! Whisper's input: the logarithm of a power spectrogram on Slaney's mel scale (Radford et al., 2022).

use std::ops::Range;

use tefra::options::Stft;
use tefra::{Device, Result, Tensor};

use super::Audio;

/// The filters span the frequencies up to this one.
const TOP_HZ: f64 = 8000.0;
/// Power is floored at this, and at so many powers of ten below the recording's loudest.
const LEAST_POWER: f64 = 1e-10;
const DYNAMIC_RANGE: f64 = 8.0;
/// The frames of a long recording that are looked at together.
const FRAMES_AT_ONCE: usize = 3000;

/// Computes log-mel spectrograms on a device, as `WhisperFeatureExtractor` does.
///
/// ```
/// use tefra::prelude::*;
/// use tefra_datasets::LogMel;
///
/// let second = Tensor::zeros([1, 16_000], &Device::cpu()?);
/// assert_eq!(LogMel::new(80).apply(&second).shape(), [1, 80, 100]);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogMel {
    /// The number of filters.
    pub bins: usize,
    /// The samples in a second.
    pub rate: usize,
    /// The samples in a frame.
    pub n_fft: usize,
    /// The samples from one frame to the next.
    pub hop_length: usize,
}

impl LogMel {
    /// Frames of 25 ms, every 10 ms, at 16 kHz.
    pub fn new(bins: usize) -> Self {
        Self { bins, rate: 16_000, n_fft: 400, hop_length: 160 }
    }

    /// Maps whole recordings `[batch, samples]` to `[batch, bins, samples / hop_length]`.
    #[track_caller]
    pub fn apply(&self, samples: &Tensor) -> Tensor {
        let power = self.log_power(samples, true).narrow(2, 0, samples.size(1) / self.hop_length);
        Self::scale(&power, &power.amax(tefra::keepdim([1, 2])))
    }

    /// The loudest value of a recording's spectrogram, which [`LogMel::window`] needs. It takes flat memory.
    pub fn peak(&self, audio: &Audio, device: &Device) -> Result<f32> {
        let frames = audio.samples().len() / self.hop_length;
        (0..frames).step_by(FRAMES_AT_ONCE).try_fold(f32::MIN, |peak, first| {
            let part = self.log_power_of(audio, first..frames.min(first + FRAMES_AT_ONCE), device);
            Ok(peak.max(part.amax(..).item()?))
        })
    }

    /// Some frames of what [`LogMel::apply`] gives for a recording that may be too long for it: `[1, bins, frames]`.
    pub fn window(&self, audio: &Audio, frames: Range<usize>, peak: f32, device: &Device) -> Tensor {
        Self::scale(&self.log_power_of(audio, frames, device), &Tensor::from_slice(&[peak], 1, device))
    }

    fn scale(power: &Tensor, peak: &Tensor) -> Tensor {
        (power.maximum(peak - DYNAMIC_RANGE) + 4.0) / 4.0
    }

    /// The recording is mirrored at its ends.
    fn log_power_of(&self, audio: &Audio, frames: Range<usize>, device: &Device) -> Tensor {
        let (samples, half) = (audio.samples(), self.n_fft / 2);
        let last = samples.len() - 1;
        let span = frames.start * self.hop_length..(frames.end - 1) * self.hop_length + self.n_fft;
        let part = Vec::from_iter(span.map(|at| samples[last.saturating_sub(last.abs_diff(at.abs_diff(half)))]));
        audio.samples.release_pages();
        self.log_power(&Tensor::from_slice(&part, [1, part.len()], device), false)
    }

    #[track_caller]
    fn log_power(&self, samples: &Tensor, center: bool) -> Tensor {
        let (device, length) = (samples.device(), self.n_fft);
        let hann = (0..length).map(|at| (std::f64::consts::PI * at as f64 / length as f64).sin().powi(2) as f32);
        let window = Tensor::from_slice(&Vec::from_iter(hann), length, &device);
        let options = Stft::new().hop_length(self.hop_length).window(&window).center(center);
        let filters = Tensor::from_slice(&self.filters(), [self.bins, length / 2 + 1], &device);
        tefra::autocast(tefra::DType::F32, || {
            filters.matmul(&samples.stft_with(length, options).square().sum(-1)).clamp_min(LEAST_POWER).log10()
        })
    }

    /// Triangles of equal area, `[bins, n_fft / 2 + 1]`. The scale is linear up to 1 kHz, and logarithmic above.
    fn filters(&self) -> Vec<f32> {
        let (knee, step) = (15.0, 6.4_f64.ln() / 27.0);
        let hertz = |mel: f64| if mel < knee { mel * 1000.0 / knee } else { 1000.0 * (step * (mel - knee)).exp() };
        let top = knee + (TOP_HZ / 1000.0).ln() / step;
        let corners = Vec::from_iter((0..self.bins + 2).map(|at| hertz(top * at as f64 / (self.bins + 1) as f64)));
        let spacing = (self.rate / 2) as f64 / (self.n_fft / 2) as f64;
        let triangle = |corners: &[f64]| {
            let [low, middle, high] = [corners[0], corners[1], corners[2]];
            (0..=self.n_fft / 2).map(move |at| {
                let frequency = at as f64 * spacing;
                let height = ((frequency - low) / (middle - low)).min((high - frequency) / (high - middle));
                (height.max(0.0) * 2.0 / (high - low)) as f32
            })
        };
        corners.windows(3).flat_map(triangle).collect()
    }
}
