//! Pooling. Images are `[batch, channels, height, width]`, or the same without the batch.

use tefra_graph::{DType, Op};

use super::check::per_axis;
use super::convolution::WindowAxis;
use super::options::{AvgPool, MaxPool, PadMode, Rounding};
use crate::args::constant;
use crate::{Sizes, Tensor};

impl Tensor {
    /// The largest element of each window; the windows do not overlap. The first of equals gets the gradient.
    #[track_caller]
    pub fn max_pool2d(&self, kernel_size: impl Sizes) -> Self {
        self.max_pool2d_with(kernel_size, MaxPool::new())
    }

    /// As [`Tensor::max_pool2d`], with any windows.
    #[track_caller]
    pub fn max_pool2d_with(&self, kernel_size: impl Sizes, options: MaxPool) -> Self {
        let (axes, [rows, columns]) = self.windows("max_pool2d", &kernel_size, &options);
        let (outer, image) = self.shape().split_at(self.rank() - 2);
        let outer = if outer.len() == 1 { [1, outer[0]] } else { [outer[0], outer[1]] };
        let sliding = WindowAxis::sliding("max_pool2d", &axes, image[0].max(image[1]).max(rows).max(columns));
        let x = self.reshaped(&[&outer, image].concat());
        let shape = [outer[0], outer[1], rows, columns][..].into();
        Self::primitive(Op::MaxPool(sliding), &[&x.detach(), &x], x.dtype(), shape)
            .reshaped(&[&self.shape()[..self.rank() - 2], &[rows, columns]].concat())
    }

    /// The mean of each window; the windows do not overlap.
    #[track_caller]
    pub fn avg_pool2d(&self, kernel_size: impl Sizes) -> Self {
        self.avg_pool2d_with(kernel_size, AvgPool::new())
    }

    /// As [`Tensor::avg_pool2d`], with any windows and divisor.
    #[track_caller]
    pub fn avg_pool2d_with(&self, kernel_size: impl Sizes, options: AvgPool) -> Self {
        let AvgPool { stride, padding, ceil_mode, count_include_pad, divisor_override } = options;
        assert!(divisor_override != Some(0), "avg_pool2d: the divisor is zero");
        let (axes, counts) =
            self.windows("avg_pool2d", &kernel_size, &MaxPool { stride, padding, ceil_mode, ..MaxPool::new() });
        let (mut windows, mut divisor) = (self.to_f32(), self.zeros_of(&[]).to_f32() + constant(1));
        for ((axis, window), count) in (self.rank() - 2..).zip(axes).zip(counts) {
            let (size, reach) = (self.shape()[axis], (count - 1) * window.stride + window.kernel);
            let added = [window.padding, reach.saturating_sub(size + window.padding)];
            windows = windows.extended(axis, added, PadMode::Constant(0.into())).leading(axis, reach);
            // In the padded image, the elements from `first` to `end` count.
            let (first, end) = if count_include_pad {
                (0, size + 2 * window.padding)
            } else {
                (window.padding, size + window.padding)
            };
            if first == 0 && reach <= end {
                divisor *= constant(window.kernel);
            } else {
                let starts =
                    Self::iota([count][..].into(), self.device()).along(axis, self.rank()) * constant(window.stride);
                divisor *= (&starts + constant(window.kernel)).minimum(constant(end)) - starts.maximum(constant(first));
            }
            windows = windows.unfold(axis, window.kernel, window.stride);
        }
        let sums = windows.sum([-2, -1]);
        match divisor_override {
            Some(divisor) => sums / divisor,
            None => sums / divisor,
        }
        .to_dtype(self.dtype())
    }

