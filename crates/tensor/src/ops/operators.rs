//! Rust's operators, for owned and borrowed tensors, with any operand on the right, or an `f64` or `i64` on the left.

use std::ops::{Add, AddAssign, Div, DivAssign, Mul, MulAssign, Neg, Not, Rem, RemAssign, Sub, SubAssign};

use tefra_graph::{Binary, DType, Op, Unary};

use super::arithmetic::binary;
use super::division::remainder;
use crate::args::Arg;
use crate::{Operand, Tensor};

/// As in PyTorch, and unlike Rust's own, `%` has the sign of the divisor.
#[track_caller]
fn apply(op: Binary, a: Arg<'_>, b: Arg<'_>) -> Tensor {
    if op == Binary::Rem { remainder(a, b) } else { binary(op, a, b) }
}

macro_rules! operator {
    ($trait:ident $method:ident, $assign:ident $assign_method:ident) => {
        operator!(@tensor $trait $method, Tensor, &Tensor);
        // With a second type of float or of integer here, Rust could not infer the type of `(0.5 * x).exp()`.
        operator!(@number $trait $method, f64: Tensor, f64: &Tensor, i64: Tensor, i64: &Tensor);

        /// Points the handle at the result. Other handles keep the old value.
        impl<T: Operand> $assign<T> for Tensor {
            #[track_caller]
            fn $assign_method(&mut self, other: T) {
                *self = apply(Binary::$trait, Operand::arg(self), other.arg());
            }
        }
    };
    (@tensor $trait:ident $method:ident, $($left:ty),*) => {$(
        impl<T: Operand> $trait<T> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                apply(Binary::$trait, self.arg(), other.arg())
            }
        }
    )*};
    (@number $trait:ident $method:ident, $($left:ty: $right:ty),*) => {$(
        impl $trait<$right> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: $right) -> Tensor {
                apply(Binary::$trait, Operand::arg(&self), other.arg())
            }
        }
    )*};
}

operator!(Add add, AddAssign add_assign);
operator!(Sub sub, SubAssign sub_assign);
operator!(Mul mul, MulAssign mul_assign);
operator!(Div div, DivAssign div_assign);
operator!(Rem rem, RemAssign rem_assign);

impl Neg for &Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        assert!(self.dtype() != DType::Bool, "neg: the tensor is bool; use logical_not");
        self.unary_op(Op::Unary(Unary::Neg), self.data.shape.clone())
    }
}

impl Neg for Tensor {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        -&self
    }
}

impl Not for &Tensor {
    type Output = Tensor;

    #[track_caller]
    fn not(self) -> Tensor {
        assert!(self.dtype() == DType::Bool, "!: expected bools, but this is {self:?}; use logical_not");
        self.logical_not()
    }
}

impl Not for Tensor {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        !&self
    }
}
