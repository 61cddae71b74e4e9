//! The instructions that multiply bytes. Each set works on eight 32-bit sums, and each sum accumulates one word of
//! either operand at a time.
//!
//! No set takes every pair of signednesses. So the left operand is used as it is, and where the right one has the wrong
//! signedness its top bit is flipped, which shifts it by 128; the kernel corrects for that.

/// The sums in a vector.
pub const LANES: usize = 8;

/// One set of instructions.
///
/// # Safety
/// Every method needs a processor that has them, and each address must have a whole vector's elements behind it.
pub trait Int8Isa {
    /// The elements in a word: four bytes, or two that are widened to 16 bits.
    const PACK: usize;
    /// Whether it takes the right operand's bytes as signed.
    const RIGHT_SIGNED: bool;
    /// [`LANES`] words.
    type Vector: Copy;

    /// Runs `work`, compiled for these instructions. Only what is inlined into it gains.
    unsafe fn run(work: impl FnOnce());
    unsafe fn splat(word: u32) -> Self::Vector;
    /// The right operand's words, from its bytes.
    unsafe fn load_bytes<const FLIP: bool>(bytes: *const u8) -> Self::Vector;
    /// Adds the dot product of each pair of words to its sum, which wraps.
    unsafe fn multiply(sums: Self::Vector, left: Self::Vector, right: Self::Vector) -> Self::Vector;
    /// The total of each vector's sums.
    unsafe fn horizontal_sums(sums: [Self::Vector; LANES]) -> [i32; LANES];

    #[inline(always)]
    unsafe fn load(words: *const u32) -> Self::Vector {
        // SAFETY: the caller guarantees the address.
        unsafe { words.cast::<Self::Vector>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn lanes(sums: Self::Vector) -> [i32; LANES] {
        // SAFETY: a vector is that many words, and all bits are valid in both.
        unsafe { std::mem::transmute_copy(&sums) }
    }
}

/// Plain arithmetic. It pairs unsigned bytes with signed ones as VNNI does, so that every processor runs the packing
/// and the corrections that VNNI depends on.
pub struct Plain<const LEFT_SIGNED: bool>;

impl<const LEFT_SIGNED: bool> Int8Isa for Plain<LEFT_SIGNED> {
    const PACK: usize = 4;
    const RIGHT_SIGNED: bool = !LEFT_SIGNED;
    type Vector = [u32; LANES];

    #[inline(always)]
    unsafe fn run(work: impl FnOnce()) {
        work();
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self::Vector {
        [word; LANES]
    }

    #[inline(always)]
    unsafe fn load_bytes<const FLIP: bool>(bytes: *const u8) -> Self::Vector {
        // SAFETY: the caller guarantees the address.
        unsafe { Self::load(bytes.cast()) }.map(|word| if FLIP { word ^ 0x8080_8080 } else { word })
    }

    #[inline(always)]
    unsafe fn multiply(mut sums: Self::Vector, left: Self::Vector, right: Self::Vector) -> Self::Vector {
        let (signed, unsigned) = if LEFT_SIGNED { (left, right) } else { (right, left) };
        for shift in [0, 8, 16, 24] {
            for lane in 0..LANES {
                let product = i32::from((signed[lane] >> shift) as i8) * i32::from((unsigned[lane] >> shift) as u8);
                sums[lane] = sums[lane].wrapping_add_signed(product);
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn horizontal_sums(sums: [Self::Vector; LANES]) -> [i32; LANES] {
        sums.map(|sums| sums.into_iter().fold(0, i32::wrapping_add_unsigned))
    }
}
