//! The primitive operations. A node's shape and dtype are part of its meaning: `Reshape` and `Cast` have no fields.

use smallvec::SmallVec;

use crate::{Attention, AxisSet, Slot};

/// The depth of a group in [`Op::Int8Matmul`] is a multiple of this.
pub const GROUP_UNIT: usize = 32;

/// A function of one element. Special values (NaN, infinities, signed zero) behave as in C's `math.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Unary {
    /// Floats and integers; integers wrap.
    Neg,
    /// Floats and integers; integers wrap.
    Abs,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sqrt,
    Sin,
    Cos,
    Tan,
    Tanh,
    Erf,
    Floor,
    Ceil,
    /// To the nearest integer, ties to even.
    Round,
    Trunc,
    /// `e^x` in a few instructions, for where only its larger values matter. Its relative error may grow with `|x|`, to
    /// 1e-5.
    FastExp,
    /// `1 / (1 + e^-x)`, likewise.
    Logistic,
    /// The standard normal distribution function, likewise. Its error is within 4e-7, but only absolutely.
    NormalCdf,
}

/// A function of two elements of one dtype. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers round toward zero. An integer divisor of zero gives zero: guard it with [`Op::CheckDivisor`].
    Div,
    /// C's `fmod`: exact, with the sign of the dividend. An integer divisor of zero gives zero.
    Rem,
    /// Floats only, as C's `pow`.
    Pow,
    /// Floats only.
    Atan2,
    /// `if a > b || a is NaN { a } else { b }`. On bools, *or*.
    Max,
    /// `if a < b || a is NaN { a } else { b }`. On bools, *and*.
    Min,
}

/// A comparison of two elements of one dtype. With a NaN, only `Ne` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Compare {
    Eq,
    Ne,
    Lt,
    Le,
}

/// A way to combine many elements into one. `Max` and `Min` pass a NaN on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
}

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
    /// Negative to walk backward; never zero.
    pub step: isize,
}

/// How a kernel slides over an image. Each pair is height, then width.
///
/// Tap `t` of output `o` meets input `o * stride - padding + t * dilation`; a tap outside the image is left out. The
/// number of outputs comes from the shapes, so the padding after the image is implied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sliding {
    /// The number of taps.
    pub kernel: [u32; 2],
    /// The distance between outputs.
    pub stride: [u32; 2],
    /// The padding before the image.
    pub padding: [u32; 2],
    /// The distance between taps.
    pub dilation: [u32; 2],
}

/// Which of a convolution's three tensors is computed from the other two. They are the input `x` `[n, c, h, w]`, the
/// weight `w` `[o, c / groups, kh, kw]` and the output `y` `[n, o, oh, ow]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvPass {
    /// `y` from `x` and `w`.
    Forward,
    /// The gradient of `x` from that of `y`, and `w`: a transposed convolution.
    InputGrad,
    /// The gradient of `w` from that of `y`, and `x`.
    WeightGrad,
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
    pub sliding: Sliding,
    /// The number of independent groups of channels.
    pub groups: u32,
}

/// A primitive operation. Operands of `Unary` to `Cast` are broadcast to the node's shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The graph's input with this number.
    Input(u32),
    /// Filled with a run-time scalar.
    Scalar(Slot),
    /// Filled with a number that is part of the structure, encoded as a scalar is.
    Constant(u64),
    /// Each element's row-major position, as `i32` or `i64`.
    Iota,
    /// [`crate::random::bits`] of each position under the key in the slot: as they are in `i32`, uniform in `f32`.
    Random(Slot),
    /// `(x)`.
    Unary(Unary),
    /// `(a, b)`.
    Binary(Binary),
    /// `(a, b)`, giving bools.
    Compare(Compare),
    /// `(condition, if_true, if_false)`.
    Select,
    /// `(x)`. To a float: nearest, ties to even. From a float to an integer: toward zero, saturating at the ends of
    /// `i64` for that type, `u32` and `u64`, and of `i32` for the rest, NaN giving zero. To a narrower integer: wraps. To
    /// bool: `x != 0`.
    Cast,
    /// `(x)`, with the same elements in row-major order.
    Reshape,
    /// `(x)`. Axis `i` of the result is axis `order[i]` of `x`.
    Permute(SmallVec<[u8; 16]>),
    /// `(x)`, broadcast.
    Expand,
    /// `(x)`, as many indices of the window as the node's shape says.
    Slice(Window),
    /// `(x)`. Runs of `axis` that begin `step` apart; the position within a run is a new last axis.
    Unfold {
        /// The axis that is cut into runs.
        axis: usize,
        /// The distance between runs.
        step: usize,
    },
    /// `(x)` or `(x, after)`: `x`, but never taken for a common subexpression, and computed no sooner than `after`.
    /// It keeps a deliberate recomputation from being undone.
    Opaque,
    /// `(parts...)`, joined along this axis.
    Concat(usize),
    /// `(base, part)`: `base`, with `part` in the window.
    Overwrite(Window),
    /// `(x)` in `f32`, `i32` or `i64`. The node's shape is any with one element for each that is kept.
    Reduce(Reduction, AxisSet),
    /// `(x)` in `f32`, `i32` or `i64`: inclusive sums along the last axis.
    Cumsum,
    /// `(x)`: the `i32` indices that sort the last axis. The sort is stable, and NaN is larger than every number.
    Argsort {
        /// Whether the largest comes first.
        descending: bool,
    },
    /// `(index)`: the same integers as `i32`. One outside `0..size` is a fault.
    CheckIndex(usize),
    /// `(divisor)`: the same integers. A zero is a fault.
    CheckDivisor,
    /// `(x, index)`: `x` at each position of `index`, with the index in place of the position along this axis. Along
    /// the other axes `x` has the size of `index`, or 1. An index out of range is a fault.
    Gather(usize),
    /// `(index [m], source [m, k])` giving `[n, k]` in `f32`, `i32` or `i64`: row `i` combines, in their order, the
    /// rows of `source` whose index is `i`. With none, it is the reduction's identity. An index out of range is a fault.
    Scatter(Reduction),
    /// `(a [.., m, k], b [.., k, n])` in one float dtype, accumulated in `f32`. The batch axes are broadcast.
    Matmul,
    /// `(a [.., m, k], b [.., k, n])`, each `i8` or `u8`, giving `i32`, which wraps. The batch axes are broadcast.
    ///
    /// Or `(a, b, s [.., m, g], t [.., g, n])` with scales in `f32`, giving `f32`: `k` is cut into `g` equal groups, and
    /// for each in turn `f32(its product) * (s * t)` is added to a sum that starts at zero. Each operation rounds.
    Int8Matmul,
    /// The two operands of its pass, in one float dtype, accumulated in `f32`.
    Conv(Conv),
    /// See [`crate::AttentionOperands`].
    Attention(Attention),
    /// `(x [n, c, h, w], values)`: for each output, the element of `values` where `x` is largest under the kernel. Of
    /// equals the first is taken, and of NaNs the last. With `values = x`, this is max pooling.
    MaxPool(Sliding),
    /// `(x, gradient)`: the transpose of `MaxPool`, as a linear map of its `values`.
    MaxPoolGrad(Sliding),
    /// `(inputs...)`: what a user's GLSL makes of them. An index out of range is a fault.
    Custom(std::sync::Arc<crate::CustomKernel>),
    /// `(new, old)`: `new`, unless a fault is waiting to be reported or the flush fails. State changes through this.
    Commit,
}

