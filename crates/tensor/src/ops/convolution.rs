//! Convolutions. Images are `[batch, channels, height, width]`, or the same without the batch.

use tefra_graph::{ConvPass, Op, Shape, SlidingWindow};

use super::check::per_axis;
use super::convolution3d::Conv3d;
use super::options::{Conv, ConvTranspose};
use crate::Tensor;
use crate::capture::Composite;

/// A sliding window along one axis.
#[derive(Clone, Copy, Debug)]
pub struct WindowAxis {
    /// The taps.
    pub kernel: usize,
    /// From one window to the next.
    pub stride: usize,
    /// At each end.
    pub padding: usize,
    /// From one tap to the next.
    pub dilation: usize,
}

impl WindowAxis {
    /// The height axis of a sequence that is treated as an image.
    pub(super) const UNIT: Self = Self { kernel: 1, stride: 1, padding: 0, dilation: 1 };

    pub(super) fn each([kernel, stride, padding, dilation]: [&[usize]; 4]) -> Vec<Self> {
        let window =
            |at: usize| Self { kernel: kernel[at], stride: stride[at], padding: padding[at], dilation: dilation[at] };
        (0..kernel.len()).map(window).collect()
    }

    /// From the first tap to the last, both included.
    pub(super) fn extent(self) -> usize {
        self.dilation.saturating_mul(self.kernel - 1).saturating_add(1)
    }

    /// From the first tap of so many windows to their last.
    pub fn reach(self, count: usize) -> usize {
        (count - 1) * self.stride + self.extent()
    }

    /// The number of windows that fit an axis with its padding, if any does.
    pub(super) fn count(self, size: usize) -> Option<usize> {
        Some((size + 2 * self.padding).checked_sub(self.extent())? / self.stride + 1)
    }

    /// The primitive's form, for images and outputs no longer than `size`.
    #[track_caller]
    pub(super) fn sliding(name: &str, axes: &[Self], size: usize) -> SlidingWindow {
        let pair = [if axes.len() == 1 { Self::UNIT } else { axes[0] }, axes[axes.len() - 1]];
        let reach =
            |window: &Self| size as u128 * window.stride as u128 + window.kernel as u128 * window.dilation as u128;
        let fits = pair.iter().all(|window| reach(window) + (window.padding as u128) < 1 << 31);
        assert!(fits, "{name}: the kernel, stride, padding and dilation reach 2^31 or further");
        SlidingWindow {
            kernel: pair.map(|window| window.kernel as u32),
            stride: pair.map(|window| window.stride as u32),
            padding: pair.map(|window| window.padding as u32),
            dilation: pair.map(|window| window.dilation as u32),
        }
    }
}

/// The shape of a batch with one or two spatial axes, as the primitives take it: a sequence is an image of one row.
pub(super) fn as_images(batch: usize, channels: usize, sizes: &[usize]) -> Shape {
    [batch, channels, if sizes.len() == 1 { 1 } else { sizes[0] }, sizes[sizes.len() - 1]][..].into()
}

/// The checked operands of a convolution or its transpose.
struct Operands<'a> {
    name: &'a str,
    input: &'a Tensor,
    weight: &'a Tensor,
    groups: usize,
    pass: ConvPass,
    /// The number of spatial axes.
    spatial: usize,
}

