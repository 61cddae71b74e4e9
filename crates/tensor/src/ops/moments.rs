//! The means and variances that norms use; those of a large batch's channels in parts that take one reading of it.

use tefra_graph::DType;
use tefra_graph::Reduction::Sum;
use tefra_runtime::ROW_GROUP;

use super::reduction::Over;
use crate::Tensor;
use crate::args::constant;
use crate::internal::runtime_device;

/// The most elements that are read twice from a cache as fast as once from memory.
const CACHED: usize = 1 << 21;

/// `x - mean` in `f32`. Each use computes it anew, which is cheaper than to store it for several.
#[track_caller]
pub(super) fn centered(x: &Tensor, mean: Option<&Tensor>) -> Tensor {
    match mean {
        Some(mean) => x.opaque().widened() - mean,
        None => x.opaque().widened(),
    }
}

/// Means and variances, with the reduced axes kept.
pub(super) struct Moments {
    pub mean: Tensor,
    pub variance: Tensor,
}

impl Moments {
    /// By the corrected two-pass algorithm. The mean of the deviations is the rounding error of the first mean, which a
    /// norm would magnify where the values are nearly equal.
    #[track_caller]
    pub fn of(x: &Tensor, over: Over) -> Self {
        let rough = over.mean(x);
        let error = over.mean(&centered(x, Some(&rough)));
        let variance = over.mean(&centered(x, Some(&rough)).square()) - error.square();
        Self { mean: rough + error, variance: variance.abs() }
    }

    /// Of equal parts of `[batch, channels, ..]`, along the first axis, if it is large.
    #[track_caller]
    pub fn of_parts(x: &Tensor) -> Option<Self> {
        match Self::of_row_groups(x) {
            None => Self::of_samples(x),
            found => found,
        }
    }

    /// Each part is a few samples.
    #[track_caller]
    fn of_samples(x: &Tensor) -> Option<Self> {
        const SHORTEST_PART: usize = 256;
        if x.numel() <= CACHED {
            return None;
        }
        let (batch, channels) = (x.shape()[0], x.shape()[1]);
        let pixels = x.numel() / (batch * channels);
        let samples = (SHORTEST_PART.div_ceil(pixels)..batch).find(|&samples| batch.is_multiple_of(samples))?;
        let parts = x.reshaped(&[batch / samples, samples, channels, pixels]);
        Some(Self::of(&parts, Over::keeping(&parts, [1, 3].into_iter().collect())))
    }

    /// From sums and sums of squares over groups of pixels, which a convolution on a GPU can make as it goes.
    ///
    /// Only for `bf16`. Where a group's values are close, and the difference would cancel, `f32` holds both sums exactly.
    #[track_caller]
    fn of_row_groups(x: &Tensor) -> Option<Self> {
        const MOST_PARTS: usize = 512;
        let channels = x.shape()[1];
        let suits = x.numel() >= CACHED && channels >= 64 && x.numel().is_multiple_of(channels * ROW_GROUP);
        if !suits || x.dtype() != DType::BF16 || !runtime_device(&x.device()).sums_columns_in_convolutions() {
            return None;
        }
        let groups = x.numel() / (channels * ROW_GROUP);
        let rows = x.movedim(1, -1).reshaped(&[groups, ROW_GROUP, channels]);
        let within = Over::keeping(&rows, [1].into_iter().collect());
        let share = 1.0 / ROW_GROUP as f64;
        let mean = within.kept(Sum, &rows.widened()) * constant(share);
        let square = within.kept(Sum, &rows.widened().square()) * constant(share);
        // The square of the mean has too many bits, so it is taken off in two parts.
        let leading = mean.to_dtype(DType::BF16).widened();
        let variance = (square - leading.square() - (&mean - &leading) * (&mean + &leading)).abs();
        let together = if groups > MOST_PARTS { 1 << groups.trailing_zeros().min(7) } else { 1 };
        let shape = [groups / together, together, channels];
        let parts = Self { mean: mean.reshaped(&shape), variance: variance.reshaped(&shape) };
        Some(if together > 1 { parts.combined(1) } else { parts })
    }

    /// Those of all parts along an axis, which is kept.
    #[track_caller]
    pub fn combined(self, axis: usize) -> Self {
        let between = Over::keeping(&self.mean, [axis].into_iter().collect());
        let Self { mean, variance } = Self::of(&self.mean, between);
        Self { mean, variance: variance + between.mean(&self.variance) }
    }
}
