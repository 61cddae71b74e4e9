//! Rounded division, remainders and powers, which keep integers as integers.

use tefra_graph::{Binary, DType, Op};

use super::arithmetic::{binary, device_of};
use super::options::Rounding;
use super::promotion::{common_shape, result_type};
use crate::args::{Arg, constant};
use crate::{Operand, Scalar, Tensor};

/// The operands of a division, in the dtype that it is computed in.
struct Division {
    dividend: Tensor,
    divisor: Tensor,
    result: DType,
}

impl Division {
    #[track_caller]
    fn new(name: &str, a: &Arg<'_>, b: &Arg<'_>) -> Self {
        let (result, device) = (result_type(a, b), device_of(a, b));
        assert!(result != DType::Bool, "{name}: both operands are bool; convert one with to_dtype");
        let dtype = if result.is_float() { DType::F32 } else { result };
        let (dividend, mut divisor) =
            (a.to_tensor(dtype, device).into_owned(), b.to_tensor(dtype, device).into_owned());
        common_shape(name, dividend.shape(), divisor.shape());
        match b {
            _ if dtype.is_float() => {}
            Arg::Tensor(_) => divisor = divisor.unary_op(Op::CheckDivisor, divisor.shape().into()),
            Arg::Scalar(value) | Arg::Constant(value) => {
                assert!(value.to_f64() != 0.0, "{name}: integer division by zero")
            }
        }
        Self { dividend, divisor, result }
    }

    #[track_caller]
    fn primitive(&self, op: Binary) -> Tensor {
        let shape = common_shape(op.name(), self.dividend.shape(), self.divisor.shape());
        Tensor::primitive(Op::Binary(op), &[&self.dividend, &self.divisor], self.dividend.dtype(), shape)
    }

    /// Where rounding toward zero, which left `rest`, went up.
    #[track_caller]
    fn rounded_up(&self, rest: &Tensor) -> Tensor {
        rest.ne(constant(0)).logical_and(rest.lt(constant(0)).ne(self.divisor.lt(constant(0))))
    }

    #[track_caller]
    fn quotient(&self, rounding: Rounding) -> Tensor {
        let plain = self.primitive(Binary::Div);
        if rounding == Rounding::Trunc {
            return plain.trunc();
        }
        let rest = self.primitive(Binary::Rem);
        if !self.result.is_float() {
            return plain - self.rounded_up(&rest);
        }
        // From the exact remainder, since the rounded quotient may have crossed an integer.
        let floor = ((&self.dividend - &rest) / &self.divisor).round() - self.rounded_up(&rest);
        self.divisor.eq(constant(0)).where_cond(plain, floor)
    }
}

/// The remainder with the sign of the divisor.
#[track_caller]
pub(super) fn remainder(a: Arg<'_>, b: Arg<'_>) -> Tensor {
    let division = Division::new("remainder", &a, &b);
    let rest = division.primitive(Binary::Rem);
    division.rounded_up(&rest).where_cond(&rest + &division.divisor, &rest).to_dtype(division.result)
}

#[track_caller]
fn power(base: Arg<'_>, exponent: Arg<'_>) -> Tensor {
    /// With more bits in the exponent, every base but -1, 0 and 1 has long overflowed.
    const BITS: u32 = 7;
    let (dtype, device) = (result_type(&base, &exponent), device_of(&base, &exponent));
    if dtype.is_float() {
        return binary(Binary::Pow, base, exponent);
    }
    let negative = matches!(exponent, Arg::Scalar(Scalar::Integer(..0)));
    assert!(!negative, "pow: integers have no negative powers; convert the base with to_dtype");
    let (base, exponent) = (base.to_tensor(dtype, device), exponent.to_tensor(DType::I64, device));
    let shape = common_shape("pow", base.shape(), exponent.shape());
    // An exponent that is negative or too large gives way to a large one of the same parity.
    let (low_bits, limit) = (exponent.to_dtype(DType::I32), 1 << BITS);
    let in_range = exponent.ge(constant(0)).logical_and(exponent.lt(constant(limit)));
    let mut rest = in_range.where_cond(&low_bits, &low_bits % constant(2) + constant(limit - 2));
    let mut result = base.ones_like().expanded(&shape);
    for bit in (0..BITS).rev() {
        let (is_set, squared) = (rest.ge(constant(1 << bit)), result.square());
        result = is_set.where_cond(&squared * &*base, &squared);
        rest = is_set.where_cond(&rest - constant(1 << bit), &rest);
    }
    exponent.lt(constant(0)).logical_and(base.abs().ne(constant(1))).where_cond(constant(false), result)
}

impl Tensor {
    /// The rounded quotient, whose gradient is zero. Integers stay integers, and a zero among integer divisors is an
    /// error from the read. `/` is true division, and always gives floats.
    #[track_caller]
    pub fn div_with(&self, other: impl Operand, rounding_mode: Rounding) -> Self {
        let division = Division::new("div", &self.arg(), &other.arg());
        no_grad!(division.quotient(rounding_mode).to_dtype(division.result))
            .with_zero_gradient(&[&division.dividend, &division.divisor])
    }

    /// The remainder with the sign of the divisor, as in Python. The operator `%` is the same.
    #[track_caller]
    pub fn remainder(&self, other: impl Operand) -> Self {
        remainder(self.arg(), other.arg())
    }

    /// The remainder with the sign of the dividend, as in C.
    #[track_caller]
    pub fn fmod(&self, other: impl Operand) -> Self {
        let division = Division::new("fmod", &self.arg(), &other.arg());
        division.primitive(Binary::Rem).to_dtype(division.result)
    }

    /// Each element to a power. An integer to an integer power is an integer, unspecified if it overflows.
    #[track_caller]
    pub fn pow(&self, exponent: impl Operand) -> Self {
        power(self.autocast_to_f32().arg(), exponent.arg())
    }

    /// `base` to the power of each element.
    #[track_caller]
    pub fn rpow(&self, base: impl Operand) -> Self {
        power(base.arg(), self.autocast_to_f32().arg())
    }
}
