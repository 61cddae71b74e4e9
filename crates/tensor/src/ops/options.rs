//! The rare options of operations, under PyTorch's names and with its defaults.
//!
//! An operation `op` has a sibling `op_with` that takes the rest: one rare option as it is, or several as a value from
//! this module.
//!
//! ```
//! # use tefra_tensor::*;
//! # let device = Device::cpu()?;
//! let (images, weight) = (Tensor::randn([8, 3, 32, 32], &device), Tensor::randn([16, 3, 3, 3], &device));
//! let features = images.conv2d_with(&weight, None, options::Conv::new().stride(2).padding(1));
//! assert_eq!(features.shape(), [8, 16, 16, 16]);
//! # Ok::<(), Error>(())
//! ```

use std::convert::identity;

use crate::args::List;
use crate::{DType, Sizes, Tensor};

/// Declares a builder. Each line is `name(argument type): field type = default, conversion of the argument;`.
macro_rules! builders {
    ($($(#[$doc:meta])* $name:ident {
        $($(#[$field_doc:meta])* $field:ident($argument:ty): $type:ty = $default:expr, $convert:expr;)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name {
            $(pub(in crate::ops) $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl $name {
            /// The defaults.
            pub fn new() -> Self {
                Self::default()
            }

            $(
                $(#[$field_doc])*
                pub fn $field(mut self, $field: $argument) -> Self {
                    self.$field = $convert($field);
                    self
                }
            )*
        }
    )*};
}

fn list(sizes: impl Sizes) -> List {
    sizes.list()
}

fn some_list(sizes: impl Sizes) -> Option<List> {
    Some(sizes.list())
}

fn some_tensor(tensor: &Tensor) -> Option<Tensor> {
    Some(tensor.clone())
}

builders! {
    /// For [`Tensor::conv2d_with`] and its kin. A size is one number, or one for each spatial axis.
    Conv {
        /// The distance between outputs; 1 by default.
        stride(impl Sizes): List = list(1), list;
        /// The zeros on each side; none by default.
        padding(impl Sizes): Option<List> = some_list(0), some_list;
        /// The distance between taps; 1 by default.
        dilation(impl Sizes): List = list(1), list;
        /// The number of independent groups of channels; 1 by default.
        groups(usize): usize = 1, identity;
    }

    /// For [`Tensor::conv_transpose2d_with`]: the settings of the convolution whose transpose it is.
    ConvTranspose {
        /// The distance in the output between neighbouring inputs; 1 by default.
        stride(impl Sizes): List = list(1), list;
        /// What is cut from each side of the output; none by default.
        padding(impl Sizes): List = list(0), list;
        /// What is added to the end of each axis of the output, below the stride or the dilation; none by default.
        output_padding(impl Sizes): List = list(0), list;
        /// The distance between taps; 1 by default.
        dilation(impl Sizes): List = list(1), list;
        /// The number of independent groups of channels; 1 by default.
        groups(usize): usize = 1, identity;
    }

    /// For [`Tensor::integer_dot_with`].
    IntegerDot {
        /// Takes each element of the two operands for a word that holds four of `i8` or `u8`.
        packed([DType; 2]): Option<[DType; 2]> = None, Some;
        /// The dtype in which the dot product wraps; by default the accumulator's, if there is one.
        dtype(DType): Option<DType> = None, Some;
        /// What the dot product is added to. This last addition saturates.
        accumulator(&Tensor): Option<Tensor> = None, some_tensor;
    }

    /// For [`Tensor::max_pool2d_with`].
    MaxPool {
        /// The distance between windows; their size by default.
        stride(impl Sizes): Option<List> = None, some_list;
        /// How far a window may hang over each side, at most half its size; not at all by default.
        padding(impl Sizes): List = list(0), list;
        /// The distance between a window's elements; 1 by default.
        dilation(impl Sizes): List = list(1), list;
        /// Whether a last window that does not fit is kept.
        ceil_mode(bool): bool = false, identity;
    }

    /// For [`Tensor::avg_pool2d_with`].
    AvgPool {
        /// The distance between windows; their size by default.
        stride(impl Sizes): Option<List> = None, some_list;
        /// The zeros on each side, at most half a window; none by default.
        padding(impl Sizes): List = list(0), list;
        /// Whether a last window that does not fit is kept.
        ceil_mode(bool): bool = false, identity;
        /// Whether the padding counts toward the divisor; it does by default.
        count_include_pad(bool): bool = true, identity;
        /// A divisor in place of the window's size.
        divisor_override(i64): Option<i64> = None, Some;
    }

    /// For [`Tensor::interpolate_with`].
    Interpolate {
        /// How values between the input's are found; [`Interpolation::Nearest`] by default.
        mode(Interpolation): Interpolation = Interpolation::Nearest, identity;
        /// Whether the centres of the corner elements coincide, rather than their outer edges. Linear and cubic only.
        align_corners(bool): bool = false, identity;
        /// Whether shrinking widens the filter, so that every element counts. Linear and cubic only.
        antialias(bool): bool = false, identity;
    }

    /// For [`Tensor::batch_norm`] and [`Tensor::instance_norm`].
    BatchNormOptions {
        /// Whether to use the batch's statistics, and update the running ones.
        training(bool): bool = false, identity;
        /// The batch's share in the new running statistics; 0.1 by default.
        momentum(f64): f64 = 0.1, identity;
        /// What is added to the variance; 1e-5 by default.
        eps(f64): f64 = 1e-5, identity;
    }

    /// For [`Tensor::scaled_dot_product_attention_with`].
    Attention {
        /// Bools that say which keys each query sees, or floats to add to the scores. It broadcasts to the scores.
        attn_mask(&Tensor): Option<Tensor> = None, some_tensor;
        /// The probability of dropping each weight; 0 by default.
        dropout_p(f64): f64 = 0.0, identity;
        /// Whether query `i` sees only keys `0..=i`. With a mask as well, both apply.
        is_causal(bool): bool = false, identity;
        /// How many of the keys count, as in a cache with room to spare. The rest are never read, and a new count needs no
        /// new plan. Under `is_causal`, the queries are then those of the last valid keys, not of the first.
        valid_keys(usize): Option<usize> = None, Some;
        /// Under `is_causal`, the most keys that a query sees: its own, and those just before it. Blocks of keys that lie
        /// outside the window are skipped, so the time is linear in the length.
        sliding_window(usize): Option<usize> = None, Some;
        /// The factor on the scores; `1 / sqrt(width)` by default.
        scale(f64): Option<f64> = None, Some;
        /// Whether keys and values may have fewer heads (axis -3), each serving consecutive heads of the queries.
        enable_gqa(bool): bool = false, identity;
    }

    /// For [`Tensor::addmm_with`].
    Addmm {
        /// The factor on the addend; 1 by default. With 0, not even its NaNs count.
        beta(impl Into<crate::Scalar>): crate::Scalar = 1.into(), Into::into;
        /// The factor on the matmul; 1 by default.
        alpha(impl Into<crate::Scalar>): crate::Scalar = 1.into(), Into::into;
    }

    /// For [`Tensor::softplus_with`].
    Softplus {
        /// The sharpness; 1 by default.
        beta(f64): f64 = 1.0, identity;
        /// Where `beta * x` is above this, the result is `x`; 20 by default.
        threshold(f64): f64 = 20.0, identity;
    }

    /// For [`Tensor::normalize_with`].
    Normalize {
        /// The order of the norm; 2 by default.
        p(f64): f64 = 2.0, identity;
        /// The least divisor; 1e-12 by default.
        eps(f64): f64 = 1e-12, identity;
    }

    /// For [`Tensor::cross_entropy_with`].
    CrossEntropy {
        /// A weight for each class.
        weight(&Tensor): Option<Tensor> = None, some_tensor;
        /// The label of samples that do not count; -100 by default.
        ignore_index(i64): i64 = -100, identity;
        /// The mean by default. With labels, it divides by the total weight of those that count.
        reduction(Reduction): Reduction = Reduction::Mean, identity;
        /// The share of each target that is spread evenly over the classes; none by default.
        label_smoothing(f64): Option<f64> = None, Some;
    }

    /// For [`Tensor::nll_loss_with`].
    NllLoss {
        /// A weight for each class.
        weight(&Tensor): Option<Tensor> = None, some_tensor;
        /// The label of samples that do not count; -100 by default.
        ignore_index(i64): i64 = -100, identity;
        /// The mean by default, which divides by the total weight of the samples that count.
        reduction(Reduction): Reduction = Reduction::Mean, identity;
    }

    /// For [`Tensor::huber_loss_with`].
    HuberLoss {
        /// The distance at which the loss turns from quadratic to linear; 1 by default.
        delta(f64): f64 = 1.0, identity;
        /// The mean by default.
        reduction(Reduction): Reduction = Reduction::Mean, identity;
    }

    /// For [`Tensor::smooth_l1_loss_with`].
    SmoothL1Loss {
        /// The distance at which the loss turns from quadratic to linear; 1 by default.
        beta(f64): f64 = 1.0, identity;
        /// The mean by default.
        reduction(Reduction): Reduction = Reduction::Mean, identity;
    }

    /// For [`Tensor::binary_cross_entropy_with`].
    Bce {
        /// A factor on each element's loss, which broadcasts to the input.
        weight(&Tensor): Option<Tensor> = None, some_tensor;
        /// The mean by default.
        reduction(Reduction): Reduction = Reduction::Mean, identity;
    }

    /// For [`Tensor::binary_cross_entropy_with_logits_with`].
    BceWithLogits {
        /// A factor on each element's loss, which broadcasts to the input.
        weight(&Tensor): Option<Tensor> = None, some_tensor;
        /// A factor on the loss of positive targets, which broadcasts to the input.
        pos_weight(&Tensor): Option<Tensor> = None, some_tensor;
        /// The mean by default.
        reduction(Reduction): Reduction = Reduction::Mean, identity;
    }

    /// For [`Tensor::kl_div_with`].
    KlDiv {
        /// The mean by default. The divergence of the textbooks is [`Reduction::BatchMean`].
        reduction(Reduction): Reduction = Reduction::Mean, identity;
        /// Whether the target holds logarithms, as the input does.
        log_target(bool): bool = false, identity;
    }
}

impl Conv {
    /// Pads so that the output is as large as the input, with an odd element at the end. The stride must be 1.
    pub fn same_padding(self) -> Self {
        Self { padding: None, ..self }
    }
}

macro_rules! from_reduction {
    ($($name:ident)*) => {$(
        impl From<Reduction> for $name {
            fn from(reduction: Reduction) -> Self {
                Self::new().reduction(reduction)
            }
        }
    )*};
}
from_reduction!(CrossEntropy NllLoss HuberLoss SmoothL1Loss Bce BceWithLogits KlDiv);

mod functional;
mod math;

pub use functional::*;
pub use math::*;

/// How the losses of the elements become the result. Every loss's `_with` takes one in place of its builder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// They are left as they are.
    None,
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Their sum over the size of the first axis.
    BatchMean,
}

/// How [`Tensor::div_with`] rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rounding {
    /// Toward zero, as Rust's integers do.
    Trunc,
    /// Down, as Python's `//` does.
    Floor,
}

/// The formula of [`Tensor::gelu_with`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Approximate {
    /// The exact one, with the error function.
    #[default]
    None,
    /// The one with `tanh`, as in GPT-2.
    Tanh,
}

/// Which elements come first, for sorting and [`Tensor::topk_with`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The smallest.
    Ascending,
    /// The largest.
    Descending,
}

/// What [`Tensor::pad_with`] puts around a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// One number.
    Constant(crate::Scalar),
    /// The mirror image, without the edge itself.
    Reflect,
    /// Copies of the edge.
    Replicate,
    /// The other end.
    Circular,
}

/// The modes of [`Tensor::interpolate_with`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The element at the rounded-down position, as in OpenCV.
    Nearest,
    /// The element whose centre is nearest.
    NearestExact,
    /// Linear along each axis: PyTorch's `linear`, `bilinear` and `trilinear`.
    Linear,
    /// Cubic convolution along each axis: PyTorch's `bicubic`.
    Cubic,
    /// Adaptive average pooling.
    Area,
}

/// How large [`Tensor::interpolate`] makes the spatial axes. One entry stands for all of them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Resize<'a> {
    /// To these sizes.
    Size(&'a [usize]),
    /// By these factors, rounding down.
    ScaleFactor(&'a [f64]),
}
