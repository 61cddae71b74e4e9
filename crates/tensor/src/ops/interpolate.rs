//! Resampling, one axis at a time.

use tefra_graph::DType;

use super::options::{Interpolate, Interpolation, Resize};
use crate::Sizes;
use crate::Tensor;
use crate::args::{constant, resolve_shape};

/// The free parameter of cubic convolution, as PyTorch and OpenCV set it.
const CUBIC: f64 = -0.75;

/// The weight of a tap at a distance of at most 1 (`near`), or from 1 to 2.
#[track_caller]
pub(super) fn cubic_weight(distance: &Tensor, near: bool) -> Tensor {
    if near {
        (distance * constant(CUBIC + 2.0) - constant(CUBIC + 3.0)) * distance.square() + constant(1)
    } else {
        (((distance - constant(5)) * distance + constant(8)) * distance - constant(4)) * constant(CUBIC)
    }
}

impl Tensor {
    /// Resizes the axes after the first two of `[batch, channels, ..]`, by repeating or leaving out elements.
    ///
    /// ```
    /// # use tefra_tensor::{options::Resize, *};
    /// let doubled = Tensor::new([[[1.0, 2.0]]], &Device::cpu()?).interpolate(Resize::ScaleFactor(&[2.0]));
    /// assert_eq!(doubled.to_vec::<f32>()?, [1.0, 1.0, 2.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn interpolate(&self, resize: Resize<'_>) -> Self {
        self.interpolate_with(resize, Interpolate::new())
    }

    /// As [`Tensor::interpolate`], in any mode.
    #[track_caller]
    pub fn interpolate_with(&self, resize: Resize<'_>, options: Interpolate) -> Self {
        let (shape, Interpolate { mode, align_corners, antialias }) = (self.shape(), options);
        let has_elements = shape.len() > 2 && !shape[1..].contains(&0);
        assert!(
            has_elements,
            "interpolate: expected [batch, channels, ..] with elements in each sample, but got {shape:?}"
        );
        let blends = matches!(mode, Interpolation::Linear | Interpolation::Cubic);
        assert!(blends || !align_corners, "interpolate: align_corners is for the linear and cubic modes, not {mode:?}");
        assert!(blends || !antialias, "interpolate: antialias is for the linear and cubic modes, not {mode:?}");
        let sizes = &shape[2..];
        // For each axis: its new size, and the distance in the input between neighbours in the output.
        let (given, axes): (usize, Vec<(usize, f64)>) = match resize {
            Resize::Size(counts) => {
                let axis = |(&size, &count): (&usize, &usize)| (count, size as f64 / count as f64);
                (counts.len(), sizes.iter().zip(counts.iter().cycle()).map(axis).collect())
            }
            Resize::ScaleFactor(factors) => {
                let axis = |(&size, &factor): (&usize, &f64)| ((size as f64 * factor) as usize, 1.0 / factor);
                (factors.len(), sizes.iter().zip(factors.iter().cycle()).map(axis).collect())
            }
        };
        let counts: Vec<_> = axes.iter().map(|&(count, _)| count).collect();
        let fits = (given == 1 || given == sizes.len()) && !counts.contains(&0);
        assert!(
            fits,
            "interpolate: {resize:?} does not give each axis after the first two of {shape:?} a positive size"
        );
        resolve_shape("interpolate", &counts.list());

        let picks = matches!(mode, Interpolation::Nearest | Interpolation::NearestExact);
        if !picks {
            self.expect_float("interpolate");
        }
        if mode == Interpolation::Area {
            return self.adaptive_means(&counts);
        }
        let mut x = if picks { self.alias() } else { self.to_f32() };
        for (axis, (count, step)) in (2..).zip(axes) {
            let step = if align_corners { (shape[axis] - 1) as f64 / (count - 1).max(1) as f64 } else { step };
            x = match antialias {
                true => x.antialiased(axis, count, step, mode),
                false => x.resampled(axis, count, step, mode, align_corners),
            };
        }
        x.to_dtype(self.dtype())
    }

    #[track_caller]
    fn resampled(&self, axis: usize, count: usize, step: f64, mode: Interpolation, align_corners: bool) -> Self {
        let size = self.shape()[axis];
        if mode == Interpolation::Nearest && step == size as f64 / count as f64 && count.is_multiple_of(size) {
            return self.repeat_interleave(count / size, axis);
        }
        if mode == Interpolation::Linear && count == size {
            return self.alias();
        }
        let output = Self::iota([count][..].into(), self.device()).to_f32();
        let centers = (&output + constant(0.5)) * step;
        let position = match mode {
            Interpolation::Nearest => return self.at(axis, &(output * step)),
            Interpolation::NearestExact => return self.at(axis, &centers),
            _ if align_corners => output * step,
            Interpolation::Linear => (centers - constant(0.5)).relu(),
            _ => centers - constant(0.5),
        };
        let below = position.floor();
        let after = (position - &below).along(axis, self.rank());
        let before = -&after + constant(1);
        if mode == Interpolation::Linear {
            return self.at(axis, &below) * before + self.at(axis, &(below + constant(1))) * after;
        }
        let mut sum = self.at(axis, &below) * cubic_weight(&after, true);
        for (offset, distance) in [(-1, after + constant(1)), (2, &before + constant(1)), (1, before)] {
            sum += self.at(axis, &(&below + constant(offset))) * cubic_weight(&distance, offset == 1);
        }
        sum
    }

    /// The slices at rounded-down positions; those outside take the edge.
    #[track_caller]
    fn at(&self, axis: usize, positions: &Self) -> Self {
        self.index_select(axis, &positions.to_dtype(DType::I32).clamp(constant(0), constant(self.shape()[axis] - 1)))
    }
}
