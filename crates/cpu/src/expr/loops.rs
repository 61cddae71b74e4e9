//! The element-wise loops: one for each function, type and instruction set.
//!
//! # Safety
//! For every function here, each operand must hold the loop's count of its type, or one if it is a scalar, and the
//! output must have room for that count, apart from the operands.

use std::ops::{BitAnd, BitOr, BitXor};

use half::{bf16, f16};
use tefra_graph::{Binary, Compare, DType, Unary, random};
use tefra_plan::Ty;

use crate::element::{Element, Number, max, min, with_type};
use crate::isa::{Isa, inlined, vectorized};
use crate::math;

#[derive(Clone, Copy)]
pub struct Operand {
    pub start: *mut u8,
    pub ty: Ty,
    /// Whether it is one number for the whole loop.
    pub is_scalar: bool,
}

#[derive(Clone, Copy)]
pub struct Loop {
    pub isa: Isa,
    pub out: *mut u8,
    pub count: usize,
}

/// Binds each operand's name to a function from an index to its float. The body is compiled for a scalar and for a block.
macro_rules! with_floats {
    ([] => $body:expr) => { $body };
    ([$operand:ident $(, $others:ident)*] => $body:expr) => {{
        let start = $operand.start.cast::<f32>();
        if $operand.is_scalar {
            let value = *start;
            let $operand = inlined!(move |_: usize| value);
            with_floats!([$($others),*] => $body)
        } else {
            let $operand = inlined!(move |index: usize| *start.add(index));
            with_floats!([$($others),*] => $body)
        }
    }};
}

/// Slices as parameters tell the compiler that the output overlaps nothing.
#[inline(always)]
fn fill<R>(out: &mut [R], value: impl Fn(usize) -> R) {
    for (index, out) in out.iter_mut().enumerate() {
        *out = value(index);
    }
}

impl Loop {
    #[inline(always)]
    unsafe fn each<R>(self, value: impl Fn(usize) -> R) {
        let (out, count) = (self.out.cast::<R>(), self.count);
        // SAFETY: see the module.
        vectorized!(self.isa, fill(unsafe { std::slice::from_raw_parts_mut(out, count) }, value))
    }

    #[inline(always)]
    unsafe fn map<A: Copy, R>(self, a: Operand, function: impl Fn(A) -> R) {
        let a = a.start.cast::<A>();
        // SAFETY: see the module.
        unsafe { self.each(inlined!(move |index| function(*a.add(index)))) }
    }

    #[inline(always)]
    unsafe fn zip<A: Copy, R>(self, a: Operand, b: Operand, function: impl Fn(A, A) -> R) {
        let (a, b) = (a.start.cast::<A>(), b.start.cast::<A>());
        // SAFETY: see the module.
        unsafe { self.each(inlined!(move |index| function(*a.add(index), *b.add(index)))) }
    }

    /// As `zip`, where either operand may be a scalar.
    #[inline(always)]
    unsafe fn zip_floats<R>(self, a: Operand, b: Operand, function: impl Fn(f32, f32) -> R) {
        // SAFETY: see the module.
        unsafe { with_floats!([a, b] => self.each(inlined!(move |index| function(a(index), b(index))))) }
    }

    /// For functions that do not vectorize, one loop serves all.
    #[inline(never)]
    unsafe fn call<A: Copy>(self, a: Operand, b: Operand, function: fn(A, A) -> A) {
        for index in 0..self.count {
            let at = |start: *mut u8| start.cast::<A>().wrapping_add(index);
            // SAFETY: see the module.
            unsafe { *at(self.out) = function(*at(a.start), *at(b.start)) };
        }
    }

