//! The options of operations from `torch`, `torch.fft` and `torch.linalg`.

use std::convert::identity;

use super::{PadMode, some_tensor};
use crate::Tensor;

builders! {
    /// For [`Tensor::nan_to_num_with`].
    NanToNum {
        /// What replaces NaN; 0 by default.
        nan(f64): f64 = 0.0, identity;
        /// What replaces infinity; the dtype's largest number by default.
        posinf(f64): Option<f64> = None, Some;
        /// What replaces negative infinity; the dtype's lowest number by default.
        neginf(f64): Option<f64> = None, Some;
    }

    /// For [`Tensor::isclose_with`] and [`Tensor::allclose_with`].
    IsClose {
        /// The tolerance as a share of the other tensor's magnitude; 1e-5 by default.
        rtol(f64): f64 = 1e-5, identity;
        /// What is added to that; 1e-8 by default.
        atol(f64): f64 = 1e-8, identity;
        /// Whether two NaNs are close.
        equal_nan(bool): bool = false, identity;
    }

    /// For [`Tensor::diff_with`].
    DiffOptions {
        /// How many times differences are taken; once by default.
        n(usize): usize = 1, identity;
        /// What is put before the tensor first.
        prepend(&Tensor): Option<Tensor> = None, some_tensor;
        /// What is put after the tensor first.
        append(&Tensor): Option<Tensor> = None, some_tensor;
    }

    /// For [`Tensor::searchsorted_with`].
    SearchSorted {
        /// Whether a value goes after its equals, and not before them.
        right(bool): bool = false, identity;
        /// The indices that sort the sequence, if it is not sorted itself.
        sorter(&Tensor): Option<Tensor> = None, some_tensor;
    }

    /// For [`Tensor::bincount_with`].
    Bincount {
        /// What each element adds to its bin, in place of 1.
        weights(&Tensor): Option<Tensor> = None, some_tensor;
        /// The least number of bins.
        minlength(usize): usize = 0, identity;
    }

    /// For [`Tensor::rfft_with`] and [`Tensor::irfft_with`].
    Fft {
        /// The length of the real signal. The operand is cut to fit, or padded with zeros.
        n(usize): Option<usize> = None, Some;
        /// Which direction divides by the length; [`FftNorm::Backward`] by default.
        norm(FftNorm): FftNorm = FftNorm::Backward, identity;
    }

    /// For [`Tensor::stft_with`].
    Stft {
        /// The distance between frames; a quarter of `n_fft` by default.
        hop_length(usize): Option<usize> = None, Some;
        /// The length of the window, which is centred in its frame; `n_fft` by default.
        win_length(usize): Option<usize> = None, Some;
        /// The window; ones by default.
        window(&Tensor): Option<Tensor> = None, some_tensor;
        /// Whether the signal is padded so that frame `t` has its centre at `t * hop_length`; it is by default.
        center(bool): bool = true, identity;
        /// How it is padded; [`PadMode::Reflect`] by default.
        pad_mode(PadMode): PadMode = PadMode::Reflect, identity;
        /// Whether the result is divided by `sqrt(n_fft)`.
        normalized(bool): bool = false, identity;
        /// Whether only the first `n_fft / 2 + 1` frequencies are given; they are by default.
        onesided(bool): bool = true, identity;
    }

    /// For [`Tensor::solve_triangular_with`].
    SolveTriangular {
        /// Whether the upper triangle is read, and not the lower.
        upper(bool): bool = false, identity;
        /// Whether the equation is `A X = B`, as by default, or `X A = B`.
        left(bool): bool = true, identity;
        /// Whether the diagonal is taken for ones, and not read.
        unitriangular(bool): bool = false, identity;
    }
}

/// Which direction of an FFT divides by the length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FftNorm {
    /// The inverse one.
    #[default]
    Backward,
    /// The forward one.
    Forward,
    /// Each, by its square root.
    Ortho,
}

/// What [`Tensor::quantile_with`] gives between two elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuantileMethod {
    /// The point on the line between them.
    #[default]
    Linear,
    /// The smaller.
    Lower,
    /// The larger.
    Higher,
    /// The nearer, or halfway the one of even rank.
    Nearest,
    /// Their mean.
    Midpoint,
}

/// How [`Tensor::scatter_reduce`] combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScatterReduce {
    /// Their sum.
    Sum,
    /// Their product.
    Prod,
    /// Their mean, which for integers is rounded down.
    Mean,
    /// The largest. Equals share the gradient.
    Amax,
    /// The smallest. Equals share the gradient.
    Amin,
}

/// The order of the first two axes of [`Tensor::meshgrid_with`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Indexing {
    /// That of the vectors, as for a matrix.
    #[default]
    Ij,
    /// Swapped, as for an image.
    Xy,
}
