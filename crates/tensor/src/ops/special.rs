//! Special functions, as polynomials in plain operations, which fuse. Coefficients have the highest power first.

use std::f64::consts::{FRAC_2_SQRT_PI, PI, TAU};

use tefra_graph::Unary;

use crate::Tensor;
use crate::args::constant;

/// `log(erfc(x) / t) + x^2` in `t = 1 / (1 + x / 2)`, from Press et al., *Numerical Recipes*, 6.2.
const ERFC: [f64; 10] = [
    0.17087277,
    -0.82215223,
    1.48851587,
    -1.13520398,
    0.27886807,
    -0.18628806,
    0.09678418,
    0.37409196,
    1.00002368,
    -1.26551223,
];

/// `erfinv(x) / x` in `w - 2.5`, where `w = -log(1 - x^2)` is below 5, from Giles, *Approximating the erfinv function*.
const ERFINV_CENTRE: [f64; 9] = [
    2.81022636e-8,
    3.43273939e-7,
    -3.5233877e-6,
    -4.39150654e-6,
    0.00021858087,
    -0.00125372503,
    -0.00417768164,
    0.246640727,
    1.50140941,
];

/// The same beyond, in `sqrt(w) - 3`.
const ERFINV_TAIL: [f64; 9] = [
    -0.000200214257,
    0.000100950558,
    0.00134934322,
    -0.00367342844,
    0.00573950773,
    -0.0076224613,
    0.00943887047,
    1.00167406,
    2.83297682,
];

/// Taylor's series of `lgamma(2 + t) / t`.
const LGAMMA_NEAR_TWO: [f64; 11] = [
    -4.492623674e-5,
    9.945751278e-5,
    -2.231547585e-4,
    5.096695247e-4,
    -1.192753912e-3,
    2.890510331e-3,
    -7.385551029e-3,
    2.058080843e-2,
    -6.735230105e-2,
    0.3224670334,
    0.4227843351,
];

/// Taylor's series of `sin(a) / a` in `a^2`, for up to a quarter turn.
const SINC: [f64; 7] =
    [1.0 / 6227020800.0, -1.0 / 39916800.0, 1.0 / 362880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];

fn polynomial(x: &Tensor, coefficients: &[f64]) -> Tensor {
    let linear = x * constant(coefficients[0]) + constant(coefficients[1]);
    coefficients[2..].iter().fold(linear, |sum, &coefficient| sum * x + constant(coefficient))
}

/// `sin(pi t)` for `|t|` up to 1/2.
fn sin_pi(t: &Tensor) -> Tensor {
    let angle = t * constant(PI);
    polynomial(&angle.square(), &SINC) * angle
}

/// `lgamma` of a number that is not negative.
fn positive_lgamma(x: &Tensor) -> Tensor {
    // Below 4.5, the recurrence leads to `2 + t`, so that the roots at 1 and 2 keep their accuracy.
    let (whole, is_large) = (x.round(), x.gt(constant(4.5)));
    let t = x - &whole;
    let step = |offset: i32, is_taken: Tensor| is_taken.where_cond(&t + constant(offset), constant(1));
    let product = step(0, whole.lt(constant(1)))
        * step(1, whole.lt(constant(2)))
        * step(2, whole.gt(constant(2)))
        * step(3, whole.gt(constant(3)));
    let log = is_large.where_cond(x, product).log();
    let small = polynomial(&t, &LGAMMA_NEAR_TWO) * &t + whole.lt(constant(2)).where_cond(-&log, &log);
    // Stirling's series.
    let inverse = x.reciprocal();
    let series = polynomial(&inverse.square(), &[1.0 / 1260.0, -1.0 / 360.0, 1.0 / 12.0]) * inverse;
    let large = (x - constant(0.5)) * (log - constant(1)) + (series + constant((TAU.ln() - 1.0) / 2.0));
    is_large.where_cond(large, small)
}

