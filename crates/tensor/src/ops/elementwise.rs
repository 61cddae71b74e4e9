//! Functions of one element.

use tefra_graph::{Binary, DType, Op, Unary};

use super::arithmetic::binary;
use super::promotion::floating;
use crate::args::constant;
use crate::autograd::ToSave;
use crate::context::SiteGuard;
use crate::{Operand, Tensor};

macro_rules! functions {
    ($through:ident: $($(#[$doc:meta])* $name:ident $op:ident)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Self {
            self.$through(Unary::$op)
        }
    )*};
}

impl Tensor {
    /// A function that gives floats, of integers too.
    #[track_caller]
    pub(super) fn float_unary(&self, op: Unary) -> Self {
        self.to_dtype(floating(self.dtype())).unary_op(Op::Unary(op), self.data.shape.clone())
    }

    /// A function that magnifies rounding or overflows easily, and so is `f32` under autocast.
    #[track_caller]
    fn precise_unary(&self, op: Unary) -> Self {
        self.autocast_to_f32().float_unary(op)
    }

    /// A function that leaves integers as they are.
    #[track_caller]
    fn rounding(&self, op: Unary) -> Self {
        if self.dtype().is_float() { self.float_unary(op) } else { self.alias() }
    }

    functions! { precise_unary:
        /// `e^x`.
        exp Exp
        /// `e^x - 1`, accurate near zero.
        expm1 Expm1
        /// The natural logarithm.
        log Log
        /// `log(1 + x)`, accurate near zero.
        log1p Log1p
    }

    functions! { float_unary:
        /// The square root.
        sqrt Sqrt
        /// The sine.
        sin Sin
        /// The cosine.
        cos Cos
        /// The tangent.
        tan Tan
        /// The hyperbolic tangent.
        tanh Tanh
        /// The error function.
        erf Erf
    }

    functions! { rounding:
        /// Rounded down.
        floor Floor
        /// Rounded up.
        ceil Ceil
        /// Rounded to the nearest integer, ties to even.
        round Round
        /// Rounded toward zero.
        trunc Trunc
    }

    /// The elements in another dtype. Floats round to nearest; to an integer, they are cut toward zero.
    #[track_caller]
    pub fn to_dtype(&self, dtype: DType) -> Self {
        if self.dtype() == dtype {
            return self.alias();
        }
        Self::primitive(Op::Cast, &[self], dtype, self.data.shape.clone())
    }

    /// The absolute value.
    #[track_caller]
    pub fn abs(&self) -> Self {
        if self.dtype() == DType::Bool {
            return self.alias();
        }
        self.unary_op(Op::Unary(Unary::Abs), self.data.shape.clone())
    }

    /// `x * x`. As in PyTorch, bools give `i64`.
    #[track_caller]
    pub fn square(&self) -> Self {
        if self.dtype() == DType::Bool {
            return self.to_dtype(DType::I64);
        }
        let x = self.autocast_to_f32();
        &*x * &*x
    }

    /// `1 / x`.
    #[track_caller]
    pub fn reciprocal(&self) -> Self {
        binary(Binary::Div, constant(1), self.arg())
    }

    /// `1 / sqrt(x)`.
    #[track_caller]
    pub fn rsqrt(&self) -> Self {
        self.with_derivative(|x| x.sqrt().reciprocal(), |x| x.rsqrt() / x * constant(-0.5))
    }

    /// Where the element is NaN.
    #[track_caller]
    pub fn isnan(&self) -> Self {
        self.ne(self)
    }

    /// Where the element is infinite.
    #[track_caller]
    pub fn isinf(&self) -> Self {
        self.detach().abs().eq(constant(f64::INFINITY))
    }

    /// Where the element is neither infinite nor NaN.
    #[track_caller]
    pub fn isfinite(&self) -> Self {
        self.detach().abs().lt(constant(f64::INFINITY))
    }

    /// The elements as `f32`, in which every formula of several steps is computed.
    #[track_caller]
    pub(crate) fn to_f32(&self) -> Self {
        self.to_dtype(DType::F32)
    }

    /// An element-wise function and its derivative, both computed in `f32`. Only the input is saved.
    #[track_caller]
    pub(super) fn with_derivative(
        &self,
        value: impl FnOnce(&Self) -> Self,
        derivative: impl Fn(&Self) -> Self + Send + Sync + 'static,
    ) -> Self {
        let _site = SiteGuard::here();
        let result = no_grad!(value(&self.to_f32()).to_dtype(floating(self.dtype())));
        result.with_unary_grad_fn(self, ToSave::input(0), move |ctx| {
            // A false dependency on the gradient keeps the recomputation from being merged with the forward pass or
            // scheduled beside it, where its results would hold memory until now.
            let x = ctx.input(0);
            let x = ctx.grad_output.isnan().where_cond(&x, &x);
            ctx.grad_output.to_f32() * derivative(&x.to_f32())
        })
    }

    /// A result that is a step function of its operands: their gradients are zero.
    #[track_caller]
    pub(super) fn with_zero_gradient(self, operands: &[&Self]) -> Self {
        self.with_grad_fn(operands, ToSave::NOTHING, |ctx| {
            ctx.grad_inputs(|at| ctx.grad_output.zeros_of(ctx.input_shape(at)))
        })
    }

    /// This value, with the gradient of an equal tensor that would cost more to compute, and so never is.
    #[track_caller]
    pub(super) fn with_gradient_of(self, equal: &Self) -> Self {
        self.with_unary_grad_fn(equal, ToSave::NOTHING, |ctx| ctx.grad_output.clone())
    }

    /// -1, 0 or 1. As in PyTorch, the sign of NaN is 0.
    #[track_caller]
    pub fn sign(&self) -> Self {
        if self.dtype() == DType::Bool {
            return self.alias();
        }
        let sign = self.gt(constant(0)).to_dtype(self.dtype()) - self.lt(constant(0)).to_dtype(self.dtype());
        sign.with_zero_gradient(&[self])
    }
}
