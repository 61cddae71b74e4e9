//! Fourier transforms of real signals. Complex numbers are floats with a last axis of 2, as from `torch.view_as_real`.

use tefra_graph::{DType, MAX_FFT, Op};

use super::options::{Fft, FftNorm, Stft};
use super::promotion::floating;
use crate::args::{constant, resolve_axis};
use crate::autocast::upcast;
use crate::autograd::ToSave;
use crate::primitives::SliceSpec;
use crate::{Axis, Tensor};

/// Half spectra `[rows, bins, 2]` of signals of a length, with a factor on the bins that stand for a conjugate too.
fn scale_mirrored(spectra: &Tensor, length: usize, factor: f64) -> Tensor {
    let float = Tensor::iota(spectra.shape()[1..].into(), spectra.device());
    let is_mirrored = float.ge(constant(2)).logical_and(float.lt(constant(2 * length.div_ceil(2))));
    spectra * is_mirrored.where_cond(constant(factor), constant(1.0))
}

/// [`Op::Rfft`]. Up to the mirrored bins, the two directions are each other's transposes.
#[track_caller]
fn forward(signals: &Tensor) -> Tensor {
    let [rows, length] = signals.dims();
    let spectra = signals.detach().unary_op(Op::Rfft, [rows, length / 2 + 1, 2][..].into());
    spectra.with_unary_grad_fn(signals, ToSave::NOTHING, move |ctx| {
        inverse(&scale_mirrored(ctx.grad_output, length, 0.5), length)
    })
}

/// [`Op::Irfft`].
#[track_caller]
fn inverse(spectra: &Tensor, length: usize) -> Tensor {
    let signals = spectra.detach().unary_op(Op::Irfft, [spectra.shape()[0], length][..].into());
    signals
        .with_unary_grad_fn(spectra, ToSave::NOTHING, move |ctx| scale_mirrored(&forward(ctx.grad_output), length, 2.0))
}

#[track_caller]
fn expect_length(name: &str, length: usize, shape: &[usize]) {
    let fits = (1..=MAX_FFT).contains(&length);
    assert!(fits, "{name}: expected a signal of 1 to 2^28 points, but for shape {shape:?} it has {length}");
}