impl Op {
    /// A short name for reports.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input(_) => "input",
            Self::Scalar(_) | Self::Constant(_) => "fill",
            Self::Iota => "iota",
            Self::Random(_) => "random",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare(op) => ["eq", "ne", "lt", "le"][*op as usize],
            Self::Select => "where",
            Self::Cast => "cast",
            Self::Reshape => "reshape",
            Self::Permute(_) => "permute",
            Self::Expand => "expand",
            Self::Slice(_) => "slice",
            Self::Unfold { .. } => "unfold",
            Self::Opaque => "opaque",
            Self::Concat(_) => "cat",
            Self::Overwrite(_) => "overwrite",
            Self::Reduce(op, _) => ["sum", "prod", "amax", "amin"][*op as usize],
            Self::Cumsum => "cumsum",
            Self::Argsort { .. } => "argsort",
            Self::CheckIndex(_) => "check_index",
            Self::CheckDivisor => "check_divisor",
            Self::Gather(_) => "gather",
            Self::Scatter(_) => "scatter",
            Self::Matmul => "matmul",
            Self::Int8Matmul => "matmul_int8",
            Self::Conv(conv) => ["conv", "conv_input_grad", "conv_weight_grad"][conv.pass as usize],
            Self::Attention(attention) => attention.result.name(),
            Self::MaxPool(_) => "max_pool",
            Self::MaxPoolGrad(_) => "max_pool_grad",
            Self::Custom(_) => "custom",
            Self::Commit => "commit",
        }
    }

    /// Whether the operation only rearranges its operand.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape | Self::Permute(_) | Self::Expand | Self::Slice(_) | Self::Unfold { .. })
    }

    /// Whether, with a result of this dtype, it would take a first operand of `u64` for one of `i64` to any effect.
    pub fn reads_sign(&self, result: crate::DType) -> bool {
        match self {
            Self::Cast => result.is_float(),
            Self::Binary(op) => !matches!(op, Binary::Add | Binary::Sub | Binary::Mul),
            _ => matches!(
                self,
                Self::Unary(Unary::Abs) | Self::Compare(Compare::Lt | Compare::Le) | Self::Argsort { .. }
            ),
        }
    }

    /// Whether the operation can raise a fault on the device.
    pub fn can_fault(&self) -> bool {
        matches!(self, Self::CheckIndex(_) | Self::CheckDivisor | Self::Gather(_) | Self::Scatter(_) | Self::Custom(_))
    }
}

impl Unary {
    /// The name in lower case.
    pub fn name(self) -> &'static str {
        const NAMES: [&str; 19] = [
            "neg",
            "abs",
            "exp",
            "expm1",
            "log",
            "log1p",
            "sqrt",
            "sin",
            "cos",
            "tan",
            "tanh",
            "erf",
            "floor",
            "ceil",
            "round",
            "trunc",
            "fast_exp",
            "logistic",
            "normal_cdf",
        ];
        NAMES[self as usize]
    }
}

impl Binary {
    /// The name in lower case.
    pub fn name(self) -> &'static str {
        ["add", "sub", "mul", "div", "rem", "pow", "atan2", "maximum", "minimum"][self as usize]
    }
}

impl Reduction {
    /// The function that combines two elements.
    pub fn binary(self) -> Binary {
        [Binary::Add, Binary::Mul, Binary::Max, Binary::Min][self as usize]
    }

    /// The result for no elements of `f32`, `i32` or `i64`, encoded as a scalar is.
    pub fn identity(self, dtype: crate::DType) -> u64 {
        let value = [0.0, 1.0, f64::NEG_INFINITY, f64::INFINITY][self as usize];
        match dtype {
            crate::DType::I32 => dtype.encode_integer((value as i32).into()),
            _ => dtype.encode_float(value),
        }
    }
}
