//! Pooling of sequences `[batch, channels, length]`, images and volumes, or of the same without the batch.

use tefra_graph::{Conv, ConvPass, DType, Op};

use super::check::per_axis;
use super::convolution::{WindowAxis, as_images};
use super::options::{AvgPool, MaxPool, PadMode, Rounding};
use super::sparse::Sparsity;
use crate::args::constant;
use crate::capture::Composite;
use crate::context::SiteGuard;
use crate::primitives::SliceSpec;
use crate::{Device, Sizes, Tensor};

/// The longest window over a sequence that is pooled element-wise.
const MAX_SLICED_TAPS: usize = 4;

/// Declares the pools over some number of spatial axes.
macro_rules! pools {
    ($spatial:literal: $max:ident $max_with:ident, $avg:ident $avg_with:ident, $adaptive_max:ident $adaptive_avg:ident) => {
        /// The largest element of each window; the windows do not overlap. The first of equals gets the gradient.
        #[track_caller]
        pub fn $max(&self, kernel_size: impl Sizes) -> Self {
            self.$max_with(kernel_size, MaxPool::new())
        }

        #[doc = concat!("As [`Tensor::", stringify!($max), "`], with any windows.")]
        #[track_caller]
        pub fn $max_with(&self, kernel_size: impl Sizes, options: MaxPool) -> Self {
            let (axes, counts) = self.windows(stringify!($max), $spatial, &kernel_size, &options);
            let composite =
                || Composite::Pool { axes: axes.clone(), ceil_mode: options.ceil_mode, counts_padding: None };
            self.maxima(stringify!($max), &axes, &counts).captured_as(composite, &[Some(self)])
        }

        /// The mean of each window; the windows do not overlap.
        #[track_caller]
        pub fn $avg(&self, kernel_size: impl Sizes) -> Self {
            self.$avg_with(kernel_size, AvgPool::new())
        }

        #[doc = concat!("As [`Tensor::", stringify!($avg), "`], with any windows and divisor.")]
        #[track_caller]
        pub fn $avg_with(&self, kernel_size: impl Sizes, options: AvgPool) -> Self {
            self.means(stringify!($avg), $spatial, &kernel_size, options)
        }

        /// The maxima of as many windows as `output_size` says, which cover each axis as evenly as they can.
        #[track_caller]
        pub fn $adaptive_max(&self, output_size: impl Sizes) -> Self {
            let name = stringify!($adaptive_max);
            self.adaptive_maxima(name, &self.output_size(name, $spatial, &output_size))
        }

        /// The means of as many windows as `output_size` says, which cover each axis as evenly as they can.
        #[track_caller]
        pub fn $adaptive_avg(&self, output_size: impl Sizes) -> Self {
            self.adaptive_means(&self.output_size(stringify!($adaptive_avg), $spatial, &output_size))
        }
    };
}

/// The `count` windows that cover an axis of `size`, as indices `[count, longest]`, and which of those lie in their
/// window. The others repeat its first.
#[track_caller]
fn adaptive_windows(size: usize, count: usize, device: Device) -> (Tensor, Tensor) {
    let longest = (0..count).map(|at| ((at + 1) * size).div_ceil(count) - at * size / count).max().unwrap_or(1);
    let dtype = if i32::try_from((count + 1) * (size + 1)).is_ok() { DType::I32 } else { DType::I64 };
    let scaled = Tensor::iota([count, 1][..].into(), device).to_dtype(dtype) * constant(size);
    let start = scaled.div_with(constant(count.max(1)), Rounding::Trunc);
    let end = (scaled + constant(size + count - 1)).div_with(constant(count.max(1)), Rounding::Trunc);
    let index = &start + Tensor::iota([1, longest][..].into(), device);
    let inside = index.lt(end);
    (inside.where_cond(index, start), inside)
}

impl Tensor {
    pools!(1: max_pool1d max_pool1d_with, avg_pool1d avg_pool1d_with, adaptive_max_pool1d adaptive_avg_pool1d);
    pools!(2: max_pool2d max_pool2d_with, avg_pool2d avg_pool2d_with, adaptive_max_pool2d adaptive_avg_pool2d);
    pools!(3: max_pool3d max_pool3d_with, avg_pool3d avg_pool3d_with, adaptive_max_pool3d adaptive_avg_pool3d);

