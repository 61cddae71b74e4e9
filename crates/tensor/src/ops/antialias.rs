//! Resampling with a filter that widens as the image shrinks, as Pillow's does.

use super::options::Interpolation;
use super::sparse::Sparsity;
use crate::Tensor;

/// The distance at which a mode's filter ends, and the filter.
fn filter(mode: Interpolation) -> (f64, fn(f64) -> f64) {
    match mode {
        // Cubic convolution, with -0.5 for its parameter.
        Interpolation::Cubic => {
            (2.0, |x| if x < 1.0 { (1.5 * x - 2.5) * x * x + 1.0 } else { ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0 })
        }
        _ => (1.0, |x| 1.0 - x),
    }
}

impl Tensor {
    /// An axis of this `f32` tensor resampled at `count` places that are `step` apart.
    #[track_caller]
    pub(super) fn antialiased(&self, axis: usize, count: usize, step: f64, mode: Interpolation) -> Self {
        let ((radius, filter), size, stretch) = (filter(mode), self.shape()[axis], step.max(1.0));
        if count == size {
            return self.alias();
        }
        let taps = size.min(2 * (radius * stretch).ceil() as usize + 1);
        let (mut index, mut factors) = (Vec::new(), Vec::new());
        for centre in (0..count).map(|place| (place as f64 + 0.5) * step) {
            let first = (centre - radius * stretch + 0.5) as usize;
            let weight = |at: usize| {
                let distance = (at as f64 + 0.5 - centre).abs() / stretch;
                (at < size && distance < radius).then(|| filter(distance))
            };
            let total: f64 = (first..first + taps).filter_map(weight).sum();
            index.extend((first..first + taps).map(|at| weight(at).map_or(-1, |_| at as i32)));
            factors.extend((first..first + taps).map(|at| weight(at).map_or(0.0, |weight| (weight / total) as f32)));
        }
        let matrix = Sparsity { index: Self::from_slice(&index, [count, taps], &self.device()).t(), offsets: None };
        matrix.resample(&Self::from_slice(&factors, [count, taps], &self.device()).t(), self, axis)
    }
}