    pub unsafe fn unary(self, function: Unary, x: Operand) {
        // SAFETY: see the module.
        unsafe {
            match (x.ty, function) {
                (Ty::F32, Unary::Neg) => self.map(x, |x: f32| -x),
                (Ty::F32, Unary::Abs) => self.map(x, f32::abs),
                (Ty::F32, Unary::Exp | Unary::FastExp) => self.map(x, math::exp),
                (Ty::F32, Unary::Log) => self.map(x, math::log),
                (Ty::F32, Unary::Tanh) => self.map(x, math::tanh),
                (Ty::F32, Unary::Atan) => self.map(x, math::atan),
                (Ty::F32, Unary::Exp2) => self.map(x, math::exp2),
                (Ty::F32, Unary::Erf) => self.map(x, math::erf),
                (Ty::F32, Unary::Logistic) => self.map(x, math::logistic),
                (Ty::F32, Unary::NormalCdf) => self.map(x, math::normal_cdf),
                (Ty::F32, Unary::Sqrt) => self.map(x, f32::sqrt),
                (Ty::F32, Unary::Floor) => self.map(x, f32::floor),
                (Ty::F32, Unary::Ceil) => self.map(x, f32::ceil),
                (Ty::F32, Unary::Round) => self.map(x, f32::round_ties_even),
                (Ty::F32, Unary::Trunc) => self.map(x, f32::trunc),
                (Ty::F32, Unary::Expm1) => self.map(x, math::expm1),
                (Ty::F32, Unary::Log1p) => self.map(x, math::log1p),
                (Ty::F32, Unary::Sin) => self.call(x, x, |x, _| libm::sinf(x)),
                (Ty::F32, Unary::Cos) => self.call(x, x, |x, _| libm::cosf(x)),
                (Ty::F32, Unary::Tan) => self.call(x, x, |x, _| libm::tanf(x)),
                (Ty::I32, Unary::Neg) => self.map(x, i32::wrapping_neg),
                (Ty::I32, Unary::Abs) => self.map(x, i32::wrapping_abs),
                (Ty::I64, Unary::Neg) => self.map(x, i64::wrapping_neg),
                (Ty::I64, Unary::Abs) => self.map(x, i64::wrapping_abs),
                // A float function needs an arm above only in order to be fast.
                (ty, _) => {
                    assert_eq!(ty, Ty::F32, "the plan takes {function:?} of another type");
                    self.map(x, |x: f32| function.reference()(x.into()) as f32)
                }
            }
        }
    }

    pub unsafe fn binary(self, function: Binary, a: Operand, b: Operand) {
        // SAFETY: see the module.
        unsafe {
            match (a.ty, function) {
                (Ty::F32, Binary::Add) => self.zip_floats(a, b, f32::add),
                (Ty::F32, Binary::Sub) => self.zip_floats(a, b, f32::sub),
                (Ty::F32, Binary::Mul) => self.zip_floats(a, b, f32::mul),
                (Ty::F32, Binary::Div) => self.zip_floats(a, b, f32::div),
                (Ty::F32, Binary::Max) => self.zip_floats(a, b, max),
                (Ty::F32, Binary::Min) => self.zip_floats(a, b, min),
                (Ty::F32, Binary::Copysign) => self.zip_floats(a, b, f32::copysign),
                (Ty::F32, Binary::Rem) => self.fmod(a, b),
                (Ty::F32, Binary::Pow) => self.call(a, b, libm::powf),
                (Ty::F32, Binary::Atan2) => self.call(a, b, libm::atan2f),
                (Ty::I32, _) => self.integer_binary::<i32>(function, a, b),
                (Ty::I64, _) => self.integer_binary::<i64>(function, a, b),
                (Ty::Bool, Binary::Max) => self.zip(a, b, |a: u8, b| a | b),
                (Ty::Bool, Binary::Min) => self.zip(a, b, |a: u8, b| a & b),
                (ty, _) => {
                    assert_eq!(ty, Ty::F32, "the plan takes {function:?} of another type");
                    self.zip(a, b, |a: f32, b| function.reference()(a.into(), b.into()) as f32)
                }
            }
        }
    }

    /// Vectors take the usual operands, and leave a NaN for the rest.
    unsafe fn fmod(self, a: Operand, b: Operand) {
        // SAFETY: see the module.
        unsafe {
            self.zip(a, b, math::moderate_fmod);
            let results = std::slice::from_raw_parts(self.out.cast::<f32>(), self.count);
            if results.iter().fold(false, |any, result| any | result.is_nan()) {
                self.call(a, b, f32::rem);
            }
        }
    }

    unsafe fn integer_binary<T: Number + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T>>(
        self,
        function: Binary,
        a: Operand,
        b: Operand,
    ) {
        // SAFETY: see the module.
        unsafe {
            match function {
                Binary::Add => self.zip(a, b, T::add),
                Binary::Sub => self.zip(a, b, T::sub),
                Binary::Mul => self.zip(a, b, T::mul),
                Binary::Max => self.zip(a, b, max::<T>),
                Binary::Min => self.zip(a, b, min::<T>),
                Binary::And => self.zip(a, b, T::bitand),
                Binary::Or => self.zip(a, b, T::bitor),
                Binary::Xor => self.zip(a, b, T::bitxor),
                Binary::Div => self.call(a, b, T::div),
                Binary::Rem => self.call(a, b, T::rem),
                _ => unreachable!("the plan takes {function:?} of integers"),
            }
        }
    }