impl Tensor {
    /// The discrete Fourier transform along an axis, at its first `n / 2 + 1` frequencies. The real and the imaginary
    /// part are a new last axis. It takes time in `n log n` at any length.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let spectrum = Tensor::new([1.0, 2.0, 3.0, 4.0], &Device::cpu()?).rfft(-1);
    /// assert_eq!(spectrum.to_vec::<f32>()?, [10.0, 0.0, -2.0, 2.0, -2.0, 0.0]);
    /// assert_eq!(spectrum.irfft(-1).to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn rfft(&self, axis: impl Axis) -> Self {
        self.rfft_with(axis, Fft::new())
    }

    /// As [`Tensor::rfft`], at any length or normalization.
    #[track_caller]
    pub fn rfft_with(&self, axis: impl Axis, options: Fft) -> Self {
        let axis = self.existing_axis("rfft", axis);
        let (length, x) = (options.n.unwrap_or(self.shape()[axis]), self.to_f32().movedim(axis, -1));
        expect_length("rfft", length, self.shape());
        let outer = &x.shape()[..x.rank() - 1];
        let spectra = forward(&x.resized(x.rank() - 1, length).reshaped(&[outer.iter().product(), length]));
        let spectra =
            spectra.fft_scaled(length, options.norm, FftNorm::Forward).to_dtype(upcast(floating(self.dtype())));
        spectra.reshaped(&[outer, &[length / 2 + 1, 2]].concat()).movedim(-2, axis)
    }

    /// The inverse of [`Tensor::rfft`], for a signal of even length. The axis does not count the last one, of the real
    /// and the imaginary part.
    #[track_caller]
    pub fn irfft(&self, axis: impl Axis) -> Self {
        self.irfft_with(axis, Fft::new())
    }

    /// As [`Tensor::irfft`], at any length or normalization.
    #[track_caller]
    pub fn irfft_with(&self, axis: impl Axis, options: Fft) -> Self {
        let [sizes @ .., _, 2] = self.shape() else {
            panic!("irfft: expected [.., frequencies, 2], but the shape is {:?}", self.shape())
        };
        let axis = resolve_axis("irfft", axis.signed(), sizes.len() + 1, self.shape());
        let length = options.n.unwrap_or(2 * self.shape()[axis].saturating_sub(1));
        expect_length("irfft", length, self.shape());
        let x = self.to_f32().movedim(axis, -2).resized(sizes.len(), length / 2 + 1);
        let outer = &x.shape()[..sizes.len()];
        let signals = inverse(&x.reshaped(&[outer.iter().product(), length / 2 + 1, 2]), length);
        let signals =
            signals.fft_scaled(length, options.norm, FftNorm::Backward).to_dtype(upcast(floating(self.dtype())));
        signals.reshaped(&[outer, &[length]].concat()).movedim(-1, axis)
    }

    /// The spectra of overlapping frames of `n_fft` samples, from signals `[batch, samples]`, as `[batch, frequencies,
    /// frames, 2]`. The batch axis may be left out.
    #[track_caller]
    pub fn stft(&self, n_fft: usize) -> Self {
        self.stft_with(n_fft, Stft::new())
    }

    /// As [`Tensor::stft`], with a window or other frames.
    #[track_caller]
    pub fn stft_with(&self, n_fft: usize, options: Stft) -> Self {
        self.expect_float("stft");
        let (hop, width) = (options.hop_length.unwrap_or(n_fft / 4), options.win_length.unwrap_or(n_fft));
        assert!(
            matches!(self.rank(), 1 | 2),
            "stft: expected [batch, samples] or one signal, but got {:?}",
            self.shape()
        );
        assert!(
            hop > 0 && (1..=n_fft).contains(&width),
            "stft: expected a positive hop_length, and a win_length from 1 to n_fft {n_fft}, but got {hop} and {width}"
        );
        let signals = self.to_f32().pad_with([if options.center { n_fft / 2 } else { 0 }; 2], options.pad_mode);
        assert!(n_fft <= signals.size(-1), "stft: n_fft {n_fft} is longer than signals of shape {:?}", self.shape());
        let mut frames = signals.unfold(-1, n_fft, hop);
        if options.window.is_some() || width < n_fft {
            let window = options.window.unwrap_or_else(|| Self::ones(width, &self.device()));
            window.expect_shape("stft", "a window", &[width]);
            frames *= window.to_f32().pad([(n_fft - width) / 2, (n_fft - width).div_ceil(2)]);
        }
        let norm = if options.normalized { FftNorm::Ortho } else { FftNorm::Backward };
        let mut spectra = frames.rfft_with(-1, Fft::new().norm(norm));
        if !options.onesided {
            let mirrored = spectra.sliced(SliceSpec::fixed(self.rank(), 1), (n_fft - 1) / 2).flip(-2);
            let conjugate =
                Self::iota([2][..].into(), self.device()).to_dtype(DType::Bool).where_cond(-&mirrored, &mirrored);
            spectra = Self::cat([spectra, conjugate], -2);
        }
        spectra.transpose(-2, -3).to_dtype(upcast(self.dtype()))
    }

    /// An axis cut to a size, or padded with zeros.
    #[track_caller]
    fn resized(&self, axis: usize, size: usize) -> Self {
        let kept = size.min(self.shape()[axis]);
        self.leading(axis, kept).extended(axis, [0, size - kept], super::options::PadMode::Constant(0.into()))
    }

    /// The result of the transform that the norm `direction` would divide by the length.
    #[track_caller]
    fn fft_scaled(&self, length: usize, norm: FftNorm, direction: FftNorm) -> Self {
        match norm {
            FftNorm::Ortho => self * constant((length as f64).sqrt().recip()),
            _ if norm == direction => self * constant((length as f64).recip()),
            _ => self.alias(),
        }
    }
}
