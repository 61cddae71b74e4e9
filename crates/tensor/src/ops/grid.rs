//! Sampling images at the points of a grid, and the grids of affine maps.

use tefra_graph::DType;

use super::interpolate::cubic_weight;
use super::options::{GridPadding, GridSample, Interpolation};
use super::sparse::Sparsity;
use crate::args::{constant, resolve_shape};
use crate::context::SiteGuard;
use crate::{Sizes, Tensor};

impl GridSample {
    /// Brings positions along an axis of `size` pixels inside it, unless zeros lie outside.
    #[track_caller]
    fn padded(&self, position: &Tensor, size: usize) -> Tensor {
        let last = (size - 1) as f64;
        let (edge, span) = if self.align_corners { (0.0, last) } else { (-0.5, size as f64) };
        match self.padding_mode {
            GridPadding::Zeros => position.alias(),
            GridPadding::Reflection if span > 0.0 => {
                let phase = (position - edge).abs().fmod(2.0 * span);
                (phase.gt(span).where_cond(2.0 * span - &phase, &phase) + edge).hardtanh(0.0, last)
            }
            GridPadding::Border | GridPadding::Reflection => position.hardtanh(0.0, last),
        }
    }

    /// For a vector of coordinates from -1 to 1, the pixel and the weight of each tap.
    #[track_caller]
    fn taps(&self, coordinate: &Tensor, size: usize) -> Vec<(Tensor, Tensor)> {
        let middle = (size - 1) as f64 / 2.0;
        let position = coordinate * if self.align_corners { middle } else { size as f64 / 2.0 } + middle;
        let position = if self.mode == Interpolation::Cubic { position } else { self.padded(&position, size) };
        let below = position.detach().floor();
        let fraction = &position - &below;
        match self.mode {
            Interpolation::Nearest => {
                vec![(position.detach().round(), position.ones_like().with_zero_gradient(&[&position]))]
            }
            Interpolation::Linear => vec![(below.alias(), -&fraction + constant(1)), (below + constant(1), fraction)],
            Interpolation::Cubic => Vec::from([-1, 0, 1, 2].map(|offset| {
                let distance = if offset < 1 { &fraction - constant(offset) } else { -&fraction + constant(offset) };
                (self.padded(&(&below + constant(offset)), size), cubic_weight(&distance, matches!(offset, 0 | 1)))
            })),
            mode => panic!("grid_sample: expected the nearest, linear or cubic mode, but got {mode:?}"),
        }
    }
}

impl Tensor {
    /// Images `[batch, channels, height, width]`, interpolated at the points `(x, y)` of a grid `[batch, rows, columns,
    /// 2]`. The images reach from -1 to 1, with zeros around them. Volumes have one more axis, and points `(x, y, z)`.
    #[track_caller]
    pub fn grid_sample(&self, grid: &Self) -> Self {
        self.grid_sample_with(grid, GridSample::new())
    }

    /// As [`Tensor::grid_sample`], in any mode.
    #[track_caller]
    pub fn grid_sample_with(&self, grid: &Self, options: GridSample) -> Self {
        self.expect_float("grid_sample");
        grid.expect_float("grid_sample");
        let (shape, points, rank) = (self.shape(), grid.shape(), self.rank());
        assert!(
            matches!(rank, 4 | 5) && points.len() == rank && points[0] == shape[0] && points[rank - 1] == rank - 2,
            "grid_sample: expected [batch, channels, height, width] and a grid [batch, rows, columns, 2], or the same \
             with three axes, but got {shape:?} and {points:?}"
        );
        assert!(!shape[2..].contains(&0), "grid_sample: images of shape {shape:?} have no pixels");
        let (pixels, count) = (shape[0] * shape[2..].iter().product::<usize>(), grid.numel() / (rank - 2));
        assert!(i32::try_from(pixels).is_ok(), "grid_sample: shape {shape:?} is over the limit of 2^31 - 1 pixels");

        // The taps of the axes multiply. Each is a vector of its own, so that one kernel computes them all.
        let _site = SiteGuard::here();
        let coordinates = grid.to_f32().reshaped(&[count, rank - 2]).unbind(1);
        let image = grid.arange_along(0).expanded(&grid.shape_with(rank - 1, 1)).flat();
        let mut taps = vec![(image, coordinates[0].ones_like())];
        for (coordinate, &size) in coordinates.iter().rev().zip(&shape[2..]) {
            let along = options.taps(coordinate, size);
            let pairs = taps.iter().flat_map(|outer| along.iter().map(move |inner| (outer, inner)));
            taps = Vec::from_iter(pairs.map(|((index, factor), (pixel, weight))| {
                let is_within = pixel.ge(constant(0)).logical_and(pixel.lt(constant(size)));
                let place = index * constant(size) + pixel.to_dtype(DType::I32);
                (index.ge(constant(0)).logical_and(is_within).where_cond(place, constant(-1)), factor * weight)
            }));
        }
        let (index, factors): (Vec<_>, Vec<_>) = taps.into_iter().unzip();
        let matrix = Sparsity { index: Self::stack(index, 0), offsets: None };
        let sampled =
            matrix.matmul(&Self::stack(factors, 0), &self.to_f32().movedim(1, -1).reshaped(&[pixels, shape[1]]));
        sampled.reshaped(&grid.shape_with(rank - 1, shape[1])).movedim(-1, 1).to_dtype(self.dtype())
    }

    /// The grid that these affine maps `[batch, 2, 3]` make for [`Tensor::grid_sample`], to give images of the size
    /// `[batch, channels, height, width]`. For volumes, the maps are `[batch, 3, 4]`.
    #[track_caller]
    pub fn affine_grid(&self, size: impl Sizes) -> Self {
        self.affine_grid_with(size, false)
    }

    /// As [`Tensor::affine_grid`], with the `align_corners` that the sampling has.
    #[track_caller]
    pub fn affine_grid_with(&self, size: impl Sizes, align_corners: bool) -> Self {
        self.expect_float("affine_grid");
        let size = resolve_shape("affine_grid", &size.list());
        let fits = matches!(size.len(), 4 | 5) && !size.contains(&0);
        assert!(fits, "affine_grid: expected a size [batch, channels, ..] of images or volumes, but got {size:?}");
        let spatial = size.len() - 2;
        self.expect_shape("affine_grid", "maps", &[size[0], spatial, spatial + 1]);
        let columns = self.to_f32().reshaped(&[self.shape(), &[1; 3][..spatial]].concat()).unbind(2);
        let mut grid = columns[spatial].clone();
        for (axis, column) in (2..size.len()).zip(columns[..spatial].iter().rev()) {
            let (count, span) = (size[axis], size[axis] - usize::from(align_corners));
            let steps = Self::iota([count][..].into(), self.device()) * constant(2) - constant(count - 1);
            grid += column * (steps / constant(span.max(1))).along(axis, size.len());
        }
        grid.movedim(1, -1).to_dtype(self.dtype())
    }
}
