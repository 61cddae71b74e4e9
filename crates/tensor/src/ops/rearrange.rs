//! Operations that only move elements: grids, diagonals, pixel shuffles and padded batches; and differences.

use std::borrow::Borrow;

use tefra_graph::{DType, Shape};

use super::options::{DiffOptions, Indexing, PadMode};
use crate::args::{resolve_axis, resolve_shape};
use crate::primitives::SliceSpec;
use crate::{Axis, Scalar, Sizes, Tensor};

impl Tensor {
    /// For each of some vectors, a grid with an axis for each of them, along which that vector runs.
    #[track_caller]
    pub fn meshgrid(vectors: impl IntoIterator<Item = impl Borrow<Self>>) -> Vec<Self> {
        Self::meshgrid_with(vectors, Indexing::Ij)
    }

    /// As [`Tensor::meshgrid`], with the first two axes in either order.
    #[track_caller]
    pub fn meshgrid_with(vectors: impl IntoIterator<Item = impl Borrow<Self>>, indexing: Indexing) -> Vec<Self> {
        let mut grids: Vec<Self> = vectors.into_iter().map(|vector| vector.borrow().clone()).collect();
        let Some(first) = grids.first().cloned() else { panic!("meshgrid: there are no tensors") };
        let shape = resolve_shape("meshgrid", &Vec::from_iter(grids.iter().map(Self::numel)).list());
        for (axis, grid) in grids.iter_mut().enumerate() {
            assert!(grid.rank() <= 1, "meshgrid: expected vectors, but one has shape {:?}", grid.shape());
            first.expect_same_dtype("meshgrid", grid);
            *grid = grid.along(axis, shape.len()).expanded(&shape);
            if indexing == Indexing::Xy && shape.len() > 1 {
                *grid = grid.transpose(0, 1);
            }
        }
        grids
    }

    /// Of a vector, the matrix that has it on a diagonal; of a matrix, that diagonal. 0 is the main one, and 1 the
    /// next above it.
    #[track_caller]
    pub fn diag(&self, diagonal: impl Axis) -> Self {
        match self.rank() {
            1 => self.diag_embed_with(diagonal, 0, 1),
            2 => self.diagonal_with(diagonal, 0, 1),
            _ => panic!("diag: expected a vector or a matrix, but the shape is {:?}", self.shape()),
        }
    }

    /// Matrices of zeros, with the last axis on their diagonals.
    #[track_caller]
    pub fn diag_embed(&self) -> Self {
        self.diag_embed_with(0, -2, -1)
    }

    /// The tensor of zeros whose [`Tensor::diagonal_with`] of these arguments is this one.
    #[track_caller]
    pub fn diag_embed_with(&self, offset: impl Axis, dim1: impl Axis, dim2: impl Axis) -> Self {
        const NAME: &str = "diag_embed";
        let (last, offset, shape) = (self.existing_axis(NAME, -1), offset.signed(), self.shape());
        let (first, second) =
            (resolve_axis(NAME, dim1.signed(), last + 2, shape), resolve_axis(NAME, dim2.signed(), last + 2, shape));
        assert!(first != second, "{NAME}: both axes are axis {first} of the result");
        let size = shape[last].saturating_add(offset.unsigned_abs());
        let matrices = resolve_shape(NAME, &[&shape[..last], &[size, size]].concat().list());
        let start = if offset < 0 { offset.unsigned_abs() * size } else { offset as usize };
        let diagonal = SliceSpec { step: size as isize + 1, ..SliceSpec::fixed(last, start) };
        let mut others = 0..last;
        let source = |axis| {
            if axis == first {
                Some(last)
            } else if axis == second {
                Some(last + 1)
            } else {
                others.next()
            }
        };
        let order = Shape::from_iter((0..last + 2).filter_map(source));
        self.zeros_of(&self.shape_with(last, size * size))
            .overwritten(diagonal, self)
            .reshaped(&matrices)
            .permuted(&order)
    }

    /// The sum of a matrix's diagonal.
    #[track_caller]
    pub fn trace(&self) -> Self {
        assert!(self.rank() == 2, "trace: expected a matrix, but the shape is {:?}", self.shape());
        self.diagonal().sum(..)
    }

