//! Right-looking LU factorization, with vectors along the rows. A task is one panel.

use super::{Body, Call, VECTOR};
use crate::isa::vectorized;
use crate::kernel::Requirements;

pub struct Lu {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub pivots: bool,
}

/// `row -= multiplier * pivot_row`, both in whole vectors.
#[inline(always)]
fn eliminate(row: &mut [f32], pivot_row: &[f32], multiplier: f32) {
    for (row, &above) in row.as_chunks_mut::<VECTOR>().0.iter_mut().zip(pivot_row.as_chunks::<VECTOR>().0) {
        let mut rest = *row;
        for lane in 0..VECTOR {
            rest[lane] = above[lane].mul_add(-multiplier, rest[lane]);
        }
        *row = rest;
    }
}

impl Lu {
    fn pitch(&self) -> usize {
        self.columns.next_multiple_of(VECTOR)
    }

    /// Factors a panel whose rows are padded to whole vectors, and notes the swaps in the last two columns of `result`.
    #[inline(always)]
    fn factor(&self, panel: &mut [f32], pivot_row: &mut [f32], result: &mut [f32]) {
        let (&Self { rows, columns, .. }, pitch) = (self, self.pitch());
        for step in 0..columns {
            let mut chosen = (0, step);
            for row in step..if self.pivots { rows } else { 0 } {
                let magnitude = panel[row * pitch + step].abs().to_bits();
                chosen = if magnitude > chosen.0 { (magnitude, row) } else { chosen };
            }
            if chosen.1 != step {
                let (above, below) = panel.split_at_mut(chosen.1 * pitch);
                above[step * pitch..][..pitch].swap_with_slice(&mut below[..pitch]);
                let origin = |row: usize| row * (columns + 2) + columns;
                result.swap(origin(step), origin(chosen.1));
                result[origin(step) + 1] = -1.0;
            }
            let (done, below) = panel.split_at_mut((step + 1) * pitch);
            let (pivot, first) = (done[step * pitch + step], step / VECTOR * VECTOR);
            if pivot == 0.0 {
                continue;
            }
            // Zeros up to the pivot leave the earlier multipliers as they are.
            for (column, (masked, &entry)) in pivot_row.iter_mut().zip(&done[step * pitch..]).enumerate() {
                *masked = if column > step { entry } else { 0.0 };
            }
            for row in below.chunks_exact_mut(pitch) {
                let multiplier = row[step] / pivot;
                eliminate(&mut row[first..], &pivot_row[first..], multiplier);
                row[step] = multiplier;
            }
        }
    }
}

impl Body for Lu {
    fn requirements(&self) -> Requirements {
        let cycles = self.batch * self.rows * self.columns * (4 + self.pitch() / VECTOR);
        Requirements { tasks: self.batch, cycles, scratch: (self.rows + 1) * self.pitch() * size_of::<f32>() }
    }

    unsafe fn run(&self, call: &Call<'_>, task: usize) {
        let (&Self { rows, columns, .. }, pitch) = (self, self.pitch());
        let count = rows * (columns + 2);
        // SAFETY: all are floats, the task has its own panel of the result, and the scratch holds one more row than that.
        let (matrices, result, scratch) = unsafe {
            let result = call.result::<f32>(task * count..(task + 1) * count);
            (call.input::<f32>(0), result, call.scratch::<f32>(0, (rows + 1) * pitch))
        };
        let (pivot_row, panel) = scratch.split_at_mut(pitch);
        panel.fill(0.0);
        for row in 0..rows {
            panel[row * pitch..][..columns].copy_from_slice(&matrices[(task * rows + row) * columns..][..columns]);
            result[row * (columns + 2) + columns..][..2].copy_from_slice(&[row as f32, 1.0]);
        }
        vectorized!(call.isa, {
            self.factor(panel, pivot_row, result);
            for (to, from) in result.chunks_exact_mut(columns + 2).zip(panel.chunks_exact(pitch)) {
                to[..columns].copy_from_slice(&from[..columns]);
            }
        })
    }
}
