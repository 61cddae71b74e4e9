//! Logarithms to base 2 and 10. The exponent is split off first, so that a power of the base gives a whole number.

use std::f64::consts::{LN_2, LN_10, LOG10_2, SQRT_2};

use crate::Tensor;
use crate::args::constant;

/// Numbers are moved this many binary places toward 1, where nothing below can overflow or be subnormal.
const SHIFT: i32 = 40;
/// The leading bits of `log10(2)`, few enough that their product with any exponent is exact.
const LOG10_2_HIGH: f64 = 1233.0 / 4096.0;

/// The whole number `e` and the natural logarithm of `m`, where `x = m * 2^e` and `m` is within a factor `sqrt(2)` of 1.
fn split(x: &Tensor) -> (Tensor, Tensor) {
    let is_large = x.gt(constant(1));
    let scaled = x * is_large.where_cond(constant(2_f64.powi(-SHIFT)), constant(2_f64.powi(SHIFT)));
    // Two roundings leave the largest power of two that is not above a number (Rump's unit in the first place).
    let spread = &scaled * constant(SQRT_2) * constant(f64::from((1 << 23) + 1));
    let power = &spread - &spread * constant(1.0 - 2_f64.powi(-24));
    let shift = is_large.where_cond(constant(f64::from(SHIFT)), constant(f64::from(-SHIFT)));
    ((power.log() / constant(LN_2)).round() + shift, (scaled / power).log())
}

impl Tensor {
    /// The logarithm to base 2.
    #[track_caller]
    pub fn log2(&self) -> Self {
        self.logarithm(LN_2, |exponent, rest| exponent + rest / constant(LN_2))
    }

    /// The logarithm to base 10.
    #[track_caller]
    pub fn log10(&self) -> Self {
        self.logarithm(LN_10, |exponent, rest| {
            &exponent * constant(LOG10_2_HIGH) + (&exponent * constant(LOG10_2 - LOG10_2_HIGH) + rest / constant(LN_10))
        })
    }

    /// `join` makes the result from the two parts of [`split`].
    #[track_caller]
    fn logarithm(&self, ln_base: f64, join: impl FnOnce(Self, Self) -> Self) -> Self {
        let value = |x: &Self| {
            let (exponent, rest) = split(x);
            x.gt(constant(0)).logical_and(x.isfinite()).where_cond(join(exponent, rest), x.log())
        };
        self.autocast_to_f32().with_derivative(value, move |x| (x * constant(ln_base)).reciprocal())
    }
}
