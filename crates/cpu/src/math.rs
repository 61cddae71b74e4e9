//! Elementary functions without branches or tables, so that loops over them vectorize. Each is within 2 ulp.
//!
//! The polynomials are minimax fits over the stated ranges, highest power first.

use std::f32::consts::{self, FRAC_1_SQRT_2, FRAC_PI_2, LOG2_E};

/// ln 2 in two parts, the first short enough that its product with an exponent is exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

/// Adding this leaves an integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// Splits `e^x` into `2^n * (1 + fraction)`, for `|x|` below 2^21.
#[inline(always)]
fn exp_parts(x: f32) -> (i32, f32) {
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], x));
    // (e^r - 1 - r) / r^2 for |r| <= ln 2 / 2.
    let tail = polynomial(r, [0.001_395_052, 0.008_368_908, 0.041_666_206, 0.166_665_18, 0.5]);
    (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, tail.mul_add(r * r, r))
}

#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) << 23) as u32)
}

/// `e^x` where that is a normal number.
#[inline(always)]
fn moderate_exp(x: f32) -> f32 {
    let (n, fraction) = exp_parts(x);
    (1.0 + fraction) * power_of_two(n)
}

/// The lesser, or `x` if that is NaN.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Masked scores are common, and some processors are slow to underflow: so those lanes compute something harmless.
    let vanishes = x < -104.0;
    let (n, fraction) = exp_parts(if vanishes { 0.0 } else { at_most(x, 89.0) });
    // Two factors reach the subnormals and infinity with one rounding.
    let result = (1.0 + fraction) * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1));
    if vanishes { 0.0 } else { result }
}

#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    let bounded = if x < -160.0 { -160.0 } else { at_most(x, 130.0) };
    let whole = bounded.round_ties_even();
    let n = (whole + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    moderate_exp((bounded - whole) * consts::LN_2) * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1))
}

#[inline(always)]
pub fn log(x: f32) -> f32 {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = if subnormal { x * (1 << 23) as f32 } else { x }.to_bits() as i32;
    // x = 2^n * (1 + f), with 1 + f between the square roots of 1/2 and 2.
    let n = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let f = f32::from_bits(bits.wrapping_sub(n << 23) as u32) - 1.0;
    let n = (n - if subnormal { 23 } else { 0 }) as f32;
    // (ln(1 + f) - f) / f^2.
    const TAIL: [f32; 9] = [
        -0.078_614_68,
        0.128_837_62,
        -0.131_290_4,
        0.141_809_18,
        -0.166_245,
        0.200_022_97,
        -0.250_008_1,
        0.333_333_16,
        -0.5,
    ];
    let result = n.mul_add(LN_2[0], f + polynomial(f, TAIL).mul_add(f * f, n * LN_2[1]));
    let special = if x == 0.0 { f32::NEG_INFINITY } else { x };
    let special = if x < 0.0 { f32::NAN } else { special };
    if (x > 0.0) & (x < f32::INFINITY) { result } else { special }
}

#[inline(always)]
pub fn expm1(x: f32) -> f32 {
    let (n, fraction) = exp_parts(if x < -20.0 { -20.0 } else { at_most(x, 89.0) });
    // Half of 2^n is finite wherever the result is.
    let half = power_of_two(n.wrapping_sub(1));
    let result = if n == 0 { fraction } else { 2.0 * half.mul_add(fraction, half - 0.5) };
    result.copysign(x)
}

#[inline(always)]
pub fn log1p(x: f32) -> f32 {
    let sum = 1.0 + x;
    // What the sum lost in rounding, times the slope of the logarithm there.
    let correction = if (sum > 0.0) & (sum < 1e7) { (x - (sum - 1.0)) / sum } else { 0.0 };
    (log(sum) + correction).copysign(x)
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let a = at_most(x.abs(), 10.0);
    let square = a * a;
    // (tanh(a) / a - 1) / a^2 in a^2, for a <= 0.625.
    let tail = polynomial(square, [-0.005_717_025_6, 0.020_650_57, -0.053_743_493, 0.133_314_91, -0.333_332_84]);
    let small = (tail * square).mul_add(a, a);
    let large = 1.0 - 2.0 / (moderate_exp(2.0 * a) + 1.0);
    if a < 0.625 { small } else { large }.copysign(x)
}

#[inline(always)]
pub fn erf(x: f32) -> f32 {
    // erf(a) / a - 1 in a^2, for a <= 1.
    const SMALL: [f32; 7] =
        [7.889_115e-5, -0.000_802_084, 0.005_189_535, -0.026_854_444, 0.112_836, -0.376_126_26, 0.128_379_17];
    // ln(1 - erf(a)) in a - 1, for a from 1 to 4.
    const LARGE: [f32; 7] =
        [0.000_154_271_3, -0.001_713_813, 0.009_749_633, -0.041_424_72, -0.843_135_36, -2.638_965_6, -1.849_605_6];
    let a = at_most(x.abs(), 4.0);
    let small = polynomial(a * a, SMALL).mul_add(a, a);
    let large = 1.0 - moderate_exp(polynomial(a - 1.0, LARGE));
    if a < 1.0 { small } else { large }.copysign(x)
}

