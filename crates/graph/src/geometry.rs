//! The geometry of slices, convolutions and pooling.

use crate::Slot;
use crate::encoding::{Decoder, Encoded, Field, named_enum, struct_fields};

/// Where a window begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Start {
    /// At an index that follows from shapes, and so belongs to the structure.
    Fixed(usize),
    /// At an index that may change from step to step without a new plan.
    Moving(Slot),
}

/// The indices `start`, `start + step`, ... of one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The axis.
    pub axis: usize,
    /// The first index.
    pub start: Start,
    /// Negative to go backward; never zero.
    pub step: isize,
}

/// The sliding window of a convolution or of pooling. Each pair is height, then width.
///
/// Tap `t` of output `o` reads input `o * stride - padding + t * dilation`; a tap outside the image is left out. The
/// number of outputs comes from the shapes, so the padding after the image is implied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SlidingWindow {
    /// The kernel size. Each of its positions is a tap.
    pub kernel: [u32; 2],
    /// The step from one output's window to the next.
    pub stride: [u32; 2],
    /// The padding before the image.
    pub padding: [u32; 2],
    /// The step from one tap to the next.
    pub dilation: [u32; 2],
}

named_enum! {
    /// Which of a convolution's three tensors is computed from the other two. They are the input `x` `[n, c, h, w]`,
    /// the weight `w` `[o, c / groups, kh, kw]` and the output `y` `[n, o, oh, ow]`.
    ConvPass {
        /// Fprop: `y` from `x` and `w`.
        Forward = "conv",
        /// Dgrad, or a transposed convolution: the gradient of `x` from that of `y`, and `w`.
        InputGrad = "conv_input_grad",
        /// Wgrad: the gradient of `w` from that of `y`, and `x`.
        WeightGrad = "conv_weight_grad",
    }
}

impl ConvPass {
    /// Puts the two operands and the result in the order `[x, w, y]`.
    pub fn roles<T>(self, first: T, second: T, result: T) -> [T; 3] {
        match self {
            Self::Forward => [first, second, result],
            Self::InputGrad => [result, second, first],
            Self::WeightGrad => [second, result, first],
        }
    }
}

/// A two-dimensional convolution, or one of its gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// What is computed.
    pub pass: ConvPass,
    /// The geometry.
    pub sliding: SlidingWindow,
    /// The number of independent groups of channels.
    pub groups: u32,
}

struct_fields!(Window { axis, start, step });
struct_fields!(SlidingWindow { kernel, stride, padding, dilation });
struct_fields!(Conv { pass, sliding, groups });

impl Field for Start {
    fn encode(&self, to: &mut Encoded) {
        to.attributes.extend(match *self {
            Self::Fixed(start) => [0, start as i64],
            Self::Moving(slot) => [1, slot.0.into()],
        });
    }

    fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        Some(if from.field()? { Self::Moving(from.field()?) } else { Self::Fixed(from.field()?) })
    }
}