    /// The checked windows of a pooling, and their number along each axis.
    #[track_caller]
    fn windows(&self, name: &str, kernel_size: &impl Sizes, options: &MaxPool) -> (Vec<WindowAxis>, [usize; 2]) {
        self.expect_images(name);
        let (given, shape) = (kernel_size.list(), self.shape());
        assert!(shape[self.rank() - 3] > 0, "{name}: images of shape {shape:?} have no channels");
        let kernel = per_axis(name, "kernel size", &given, 2, 1);
        let stride = per_axis(name, "stride", options.stride.as_ref().unwrap_or(&given), 2, 1);
        let padding = per_axis(name, "padding", &options.padding, 2, 0);
        let axes = WindowAxis::each([&kernel, &stride, &padding, &per_axis(name, "dilation", &options.dilation, 2, 1)]);
        let mut counts = [0; 2];
        for ((count, window), &size) in counts.iter_mut().zip(&axes).zip(&shape[self.rank() - 2..]) {
            assert!(window.padding <= window.kernel / 2, "{name}: the padding {padding:?} is over half of {kernel:?}");
            let room = size + 2 * window.padding + if options.ceil_mode { window.stride - 1 } else { 0 };
            assert!(room >= window.extent(), "{name}: windows of {kernel:?} do not fit in images of shape {shape:?}");
            *count = (room - window.extent()) / window.stride + 1;
            // No window starts in the padding after the image.
            *count -= usize::from(options.ceil_mode && (*count - 1) * window.stride >= size + window.padding);
        }
        (axes, counts)
    }

    #[track_caller]
    fn expect_images(&self, name: &str) {
        self.expect_float(name);
        let (shape, rank) = (self.shape(), self.rank());
        let fits = matches!(rank, 3 | 4) && !shape[rank - 2..].contains(&0);
        assert!(
            fits,
            "{name}: expected images with pixels, as [batch, channels, height, width] or one alone, but got {shape:?}"
        );
    }

    /// The means of as many windows as `output_size` says, which cover each image as evenly as they can.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, output_size: impl Sizes) -> Self {
        self.expect_images("adaptive_avg_pool2d");
        self.adaptive_means(&per_axis("adaptive_avg_pool2d", "output size", &output_size.list(), 2, 0))
    }

    /// Adaptive pooling of the last axes.
    #[track_caller]
    pub(super) fn adaptive_means(&self, counts: &[usize]) -> Self {
        let (first, mut x) = (self.rank() - counts.len(), self.to_f32());
        // One division, after the sum, leaves the mean of equal whole numbers exact.
        let mut divisor = self.zeros_of(&[]).to_f32() + constant(1);
        // Each pooled axis becomes two: the window, and the position in it.
        for (axis, &count) in (first..self.rank()).zip(counts).rev() {
            let size = self.shape()[axis];
            if size.is_multiple_of(count) {
                x = x.unflatten(axis, [count, size / count]);
                divisor *= constant(size / count);
                continue;
            }
            let longest = (0..count).map(|at| ((at + 1) * size).div_ceil(count) - at * size / count).max().unwrap_or(0);
            let dtype = if i32::try_from((count + 1) * (size + 1)).is_ok() { DType::I32 } else { DType::I64 };
            let scaled = Self::iota([count, 1][..].into(), x.device()).to_dtype(dtype) * constant(size);
            let start = scaled.div_with(constant(count.max(1)), Rounding::Trunc);
            let end = (scaled + constant(size + count - 1)).div_with(constant(count.max(1)), Rounding::Trunc);
            let index = &start + Self::iota([1, longest][..].into(), x.device());
            let inside = index.lt(&end);
            let taps = x.index_select(axis, &inside.where_cond(index, &start).flat()).unflatten(axis, [count, longest]);
            let trailing = vec![1; taps.rank() - axis - 2];
            divisor *= (end - start).flat().along(axis, self.rank());
            x = inside.reshaped(&[&[count, longest], &trailing[..]].concat()).where_cond(taps, constant(0));
        }
        (x.sum((0..counts.len()).map(|at| first + 2 * at + 1).collect::<Vec<_>>()) / divisor).to_dtype(self.dtype())
    }
}