#[inline(always)]
pub fn atan(x: f32) -> f32 {
    // (atan(t) / t - 1) / t^2 in t^2, for t <= 1.
    const TAIL: [f32; 9] = [
        -0.001_793_609_2,
        0.010_914_553,
        -0.031_177_754,
        0.057_957_508,
        -0.084_034_46,
        0.109_521_84,
        -0.142_642_41,
        0.199_985_49,
        -0.333_333,
    ];
    // What `FRAC_PI_2` lacks of a quarter turn.
    const QUARTER_REST: f32 = -4.371_139e-8;
    let a = x.abs();
    let t = if a > 1.0 { 1.0 / a } else { a };
    let tail = polynomial(t * t, TAIL) * (t * t);
    if a > 1.0 { (FRAC_PI_2 - t) - tail.mul_add(t, -QUARTER_REST) } else { tail.mul_add(t, t) }.copysign(x)
}

/// The exact `fmod` where the divisor is finite and the quotient is below 2^24, and otherwise NaN.
#[inline(always)]
pub fn moderate_fmod(a: f32, b: f32) -> f32 {
    let (dividend, divisor) = (f64::from(a), f64::from(b));
    let quotient = (dividend / divisor).trunc();
    if quotient.abs() < f64::from(1 << 24) { ((dividend - quotient * divisor) as f32).copysign(a) } else { f32::NAN }
}

#[inline(always)]
pub fn logistic(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn normal_cdf(x: f32) -> f32 {
    0.5 * (1.0 + erf(x * FRAC_1_SQRT_2))
}

/// `x as i32`, in a form that vectorizes.
#[inline(always)]
pub fn to_i32(x: f32) -> i32 {
    const LIMIT: f32 = 2_147_483_648.0;
    // SAFETY: the number is finite and within the type's range.
    let whole = unsafe { if x.abs() < LIMIT { x } else { 0.0 }.to_int_unchecked::<i32>() };
    whole | if x >= LIMIT { i32::MAX } else { 0 } | if x <= -LIMIT { i32::MIN } else { 0 }
}

#[cfg(test)]
mod tests {
    fn assert_within_two_ulp(function: fn(f32) -> f32, exact: fn(f64) -> f64) {
        let edges = [0.0, 1.0, 0.625, 4.0, 88.722_84, 103.972, f32::MIN_POSITIVE, f32::MAX, f32::INFINITY, f32::NAN];
        let sweep = (0..=u32::MAX).step_by(4099).map(f32::from_bits);
        for x in sweep.chain(edges.into_iter().flat_map(|x| [x, -x, x.next_up(), x.next_down()])) {
            let (got, expected) = (function(x), exact(x.into()));
            let rounded = expected as f32;
            if rounded.is_nan() {
                assert!(got.is_nan(), "{x} gave {got}");
            } else if rounded.is_infinite() || expected == 0.0 {
                assert_eq!(got.to_bits(), rounded.to_bits(), "{x} gave {got}");
            } else {
                let ulp = f64::from(rounded.abs() - rounded.abs().next_down());
                assert!(
                    approx::abs_diff_eq!(f64::from(got), expected, epsilon = 2.0 * ulp),
                    "{x} gave {got}, not {expected}"
                );
            }
        }
    }

    #[test]
    fn each_function_is_within_two_ulp_and_has_the_special_values_of_c() {
        assert_within_two_ulp(super::exp, f64::exp);
        assert_within_two_ulp(super::expm1, f64::exp_m1);
        assert_within_two_ulp(super::log1p, f64::ln_1p);
        assert_within_two_ulp(super::log, f64::ln);
        assert_within_two_ulp(super::tanh, f64::tanh);
        assert_within_two_ulp(super::erf, libm::erf);
        assert_within_two_ulp(super::atan, f64::atan);
        assert_within_two_ulp(super::exp2, f64::exp2);
    }

    #[test]
    fn the_vector_fmod_is_exact_or_declines() {
        let numbers = || (0..=u32::MAX).step_by(7_000_003).map(f32::from_bits).chain([0.0, 0.1, 3.0, f32::INFINITY]);
        for (a, b) in numbers().flat_map(|a| numbers().flat_map(move |b| [(a, b), (b * 3.0, b)])) {
            let (got, is_moderate) = (super::moderate_fmod(a, b), (a / b).abs() < 1e7 && b.is_finite());
            assert!(got.to_bits() == libm::fmodf(a, b).to_bits() || got.is_nan() && !is_moderate, "{a} % {b}");
        }
    }
}