impl Operands<'_> {
    /// The input's spatial sizes, the kernel's, and the number of channels of the result.
    #[track_caller]
    fn sizes(&self) -> (&[usize], &[usize], usize) {
        let Self { name, groups, spatial, .. } = *self;
        let (x, w) = (self.input.shape(), self.weight.shape());
        assert!(
            (x.len() == spatial + 1 || x.len() == spatial + 2) && w.len() == spatial + 2,
            "{name}: expected a weight with {} axes, and an input with as many or one fewer, but got {w:?} and {x:?}",
            spatial + 2
        );
        self.input.expect_float(name);
        self.weight.expect_float(name);
        let divides = groups > 0 && w[0] > 0 && w[0].is_multiple_of(groups);
        assert!(divides, "{name}: the first axis of a weight of shape {w:?} does not make {groups} groups");
        assert!(!w[2..].contains(&0), "{name}: a weight of shape {w:?} has an empty kernel");
        let (inputs, outputs) =
            if self.pass == ConvPass::Forward { (w[1] * groups, w[0]) } else { (w[0], w[1] * groups) };
        assert!(
            x[x.len() - spatial - 1] == inputs,
            "{name}: a weight of shape {w:?} in {groups} groups takes {inputs} channels, but the input has shape {x:?}"
        );
        (&x[x.len() - spatial..], &w[2..], outputs)
    }

    #[track_caller]
    fn apply(&self, axes: &[WindowAxis], output: &[usize], bias: Option<&Tensor>) -> Tensor {
        let ((sizes, kernel, channels), x, w) = (self.sizes(), self.input.shape(), self.weight.shape());
        let (batch, own_channels) = (&x[..x.len() - self.spatial - 1], x[x.len() - self.spatial - 1]);
        let (images, longest) = (batch.iter().product(), sizes.iter().chain(output).copied().max().unwrap_or(0));
        let sliding = WindowAxis::sliding(self.name, &axes[self.spatial.saturating_sub(2)..], longest);
        let (input, weight) = (self.input.autocasted(), self.weight.autocasted());
        input.expect_same_dtype(self.name, &weight);
        if let Some(bias) = bias {
            bias.expect_shape(self.name, "a bias", &[channels]);
            input.expect_same_dtype(self.name, &bias.autocasted());
        }
        let result = if let (&[d, h, w], &[od, oh, ow]) = (sizes, output) {
            assert!(d > 0, "{}: an input of shape {x:?} has no slices", self.name);
            let given = [images, own_channels, d, h, w];
            let [x, w, y] = self.pass.roles(given, weight.dims(), [images, channels, od, oh, ow]);
            let conv = Conv3d { depth: axes[0], sliding, groups: self.groups, x, w, y };
            let sums = conv.run(self.pass, [&input.reshaped(&given), &weight]);
            if let Some(bias) = bias { sums + bias.autocasted().along(0, 4) } else { sums }.to_dtype(input.dtype())
        } else {
            let op = Op::Conv(tefra_graph::Conv { pass: self.pass, sliding, groups: self.groups as u32 });
            let input = input.reshaped(&as_images(images, own_channels, sizes));
            let (weight, shape) =
                (weight.reshaped(&as_images(w[0], w[1], kernel)), as_images(images, channels, output));
            match bias {
                Some(bias) => Tensor::gemm_with_bias(op, [&input, &weight], shape, &bias.autocasted().along(0, 3)),
                None => Tensor::primitive(op, &[&input, &weight], input.dtype(), shape),
            }
        };
        let (is_transposed, groups) = (self.pass != ConvPass::Forward, self.groups);
        let composite = || Composite::Conv { is_transposed, axes: axes.into(), groups };
        let result = result.reshaped(&[batch, &[channels], output].concat());
        result.captured_as(composite, &[Some(self.input), Some(self.weight), bias])
    }
}

impl Tensor {
    /// The cross-correlation of sequences `[batch, in, length]` with a weight `[out, in, taps]`, plus a bias `[out]`.
    #[track_caller]
    pub fn conv1d(&self, weight: &Self, bias: Option<&Self>) -> Self {
        self.conv1d_with(weight, bias, Conv::new())
    }

    /// As [`Tensor::conv1d`]. With groups, the weight is `[out, in / groups, taps]`.
    #[track_caller]
    pub fn conv1d_with(&self, weight: &Self, bias: Option<&Self>, options: Conv) -> Self {
        self.convolve("conv1d", 1, weight, bias, &options)
    }

    /// The cross-correlation of images `[batch, in, height, width]` with a weight `[out, in, rows, columns]`, plus a
    /// bias `[out]`. The batch axis may be left out.
    #[track_caller]
    pub fn conv2d(&self, weight: &Self, bias: Option<&Self>) -> Self {
        self.conv2d_with(weight, bias, Conv::new())
    }

    /// As [`Tensor::conv2d`]. With groups, the weight is `[out, in / groups, rows, columns]`.
    #[track_caller]
    pub fn conv2d_with(&self, weight: &Self, bias: Option<&Self>, options: Conv) -> Self {
        self.convolve("conv2d", 2, weight, bias, &options)
    }

    /// As [`Tensor::conv2d`], for volumes `[batch, in, depth, height, width]`.
    #[track_caller]
    pub fn conv3d(&self, weight: &Self, bias: Option<&Self>) -> Self {
        self.conv3d_with(weight, bias, Conv::new())
    }

    /// As [`Tensor::conv2d_with`], for volumes.
    #[track_caller]
    pub fn conv3d_with(&self, weight: &Self, bias: Option<&Self>, options: Conv) -> Self {
        self.convolve("conv3d", 3, weight, bias, &options)
    }