    pub unsafe fn compare(self, relation: Compare, a: Operand, b: Operand) {
        macro_rules! by {
            ($zip:ident, $T:ty) => {
                match relation {
                    Compare::Eq => self.$zip(a, b, |a: $T, b| u8::from(a == b)),
                    Compare::Ne => self.$zip(a, b, |a: $T, b| u8::from(a != b)),
                    Compare::Lt => self.$zip(a, b, |a: $T, b| u8::from(a < b)),
                    Compare::Le => self.$zip(a, b, |a: $T, b| u8::from(a <= b)),
                }
            };
        }
        // SAFETY: see the module.
        unsafe {
            match a.ty {
                Ty::F32 => by!(zip_floats, f32),
                Ty::I32 => by!(zip, i32),
                Ty::I64 => by!(zip, i64),
                Ty::Bool => by!(zip, u8),
            }
        }
    }

    pub unsafe fn select(self, condition: Operand, yes: Operand, no: Operand) {
        let holds = condition.start;
        // SAFETY: see the module.
        unsafe {
            with_type!(Ty, yes.ty, [F32: u32, I32: u32, I64: u64, Bool: u8], T => {
                let (yes, no) = (yes.start.cast::<T>(), no.start.cast::<T>());
                // With masks, not a choice: that would be turned into a choice of addresses, and a slow gather.
                self.each(inlined!(move |index| {
                    let mask = T::from(*holds.add(index) != 0).wrapping_neg();
                    *yes.add(index) & mask | *no.add(index) & !mask
                }))
            })
        }
    }

    /// Chooses between floats by a comparison of floats. Any of the four may be a scalar.
    pub unsafe fn compare_select(self, relation: Compare, compared: [Operand; 2], yes: Operand, no: Operand) {
        // SAFETY: see the module.
        unsafe {
            match relation {
                Compare::Eq => self.select_by(compared, yes, no, |a, b| a == b),
                Compare::Ne => self.select_by(compared, no, yes, |a, b| a == b),
                Compare::Lt => self.select_by(compared, yes, no, |a, b| a < b),
                Compare::Le => self.select_by(compared, yes, no, |a, b| a <= b),
            }
        }
    }

    #[inline(always)]
    unsafe fn select_by(self, [a, b]: [Operand; 2], yes: Operand, no: Operand, holds: impl Fn(f32, f32) -> bool) {
        // SAFETY: see the module.
        unsafe {
            with_floats!([a, b, yes, no] => self.each(inlined!(move |index| {
                let mask = u32::from(holds(a(index), b(index))).wrapping_neg();
                yes(index).to_bits() & mask | no(index).to_bits() & !mask
            })))
        }
    }

    #[allow(clippy::unnecessary_cast)]
    pub unsafe fn convert(self, to: Ty, x: Operand) {
        // SAFETY: see the module.
        unsafe {
            if (x.ty, to) == (Ty::F32, Ty::I32) {
                return self.map(x, math::to_i32);
            }
            with_type!(Ty, x.ty, [F32: f32, I32: i32, I64: i64, Bool: u8], T => match to {
                Ty::Bool => self.map(x, |x: T| u8::from(x != T::default())),
                Ty::I32 => self.map(x, |x: T| x as i32),
                Ty::I64 => self.map(x, |x: T| x as i64),
                Ty::F32 => self.map(x, |x: T| x as f32),
            })
        }
    }

    pub unsafe fn narrow(self, dtype: DType, x: Operand) {
        // SAFETY: see the module.
        unsafe {
            with_type!(DType, dtype, [F16: f16, BF16: bf16, I8: i8, U8: u8, I16: i16, U16: u16, U32: u32], T => {
                self.map(x, inlined!(|x| T::narrow(x).widen()))
            })
        }
    }

    pub unsafe fn random(self, ty: Ty, key: u64, position: Operand) {
        // SAFETY: see the module.
        unsafe {
            match ty {
                Ty::F32 => self.map(position, inlined!(move |position| random::uniform(random::bits(key, position)))),
                _ => self.map(position, inlined!(move |position| random::bits(key, position))),
            }
        }
    }
}
