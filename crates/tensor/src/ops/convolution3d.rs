//! Three-dimensional convolutions, on the kernels of two-dimensional ones. Each output slice is an image, and the input
//! slices under its kernel are that image's channels.

use tefra_graph::{Conv, ConvPass, DType, Op, SlidingWindow};

use super::convolution::WindowAxis;
use crate::Tensor;
use crate::autograd::{ToSave, conv_gradient_pass};
use crate::context::SiteGuard;

/// The geometry, and the shapes of the input `[n, c, d, h, w]`, the weight and the output.
#[derive(Clone, Copy)]
pub(super) struct Conv3d {
    pub depth: WindowAxis,
    pub sliding: SlidingWindow,
    pub groups: usize,
    pub x: [usize; 5],
    pub w: [usize; 5],
    pub y: [usize; 5],
}

impl Conv3d {
    /// One pass, in `f32`. Its backward function saves the two operands, and not the larger copy that the kernel reads.
    #[track_caller]
    pub fn run(self, pass: ConvPass, [first, second]: [&Tensor; 2]) -> Tensor {
        let to_save = ToSave::needed_by(&[first, second], |operand| ToSave::input(1 - operand));
        let dtype = first.dtype();
        no_grad!(self.compute(pass, first, second)).with_grad_fn(&[first, second], to_save, move |ctx| {
            let g = ctx.grad_output.to_dtype(dtype);
            ctx.grad_inputs(|operand| {
                let other = ctx.input(1 - operand);
                let (pass, operands) = conv_gradient_pass(pass, operand, &g, &other);
                self.run(pass, operands)
            })
        })
    }

    #[track_caller]
    fn compute(self, pass: ConvPass, first: &Tensor, second: &Tensor) -> Tensor {
        let Self { x: [n, c, d, h, w], w: [o, per_group, taps, rows, columns], y: [.., slices, oh, ow], .. } = self;
        if per_group == 1 && o == c {
            return self.depthwise(pass, first, second);
        }
        let op = Op::Conv(Conv { pass, sliding: self.sliding, groups: self.groups as u32 });
        let (operands, shape) = match pass {
            ConvPass::Forward => ([self.images(first), self.kernels(second)], [n * slices, o, oh, ow]),
            ConvPass::InputGrad => ([self.outputs(first), self.kernels(second)], [n * slices, taps * c, h, w]),
            // The copy is made anew, and late, so that the forward pass's need not be kept.
            ConvPass::WeightGrad => (
                [self.outputs(first), self.images(&second.computed_after(first))],
                [o, taps * per_group, rows, columns],
            ),
        };
        let result = Tensor::primitive(op, &operands.each_ref(), DType::F32, shape[..].into());
        match pass {
            ConvPass::Forward => result.reshaped(&[n, slices, o, oh, ow]).transpose(1, 2),
            ConvPass::WeightGrad => result.reshaped(&[o, taps, per_group, rows, columns]).transpose(1, 2),
            ConvPass::InputGrad => {
                let grouped = result.reshaped(&[n, slices, self.groups, taps, per_group, h, w]);
                let windows = grouped.permuted(&[0, 1, 5, 6, 2, 4, 3]).reshaped(&[n, slices, h, w, c, taps]);
                self.depth.fold(&windows, 1, d).movedim(4, 1)
            }
        }
    }

    /// With a group for each channel, each tap along the depth is a depthwise convolution of its own.
    #[track_caller]
    fn depthwise(self, pass: ConvPass, first: &Tensor, second: &Tensor) -> Tensor {
        let Self { x: [n, c, d, h, w], w: [_, _, taps, rows, columns], y: [.., slices, oh, ow], .. } = self;
        let _site = SiteGuard::here();
        let op = Op::Conv(Conv { pass, sliding: self.sliding, groups: c as u32 });
        let convolve = |a: &Tensor, b: &Tensor, shape: [usize; 4]| {
            Tensor::primitive(op.clone(), &[a, b], DType::F32, shape[..].into())
        };
        match pass {
            ConvPass::Forward => {
                // With the depth outermost, each tap's images are a view of one padded copy.
                let of_taps = self.depth.unfold(&first.permuted(&[2, 0, 3, 4, 1]), 0, slices).unbind(-1);
                let images = of_taps.iter().map(|volumes| volumes.flatten(0, 1).movedim(3, 1));
                let terms = images.zip(second.unbind(2)).map(|(x, w)| convolve(&x, &w, [slices * n, c, oh, ow]));
                terms.sum::<Tensor>().reshaped(&[slices, n, c, oh, ow]).movedim(0, 2)
            }
            ConvPass::WeightGrad => {
                let y = self.outputs(first);
                let of_taps = self.depth.unfold(&second.computed_after(first).movedim(1, 4), 1, slices).unbind(-1);
                let images = of_taps.iter().map(|volumes| volumes.flatten(0, 1).movedim(3, 1));
                Tensor::stack(images.map(|x| convolve(&y, &x, [c, 1, rows, columns])), 2)
            }
            ConvPass::InputGrad => {
                let y = self.outputs(first);
                let terms = second
                    .unbind(2)
                    .into_iter()
                    .map(|kernels| convolve(&y, &kernels, [n * slices, c, h, w]).movedim(1, 3));
                let windows = Tensor::stack(terms, 0).reshaped(&[taps, n, slices, h, w, c]).movedim(0, 5);
                self.depth.fold(&windows, 1, d).movedim(4, 1)
            }
        }
    }

    /// The input as `[n * slices, groups * taps * channels of a group, h, w]`.
    #[track_caller]
    fn images(self, x: &Tensor) -> Tensor {
        let ([n, c, _, h, w], [_, per_group, taps, ..], slices) = (self.x, self.w, self.y[2]);
        // With the channels last, the padded copy has the layout that the kernel reads.
        let windows = self.depth.unfold(&x.movedim(1, 4), 1, slices);
        let grouped = windows.reshaped(&[n * slices, h, w, self.groups, per_group, taps]);
        grouped.permuted(&[0, 3, 5, 4, 1, 2]).reshaped(&[n * slices, taps * c, h, w])
    }

    #[track_caller]
    fn kernels(self, weight: &Tensor) -> Tensor {
        weight.transpose(1, 2).flatten(1, 2)
    }

    #[track_caller]
    fn outputs(self, y: &Tensor) -> Tensor {
        y.transpose(1, 2).flatten(0, 1)
    }
}