    #[track_caller]
    fn convolve(&self, name: &str, spatial: usize, weight: &Self, bias: Option<&Self>, options: &Conv) -> Self {
        let operands = Operands { name, input: self, weight, groups: options.groups, pass: ConvPass::Forward, spatial };
        let (sizes, kernel, _) = operands.sizes();
        let stride = per_axis(name, "stride", &options.stride, spatial, 1);
        let dilation = per_axis(name, "dilation", &options.dilation, spatial, 1);
        let Some(padding) = &options.padding else {
            assert!(stride.iter().all(|&stride| stride == 1), "{name}: same padding needs stride 1, not {stride:?}");
            let padding: Vec<_> = kernel.iter().zip(&dilation).map(|(taps, apart)| (taps - 1) * apart / 2).collect();
            return operands.apply(&WindowAxis::each([kernel, &stride, &padding, &dilation]), sizes, bias);
        };
        let axes = WindowAxis::each([kernel, &stride, &per_axis(name, "padding", padding, spatial, 0), &dilation]);
        let Some(output) = axes.iter().zip(sizes).map(|(window, &size)| window.count(size)).collect::<Option<Shape>>()
        else {
            panic!(
                "{name}: a weight of shape {:?} with dilation {dilation:?} is larger than an input of shape {:?} with \
                 padding {padding:?}",
                weight.shape(),
                self.shape()
            )
        };
        operands.apply(&axes, &output, bias)
    }

    /// The transpose of [`Tensor::conv1d`], with a weight `[in, out, taps]`.
    #[track_caller]
    pub fn conv_transpose1d(&self, weight: &Self, bias: Option<&Self>) -> Self {
        self.conv_transpose1d_with(weight, bias, ConvTranspose::new())
    }

    /// As [`Tensor::conv_transpose1d`]. With groups, the weight is `[in, out / groups, taps]`.
    #[track_caller]
    pub fn conv_transpose1d_with(&self, weight: &Self, bias: Option<&Self>, options: ConvTranspose) -> Self {
        self.convolve_transposed("conv_transpose1d", 1, weight, bias, &options)
    }

    /// The transpose of [`Tensor::conv2d`], with a weight `[in, out, rows, columns]`.
    #[track_caller]
    pub fn conv_transpose2d(&self, weight: &Self, bias: Option<&Self>) -> Self {
        self.conv_transpose2d_with(weight, bias, ConvTranspose::new())
    }

    /// As [`Tensor::conv_transpose2d`]. With groups, the weight is `[in, out / groups, rows, columns]`.
    #[track_caller]
    pub fn conv_transpose2d_with(&self, weight: &Self, bias: Option<&Self>, options: ConvTranspose) -> Self {
        self.convolve_transposed("conv_transpose2d", 2, weight, bias, &options)
    }

    /// As [`Tensor::conv_transpose2d`], for volumes.
    #[track_caller]
    pub fn conv_transpose3d(&self, weight: &Self, bias: Option<&Self>) -> Self {
        self.conv_transpose3d_with(weight, bias, ConvTranspose::new())
    }

    /// As [`Tensor::conv_transpose2d_with`], for volumes.
    #[track_caller]
    pub fn conv_transpose3d_with(&self, weight: &Self, bias: Option<&Self>, options: ConvTranspose) -> Self {
        self.convolve_transposed("conv_transpose3d", 3, weight, bias, &options)
    }

    #[track_caller]
    fn convolve_transposed(
        &self,
        name: &str,
        spatial: usize,
        weight: &Self,
        bias: Option<&Self>,
        options: &ConvTranspose,
    ) -> Self {
        let operands =
            Operands { name, input: self, weight, groups: options.groups, pass: ConvPass::InputGrad, spatial };
        let (sizes, kernel, _) = operands.sizes();
        let stride = per_axis(name, "stride", &options.stride, spatial, 1);
        let padding = per_axis(name, "padding", &options.padding, spatial, 0);
        let dilation = per_axis(name, "dilation", &options.dilation, spatial, 1);
        let axes = WindowAxis::each([kernel, &stride, &padding, &dilation]);
        let extra = per_axis(name, "output_padding", &options.output_padding, spatial, 0);
        let mut output = Shape::new();
        for ((window, &size), &added) in axes.iter().zip(sizes).zip(&extra) {
            let below = added < window.stride.max(window.dilation);
            assert!(below, "{name}: the output_padding {extra:?} must be below the stride or the dilation");
            let whole = size.saturating_sub(1).saturating_mul(window.stride).saturating_add(window.extent() + added);
            let is_left = size > 0 && whole > 2 * window.padding;
            assert!(is_left, "{name}: an input of shape {:?} with padding {padding:?} leaves no output", self.shape());
            output.push(whole - 2 * window.padding);
        }
        operands.apply(&axes, &output, bias)
    }
}
