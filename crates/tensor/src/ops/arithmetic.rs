//! Functions of two operands, which broadcast and promote.

use tefra_graph::{Binary, Compare, DType, Op};

use super::promotion::{common_shape, floating, promote, result_type, result_type_of};
use crate::args::{Arg, constant};
use crate::autograd::ToSave;
use crate::{Device, Operand, Tensor};

pub(super) fn device_of(a: &Arg<'_>, b: &Arg<'_>) -> Device {
    a.tensor().or(b.tensor()).expect("one operand is a tensor").device()
}

/// A primitive of two operands, of which at least one is a tensor. `Div`, `Pow`, `Atan2` and `Copysign` give floats.
#[track_caller]
pub(super) fn binary(op: Binary, a: Arg<'_>, b: Arg<'_>) -> Tensor {
    let common = result_type(&a, &b);
    let (op, dtype) = match (op, common) {
        (Binary::Div | Binary::Pow | Binary::Atan2 | Binary::Copysign, _) => (op, floating(common)),
        (Binary::Add, DType::Bool) => (Binary::Max, common),
        (Binary::Mul, DType::Bool) => (Binary::Min, common),
        (Binary::Sub | Binary::Rem, DType::Bool) => {
            panic!("{}: both operands are bool; use logical_xor, or to_dtype", op.name())
        }
        _ => (op, common),
    };
    // A number, or a 0-dim tensor of another dtype, is not rounded to a half type first: 1e-8 or 70000 would be lost.
    let is_wide = |arg: &Arg<'_>| arg.tensor().is_none_or(|tensor| tensor.rank() == 0 && tensor.dtype() != dtype);
    let working = if dtype.is_float() && (is_wide(&a) || is_wide(&b)) { DType::F32 } else { dtype };
    let device = device_of(&a, &b);
    let (a, b) = (a.to_tensor(working, device), b.to_tensor(working, device));
    let result = Tensor::primitive(Op::Binary(op), &[&a, &b], working, common_shape(op.name(), a.shape(), b.shape()));
    if working == dtype { result } else { result.to_dtype(dtype) }
}

#[track_caller]
fn compare(name: &str, op: Compare, a: Arg<'_>, b: Arg<'_>, swap: bool) -> Tensor {
    let common = result_type(&a, &b);
    let fits = |arg: &Arg<'_>| match arg {
        Arg::Scalar(value) | Arg::Constant(value) => value.fits(common),
        Arg::Tensor(tensor) => !common.is_integer() || promote(common, tensor.dtype()) == common,
    };
    let holds = common == DType::U64 || (fits(&a) && fits(&b));
    let (dtype, device) = (if holds { common } else { DType::I64 }, device_of(&a, &b));
    let (a, b) = (a.to_tensor(dtype, device), b.to_tensor(dtype, device));
    let shape = common_shape(name, a.shape(), b.shape());
    Tensor::primitive(Op::Compare(op), &if swap { [&*b, &*a] } else { [&*a, &*b] }, DType::Bool, shape)
}

macro_rules! comparisons {
    ($($name:ident, $op:ident, $swap:literal, $symbol:literal;)*) => {$(
        #[doc = concat!("Where `self ", $symbol, " other`, as bools.")]
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Self {
            compare(stringify!($name), Compare::$op, self.arg(), other.arg(), $swap)
        }
    )*};
}

impl Tensor {
    comparisons! {
        eq, Eq, false, "==";
        ne, Ne, false, "!=";
        lt, Lt, false, "<";
        le, Le, false, "<=";
        gt, Lt, true, ">";
        ge, Le, true, ">=";
    }

    /// The larger of each pair; NaN if either is.
    #[track_caller]
    pub fn maximum(&self, other: impl Operand) -> Self {
        binary(Binary::Max, self.arg(), other.arg())
    }

    /// The smaller of each pair; NaN if either is.
    #[track_caller]
    pub fn minimum(&self, other: impl Operand) -> Self {
        binary(Binary::Min, self.arg(), other.arg())
    }

