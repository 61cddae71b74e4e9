//! Moves rectangles of elements between layouts, and between memory's types and those of registers.

use half::{bf16, f16};
use tefra_graph::DType;
use tefra_plan::Ty;

use crate::element::{Element, with_type};
use crate::isa::{Isa, vectorized};
use crate::tile::Tile;

/// A matrix in memory, of a type that the context gives. Strides count elements.
#[derive(Clone, Copy, Debug)]
pub struct RawMatrix {
    pub start: *mut u8,
    pub strides: [isize; 2],
}

impl RawMatrix {
    /// Contiguous rows, `pitch` apart.
    pub fn rows<T>(start: *mut T, pitch: usize) -> Self {
        Self { start: start.cast(), strides: [pitch as isize, 1] }
    }

    pub fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], ..self }
    }

    #[inline(always)]
    pub fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.start.cast::<T>().wrapping_offset(row as isize * self.strides[0] + column as isize * self.strides[1])
    }

    /// The part from an element on, where elements have `bytes` each.
    #[inline]
    pub fn beginning_at(self, [row, column]: [usize; 2], bytes: usize) -> Self {
        let elements = row as isize * self.strides[0] + column as isize * self.strides[1];
        Self { start: self.start.wrapping_offset(elements * bytes as isize), ..self }
    }

    /// Whether a rectangle of this size is contiguous, in row-major order.
    pub fn is_dense(self, [rows, columns]: [usize; 2]) -> bool {
        (columns == 1 || self.strides[1] == 1) && (rows == 1 || self.strides[0] == columns as isize)
    }
}

/// Bytes per element of a register.
pub fn width(ty: Ty) -> usize {
    match ty {
        Ty::Bool => 1,
        Ty::I32 | Ty::F32 => 4,
        Ty::I64 => 8,
    }
}

/// Whether a dtype is the same in memory as in a register.
pub fn is_native(dtype: DType) -> bool {
    dtype.size() == width(dtype.into())
}

/// Covers each row of a rectangle with the widest pieces that fit, the last overlapping the one before, so that short
/// rows take a few vector moves and no call.
macro_rules! in_pieces {
    ($size:expr, |$row:ident, $at:ident, $PIECE:ident| $work:expr) => {
        in_pieces!($size, $row, $at, $PIECE, $work, [16, 8, 4, 2, 1])
    };
    ($size:expr, $row:ident, $at:ident, $PIECE:ident, $work:expr, [$($piece:literal),*]) => {{
        let [rows, length] = $size;
        $(if length >= $piece {
            const $PIECE: usize = $piece;
            for $row in 0..rows {
                let mut $at = 0;
                if $PIECE == 16 {
                    while $at < length - $PIECE {
                        $work;
                        $at += $PIECE;
                    }
                } else {
                    $work;
                }
                $at = length - $PIECE;
                $work;
            }
        } else)* {}
    }};
}

/// A rectangle to move. The two sides are apart, or are the very same elements.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub from: RawMatrix,
    pub to: RawMatrix,
    pub size: [usize; 2],
}

impl Transfer {
    fn transposed(self) -> Self {
        Self { from: self.from.transposed(), to: self.to.transposed(), size: [self.size[1], self.size[0]] }
    }

    /// The same move, with the inner loop as long as it can be and contiguous in the destination.
    #[inline]
    fn straightened(self) -> Self {
        let Self { from, to, size: [rows, columns] } = self;
        if from.is_dense(self.size) && to.is_dense(self.size) {
            Self { from: RawMatrix::rows(from.start, 0), to: RawMatrix::rows(to.start, 0), size: [1, rows * columns] }
        } else if columns == 1 || (to.strides[1] != 1 && to.strides[0] == 1 && rows > 1) {
            self.transposed()
        } else {
            self
        }
    }