fn lgamma(x: &Tensor) -> Tensor {
    let positive = positive_lgamma(&x.abs());
    // The reflection formula, with `x` divided out of the sine first, so that nothing underflows.
    let sine = sin_pi(&(x - x.round())).abs();
    let size = x.abs().minimum(constant(1));
    let reflected = -(sine / &size * (x.abs() / &size) / constant(PI)).log() - size.log() * constant(2) - &positive;
    x.isinf().where_cond(constant(f64::INFINITY), x.lt(constant(0)).where_cond(reflected, positive))
}

/// The derivative of `lgamma`.
fn digamma(x: &Tensor) -> Tensor {
    const SHIFT: i32 = 6;
    let is_negative = x.lt(constant(0));
    let z = is_negative.where_cond(-x + constant(1), x);
    let (shifted, steps) = (&z + constant(SHIFT), (1..SHIFT).map(|step| (&z + constant(step)).reciprocal()));
    let inverse = shifted.reciprocal();
    let series = polynomial(&inverse.square(), &[1.0 / 252.0, -1.0 / 120.0, 1.0 / 12.0]) * &inverse + constant(0.5);
    let positive = shifted.log() - series * inverse - steps.fold(z.reciprocal(), |sum, step| sum + step);
    // The reflection formula. Its cotangent is zero at the half that stands in for the other numbers.
    let t = is_negative.where_cond(x - x.round(), constant(0.5));
    positive - sin_pi(&(-t.abs() + constant(0.5))) / sin_pi(&t) * constant(PI)
}

impl Tensor {
    /// `2^x`.
    #[track_caller]
    pub fn exp2(&self) -> Self {
        self.autocast_to_f32().float_unary(Unary::Exp2)
    }

    /// `1 - erf(x)`, accurate in the tail.
    #[track_caller]
    pub fn erfc(&self) -> Self {
        let value = |x: &Self| {
            let t = (x.abs() * constant(0.5) + constant(1)).reciprocal();
            let tail = (polynomial(&t, &ERFC) - x.square()).exp() * t;
            x.lt(constant(0.5)).where_cond(-x.erf() + constant(1), tail)
        };
        self.with_derivative(value, |x| (-x.square()).exp() * constant(-FRAC_2_SQRT_PI))
    }

    /// The inverse of [`Tensor::erf`].
    #[track_caller]
    pub fn erfinv(&self) -> Self {
        let value = |x: &Self| {
            let w = -((-x + constant(1)) * (x + constant(1))).log();
            let centre = polynomial(&(&w - constant(2.5)), &ERFINV_CENTRE);
            let tail = polynomial(&(w.sqrt() - constant(3)), &ERFINV_TAIL);
            // At the poles, the tail's polynomial has the wrong sign.
            w.lt(constant(5)).where_cond(centre, tail.abs()) * x
        };
        self.autocast_to_f32().with_derivative(value, |x| x.erfinv().square().exp() / constant(FRAC_2_SQRT_PI))
    }

    /// The logarithm of the magnitude of the gamma function.
    #[track_caller]
    pub fn lgamma(&self) -> Self {
        self.with_derivative(lgamma, digamma)
    }

    /// `log(x / (1 - x))`: the inverse of [`Tensor::sigmoid`].
    #[track_caller]
    pub fn logit(&self) -> Self {
        self.with_derivative(|x| (x / (-x + constant(1))).log(), |x| (x * (-x + constant(1))).reciprocal())
    }

    /// [`Tensor::logit`] of each element held between `eps` and `1 - eps`.
    #[track_caller]
    pub fn logit_with(&self, eps: f64) -> Self {
        let (x, least) = (self.to_f32(), (eps / (1.0 - eps)).ln());
        let (is_below, is_above) = (x.lt(eps), x.gt(1.0 - eps));
        let within = is_below.logical_or(&is_above).where_cond(constant(0.5), x).logit();
        is_below
            .where_cond(least, is_above.where_cond(-least, within))
            .to_dtype(super::promotion::floating(self.dtype()))
    }
}
