//! The means and variances of normalizations. A large batch is reduced in chunks, so that it is read from memory once.

use tefra_graph::DType;
use tefra_graph::Reduction::Sum;
use tefra_runtime::ROW_GROUP;

use super::reduction::ReduceDims;
use crate::Tensor;
use crate::args::constant;
use crate::device::runtime_device;

/// Up to this many elements, two passes through the cache are as fast as one through memory.
const CACHE_ELEMENTS: usize = 1 << 21;

/// `x - mean` in `f32`. Each use computes it anew, which is cheaper than to store it for several.
#[track_caller]
pub(super) fn centered(x: &Tensor, mean: Option<&Tensor>) -> Tensor {
    match mean {
        Some(mean) => x.opaque().to_f32() - mean,
        None => x.opaque().to_f32(),
    }
}

/// Means and variances, with the reduced axes kept.
pub(super) struct MeanVar {
    pub mean: Tensor,
    pub variance: Tensor,
}

impl MeanVar {
    /// By the corrected two-pass algorithm. The mean of the deviations is the rounding error of the first mean, which a
    /// norm would magnify where the values are nearly equal.
    #[track_caller]
    pub fn of(x: &Tensor, dims: ReduceDims) -> Self {
        let first_mean = dims.mean(x);
        let error = dims.mean(&centered(x, Some(&first_mean)));
        let variance = dims.mean(&centered(x, Some(&first_mean)).square()) - error.square();
        Self { mean: first_mean + error, variance: variance.abs() }
    }

    /// Of equal chunks of `[batch, channels, ..]` along the first axis; `None` if the batch is small.
    #[track_caller]
    pub fn of_chunks(x: &Tensor) -> Option<Self> {
        const MIN_CHUNK: usize = 256;
        if let Some(chunks) = Self::of_row_groups(x) {
            return Some(chunks);
        }
        if x.numel() <= CACHE_ELEMENTS {
            return None;
        }
        // Each chunk is a few samples.
        let (batch, channels) = (x.shape()[0], x.shape()[1]);
        let pixels = x.numel() / (batch * channels);
        let samples = (MIN_CHUNK.div_ceil(pixels)..batch).find(|&samples| batch.is_multiple_of(samples))?;
        let chunks = x.reshaped(&[batch / samples, samples, channels, pixels]);
        Some(Self::of(&chunks, ReduceDims::with_keepdim(&chunks, [1, 3])))
    }

    /// From sums and sums of squares over groups of pixels, which a GPU convolution can compute in its epilogue.
    ///
    /// Only for `bf16`. Where a group's values are close, and the difference would cancel, `f32` holds both sums exactly.
    #[track_caller]
    fn of_row_groups(x: &Tensor) -> Option<Self> {
        const MAX_CHUNKS: usize = 512;
        let channels = x.shape()[1];
        let suits = x.numel() >= CACHE_ELEMENTS && channels >= 64 && x.numel().is_multiple_of(channels * ROW_GROUP);
        if !suits || x.dtype() != DType::BF16 || !runtime_device(&x.device()).sums_columns_in_convolutions() {
            return None;
        }
        let groups = x.numel() / (channels * ROW_GROUP);
        let rows = x.movedim(1, -1).reshaped(&[groups, ROW_GROUP, channels]);
        let within = ReduceDims::with_keepdim(&rows, [1]);
        let scale = 1.0 / ROW_GROUP as f64;
        let mean = within.reduce(Sum, &rows.to_f32()) * constant(scale);
        let square = within.reduce(Sum, &rows.to_f32().square()) * constant(scale);
        // The square of the mean has too many bits, so it is taken off in two parts.
        let leading = mean.to_dtype(DType::BF16).to_f32();
        let variance = (square - leading.square() - (&mean - &leading) * (&mean + &leading)).abs();
        let merged = if groups > MAX_CHUNKS { 1 << groups.trailing_zeros().min(7) } else { 1 };
        let shape = [groups / merged, merged, channels];
        let chunks = Self { mean: mean.reshaped(&shape), variance: variance.reshaped(&shape) };
        Some(if merged > 1 { chunks.combined(1) } else { chunks })
    }

    /// Merges the chunks along an axis, which is kept.
    #[track_caller]
    pub fn combined(self, axis: usize) -> Self {
        let between = ReduceDims::with_keepdim(&self.mean, [axis]);
        let Self { mean, variance } = Self::of(&self.mean, between);
        Self { mean, variance: variance + between.mean(&self.variance) }
    }
}
