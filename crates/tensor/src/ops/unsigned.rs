//! `u64`. Back ends hold it as they hold `i64`, so whatever depends on the sign is composed here.

use tefra_graph::{AxisSet, Binary, DType, Op, Reduction, Shape, Unary};

use super::options::Rounding;
use crate::Tensor;
use crate::args::constant;

impl Tensor {
    /// Numbers in the same order as these that a primitive can compare: these themselves, unless they are `u64`.
    #[track_caller]
    pub(crate) fn comparable(&self) -> Self {
        if self.dtype() == DType::U64 { self.to_dtype(DType::I64) + constant(i64::MIN) } else { self.alias() }
    }

    /// The numbers of a dtype whose [`Self::comparable`] these are.
    #[track_caller]
    pub(super) fn uncompared(&self, dtype: DType) -> Self {
        if dtype == DType::U64 { self + constant(i64::MIN) } else { self.alias() }.to_dtype(dtype)
    }

    /// What stands for an operation on `u64` for which [`Op::reads_sign`] holds.
    #[track_caller]
    pub(crate) fn unsigned_primitive(op: Op, operands: &[&Self], dtype: DType, shape: Shape) -> Self {
        let first = operands[0];
        match op {
            Op::Unary(Unary::Abs) => first.alias(),
            Op::Binary(Binary::Max) => first.gt(operands[1]).where_cond(first, operands[1]),
            Op::Binary(Binary::Min) => first.lt(operands[1]).where_cond(first, operands[1]),
            Op::Compare(_) => Self::primitive(op, &[&first.comparable(), &operands[1].comparable()], dtype, shape),
            Op::Argsort { .. } | Op::Argselect(_) => Self::primitive(op, &[&first.comparable()], dtype, shape),
            Op::Cast => {
                // From 2^63 on, half the number rounds as the whole does, if its last bit says that some were dropped.
                let (bits, above) = (first.to_dtype(DType::I64), first.comparable());
                let quarter = above.div_with(constant(4), Rounding::Trunc);
                let half = (&quarter + constant(1_i64 << 61)) * constant(2) + above.ne(&quarter * constant(4));
                let large = half.to_dtype(DType::F32) * constant(2);
                bits.lt(constant(0)).where_cond(large, bits.to_dtype(DType::F32)).to_dtype(dtype)
            }
            _ => panic!("{}: u64 has no division with an integer result; convert {first:?} with to_dtype", op.name()),
        }
    }

    /// The bits of the largest or the least of these `u64`, as `i64`.
    #[track_caller]
    pub(crate) fn unsigned_extreme(&self, op: Reduction, axes: AxisSet, keepdim: bool) -> Self {
        self.comparable().reduced(op, axes, keepdim) + constant(i64::MIN)
    }
}
