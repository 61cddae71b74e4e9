//! The types in memory and in registers, and the arithmetic that they share.

use half::{bf16, f16};

/// A type in memory.
pub trait Element: Copy {
    /// The register that holds it.
    type Wide: Copy + Default;

    fn widen(self) -> Self::Wide;

    /// Floats round to nearest, ties to even; integers wrap.
    fn narrow(wide: Self::Wide) -> Self;
}

/// A bool in memory. Its register is a `u8` that is 0 or 1.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Flag(u8);

macro_rules! element {
    ($type:ty, $wide:ty, $widen:expr, $narrow:expr) => {
        impl Element for $type {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                $narrow(wide)
            }
        }
    };
}

element!(Flag, u8, |flag: Flag| flag.0, Flag);
element!(u8, i32, i32::from, |wide| wide as u8);
element!(i8, i32, i32::from, |wide| wide as i8);
element!(u16, i32, i32::from, |wide| wide as u16);
element!(i16, i32, i32::from, |wide| wide as i16);
element!(u32, i64, i64::from, |wide| wide as u32);
element!(i32, i32, std::convert::identity, std::convert::identity);
element!(i64, i64, std::convert::identity, std::convert::identity);
element!(f32, f32, std::convert::identity, std::convert::identity);
element!(f16, f32, widen_f16, narrow_f16);
element!(bf16, f32, |half: bf16| f32::from_bits(u32::from(half.to_bits()) << 16), narrow_bf16);

// The conversions of the `half` crate branch, or detect features at each call, so loops over them do not vectorize.

/// The difference between the exponent biases of `f32` and `f16`, in the place of an `f32` exponent.
const REBIAS: u32 = (127 - 15) << 23;

#[inline(always)]
fn widen_f16(half: f16) -> f32 {
    let bits = u32::from(half.to_bits());
    let magnitude = bits & 0x7fff;
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    let normal = (magnitude << 13) + if magnitude >= 0x7c00 { 2 * REBIAS } else { REBIAS };
    f32::from_bits((bits & 0x8000) << 16 | if magnitude < 0x400 { subnormal } else { normal })
}

/// Drops the low `shift` bits, rounding to nearest with ties to even.
#[inline(always)]
fn round_off(bits: u32, shift: u32) -> u32 {
    bits.wrapping_add((1 << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift
}

#[inline(always)]
fn narrow_f16(wide: f32) -> f16 {
    let magnitude = wide.abs();
    // Floats from 0.5 up are 2^-24 apart, as are the subnormals of `f16`: so the addition does the rounding.
    let subnormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = round_off(magnitude.to_bits().wrapping_sub(REBIAS), 13).min(0x7c00);
    let number = if magnitude < f16::MIN_POSITIVE.to_f32_const() { subnormal } else { normal };
    f16::from_bits((wide.to_bits() >> 16 & 0x8000 | if wide.is_nan() { 0x7e00 } else { number }) as u16)
}

#[inline(always)]
fn narrow_bf16(wide: f32) -> bf16 {
    let bits = wide.to_bits();
    bf16::from_bits(if wide.is_nan() { bits >> 16 | 0x40 } else { round_off(bits, 16) } as u16)
}

/// A register's type that has arithmetic, with the meanings of [`tefra_graph::Binary`].
pub trait Number: Copy + Default + PartialOrd {
    /// From the encoding of scalars.
    fn decode(bits: u64) -> Self;
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    fn rem(self, other: Self) -> Self;
}

macro_rules! methods {
    ($($name:ident: $function:expr,)*) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            $function(self, other)
        }
    )*};
}

impl Number for f32 {
    fn decode(bits: u64) -> Self {
        f32::from_bits(bits as u32)
    }

    methods! { add: |a, b| a + b, sub: |a, b| a - b, mul: |a, b| a * b, div: |a, b| a / b, rem: libm::fmodf, }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn decode(bits: u64) -> Self {
                bits as Self
            }

            methods! {
                add: Self::wrapping_add,
                sub: Self::wrapping_sub,
                mul: Self::wrapping_mul,
                div: |a: Self, b| if b == 0 { 0 } else { a.wrapping_div(b) },
                rem: |a: Self, b| if b == 0 { 0 } else { a.wrapping_rem(b) },
            }
        }
    )*};
}
integers!(i32, i64);

#[inline(always)]
pub fn max<T: PartialOrd>(a: T, b: T) -> T {
    if (a > b) | a.ne(&a) { a } else { b }
}

#[inline(always)]
pub fn min<T: PartialOrd>(a: T, b: T) -> T {
    if (a < b) | a.ne(&a) { a } else { b }
}

/// Evaluates an expression with `$T` as the [`Element`] of a float dtype.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $work:expr) => {
        $crate::element::with_type!(
            tefra_graph::DType, $dtype, [F32: f32, F16: half::f16, BF16: half::bf16], $T => $work
        )
    };
}

/// Evaluates an expression with `$T` as the [`Number`] of a register's type.
macro_rules! with_number {
    ($ty:expr, $T:ident => $work:expr) => {
        $crate::element::with_type!(tefra_plan::Ty, $ty, [F32: f32, I32: i32, I64: i64], $T => $work)
    };
}

/// Evaluates an expression with `$T` as the type that is listed for the value's variant.
macro_rules! with_type {
    ($enum:ty, $value:expr, [$($variant:ident: $type:ty),*], $T:ident => $work:expr) => {
        match $value {
            $(<$enum>::$variant => {
                type $T = $type;
                $work
            })*
            #[allow(unreachable_patterns)]
            other => unreachable!("the plan uses {other:?} where it has no meaning"),
        }
    };
}

/// Evaluates an expression with `$combine` as the function of a reduction over `$T`, so that it can be inlined.
macro_rules! with_reduction {
    ($op:expr, $T:ty, $combine:ident => $work:expr) => {
        match $op {
            tefra_graph::Reduction::Sum => {
                let $combine = <$T as $crate::element::Number>::add;
                $work
            }
            tefra_graph::Reduction::Prod => {
                let $combine = <$T as $crate::element::Number>::mul;
                $work
            }
            tefra_graph::Reduction::Max => {
                let $combine = $crate::element::max::<$T>;
                $work
            }
            tefra_graph::Reduction::Min => {
                let $combine = $crate::element::min::<$T>;
                $work
            }
        }
    };
}

pub(crate) use {with_float, with_number, with_reduction, with_type};

#[cfg(test)]
mod tests {
    use super::*;

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
    }

    #[test]
    fn half_conversions_agree_with_the_half_crate_at_every_value_and_tie() {
        for bits in 0..=u16::MAX {
            let (half, brain) = (f16::from_bits(bits), bf16::from_bits(bits));
            assert!(same(half.widen(), half.to_f32()) && same(brain.widen(), brain.to_f32()), "{bits:#x}");
            let tie = (half.to_f32() + f16::from_bits(bits.wrapping_add(1)).to_f32()) / 2.0;
            let centres = [half.to_f32(), tie, 65520.0, f32::from_bits(u32::from(bits) << 16 | 0x8000)];
            for x in centres.into_iter().flat_map(|x| [x.next_down(), x, x.next_up()]) {
                assert!(same(f16::narrow(x).to_f32(), f16::from_f32(x).to_f32()), "{x}");
                assert!(same(bf16::narrow(x).to_f32(), bf16::from_f32(x).to_f32()), "{x}");
            }
        }
    }
}