    /// Max pooling of the last axes, with so many windows along each.
    #[track_caller]
    fn maxima(&self, name: &str, axes: &[WindowAxis], counts: &[usize]) -> Self {
        let pooled = self.at_maxima(self, name, axes, counts);
        match (axes, counts) {
            (&[window @ WindowAxis { kernel: ..=MAX_SLICED_TAPS, padding: 0, .. }], &[count])
                if window.reach(count) <= self.size(-1) =>
            {
                self.detach().sliced_maxima(window, count).with_gradient_of(&pooled)
            }
            _ => pooled,
        }
    }

    /// In each window, the element of `values` where this tensor is largest.
    #[track_caller]
    fn at_maxima(&self, values: &Self, name: &str, axes: &[WindowAxis], counts: &[usize]) -> Self {
        let _site = SiteGuard::here();
        let (outer, sizes) = self.shape().split_at(self.rank() - axes.len());
        let (batch, channels) = (outer[..outer.len() - 1].iter().product(), outer[outer.len() - 1]);
        let pooled = if let (&[depth, height, width], &[slices, rows, columns]) = (sizes, counts) {
            // Each slice is pooled first, so that of equals the first in row-major order stays.
            let images = |x: &Self| x.reshaped(&[batch, channels, depth, height, width]).transpose(1, 2).flatten(0, 1);
            let [keys, values] = [self, values].map(|x| {
                let pooled = images(self).image_maxima(&images(x), name, &axes[1..], &[rows, columns]);
                pooled.reshaped(&[batch, depth, channels, rows * columns]).transpose(1, 2)
            });
            keys.image_maxima(&values, name, &[axes[0], WindowAxis::UNIT], &[slices, rows * columns])
        } else {
            let [keys, values] = [self, values].map(|x| x.reshaped(&as_images(batch, channels, sizes)));
            keys.image_maxima(&values, name, axes, counts)
        };
        pooled.reshaped(&[outer, counts].concat())
    }

    /// The maxima of whole windows along the last axis, element-wise. The pooling kernel would need the channels last.
    #[track_caller]
    fn sliced_maxima(&self, window: WindowAxis, count: usize) -> Self {
        let spaced = |start| SliceSpec { step: window.stride as isize, ..SliceSpec::fixed(self.rank() - 1, start) };
        let mut maxima = self.sliced(spaced(0), count);
        for tap in 1..window.kernel {
            maxima = self.sliced(spaced(tap * window.dilation), count).maximum(maxima);
        }
        maxima
    }

    /// [`Op::MaxPool`].
    #[track_caller]
    fn image_maxima(&self, values: &Self, name: &str, axes: &[WindowAxis], counts: &[usize]) -> Self {
        let [batch, channels, height, width] = self.dims();
        let sliding = WindowAxis::sliding(name, axes, counts.iter().fold(height.max(width), |a, &b| a.max(b)));
        Self::primitive(
            Op::MaxPool(sliding),
            &[&self.detach(), values],
            self.dtype(),
            as_images(batch, channels, counts),
        )
    }

    #[track_caller]
    fn means(&self, name: &str, spatial: usize, kernel_size: &impl Sizes, options: AvgPool) -> Self {
        let AvgPool { stride, padding, ceil_mode, count_include_pad, divisor_override } = options;
        assert!(divisor_override != Some(0), "{name}: the divisor is zero");
        let (axes, counts) =
            self.windows(name, spatial, kernel_size, &MaxPool { stride, padding, ceil_mode, ..MaxPool::new() });
        let mut divisor = self.zeros_of(&[]).to_f32() + constant(1);
        for ((axis, window), &count) in (self.rank() - spatial..).zip(&axes).zip(&counts) {
            // In the padded image, the elements from `first` to `end` count.
            let (first, end) = if count_include_pad {
                (0, self.shape()[axis] + 2 * window.padding)
            } else {
                (window.padding, self.shape()[axis] + window.padding)
            };
            if first == 0 && window.reach(count) <= end {
                divisor *= constant(window.kernel);
            } else {
                let starts =
                    Self::iota([count][..].into(), self.device()).along(axis, self.rank()) * constant(window.stride);
                divisor *= (&starts + constant(window.kernel)).minimum(constant(end)) - starts.maximum(constant(first));
            }
        }
        let overlap = spatial <= 2 && axes.iter().any(|window| window.kernel > window.stride);
        let sums = if overlap { self.convolved_sums(name, &axes, &counts) } else { self.window_sums(&axes, &counts) };
        if let Some(divisor) = divisor_override {
            return (sums / divisor).to_dtype(self.dtype());
        }
        let composite = || Composite::Pool { axes, ceil_mode, counts_padding: Some(count_include_pad) };
        (sums / divisor).to_dtype(self.dtype()).captured_as(composite, &[Some(self)])
    }

