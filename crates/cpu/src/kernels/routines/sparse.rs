//! A sparse matrix times a dense one, with vectors along the dense rows. A task is a few rows of the result.

use super::{Body, Call, VECTOR};
use crate::isa::{prefetch, vectorized};
use crate::kernel::{Requirements, TASK};

/// How many entries ahead a dense row is fetched.
const LOOKAHEAD: usize = 12;

pub struct SparseMatmul {
    pub rows: usize,
    pub width: usize,
    pub entries: usize,
    pub taps: Option<usize>,
}

/// The operands. `offsets` is empty if each row has as many entries.
#[derive(Clone, Copy)]
struct Operands<'a> {
    dense: &'a [f32],
    indices: &'a [i32],
    factors: &'a [f32],
    offsets: &'a [i32],
}

impl SparseMatmul {
    fn task_rows(&self) -> usize {
        (4 * TASK / (self.width * self.entries.div_ceil(self.rows))).max(1)
    }

    /// Computes `N` columns from `column` on, of the result's rows from `first` on.
    #[inline(always)]
    fn multiply<const N: usize>(&self, operands: Operands<'_>, first: usize, column: usize, result: &mut [f32]) {
        let Operands { dense, indices, factors, offsets } = operands;
        let start = |row: usize| self.entries.min(offsets[row].max(0) as usize);
        let (step, lookahead) =
            self.taps.map_or((1, LOOKAHEAD), |taps| (self.rows, LOOKAHEAD.div_ceil(taps.max(1)) * VECTOR.div_ceil(N)));
        // A negative index lands far beyond the last row.
        let place = |index: i32| index as u32 as usize * self.width + column;
        for (row, result) in (first..).zip(result.chunks_exact_mut(self.width)) {
            let mut sums = [0.0; N];
            let (first, count) =
                self.taps.map_or_else(|| (start(row), start(row + 1).saturating_sub(start(row))), |taps| (row, taps));
            for entry in (0..count).map(|number| first + number * step) {
                if let Some(&ahead) = indices.get(entry + lookahead) {
                    (0..N.div_ceil(VECTOR))
                        .for_each(|line| prefetch(dense.as_ptr().wrapping_add(place(ahead) + line * VECTOR)));
                }
                let (at, factor) = (place(indices[entry]), factors[entry]);
                let Some(terms) = dense.get(at..at + N) else { continue };
                for lane in 0..N {
                    sums[lane] = terms[lane].mul_add(factor, sums[lane]);
                }
            }
            result[column..][..N].copy_from_slice(&sums);
        }
    }
}

impl Body for SparseMatmul {
    fn requirements(&self) -> Requirements {
        let cycles = (self.entries + self.rows) * (8 + self.width / 4);
        Requirements { tasks: self.rows.div_ceil(self.task_rows()), cycles, scratch: 0 }
    }

    unsafe fn run(&self, call: &Call<'_>, task: usize) {
        let first = task * self.task_rows();
        let end = self.rows.min(first + self.task_rows());
        // SAFETY: those are the primitive's types, and the tasks partition the rows.
        let (operands, result) = unsafe {
            let offsets = if self.taps.is_some() { &[] } else { call.input(3) };
            let operands = Operands { dense: call.input(0), indices: call.input(1), factors: call.input(2), offsets };
            (operands, call.result::<f32>(first * self.width..end * self.width))
        };
        let mut column = 0;
        macro_rules! in_pieces {
            ($($piece:literal)*) => {$(
                while self.width - column >= $piece {
                    let result = &mut *result;
                    vectorized!(call.isa, self.multiply::<$piece>(operands, first, column, result));
                    column += $piece;
                }
            )*};
        }
        in_pieces!(64 32 16 8 4 3 2 1);
    }
}
