//! The operations that make, check and follow indices.

use half::{bf16, f16};
use tefra_graph::{DType, Slot};
use tefra_plan::{Offset, Ty};

use super::loops::Operand;
use crate::context::LaunchContext;
use crate::element::{Element, Flag, with_type};
use crate::isa::vectorized;
use crate::tile::Tile;
use crate::transfer::{RawMatrix, Transfer};
use crate::view::{MatrixStrides, View};

/// A shorter row is gathered faster element by element.
const MIN_COPIED: usize = 16;

/// # Safety
/// `out` must have room for the tile in `i32`, with neighbouring columns.
pub unsafe fn positions(
    context: &LaunchContext<'_>,
    offset: &Offset,
    grid: &MatrixStrides,
    tile: Tile,
    out: RawMatrix,
) {
    let offset = context.resolve(offset);
    grid.patches(tile, &mut |patch| {
        let out = patch.within(out, size_of::<i32>());
        vectorized!(context.isa, {
            for row in 0..patch.size[0] {
                let first = (offset + patch.element_offset + row as isize * patch.strides[0]) as i32;
                // SAFETY: the patch is within the tile.
                let line = unsafe { std::slice::from_raw_parts_mut(out.at::<i32>(row, 0), patch.size[1]) };
                for (column, position) in line.iter_mut().enumerate() {
                    *position = first.wrapping_add((column as i32).wrapping_mul(patch.strides[1] as i32));
                }
            }
        })
    });
}

/// # Safety
/// `indices` must hold the tile, and `out` must have room for it elsewhere.
pub unsafe fn check(context: &LaunchContext<'_>, tile: Tile, indices: Operand, size: usize, tag: Slot, out: *mut i32) {
    // SAFETY: the caller guarantees the room.
    let out = unsafe { std::slice::from_raw_parts_mut(out, tile.count()) };
    let bad = with_type!(Ty, indices.ty, [I32: i32, I64: i64], T => {
        // SAFETY: the caller guarantees the indices.
        let indices = unsafe { std::slice::from_raw_parts(indices.start.cast::<T>(), tile.count()) };
        vectorized!(context.isa, keep_valid(indices, size, out))
    });
    if let Some((at, index)) = bad {
        context.raise([tile.start[0] + at / tile.size[1], tile.start[1] + at % tile.size[1]], tag, index, size);
    }
}

/// Returns the first index that is not valid, with its place.
#[inline(always)]
fn keep_valid<T: Copy + Into<i64>>(indices: &[T], size: usize, out: &mut [i32]) -> Option<(usize, i64)> {
    let mut all = 0;
    for (out, &index) in out.iter_mut().zip(indices) {
        *out = if (index.into() as u64) < size as u64 { index.into() as i32 } else { -1 };
        all |= *out;
    }
    let at = if all < 0 { out.iter().position(|&index| index < 0)? } else { return None };
    Some((at, indices[at].into()))
}

/// # Safety
/// `indices` must hold the tile in `i32`, and `out` must have room for it in the type of the view's register.
pub unsafe fn gather(
    context: &LaunchContext<'_>,
    from: &View,
    stride: isize,
    tile: Tile,
    indices: RawMatrix,
    out: *mut u8,
) {
    let (buffer, offset) = (context.buffer(from.buffer), context.resolve(&from.offset));
    let out = RawMatrix::rows(out, tile.size[1]);
    with_type!(DType, from.dtype, [
        F32: f32, F16: f16, BF16: bf16, Bool: Flag,
        I64: i64, U64: i64, I32: i32, U32: u32, I16: i16, U16: u16, I8: i8, U8: u8
    ], T => from.grid.patches(tile, &mut |patch| {
        type Wide = <T as Element>::Wide;
        let (indices, out) = (patch.within(indices, size_of::<i32>()), patch.within(out, size_of::<Wide>()));
        let (elements, available) = (buffer.start.cast::<T>(), buffer.bytes / size_of::<T>());
        for row in 0..patch.size[0] {
            let first = offset + patch.element_offset + row as isize * patch.strides[0];
            let out = out.at::<Wide>(row, 0);
            // SAFETY: the patch is within the tile.
            let index = |column| unsafe { *indices.at::<i32>(row, column) };
            // Whole rows are selected.
            if (indices.strides[1], patch.strides[1]) == (0, 1) && patch.size[1] >= MIN_COPIED && index(0) >= 0 {
                let (at, count) = ((first + index(0) as isize * stride) as usize, patch.size[1]);
                assert!(at < available && count <= available - at, "a gather leaves its buffer; this is a bug in Tefra");
                // SAFETY: the elements have just been checked to be within their binding.
                unsafe {
                    let (source, to) = (RawMatrix::rows(elements.add(at), 0), RawMatrix::rows(out, 0));
                    Transfer { from: source, to, size: [1, count] }.widen(context.isa, from.dtype);
                }
                continue;
            }
            // Each element has an index of its own, into one row.
            if (indices.strides[1], patch.strides[1]) == (1, 0) && stride > 0 {
                // SAFETY: the patch is within the tile, and the row within the binding.
                unsafe {
                    let start = available.min(first as usize);
                    let row_elements = std::slice::from_raw_parts(elements.add(start), available - start);
                    let indices = std::slice::from_raw_parts(indices.at::<i32>(row, 0), patch.size[1]);
                    let out = std::slice::from_raw_parts_mut(out, patch.size[1]);
                    vectorized!(context.isa, look_up(row_elements, stride as usize, indices, out));
                }
                continue;
            }
            for column in 0..patch.size[1] {
                // SAFETY: the patch is within the tile, and the element is checked to be within its binding.
                unsafe {
                    let index = index(column);
                    *out.add(column) = if index < 0 {
                        Wide::default()
                    } else {
                        let at = (first + column as isize * patch.strides[1] + index as isize * stride) as usize;
                        assert!(at < available, "a gather leaves its buffer; this is a bug in Tefra");
                        elements.add(at).read().widen()
                    };
                }
            }
        }
    }))
}

/// The bounds are checked first, which leaves a loop that vectorizes.
#[inline(always)]
fn look_up<T: Element>(elements: &[T], stride: usize, indices: &[i32], out: &mut [T::Wide]) {
    let Ok(largest) = usize::try_from(indices.iter().copied().fold(-1, i32::max)) else {
        return out.fill(T::Wide::default());
    };
    assert!(largest * stride < elements.len(), "a gather leaves its buffer; this is a bug in Tefra");
    for (out, &index) in out.iter_mut().zip(indices) {
        // SAFETY: no index is above the largest.
        let element = unsafe { *elements.get_unchecked(index.max(0) as usize * stride) };
        *out = if index < 0 { T::Wide::default() } else { element.widen() };
    }
}
