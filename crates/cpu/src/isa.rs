//! The instruction set, chosen at run time.

use std::mem::discriminant;

/// The floats in the widest vector.
pub const VECTOR: usize = 16;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Scalar,
}

impl Isa {
    /// The names of this architecture's vector extensions, worst first, each with the set if this processor has it.
    pub fn extensions() -> Vec<(&'static str, Option<Self>)> {
        Vec::from([
            #[cfg(target_arch = "x86_64")]
            ("AVX2+FMA", pulp::x86::V3::try_new().map(Self::Avx2)),
            #[cfg(target_arch = "x86_64")]
            ("AVX-512", pulp::x86::V4::try_new().map(Self::Avx512)),
            #[cfg(target_arch = "aarch64")]
            ("NEON", pulp::aarch64::Neon::try_new().map(Self::Neon)),
        ])
    }

    /// Those that this processor has, best first.
    pub fn available() -> Vec<Self> {
        Self::extensions().into_iter().rev().filter_map(|(_, isa)| isa).chain([Self::Scalar]).collect()
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        let is_this = |isa: Self| discriminant(&isa) == discriminant(&self);
        Self::extensions().into_iter().find(|(_, isa)| isa.is_some_and(is_this)).map_or("scalar", |(name, _)| name)
    }

    /// Runs `work`, compiled for this instruction set. Only what is inlined into it gains: use [`vectorized`].
    #[inline(always)]
    pub fn run<R>(self, work: impl FnOnce() -> R) -> R {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => simd.vectorize(work),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => simd.vectorize(work),
            // NEON is part of every AArch64 target, so plain code already uses it.
            _ => plain(work),
        }
    }
}

/// Starts fetching a cache line that will soon be read. Any address will do.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

#[inline(never)]
fn plain<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Compiles an expression once for each instruction set, and runs the chosen one. Its loops are left to the compiler's
/// vectorizer, which never reorders or contracts arithmetic: so a vector's lanes and a loop's scalar tail agree.
macro_rules! vectorized {
    ($isa:expr, $work:expr) => {
        $isa.run(
            #[inline(always)]
            move || $work,
        )
    };
}

/// A closure that is sure to be inlined into its loop, as it must be to vectorize.
macro_rules! inlined {
    ($closure:expr) => {
        std::convert::identity(
            #[inline(always)]
            $closure,
        )
    };
}
pub(crate) use {inlined, vectorized};
