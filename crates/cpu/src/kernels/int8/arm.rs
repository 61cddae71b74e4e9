//! NEON, with and without its dot product.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use tefra_plan::Int8Path;

use super::isa::{Int8Isa, LANES};
use super::microkernel::Microkernels;

pub fn instruction_sets<const LEFT_SIGNED: bool>() -> [Microkernels; 2] {
    let dotprod = is_aarch64_feature_detected!("dotprod");
    [
        Microkernels::new::<Neon<true, LEFT_SIGNED>>("NEON dot product", Int8Path::Dot, dotprod),
        Microkernels::new::<Neon<false, LEFT_SIGNED>>("NEON", Int8Path::Vectors, true),
    ]
}

#[target_feature(enable = "dotprod")]
fn with_dotprod(work: impl FnOnce()) {
    work();
}

/// In assembly, because the intrinsics are not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn dot<const SIGNED: bool>(mut sums: uint32x4_t, a: uint8x16_t, b: uint8x16_t) -> uint32x4_t {
    // SAFETY: either instruction touches only these registers.
    unsafe {
        match SIGNED {
            true => asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack, preserves_flags)),
            false => asm!("udot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack, preserves_flags)),
        }
    }
    sums
}

/// The same through products of 16 bits, which hold those of two bytes of one signedness.
#[inline]
#[target_feature(enable = "neon")]
fn widening_dot<const SIGNED: bool>(sums: uint32x4_t, a: uint8x16_t, b: uint8x16_t) -> uint32x4_t {
    let products = if SIGNED {
        let (a, b) = (vreinterpretq_s8_u8(a), vreinterpretq_s8_u8(b));
        let (low, high) = (vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
        vreinterpretq_u32_s32(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)))
    } else {
        let (low, high) = (vmull_u8(vget_low_u8(a), vget_low_u8(b)), vmull_high_u8(a, b));
        vpaddq_u32(vpaddlq_u16(low), vpaddlq_u16(high))
    };
    vaddq_u32(sums, products)
}

struct Neon<const DOT: bool, const SIGNED: bool>;

impl<const DOT: bool, const SIGNED: bool> Int8Isa for Neon<DOT, SIGNED> {
    const PACK: usize = 4;
    const RIGHT_SIGNED: bool = SIGNED;
    type Vector = [uint32x4_t; 2];

    #[inline(always)]
    unsafe fn run(work: impl FnOnce()) {
        // SAFETY: see the trait.
        if DOT { unsafe { with_dotprod(work) } } else { work() }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self::Vector {
        // SAFETY: see the trait.
        [unsafe { vdupq_n_u32(word) }; 2]
    }

    #[inline(always)]
    unsafe fn load_bytes<const FLIP: bool>(bytes: *const u8) -> Self::Vector {
        // SAFETY: see the trait.
        unsafe { Self::load(bytes.cast()).map(|half| veorq_u32(half, vdupq_n_u32(if FLIP { 0x8080_8080 } else { 0 }))) }
    }

    #[inline(always)]
    unsafe fn multiply(mut sums: Self::Vector, left: Self::Vector, right: Self::Vector) -> Self::Vector {
        for half in 0..2 {
            // SAFETY: see the trait.
            sums[half] = unsafe {
                let (a, b) = (vreinterpretq_u8_u32(left[half]), vreinterpretq_u8_u32(right[half]));
                if DOT { dot::<SIGNED>(sums[half], a, b) } else { widening_dot::<SIGNED>(sums[half], a, b) }
            };
        }
        sums
    }

    #[inline(always)]
    unsafe fn horizontal_sums(sums: [Self::Vector; LANES]) -> [i32; LANES] {
        // SAFETY: see the trait.
        unsafe {
            let [a, b, c, d, e, f, g, h] = sums.map(|[low, high]| vaddq_u32(low, high));
            let four = |a, b, c, d| vpaddq_u32(vpaddq_u32(a, b), vpaddq_u32(c, d));
            Self::lanes([four(a, b, c, d), four(e, f, g, h)])
        }
    }
}