    /// Each element held between two bounds. Where `min` is above `max`, the result is `max`.
    #[track_caller]
    pub fn clamp(&self, min: impl Operand, max: impl Operand) -> Self {
        let (min, max, device) = (min.arg(), max.arg(), self.device());
        let dtype = result_type_of(&[&self.arg(), &min, &max]);
        let (x, min, max) = (self.to_dtype(dtype), min.to_tensor(dtype, device), max.to_tensor(dtype, device));
        let inputs = ToSave::input(0) | ToSave::input(1) | ToSave::input(2);
        no_grad!(x.maximum(&*min).minimum(&*max)).with_grad_fn(&[&x, &min, &max], inputs, |ctx| {
            let [x, min, max] = [0, 1, 2].map(|operand| ctx.input(operand));
            let passes = |operand| match operand {
                0 => x.ge(&min).logical_and(x.le(&max)),
                1 => x.lt(&min).logical_and(min.lt(&max)),
                _ => x.gt(&max).logical_or(max.lt(&min)),
            };
            ctx.grad_inputs(|operand| passes(operand).where_cond(ctx.grad_output, constant(0)))
        })
    }

    /// Each element raised to at least `min`. Unlike with [`Tensor::maximum`], one at the bound gets the whole gradient.
    #[track_caller]
    pub fn clamp_min(&self, min: impl Operand) -> Self {
        self.ge(&min).logical_or(self.isnan()).where_cond(self, &min)
    }

    /// Each element lowered to at most `max`. One at the bound gets the whole gradient.
    #[track_caller]
    pub fn clamp_max(&self, max: impl Operand) -> Self {
        self.le(&max).logical_or(self.isnan()).where_cond(self, &max)
    }

    /// `self + weight * (end - self)`, exact at weights 0 and 1.
    #[track_caller]
    pub fn lerp(&self, end: &Self, weight: impl Operand) -> Self {
        self.expect_float("lerp");
        self.expect_same_dtype("lerp", end);
        let (start, end, weight) = (self.to_f32(), end.to_f32(), weight.arg());
        let (weight, distance) = (&*weight.to_tensor(DType::F32, self.device()), &end - &start);
        let near_start = weight.detach().abs().lt(constant(0.5));
        near_start
            .where_cond(start + &distance * weight, end + distance * (weight - constant(1)))
            .to_dtype(self.dtype())
    }

    /// A number or a 0-dim tensor in place of the elements where a bool mask holds.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Self, value: impl Operand) -> Self {
        assert!(mask.dtype() == DType::Bool, "masked_fill: the mask must be bool, but it is {mask:?}");
        common_shape("masked_fill", self.shape(), mask.shape());
        let value = value.arg();
        let value = value.to_tensor(self.dtype(), self.device());
        assert!(value.rank() == 0, "masked_fill: the value must be 0-dim, but it is {value:?}; use where_cond");
        mask.where_cond(&*value, self)
    }

    /// The angle of the point `(other, self)`.
    #[track_caller]
    pub fn atan2(&self, other: impl Operand) -> Self {
        binary(Binary::Atan2, self.arg(), other.arg())
    }

    /// Where both are nonzero.
    #[track_caller]
    pub fn logical_and(&self, other: impl Operand) -> Self {
        self.to_dtype(DType::Bool).minimum(&*other.arg().to_tensor(DType::Bool, self.device()))
    }

    /// Where either is nonzero.
    #[track_caller]
    pub fn logical_or(&self, other: impl Operand) -> Self {
        self.to_dtype(DType::Bool).maximum(&*other.arg().to_tensor(DType::Bool, self.device()))
    }

    /// Where exactly one is nonzero.
    #[track_caller]
    pub fn logical_xor(&self, other: impl Operand) -> Self {
        self.to_dtype(DType::Bool).ne(&*other.arg().to_tensor(DType::Bool, self.device()))
    }

    /// Where the element is zero.
    #[track_caller]
    pub fn logical_not(&self) -> Self {
        self.eq(constant(false))
    }

    /// PyTorch's `where`: `if_true` where this bool tensor holds, and `if_false` elsewhere.
    #[track_caller]
    pub fn where_cond(&self, if_true: impl Operand, if_false: impl Operand) -> Self {
        self.choose(if_true.arg(), if_false.arg())
    }

    #[track_caller]
    fn choose(&self, if_true: Arg<'_>, if_false: Arg<'_>) -> Self {
        assert!(self.dtype() == DType::Bool, "where_cond: the condition must be bool, but it is {self:?}");
        let dtype = result_type(&if_true, &if_false);
        let (a, b) = (if_true.to_tensor(dtype, self.device()), if_false.to_tensor(dtype, self.device()));
        let shape = common_shape("where_cond", self.shape(), &common_shape("where_cond", a.shape(), b.shape()));
        Self::primitive(Op::Select, &[self, &a, &b], dtype, shape)
    }
}
