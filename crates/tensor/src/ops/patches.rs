//! The patches under a sliding window, and their sum back into an image.

use std::ops::Range;

use tefra_graph::Shape;

use super::check::per_axis;
use super::convolution::WindowAxis;
use super::options::{PadMode, Patches};
use crate::args::resolve_shape;
use crate::autograd::ToSave;
use crate::context::SiteGuard;
use crate::primitives::SliceSpec;
use crate::{Sizes, Tensor};

impl WindowAxis {
    /// The first `count` windows along an axis, padded with zeros. Their taps are a new last axis.
    #[track_caller]
    pub(super) fn unfold(self, x: &Tensor, axis: usize, count: usize) -> Tensor {
        let (size, reach) = (x.shape()[axis], self.reach(count));
        let added = [self.padding, reach.saturating_sub(size + self.padding)];
        let padded = x.detach().extended(axis, added, PadMode::Constant(0.into())).leading(axis, reach);
        let spaced = SliceSpec { step: self.dilation as isize, ..SliceSpec::fixed(x.rank(), 0) };
        let windows = padded.unfold(axis, self.extent(), self.stride).sliced(spaced, self.kernel);
        windows.with_unary_grad_fn(x, ToSave::NOTHING, move |ctx| self.fold(ctx.grad_output, axis, size))
    }

    /// The transpose of [`Self::unfold`] from an axis of `size`.
    #[track_caller]
    pub(super) fn fold(self, windows: &Tensor, axis: usize, size: usize) -> Tensor {
        let (count, taps) = (windows.shape()[axis], windows.detach());
        // Between these edges, every tap reaches every place.
        let edges = [self.extent() - 1, count].map(|edge| edge.saturating_sub(self.padding).min(size));
        let sum = if self.stride == 1 && edges[0] < edges[1] {
            let _site = SiteGuard::here();
            let pieces = [0..edges[0], edges[0]..edges[1], edges[1]..size];
            Tensor::cat(pieces.map(|places| self.fold_into(&taps, axis, places)), axis)
        } else {
            self.fold_into(&taps, axis, 0..size)
        };
        sum.with_unary_grad_fn(windows, ToSave::NOTHING, move |ctx| self.unfold(ctx.grad_output, axis, count))
    }

    /// Some places of [`Self::fold`], without a gradient.
    #[track_caller]
    fn fold_into(self, taps: &Tensor, axis: usize, places: Range<usize>) -> Tensor {
        let (count, last) = (taps.shape()[axis], taps.rank() - 1);
        let zeros = taps.zeros_of(&taps.shape_with(axis, places.len())[..last]);
        // So many neighbouring taps never meet, and are written into one tensor.
        let apart =
            (1..self.stride).find(|taps| (taps * self.dilation).is_multiple_of(self.stride)).unwrap_or(self.stride);
        let mut layers = vec![zeros; self.kernel.div_ceil(apart)];
        for tap in 0..self.kernel {
            let before =
                |place: usize| (place + self.padding).saturating_sub(tap * self.dilation).div_ceil(self.stride);
            let (first, end) = (before(places.start), before(places.end).min(count));
            if first < end {
                let values = taps.sliced(SliceSpec::fixed(last, tap), 1).squeeze(last);
                let values = values.sliced(SliceSpec::fixed(axis, first), end - first);
                let start = first * self.stride + tap * self.dilation - self.padding - places.start;
                let spec = SliceSpec { step: self.stride as isize, ..SliceSpec::fixed(axis, start) };
                let layer = &mut layers[tap / apart];
                *layer = if end - first == places.len() { values } else { layer.overwritten(spec, &values) };
            }
        }
        let mut sum = layers.remove(0);
        for layer in layers {
            sum += layer;
        }
        sum
    }
}

/// The windows along the two axes of an image, and the number of each.
#[track_caller]
fn windows(name: &str, image: &[usize], kernel_size: &impl Sizes, options: &Patches) -> [(WindowAxis, usize); 2] {
    let kernel = per_axis(name, "kernel size", &kernel_size.list(), 2, 1);
    let (stride, padding) =
        (per_axis(name, "stride", &options.stride, 2, 1), per_axis(name, "padding", &options.padding, 2, 0));
    let axes = WindowAxis::each([&kernel, &stride, &padding, &per_axis(name, "dilation", &options.dilation, 2, 1)]);
    match [axes[0].count(image[0]), axes[1].count(image[1])] {
        [Some(rows), Some(columns)] => [(axes[0], rows), (axes[1], columns)],
        _ => panic!("{name}: patches of {kernel:?} do not fit in images of {image:?} with padding {padding:?}"),
    }
}

impl Tensor {
    /// `torch.nn.functional.unfold`: each patch of images `[batch, channels, height, width]` as a column of
    /// `[batch, channels * rows * columns, patches]`. The batch axis may be left out.
    #[track_caller]
    pub fn im2col(&self, kernel_size: impl Sizes) -> Self {
        self.im2col_with(kernel_size, Patches::new())
    }

    /// As [`Tensor::im2col`], with any windows.
    #[track_caller]
    pub fn im2col_with(&self, kernel_size: impl Sizes, options: Patches) -> Self {
        let (shape, rank) = (self.shape(), self.rank());
        let fits = matches!(rank, 3 | 4) && !shape[rank - 3..].contains(&0);
        assert!(fits, "im2col: expected [batch, channels, height, width] or one image alone, but got {shape:?}");
        let [(down, rows), (across, columns)] = windows("im2col", &shape[rank - 2..], &kernel_size, &options);
        let planes = self.reshaped(&[shape[..rank - 2].iter().product(), shape[rank - 2], shape[rank - 1]]);
        // The taps go before the axes of the image, so that padding the second axis copies whole lines.
        let lines = down.unfold(&planes, 1, rows).movedim(3, 1);
        let patches = across.unfold(&lines, 3, columns).movedim(4, 2);
        patches
            .reshaped(&[&shape[..rank - 3], &[shape[rank - 3] * down.kernel * across.kernel, rows * columns]].concat())
    }

    /// The transpose of [`Tensor::im2col`]: adds each column to its patch of images of `output_size`.
    #[track_caller]
    pub fn fold(&self, output_size: impl Sizes, kernel_size: impl Sizes) -> Self {
        self.fold_with(output_size, kernel_size, Patches::new())
    }

    /// As [`Tensor::fold`], with any windows.
    #[track_caller]
    pub fn fold_with(&self, output_size: impl Sizes, kernel_size: impl Sizes, options: Patches) -> Self {
        let (image, shape) = (per_axis("fold", "output size", &output_size.list(), 2, 1), self.shape());
        let [(down, rows), (across, columns)] = windows("fold", &image, &kernel_size, &options);
        let (taps, patches) = (down.kernel * across.kernel, rows * columns);
        let (batch, channels) = match shape {
            [batch @ .., height, width] if batch.len() <= 1 && height.is_multiple_of(taps) && *width == patches => {
                (batch, height / taps)
            }
            _ => panic!("fold: expected [batch, channels * {taps}, {patches}] or one image alone, but got {shape:?}"),
        };
        let result: Shape = resolve_shape("fold", &[batch, &[channels], &image].concat().list());
        let planes = [self.numel() / (taps * patches), down.kernel, across.kernel, rows, columns];
        let patches = self.to_dtype(self.accumulator()).reshaped(&planes).movedim(1, 4);
        // The first sum reads the most, and along the height it takes whole lines.
        let lines = down.fold(&patches, 2, image[0]).movedim(1, 3);
        across.fold(&lines, 2, image[1]).reshaped(&result).to_dtype(self.dtype())
    }
}