    /// The sum of each window over the last axes, in `f32`.
    #[track_caller]
    fn window_sums(&self, axes: &[WindowAxis], counts: &[usize]) -> Self {
        let mut windows = self.to_f32();
        for ((axis, window), &count) in (self.rank() - axes.len()..).zip(axes).zip(counts) {
            let added = [window.padding, window.reach(count).saturating_sub(self.shape()[axis] + window.padding)];
            windows = windows.extended(axis, added, PadMode::Constant(0.into())).leading(axis, window.reach(count));
            windows = windows.unfold(axis, window.kernel, window.stride);
        }
        windows.sum(Vec::from_iter(self.rank()..windows.rank()))
    }

    /// The same along one or two axes, as a depthwise convolution with ones. Where windows overlap, its gradient is one
    /// kernel, and that of `unfold` a copy for each tap.
    #[track_caller]
    fn convolved_sums(&self, name: &str, axes: &[WindowAxis], counts: &[usize]) -> Self {
        let (outer, sizes) = self.shape().split_at(self.rank() - axes.len());
        let (batch, channels) = (outer[..outer.len() - 1].iter().product(), outer[outer.len() - 1]);
        let sliding = WindowAxis::sliding(name, axes, sizes.iter().chain(counts).copied().max().unwrap_or(0));
        let [rows, columns] = sliding.kernel.map(|taps| taps as usize);
        let ones = Self::filled(1.into(), true, DType::F32, &[channels, 1, rows, columns], self.device());
        let op = Op::Conv(Conv { pass: ConvPass::Forward, sliding, groups: channels as u32 });
        let images = self.to_f32().reshaped(&as_images(batch, channels, sizes));
        Self::primitive(op, &[&images, &ones], DType::F32, as_images(batch, channels, counts))
            .reshaped(&[outer, counts].concat())
    }

    /// The checked windows of a pooling, and their number along each axis.
    #[track_caller]
    fn windows(
        &self,
        name: &str,
        spatial: usize,
        kernel_size: &impl Sizes,
        options: &MaxPool,
    ) -> (Vec<WindowAxis>, Vec<usize>) {
        self.expect_spatial(name, spatial);
        let (given, shape) = (kernel_size.list(), self.shape());
        assert!(shape[self.rank() - spatial - 1] > 0, "{name}: an input of shape {shape:?} has no channels");
        let kernel = per_axis(name, "kernel size", &given, spatial, 1);
        let stride = per_axis(name, "stride", options.stride.as_ref().unwrap_or(&given), spatial, 1);
        let padding = per_axis(name, "padding", &options.padding, spatial, 0);
        let dilation = per_axis(name, "dilation", &options.dilation, spatial, 1);
        let (axes, mut counts) = (WindowAxis::each([&kernel, &stride, &padding, &dilation]), vec![0; spatial]);
        for ((count, window), &size) in counts.iter_mut().zip(&axes).zip(&shape[self.rank() - spatial..]) {
            assert!(window.padding <= window.kernel / 2, "{name}: the padding {padding:?} is over half of {kernel:?}");
            let room = size + 2 * window.padding + if options.ceil_mode { window.stride - 1 } else { 0 };
            assert!(room >= window.extent(), "{name}: windows of {kernel:?} do not fit in an input of shape {shape:?}");
            *count = (room - window.extent()) / window.stride + 1;
            // No window starts in the padding after the image.
            *count -= usize::from(options.ceil_mode && (*count - 1) * window.stride >= size + window.padding);
        }
        (axes, counts)
    }

