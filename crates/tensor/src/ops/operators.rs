//! Rust's operators, for owned and borrowed tensors, with any operand on the right, or an `f64` or `i64` on the left.

use std::borrow::Borrow;
use std::iter::{Product, Sum};
use std::ops::{
    Add, AddAssign, BitAnd, BitAndAssign, BitOr, BitOrAssign, BitXor, BitXorAssign, Div, DivAssign, Mul, MulAssign,
    Neg, Not, Rem, RemAssign, Sub, SubAssign,
};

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

/// Nothing implements it. An operator that is bound by it takes no part in inference, and fails with this advice.
#[diagnostic::on_unimplemented(
    message = "a number on the left of a tensor must be an `f64`, an `i64` or a literal, but this is `{Self}`",
    label = "put the number on the right, as in `&x * scale`, or convert it, as in `scale as f64 * &x`"
)]
pub trait LeftOfTensor<Right> {}

macro_rules! operator {
    ($trait:ident $method:ident, $assign:ident $assign_method:ident) => {
        operator!(@tensor $trait $method, Tensor, &Tensor);
        // With a second type of float or of integer here, Rust could not infer the type of `(0.5 * x).exp()`.
        operator!(@number $trait $method, f64: Tensor, f64: &Tensor, i64: Tensor, i64: &Tensor);
        operator!(@refused $trait $method, f32, i32, u32, u64, usize);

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
    (@refused $trait:ident $method:ident, $($left:ty),*) => {$(
        operator!(@refuse $trait $method, $left, Tensor);
        operator!(@refuse $trait $method, $left, &Tensor);
    )*};
    (@refuse $trait:ident $method:ident, $left:ty, $right:ty) => {
        #[doc(hidden)]
        impl $trait<$right> for $left
        where
            // The lifetime puts the check off until the operator is used.
            for<'deferred> $left: LeftOfTensor<&'deferred Tensor>,
        {
            type Output = Tensor;

            fn $method(self, other: $right) -> Tensor {
                apply(Binary::$trait, Operand::arg(&self), other.arg())
            }
        }
    };
}

operator!(Add add, AddAssign add_assign);
operator!(Sub sub, SubAssign sub_assign);
operator!(Mul mul, MulAssign mul_assign);
operator!(Div div, DivAssign div_assign);
operator!(Rem rem, RemAssign rem_assign);

macro_rules! bitwise {
    ($trait:ident $method:ident, $assign:ident $assign_method:ident, $operation:ident) => {
        bitwise!(@tensor $trait $method $operation, Tensor, &Tensor);

        impl<T: Operand> $assign<T> for Tensor {
            #[track_caller]
            fn $assign_method(&mut self, other: T) {
                *self = $trait::$method(&*self, other);
            }
        }
    };
    (@tensor $trait:ident $method:ident $operation:ident, $($left:ty),*) => {$(
        impl<T: Operand> $trait<T> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                self.$operation(other)
            }
        }
    )*};
}

bitwise!(BitAnd bitand, BitAndAssign bitand_assign, bitwise_and);
bitwise!(BitOr bitor, BitOrAssign bitor_assign, bitwise_or);
bitwise!(BitXor bitxor, BitXorAssign bitxor_assign, bitwise_xor);

/// Combines tensors from first to last. With none, there is no device or shape for the result.
#[track_caller]
fn fold(name: &str, op: Binary, mut tensors: impl Iterator<Item: Borrow<Tensor>>) -> Tensor {
    let Some(first) = tensors.next() else {
        panic!("{name}: the iterator has no tensor; start from a tensor of your own with `fold`")
    };
    let mut result = first.borrow().clone();
    for tensor in tensors {
        result = apply(op, result.arg(), tensor.borrow().arg());
    }
    result
}

/// Adds tensors, owned or borrowed, with broadcasting. It panics if there is none. Profiles show the additions at a line of
/// Rust's library, which does not pass on its caller's.
impl<T: Borrow<Tensor>> Sum<T> for Tensor {
    #[track_caller]
    fn sum<I: Iterator<Item = T>>(tensors: I) -> Self {
        fold("sum", Binary::Add, tensors)
    }
}

/// Multiplies tensors, owned or borrowed, with broadcasting. It panics if there is none.
impl<T: Borrow<Tensor>> Product<T> for Tensor {
    #[track_caller]
    fn product<I: Iterator<Item = T>>(tensors: I) -> Self {
        fold("product", Binary::Mul, tensors)
    }
}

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
        if self.dtype() == DType::Bool { self.logical_not() } else { self.bitwise_not() }
    }
}

impl Not for Tensor {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        !&self
    }
}
