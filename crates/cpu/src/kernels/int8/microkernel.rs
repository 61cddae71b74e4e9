//! The inner loops, for any [`Int8Isa`]: one for a few rows, which reads the right operand in place, and one for many,
//! which reads it from packed panels.
//!
//! # Safety
//! Every function needs the instruction set, and memory of the sizes that [`Block`] gives.

use tefra_plan::Int8Path;

use super::isa::{Int8Isa, LANES};
use crate::isa::prefetch;
use crate::transfer::RawMatrix;

/// The rows that share one pass over a panel.
pub const STRIP: usize = 4;
/// The columns of a panel.
pub const PANEL: usize = 2 * LANES;
/// Every depth here is a multiple of this, the most bytes in a vector.
pub const DEPTH_UNIT: usize = 32;

/// A rectangle of results, and the left operand's part in them.
#[derive(Clone, Copy)]
pub struct Block {
    /// Rows and columns.
    pub size: [usize; 2],
    /// The depth with its padding, in which the left operand is zero.
    pub depth: usize,
    /// The size of a quantization group; without scales, the whole depth.
    pub group: usize,
    /// Packed rows, one after another.
    pub left: *const u32,
    /// For each row and group, what the flipping of the right operand takes from a sum.
    pub corrections: *const i32,
    /// `[rows, groups]` and `[groups, columns]`.
    pub scales: Option<[RawMatrix; 2]>,
    /// `i32`, or with scales `f32`. Each row has room for whole vectors.
    pub results: RawMatrix,
}

/// An instruction set's properties and loops, with its type erased.
#[derive(Clone, Copy)]
pub struct Microkernels {
    pub name: &'static str,
    pub path: Int8Path,
    /// Whether this processor has it.
    pub present: bool,
    pub pack: usize,
    pub right_signed: bool,
    /// Takes the right operand as the bytes of each column, a stride apart; the second flips them.
    pub few_rows: [unsafe fn(&Block, *const u8, isize); 2],
    /// Takes it as panels, each `[depth / pack, PANEL]` words.
    pub many_rows: unsafe fn(&Block, *const u32),
}

impl Microkernels {
    pub fn new<E: Int8Isa>(name: &'static str, path: Int8Path, present: bool) -> Self {
        let few_rows = [few_rows::<E, false>, few_rows::<E, true>];
        Self { name, path, present, pack: E::PACK, right_signed: E::RIGHT_SIGNED, few_rows, many_rows: many_rows::<E> }
    }
}

impl Block {
    /// The right operand's scales from a column on. The last column stands in for those beyond it.
    #[inline(always)]
    unsafe fn column_scales(&self, group: usize, column: usize) -> [f32; LANES] {
        let Some([_, scales]) = self.scales else { return [0.0; LANES] };
        // SAFETY: see the module.
        unsafe {
            if scales.strides[1] == 1 && column + LANES <= self.size[1] {
                prefetch(scales.at::<f32>(group, column + 4 * LANES));
                return scales.at::<f32>(group, column).cast::<[f32; LANES]>().read();
            }
            std::array::from_fn(|lane| *scales.at(group, (column + lane).min(self.size[1] - 1)))
        }
    }

    /// Adds one group's sums, corrected and scaled, to a vector of results.
    #[inline(always)]
    unsafe fn take(&self, [row, column]: [usize; 2], group: usize, mut sums: [i32; LANES], scales: &[f32; LANES]) {
        // SAFETY: see the module.
        unsafe {
            let correction = *self.corrections.add(group * self.size[0] + row);
            sums.iter_mut().for_each(|sum| *sum = sum.wrapping_add(correction));
            let to = self.results.at::<i32>(row, column);
            let Some([rows, _]) = self.scales else { return to.cast::<[i32; LANES]>().write(sums) };
            let (to, scale) = (to.cast::<[f32; LANES]>(), *rows.at::<f32>(row, group));
            let mut totals = if group == 0 { [0.0; LANES] } else { to.read() };
            for lane in 0..LANES {
                totals[lane] += sums[lane] as f32 * (scale * scales[lane]);
            }
            to.write(totals);
        }
    }
}

unsafe fn few_rows<E: Int8Isa, const FLIP: bool>(block: &Block, right: *const u8, stride: isize) {
    let &Block { size: [rows, columns], depth, group, left, .. } = block;
    let (block, groups) = (*block, depth / group);
    // SAFETY: see the module.
    unsafe {
        E::run(
            #[inline(always)]
            move || {
                // Declared in here, so that it is a constant to the loops.
                let step = LANES * E::PACK;
                for (column, row) in (0..columns).step_by(LANES).flat_map(|at| (0..rows).map(move |row| (at, row))) {
                    let lines: [_; LANES] =
                        std::array::from_fn(|lane| right.offset((column + lane).min(columns - 1) as isize * stride));
                    // The processor's own prefetcher does not follow eight short lines at once.
                    let (ahead, left) =
                        (lines[0].wrapping_offset(LANES as isize * stride), left.add(row * depth / E::PACK));
                    for number in 0..groups {
                        let mut sums = [E::splat(0); LANES];
                        for at in (0..group / step).map(|turn| number * group + turn * step) {
                            (0..LANES * step / 64)
                                .for_each(|line| prefetch(ahead.wrapping_add(LANES * at + 64 * line)));
                            let words = E::load(left.add(at / E::PACK));
                            for lane in 0..LANES {
                                sums[lane] = E::multiply(sums[lane], words, E::load_bytes::<FLIP>(lines[lane].add(at)));
                            }
                        }
                        let totals = E::horizontal_sums(sums);
                        block.take([row, column], number, totals, &block.column_scales(number, column));
                    }
                }
            },
        );
    }
}

unsafe fn many_rows<E: Int8Isa>(block: &Block, panels: *const u32) {
    let &Block { size: [rows, columns], depth, group, left, .. } = block;
    let block = *block;
    let (words, per_group, groups) = (depth / E::PACK, group / E::PACK, depth / group);
    // SAFETY: see the module.
    unsafe {
        E::run(
            #[inline(always)]
            move || {
                for column in (0..columns).step_by(PANEL) {
                    let panel = panels.add(column * words);
                    for first in (0..rows).step_by(STRIP) {
                        let lines: [_; STRIP] =
                            std::array::from_fn(|row| left.add((first + row).min(rows - 1) * words));
                        for number in 0..groups {
                            let mut sums = [[E::splat(0); 2]; STRIP];
                            for word in number * per_group..(number + 1) * per_group {
                                let right =
                                    [E::load(panel.add(word * PANEL)), E::load(panel.add(word * PANEL + LANES))];
                                for (sums, line) in sums.iter_mut().zip(lines) {
                                    let left = E::splat(*line.add(word));
                                    *sums =
                                        [E::multiply(sums[0], left, right[0]), E::multiply(sums[1], left, right[1])];
                                }
                            }
                            for (half, column) in [column, column + LANES].into_iter().enumerate() {
                                let scales = block.column_scales(number, column);
                                for (row, sums) in sums.iter().enumerate().filter(|(row, _)| first + row < rows) {
                                    block.take([first + row, column], number, E::lanes(sums[half]), &scales);
                                }
                            }
                        }
                    }
                }
            },
        );
    }
}