    /// Each element along an axis minus the one before it; for bools, whether they differ.
    #[track_caller]
    pub fn diff(&self, axis: impl Axis) -> Self {
        self.diff_with(axis, DiffOptions::new())
    }

    /// As [`Tensor::diff`], several times or with something around the tensor.
    #[track_caller]
    pub fn diff_with(&self, axis: impl Axis, options: DiffOptions) -> Self {
        let axis = self.existing_axis("diff", axis);
        if options.n == 0 {
            return self.alias();
        }
        let mut x =
            Self::cat([options.prepend.as_ref(), Some(self), options.append.as_ref()].into_iter().flatten(), axis);
        for count in (0..x.shape()[axis]).rev().take(options.n) {
            let (later, earlier) = (x.sliced(SliceSpec::fixed(axis, 1), count), x.leading(axis, count));
            x = if x.dtype() == DType::Bool { later.ne(earlier) } else { later - earlier };
        }
        x
    }

    /// Turns `[.., channels * r * r, height, width]` into `[.., channels, height * r, width * r]`.
    #[track_caller]
    pub fn pixel_shuffle(&self, upscale_factor: usize) -> Self {
        let (shape, r) = (self.shape(), upscale_factor);
        let (outer, [channels, height, width]) = match shape.split_last_chunk() {
            Some((outer, &image @ [channels, _, _])) if r > 0 && channels.is_multiple_of(r.saturating_mul(r)) => {
                (outer, image)
            }
            _ => panic!(
                "pixel_shuffle: expected [.., channels, height, width] with {r} x {r} dividing the channels, but got {shape:?}"
            ),
        };
        let blocks = self.reshaped(&[outer.iter().product(), channels / (r * r), r, r, height, width]);
        blocks.permuted(&[0, 1, 4, 2, 5, 3]).reshaped(&[outer, &[channels / (r * r), height * r, width * r]].concat())
    }

    /// The inverse of [`Tensor::pixel_shuffle`].
    #[track_caller]
    pub fn pixel_unshuffle(&self, downscale_factor: usize) -> Self {
        let (shape, r) = (self.shape(), downscale_factor);
        let (outer, [channels, height, width]) = match shape.split_last_chunk() {
            Some((outer, &image @ [_, height, width])) if r > 0 && height % r == 0 && width % r == 0 => (outer, image),
            _ => panic!(
                "pixel_unshuffle: expected [.., channels, height, width] with {r} dividing the last two, but got {shape:?}"
            ),
        };
        let blocks = self.reshaped(&[outer.iter().product(), channels, height / r, r, width / r, r]);
        blocks.permuted(&[0, 1, 3, 5, 2, 4]).reshaped(&[outer, &[channels * r * r, height / r, width / r]].concat())
    }

    /// Sequences `[length, ..]` as one batch `[longest, batch, ..]`, or with `batch_first` `[batch, longest, ..]`. The
    /// shorter ones end in `padding_value`.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let device = Device::cpu()?;
    /// let batch = Tensor::pad_sequence([Tensor::new([1, 2], &device), Tensor::new([3], &device)], true, 0);
    /// assert_eq!(batch.to_vec::<i32>()?, [1, 2, 3, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn pad_sequence(
        sequences: impl IntoIterator<Item = impl Borrow<Self>>,
        batch_first: bool,
        padding_value: impl Into<Scalar>,
    ) -> Self {
        let mut rows: Vec<Self> = sequences.into_iter().map(|sequence| sequence.borrow().clone()).collect();
        let Some(longest) = rows.iter().max_by_key(|row| row.shape().first()).cloned() else {
            panic!("pad_sequence: there are no sequences")
        };
        let (length, padding) = (longest.shape()[longest.existing_axis("pad_sequence", 0)], padding_value.into());
        for row in &mut rows {
            let fits = row.rank() > 0 && row.shape()[1..] == longest.shape()[1..];
            assert!(fits, "pad_sequence: shapes {:?} and {:?} differ off axis 0", longest.shape(), row.shape());
            *row = row.extended(0, [0, length - row.shape()[0]], PadMode::Constant(padding));
        }
        Self::stack(rows, usize::from(!batch_first))
    }
}