    #[track_caller]
    fn expect_spatial(&self, name: &str, spatial: usize) {
        self.expect_float(name);
        let (shape, rank) = (self.shape(), self.rank());
        let fits = (spatial + 1..=spatial + 2).contains(&rank) && !shape[rank - spatial..].contains(&0);
        let axes = ["length", "height, width", "depth, height, width"][spatial - 1];
        assert!(
            fits,
            "{name}: expected [batch, channels, {axes}] or one sample alone, with elements, but got {shape:?}"
        );
    }

    /// The checked sizes of an adaptive pooling.
    #[track_caller]
    fn output_size(&self, name: &str, spatial: usize, given: &impl Sizes) -> Vec<usize> {
        self.expect_spatial(name, spatial);
        per_axis(name, "output size", &given.list(), spatial, 0)
    }

    /// Uneven windows are laid side by side first.
    #[track_caller]
    fn adaptive_maxima(&self, name: &str, counts: &[usize]) -> Self {
        let _site = SiteGuard::here();
        let (outer, sizes) = self.shape().split_at(self.rank() - counts.len());
        let (x, pixels) = (self.windows_side_by_side(counts), sizes.iter().product::<usize>());
        if counts.contains(&0) {
            return x.reshaped(&[outer, counts].concat());
        }
        let kernels = x.shape()[outer.len()..].iter().zip(counts).map(|(size, count)| size / count);
        let axes = Vec::from_iter(kernels.map(|kernel| WindowAxis { kernel, stride: kernel, ..WindowAxis::UNIT }));
        if x.shape() == self.shape() || !self.requires_grad() || pixels > 1 << f32::MANTISSA_DIGITS {
            return x.maxima(name, &axes, counts);
        }
        // The gradient of a gather of the maxima scatters only those, and not every window.
        let positions = Self::iota(sizes.into(), self.device()).to_f32().windows_side_by_side(counts);
        let chosen = x.detach().to_f32().at_maxima(&positions.expanded(x.shape()), name, &axes, counts);
        let [planes, chosen] = [self, &chosen.to_dtype(DType::I32)].map(|x| x.flatten(outer.len(), -1));
        planes.gathered(outer.len(), &chosen).reshaped(&[outer, counts].concat())
    }

    /// The last axes, each as so many adaptive windows of equal length.
    #[track_caller]
    fn windows_side_by_side(&self, counts: &[usize]) -> Self {
        let mut x = self.alias();
        for (axis, &count) in (self.rank() - counts.len()..).zip(counts) {
            let size = self.shape()[axis];
            if !size.is_multiple_of(count) {
                x = x.index_select(axis, &adaptive_windows(size, count, self.device()).0.flat());
            }
        }
        x
    }

    /// Adaptive pooling of the last axes.
    #[track_caller]
    pub(super) fn adaptive_means(&self, counts: &[usize]) -> Self {
        let (first, mut x) = (self.rank() - counts.len(), self.to_f32());
        // One division, after the sum, leaves the mean of equal whole numbers exact.
        let mut divisor = self.zeros_of(&[]).to_f32() + constant(1);
        // Uneven axes are summed one by one, and the others together at the end.
        let mut windows = Vec::new();
        for (axis, &count) in (first..).zip(counts) {
            let size = self.shape()[axis];
            if size.is_multiple_of(count) {
                divisor *= constant(size / count);
                windows.extend([count, size / count]);
                continue;
            }
            let (index, inside) = adaptive_windows(size, count, self.device());
            let taps =
                Sparsity { index: inside.where_cond(index, constant(-1)).to_dtype(DType::I32).t(), offsets: None };
            divisor *= inside.sum(1).along(axis, self.rank());
            x = taps.resample(&x.zeros_of(taps.index.shape()).ones_like(), &x, axis);
            windows.extend([count, 1]);
        }
        let within = Vec::from_iter((0..counts.len()).map(|at| first + 2 * at + 1));
        (x.reshaped(&[&self.shape()[..first], &windows].concat()).sum(within) / divisor).to_dtype(self.dtype())
    }
}
