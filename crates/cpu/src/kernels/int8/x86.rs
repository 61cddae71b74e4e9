//! AVX2 and VNNI.

use std::arch::x86_64::*;

use super::isa::{Int8Isa, LANES};
use super::microkernel::{Microkernels, microkernels};

pub const DOT_FEATURES: &[&str] = &["AVX-VNNI", "AVX512-VNNI"];

pub fn has_dot_feature(name: &str) -> bool {
    let wide = is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512vl");
    vector_feature().is_some() && if name == DOT_FEATURES[0] { is_x86_feature_detected!("avxvnni") } else { wide }
}

pub fn vector_feature() -> Option<&'static str> {
    is_x86_feature_detected!("avx2").then_some("AVX2")
}

pub fn dot_microkernels<const LEFT_SIGNED: bool>() -> Option<Microkernels> {
    DOT_FEATURES.iter().copied().find(|name| has_dot_feature(name)).map(|feature| match feature == DOT_FEATURES[0] {
        true => microkernels::<Vnni<false, LEFT_SIGNED>>(),
        false => microkernels::<Vnni<true, LEFT_SIGNED>>(),
    })
}

pub fn vector_microkernels<const LEFT_SIGNED: bool>() -> Option<Microkernels> {
    vector_feature().map(|_| microkernels::<Avx2>())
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

/// The methods that depend only on the vector's type.
macro_rules! vectors_of_256_bits {
    () => {
        type Vector = __m256i;

        #[inline(always)]
        unsafe fn splat(word: u32) -> __m256i {
            // SAFETY: see the trait.
            unsafe { _mm256_set1_epi32(word as i32) }
        }

        #[inline(always)]
        unsafe fn load(words: *const u32) -> __m256i {
            // SAFETY: see the trait.
            unsafe { _mm256_loadu_si256(words.cast()) }
        }

        #[inline(always)]
        unsafe fn lanes(sums: __m256i) -> [i32; LANES] {
            // SAFETY: all bits are valid in both.
            unsafe { std::mem::transmute(sums) }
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
    };
}

/// Multiplies in 16 bits. The instruction for bytes, `vpmaddubsw`, saturates at 255 * -128 * 2.
struct Avx2;

impl Int8Isa for Avx2 {
    const PACK: usize = 2;
    const RIGHT_SIGNED: bool = true;
    vectors_of_256_bits!();

    #[inline(always)]
    unsafe fn run(work: impl FnOnce()) {
        // SAFETY: see the trait.
        unsafe { with_avx2(work) }
    }

    #[inline(always)]
    unsafe fn load_bytes<const FLIP: bool>(bytes: *const u8) -> __m256i {
        // SAFETY: see the trait.
        unsafe {
            let bytes = _mm_loadu_si128(bytes.cast());
            _mm256_cvtepi8_epi16(if FLIP { _mm_xor_si128(bytes, _mm_set1_epi8(i8::MIN)) } else { bytes })
        }
    }

    #[inline(always)]
    unsafe fn multiply(sums: __m256i, left: __m256i, right: __m256i) -> __m256i {
        // SAFETY: see the trait.
        unsafe { _mm256_add_epi32(sums, _mm256_madd_epi16(left, right)) }
    }
}

/// `vpdpbusd`, in the encoding of AVX-512 or in that of AVX.
struct Vnni<const AVX512: bool, const LEFT_SIGNED: bool>;

impl<const AVX512: bool, const LEFT_SIGNED: bool> Int8Isa for Vnni<AVX512, LEFT_SIGNED> {
    const PACK: usize = 4;
    const RIGHT_SIGNED: bool = !LEFT_SIGNED;
    vectors_of_256_bits!();

    #[inline(always)]
    unsafe fn run(work: impl FnOnce()) {
        // SAFETY: see the trait.
        unsafe { if AVX512 { with_avx512_vnni(work) } else { with_avx_vnni(work) } }
    }

    #[inline(always)]
    unsafe fn load_bytes<const FLIP: bool>(bytes: *const u8) -> __m256i {
        // SAFETY: see the trait.
        unsafe {
            let bytes = Self::load(bytes.cast());
            if FLIP { _mm256_xor_si256(bytes, _mm256_set1_epi8(i8::MIN)) } else { bytes }
        }
    }

    #[inline(always)]
    unsafe fn multiply(sums: __m256i, left: __m256i, right: __m256i) -> __m256i {
        let (signed, unsigned) = if LEFT_SIGNED { (left, right) } else { (right, left) };
        // SAFETY: see the trait.
        unsafe {
            match AVX512 {
                true => _mm256_dpbusd_epi32(sums, unsigned, signed),
                false => _mm256_dpbusd_avx_epi32(sums, unsigned, signed),
            }
        }
    }
}
