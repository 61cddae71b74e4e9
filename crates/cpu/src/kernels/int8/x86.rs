//! AVX2 and VNNI.

use std::arch::x86_64::*;

use tefra_plan::Int8Path;

use super::isa::{Int8Isa, LANES};
use super::microkernel::Microkernels;

/// Multiplies in 16 bits. The instruction for bytes, `vpmaddubsw`, saturates at 255 * -128 * 2.
const AVX2: u8 = 0;
/// `vpdpbusd`, in the encoding of AVX.
const AVX_VNNI: u8 = 1;
/// The same in that of AVX-512.
const AVX512_VNNI: u8 = 2;

pub fn instruction_sets<const LEFT_SIGNED: bool>() -> [Microkernels; 3] {
    let avx2 = is_x86_feature_detected!("avx2");
    let avx_vnni = avx2 && is_x86_feature_detected!("avxvnni");
    let avx512_vnni = avx2 && is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512vl");
    [
        Microkernels::new::<X86<AVX_VNNI, LEFT_SIGNED>>("AVX-VNNI", Int8Path::Dot, avx_vnni),
        Microkernels::new::<X86<AVX512_VNNI, LEFT_SIGNED>>("AVX512-VNNI", Int8Path::Dot, avx512_vnni),
        // Once widened, either left operand is signed.
        Microkernels::new::<X86<AVX2, true>>("AVX2", Int8Path::Vectors, avx2),
    ]
}

#[target_feature(enable = "avx2")]
fn with_avx2(work: impl FnOnce()) {
    work();
}

#[target_feature(enable = "avx2,avxvnni")]
fn with_avx_vnni(work: impl FnOnce()) {
    work();
}

#[target_feature(enable = "avx2,avx512vnni,avx512vl")]
fn with_avx512_vnni(work: impl FnOnce()) {
    work();
}

struct X86<const SET: u8, const LEFT_SIGNED: bool>;

impl<const SET: u8, const LEFT_SIGNED: bool> Int8Isa for X86<SET, LEFT_SIGNED> {
    const PACK: usize = if SET == AVX2 { 2 } else { 4 };
    const RIGHT_SIGNED: bool = SET == AVX2 || !LEFT_SIGNED;
    type Vector = __m256i;

    #[inline(always)]
    unsafe fn run(work: impl FnOnce()) {
        // SAFETY: see the trait.
        unsafe {
            match SET {
                AVX2 => with_avx2(work),
                AVX_VNNI => with_avx_vnni(work),
                _ => with_avx512_vnni(work),
            }
        }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> __m256i {
        // SAFETY: see the trait.
        unsafe { _mm256_set1_epi32(word as i32) }
    }

    #[inline(always)]
    unsafe fn load_bytes<const FLIP: bool>(bytes: *const u8) -> __m256i {
        // SAFETY: see the trait.
        unsafe {
            if SET == AVX2 {
                let bytes = _mm_loadu_si128(bytes.cast());
                _mm256_cvtepi8_epi16(if FLIP { _mm_xor_si128(bytes, _mm_set1_epi8(i8::MIN)) } else { bytes })
            } else {
                let bytes = Self::load(bytes.cast());
                if FLIP { _mm256_xor_si256(bytes, _mm256_set1_epi8(i8::MIN)) } else { bytes }
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply(sums: __m256i, left: __m256i, right: __m256i) -> __m256i {
        let (signed, unsigned) = if LEFT_SIGNED { (left, right) } else { (right, left) };
        // SAFETY: see the trait.
        unsafe {
            match SET {
                AVX2 => _mm256_add_epi32(sums, _mm256_madd_epi16(left, right)),
                AVX_VNNI => _mm256_dpbusd_avx_epi32(sums, unsigned, signed),
                _ => _mm256_dpbusd_epi32(sums, unsigned, signed),
            }
        }
    }

    #[inline(always)]
    unsafe fn horizontal_sums([a, b, c, d, e, f, g, h]: [__m256i; LANES]) -> [i32; LANES] {
        // SAFETY: see the trait.
        unsafe {
            let first = _mm256_hadd_epi32(_mm256_hadd_epi32(a, b), _mm256_hadd_epi32(c, d));
            let second = _mm256_hadd_epi32(_mm256_hadd_epi32(e, f), _mm256_hadd_epi32(g, h));
            let crossed = _mm256_permute2x128_si256::<0x21>(first, second);
            Self::lanes(_mm256_add_epi32(_mm256_blend_epi32::<0xf0>(first, second), crossed))
        }
    }
}
