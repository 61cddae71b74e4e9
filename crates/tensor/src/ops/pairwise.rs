//! Functions of two operands that are composed of several steps, and the bitwise ones.

use tefra_graph::{Binary, DType};

use super::arithmetic::binary;
use super::options::IsClose;
use super::promotion::{common_shape, floating, result_type};
use crate::args::{Arg, constant};
use crate::autograd::ToSave;
use crate::{Operand, Result, Tensor};

impl Tensor {
    /// Both operands in `f32`, and the dtype of their result.
    #[track_caller]
    fn float_operands(&self, name: &str, other: Arg<'_>) -> (Self, Self, DType) {
        let (a, b) = (self.to_f32(), other.to_tensor(DType::F32, self.device()).into_owned());
        common_shape(name, a.shape(), b.shape());
        (a, b, floating(result_type(&self.arg(), &other)))
    }

    /// The magnitude of each element, with the sign of the other.
    #[track_caller]
    pub fn copysign(&self, other: impl Operand) -> Self {
        binary(Binary::Copysign, self.arg(), other.arg())
    }

    /// `sqrt(self^2 + other^2)`, without overflow. Where it is zero, so is the gradient.
    #[track_caller]
    pub fn hypot(&self, other: impl Operand) -> Self {
        let (a, b, dtype) = self.float_operands("hypot", other.arg());
        let length = no_grad!({
            let larger = a.abs().maximum(b.abs());
            let scale = larger.lt(constant(1e-18)).where_cond(constant(2_f64.powi(90)), constant(1.0));
            let scale = larger.gt(constant(1e18)).where_cond(constant(2_f64.powi(-70)), scale);
            let length = ((&a * &scale).square() + (&b * &scale).square()).sqrt() / scale;
            a.isinf().logical_or(b.isinf()).where_cond(constant(f64::INFINITY), length)
        });
        let length = length.with_grad_fn(&[&a, &b], ToSave::ALL, |ctx| {
            let length = ctx.output().eq(constant(0)).where_cond(constant(1), ctx.output());
            ctx.grad_inputs(|operand| ctx.grad_output * (ctx.input(operand) / &length))
        });
        length.to_dtype(dtype)
    }

    /// `log(e^self + e^other)`, without overflow.
    #[track_caller]
    pub fn logaddexp(&self, other: impl Operand) -> Self {
        /// Equal infinities are no distance apart.
        #[track_caller]
        fn difference(a: &Tensor, b: &Tensor) -> Tensor {
            a.eq(b).logical_and(a.isinf()).where_cond(constant(0), a - b)
        }
        let (a, b, dtype) = self.float_operands("logaddexp", other.arg());
        let sum = no_grad!(a.maximum(&b) + (-difference(&a, &b).abs()).exp().log1p());
        let sum = sum.with_grad_fn(&[&a, &b], ToSave::input(0) | ToSave::input(1), |ctx| {
            ctx.grad_inputs(|at| ctx.grad_output * difference(&ctx.input(at), &ctx.input(1 - at)).sigmoid())
        });
        sum.to_dtype(dtype)
    }

    /// `self * log(other)`, but zero where this tensor is zero and the other is not NaN.
    #[track_caller]
    pub fn xlogy(&self, other: impl Operand) -> Self {
        let (x, y, dtype) = self.float_operands("xlogy", other.arg());
        let has_no_log = y.le(constant(0)).logical_or(y.eq(constant(f64::INFINITY)));
        (&x * x.eq(constant(0)).logical_and(has_no_log).where_cond(constant(1), &y).log()).to_dtype(dtype)
    }

    /// Where `|self - other| <= 1e-8 + 1e-5 * |other|`, or the two are the same infinity.
    #[track_caller]
    pub fn isclose(&self, other: &Self) -> Self {
        self.isclose_with(other, IsClose::new())
    }

    /// As [`Tensor::isclose`], with any tolerances.
    #[track_caller]
    pub fn isclose_with(&self, other: &Self, options: IsClose) -> Self {
        let IsClose { rtol, atol, equal_nan } = options;
        assert!(rtol >= 0.0 && atol >= 0.0, "isclose: rtol and atol must not be negative, but are {rtol} and {atol}");
        self.expect_same_dtype("isclose", other);
        let (a, b, _) = self.detach().float_operands("isclose", other.detach().arg());
        let distance = (&a - &b).abs();
        let is_close = distance.isfinite().logical_and(distance.le(b.abs() * rtol + atol)).logical_or(self.eq(other));
        if equal_nan { is_close.logical_or(a.isnan().logical_and(b.isnan())) } else { is_close }
    }

    /// Whether [`Tensor::isclose`] holds everywhere. It is a read.
    #[track_caller]
    pub fn allclose(&self, other: &Self) -> Result<bool> {
        self.allclose_with(other, IsClose::new())
    }

    /// As [`Tensor::allclose`], with any tolerances.
    #[track_caller]
    pub fn allclose_with(&self, other: &Self, options: IsClose) -> Result<bool> {
        self.isclose_with(other, options).all(..).item()
    }

    /// The bits that both integers or bools have.
    #[track_caller]
    pub fn bitwise_and(&self, other: impl Operand) -> Self {
        if self.are_bools(Binary::And, other.arg()) { self.logical_and(other) } else { self.bits(Binary::And, other) }
    }

    /// The bits that either has.
    #[track_caller]
    pub fn bitwise_or(&self, other: impl Operand) -> Self {
        if self.are_bools(Binary::Or, other.arg()) { self.logical_or(other) } else { self.bits(Binary::Or, other) }
    }

    /// The bits that exactly one has.
    #[track_caller]
    pub fn bitwise_xor(&self, other: impl Operand) -> Self {
        if self.are_bools(Binary::Xor, other.arg()) { self.logical_xor(other) } else { self.bits(Binary::Xor, other) }
    }

    /// Each bit of these integers or bools inverted.
    #[track_caller]
    pub fn bitwise_not(&self) -> Self {
        assert!(!self.dtype().is_float(), "bitwise_not: expected integers or bools, but got {self:?}");
        let all_bits = Self::filled((-1).into(), true, self.dtype(), &[], self.device());
        self.bitwise_xor(all_bits)
    }

    /// Whether the operands of a bitwise function are bools, and not integers.
    #[track_caller]
    fn are_bools(&self, op: Binary, other: Arg<'_>) -> bool {
        let dtype = result_type(&self.arg(), &other);
        assert!(!dtype.is_float(), "{}: expected integers or bools, but the operands make {dtype}", op.name());
        dtype == DType::Bool
    }

    #[track_caller]
    fn bits(&self, op: Binary, other: impl Operand) -> Self {
        binary(op, self.arg(), other.arg())
    }
}
