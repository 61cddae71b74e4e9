//! Inverse trigonometric and hyperbolic functions. Each formula is arranged so that it neither cancels nor overflows.

use std::f64::consts::LN_2;

use tefra_graph::Unary;

use crate::Tensor;
use crate::args::constant;

/// From here on, `sqrt(x^2 + 1)` is `x`, and the square would soon overflow.
const LARGE: f64 = 1e9;

/// `1 - x^2`, accurate near both roots.
fn one_minus_square(x: &Tensor) -> Tensor {
    (-x + constant(1)) * (x + constant(1))
}

/// `log(1 + excess)`, which for a large `x` is `log(2 x)`.
fn log_of_sum(x: &Tensor, excess: Tensor) -> Tensor {
    let is_large = x.gt(constant(LARGE));
    is_large.where_cond(x, excess).log1p() + is_large.where_cond(constant(LN_2), constant(0.0))
}

impl Tensor {
    /// The arctangent.
    #[track_caller]
    pub fn atan(&self) -> Self {
        self.float_unary(Unary::Atan)
    }

    /// The arcsine.
    #[track_caller]
    pub fn asin(&self) -> Self {
        self.with_derivative(|x| (x / one_minus_square(x).sqrt()).atan(), |x| one_minus_square(x).rsqrt())
    }

    /// The arccosine.
    #[track_caller]
    pub fn acos(&self) -> Self {
        self.with_derivative(
            |x| ((-x + constant(1)) / (x + constant(1))).sqrt().atan() * constant(2),
            |x| -one_minus_square(x).rsqrt(),
        )
    }

    /// The hyperbolic sine.
    #[track_caller]
    pub fn sinh(&self) -> Self {
        // Twice the product of the sine and the cosine of half the argument, since `e^x` overflows before the result.
        let value = |x: &Self| {
            let grown = (x.abs().minimum(constant(100)) * constant(0.5)).expm1();
            let shrunk = (&grown + constant(1)).reciprocal();
            ((&grown * &shrunk + &grown) * constant(0.5) * (grown + shrunk + constant(1))).copysign(x)
        };
        self.autocast_to_f32().with_derivative(value, Self::cosh)
    }

    /// The hyperbolic cosine.
    #[track_caller]
    pub fn cosh(&self) -> Self {
        let value = |x: &Self| {
            let root = (x.abs() * constant(0.5)).exp();
            &root * constant(0.5) * &root + root.square().reciprocal() * constant(0.5)
        };
        self.autocast_to_f32().with_derivative(value, Self::sinh)
    }

    /// The inverse hyperbolic sine.
    #[track_caller]
    pub fn asinh(&self) -> Self {
        let value = |x: &Self| {
            let (size, square) = (x.abs(), x.square());
            log_of_sum(&size, &size + &square / ((&square + constant(1)).sqrt() + constant(1))).copysign(x)
        };
        self.with_derivative(value, |x| x.hypot(constant(1)).reciprocal())
    }

    /// The inverse hyperbolic cosine.
    #[track_caller]
    pub fn acosh(&self) -> Self {
        let root = |x: &Self| (x - constant(1)).sqrt() * (x + constant(1)).sqrt();
        self.with_derivative(|x| log_of_sum(x, x - constant(1) + root(x)), move |x| root(x).reciprocal())
    }

    /// The inverse hyperbolic tangent.
    #[track_caller]
    pub fn atanh(&self) -> Self {
        let value = |x: &Self| {
            let size = x.abs();
            (((&size + &size) / (-&size + constant(1))).log1p() * constant(0.5)).copysign(x)
        };
        self.with_derivative(value, |x| one_minus_square(x).reciprocal())
    }
}