    /// Copies between registers of one type.
    ///
    /// # Safety
    /// Both sides must be valid for every element of the rectangle, in their types; as for all the moves here.
    pub unsafe fn copy(self, isa: Isa, ty: Ty) {
        let this = self.straightened();
        // SAFETY: the caller guarantees the same elements.
        unsafe {
            match ty {
                Ty::Bool => this.convert(isa, |x: u8| x),
                Ty::I64 => this.convert(isa, |x: u64| x),
                Ty::I32 | Ty::F32 => this.copy_words(isa),
            }
        }
    }

    /// Loads memory of a dtype into registers.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    pub unsafe fn widen(self, isa: Isa, dtype: DType) {
        // SAFETY: the caller guarantees the same elements.
        unsafe {
            if is_native(dtype) {
                return self.copy(isa, dtype.into());
            }
            let this = self.straightened();
            if this.from.strides[0] == 1 && this.from.strides[1].abs() > 1 && this.size[0] >= 8 && dtype.size() < 4 {
                return this.widen_transposed(isa, dtype);
            }
            with_type!(DType, dtype, [F16: f16, BF16: bf16, I8: i8, U8: u8, I16: i16, U16: u16, U32: u32], T => {
                this.convert(isa, T::widen)
            })
        }
    }

    /// Widens blocks along the source's contiguous axis and then transposes: each vectorizes only on its own.
    #[inline(never)]
    unsafe fn widen_transposed(self, isa: Isa, dtype: DType) {
        const BLOCK: [usize; 2] = [256, 16];
        let mut staging = [const { std::mem::MaybeUninit::<u32>::uninit() }; BLOCK[0] * BLOCK[1]];
        let whole = Tile { start: [0; 2], size: self.size };
        for Tile { start, size } in whole.pieces(1, BLOCK[1]).flat_map(|strip| strip.pieces(0, BLOCK[0])) {
            let staged = RawMatrix::rows(staging.as_mut_ptr(), size[0]).transposed();
            // SAFETY: the block is within the rectangle, and fits the staging area, where it is written before read.
            unsafe {
                Self { from: self.from.beginning_at(start, dtype.size()), to: staged, size }.widen(isa, dtype);
                Self { from: staged, to: self.to.beginning_at(start, size_of::<u32>()), size }.copy(isa, dtype.into());
            }
        }
    }

    /// Stores registers into memory of a dtype.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    pub unsafe fn narrow(self, isa: Isa, dtype: DType) {
        // SAFETY: the caller guarantees the same elements.
        unsafe {
            if is_native(dtype) {
                return self.copy(isa, dtype.into());
            }
            with_type!(DType, dtype, [F16: f16, BF16: bf16, I8: i8, U8: u8, I16: i16, U16: u16, U32: u32], T => {
                self.straightened().convert(isa, T::narrow)
            })
        }
    }

    unsafe fn convert<S: Copy, D: Copy>(&self, isa: Isa, convert: impl Fn(S) -> D) {
        let &Self { from, to, size: [rows, columns] } = self;
        // SAFETY: each loop stays within the rectangle, which the caller guarantees.
        unsafe {
            match (from.strides[1], to.strides[1]) {
                (1, 1) => vectorized!(isa, {
                    for row in 0..rows {
                        let (from, to) = (from.at::<S>(row, 0), to.at::<D>(row, 0));
                        for column in 0..columns {
                            *to.add(column) = convert(*from.add(column));
                        }
                    }
                }),
                (0, 1) => {
                    for row in 0..rows {
                        let value = convert(*from.at::<S>(row, 0));
                        std::slice::from_raw_parts_mut(to.at::<D>(row, 0), columns).fill(value);
                    }
                }
                _ => self.convert_singly(convert),
            }
        }
    }

    unsafe fn convert_singly<S: Copy, D>(&self, convert: impl Fn(S) -> D) {
        let is_narrow = self.size[1] < self.size[0].min(8);
        let Self { from, to, size: [rows, columns] } = if is_narrow { self.transposed() } else { *self };
        for row in 0..rows {
            for column in 0..columns {
                // SAFETY: the element is within the rectangle, which the caller guarantees.
                unsafe { *to.at::<D>(row, column) = convert(*from.at::<S>(row, column)) };
            }
        }
    }

    unsafe fn copy_words(&self, isa: Isa) {
        let &Self { from, to, size } = self;
        // SAFETY: each loop stays within the rectangle, which the caller guarantees.
        unsafe {
            match (from.strides, to.strides[1]) {
                ([_, 1], 1) => vectorized!(isa, self.copy_rows()),
                ([_, 0], 1) => vectorized!(isa, {
                    in_pieces!(size, |row, at, PIECE| {
                        *to.at::<f32>(row, 0).add(at).cast() = [*from.at::<f32>(row, 0); PIECE]
                    })
                }),
                #[cfg(target_arch = "x86_64")]
                ([1, _], 1) if !matches!(isa, Isa::Scalar) && size[0] >= 4 && size[1] >= 8 => self.transpose_avx(),
                ([_, 2], 1) if size[1] >= 16 => vectorized!(isa, self.deinterleave::<2>()),
                ([_, 3], 1) if size[1] >= 16 => vectorized!(isa, self.deinterleave::<3>()),
                _ => self.convert_singly(|word: u32| word),
            }
        }
    }

    /// With the stride a constant, the loop becomes vector loads and shuffles.
    #[inline(always)]
    unsafe fn deinterleave<const STRIDE: usize>(&self) {
        for row in 0..self.size[0] {
            let (from, to) = (self.from.at::<u32>(row, 0), self.to.at::<u32>(row, 0));
            // SAFETY: the elements are within the rectangle, which the caller guarantees.
            (0..self.size[1]).for_each(|column| unsafe { *to.add(column) = *from.add(column * STRIDE) });
        }
    }

    /// Transposes in blocks of 4 by 8. At a ragged edge, the last block overlaps the one before.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn transpose_avx(&self) {
        use std::arch::x86_64::*;

        let &Self { from, to, size: [rows, columns] } = self;
        for column in (0..columns).step_by(8).map(|column| column.min(columns - 8)) {
            for row in (0..rows).step_by(4).map(|row| row.min(rows - 4)) {
                // SAFETY: the block is within the rectangle, which the caller guarantees.
                unsafe {
                    let load = |line| _mm256_loadu2_m128(from.at(row, column + line + 4), from.at(row, column + line));
                    let (a, b, c, d) = (load(0), load(1), load(2), load(3));
                    let low = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
                    let high = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
                    _mm256_storeu_ps(to.at(row, column), _mm256_shuffle_ps::<0x44>(low.0, low.1));
                    _mm256_storeu_ps(to.at(row + 1, column), _mm256_shuffle_ps::<0xee>(low.0, low.1));
                    _mm256_storeu_ps(to.at(row + 2, column), _mm256_shuffle_ps::<0x44>(high.0, high.1));
                    _mm256_storeu_ps(to.at(row + 3, column), _mm256_shuffle_ps::<0xee>(high.0, high.1));
                }
            }
        }
    }

    /// Copies 32-bit words whose rows are contiguous on both sides.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    #[inline(always)]
    pub unsafe fn copy_rows(self) {
        let Self { from, to, size } = self;
        // SAFETY: every piece is within its row.
        unsafe {
            in_pieces!(size, |row, at, PIECE| {
                *to.at::<f32>(row, 0).add(at).cast::<[f32; PIECE]>() = *from.at::<f32>(row, 0).add(at).cast()
            })
        }
    }
}

/// Writes zeros over rows of neighbouring floats.
///
/// # Safety
/// The rectangle must be valid.
#[inline(always)]
pub unsafe fn clear_rows(to: RawMatrix, size: [usize; 2]) {
    // SAFETY: every piece is within its row.
    unsafe { in_pieces!(size, |row, at, PIECE| *to.at::<f32>(row, 0).add(at).cast() = [0.0f32; PIECE]) }
}
