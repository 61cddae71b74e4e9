//! The functions that element-wise primitives and reductions apply. One row declares a function's variant, its name in
//! traces, reports and GLSL, its cost class, and its meaning.

use std::f64::consts::SQRT_2;

use crate::DType;
use crate::encoding::named_enum;

/// A function's work per element. Recomputation, the GLSL libraries and the CPU's time estimates follow from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cost {
    /// One instruction: cheaper to recompute than to load.
    Trivial,
    /// A few instructions, in `arithmetic.glsl`.
    Short,
    /// A polynomial that vectorizes. Its GLSL, like that of the next class, is in `elementary.glsl`.
    Polynomial,
    /// A call for each element on the CPU.
    Scalar,
}

macro_rules! functions {
    ($(#[$doc:meta])* $type:ident: $signature:ty {
        $($(#[$about:meta])* $variant:ident = $stored:literal $(as $name:literal)?, $cost:ident, $reference:expr;)+
    }) => {
        named_enum! { $(#[$doc])* $type { $($(#[$about])* $variant = $stored $(as $name)?,)+ } }

        impl $type {
            /// Its cost class.
            pub fn cost(self) -> Cost {
                match self { $(Self::$variant => Cost::$cost,)+ }
            }

            /// Its meaning on floats, which the tests hold both back ends to.
            pub fn reference(self) -> $signature {
                match self { $(Self::$variant => $reference,)+ }
            }
        }
    };
}

functions! {
    /// A function of one element. Special values (NaN, infinities, signed zero) behave as in C's `math.h`.
    Unary: fn(f64) -> f64 {
        /// Floats and integers; integers wrap.
        Neg = "neg", Trivial, |x| -x;
        /// Floats and integers; integers wrap.
        Abs = "abs", Trivial, f64::abs;
        Exp = "exp", Polynomial, libm::exp;
        Expm1 = "expm1", Polynomial, libm::expm1;
        Log = "log", Polynomial, libm::log;
        Log1p = "log1p", Polynomial, libm::log1p;
        Sqrt = "sqrt", Short, f64::sqrt;
        Sin = "sin", Scalar, libm::sin;
        Cos = "cos", Scalar, libm::cos;
        Tan = "tan", Scalar, libm::tan;
        Tanh = "tanh", Polynomial, libm::tanh;
        Atan = "atan", Polynomial, libm::atan;
        Exp2 = "exp2", Polynomial, libm::exp2;
        Erf = "erf", Polynomial, libm::erf;
        Floor = "floor", Short, f64::floor;
        Ceil = "ceil", Short, f64::ceil;
        Round = "round", Short, f64::round_ties_even;
        Trunc = "trunc", Short, f64::trunc;
        /// A fast `e^x`, for where only its larger values matter. Its relative error may grow with `|x|`, to 1e-5.
        FastExp = "fast_exp", Polynomial, libm::exp;
        /// The sigmoid, with the same error.
        Logistic = "logistic", Polynomial, |x| 1.0 / (1.0 + libm::exp(-x));
        /// The standard normal distribution function. Its error is within 4e-7, but only absolutely.
        NormalCdf = "normal_cdf", Polynomial, |x| 0.5 * libm::erfc(-x / SQRT_2);
    }
}

functions! {
    /// A function of two elements of one dtype. Integers wrap.
    Binary: fn(f64, f64) -> f64 {
        Add = "add", Trivial, |a, b| a + b;
        Sub = "sub", Trivial, |a, b| a - b;
        Mul = "mul", Trivial, |a, b| a * b;
        /// Integers round toward zero. An integer divisor of zero gives zero: guard it with
        /// [`crate::Op::CheckDivisor`].
        Div = "div", Short, |a, b| a / b;
        /// C's `fmod`: exact, with the sign of the dividend. An integer divisor of zero gives zero.
        Rem = "rem", Scalar, libm::fmod;
        /// Floats only.
        Pow = "pow", Scalar, libm::pow;
        /// Floats only.
        Atan2 = "atan2", Scalar, libm::atan2;
        /// Floats only.
        Copysign = "copysign", Short, f64::copysign;
        /// Integers only, as are the next two.
        And = "bitwise_and", Trivial, |a, b| (a as i64 & b as i64) as f64;
        Or = "bitwise_or", Trivial, |a, b| (a as i64 | b as i64) as f64;
        Xor = "bitwise_xor", Trivial, |a, b| (a as i64 ^ b as i64) as f64;
        /// On bools, *or*.
        Max = "max" as "maximum", Trivial, |a, b| if a > b || a.is_nan() { a } else { b };
        /// On bools, *and*.
        Min = "min" as "minimum", Trivial, |a, b| if a < b || a.is_nan() { a } else { b };
    }
}

named_enum! {
    /// A comparison of two elements of one dtype. With a NaN, only `Ne` holds.
    Compare { Eq = "eq", Ne = "ne", Lt = "lt", Le = "le", }
}

named_enum! {
    /// A way to combine many elements into one. `Max` and `Min` propagate NaN.
    Reduction { Sum = "sum", Prod = "prod", Max = "max" as "amax", Min = "min" as "amin", }
}

impl Unary {
    pub(crate) fn supports(self, dtype: DType) -> bool {
        dtype.is_float() || (dtype.is_integer() && matches!(self, Self::Neg | Self::Abs))
    }
}

impl Binary {
    /// Whether it takes operands of this dtype.
    pub fn supports(self, dtype: DType) -> bool {
        match self {
            Self::Max | Self::Min => true,
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Rem => dtype != DType::Bool,
            Self::And | Self::Or | Self::Xor => dtype.is_integer(),
            _ => dtype.is_float(),
        }
    }
}

impl Reduction {
    /// The function that combines two elements.
    pub fn binary(self) -> Binary {
        [Binary::Add, Binary::Mul, Binary::Max, Binary::Min][self as usize]
    }

    /// The result for no elements of `f32`, `i32` or `i64`, encoded as a scalar is.
    pub fn identity(self, dtype: DType) -> u64 {
        let value = [0.0, 1.0, f64::NEG_INFINITY, f64::INFINITY][self as usize];
        match dtype {
            DType::I32 => dtype.encode_integer((value as i32).into()),
            _ => dtype.encode_float(value),
        }
    }
}
