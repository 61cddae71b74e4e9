//! Forward and back substitution, with vectors along the right-hand sides. A task is one strip of their columns.

use super::{Body, Call, VECTOR};
use crate::isa::vectorized;
use crate::kernel::Requirements;

/// The columns of a strip: enough vectors that their multiply-adds do not wait for each other.
const STRIP: usize = 4 * VECTOR;

pub struct Substitution {
    pub batch: usize,
    pub size: usize,
    pub columns: usize,
    pub upper: bool,
    pub unit: bool,
}

impl Substitution {
    /// Turns the right-hand sides into the solutions.
    #[inline(always)]
    fn solve<const N: usize>(&self, matrix: &[f32], strip: &mut [[f32; N]]) {
        let row_at = |step: usize| if self.upper { self.size - 1 - step } else { step };
        for step in 0..self.size {
            let row = row_at(step);
            let (coefficients, mut rest) = (&matrix[row * self.size..][..self.size], strip[row]);
            for earlier in 0..step {
                let (coefficient, solved) = (-coefficients[row_at(earlier)], strip[row_at(earlier)]);
                for lane in 0..N {
                    rest[lane] = solved[lane].mul_add(coefficient, rest[lane]);
                }
            }
            let diagonal = if self.unit { 1.0 } else { coefficients[row] };
            for lane in 0..N {
                strip[row][lane] = rest[lane] / diagonal;
            }
        }
    }

    unsafe fn run_strip<const N: usize>(&self, call: &Call<'_>, matrix: usize, first: usize, width: usize) {
        let &Self { size, columns, .. } = self;
        let line =
            |row: usize| (matrix * size + row) * columns + first..(matrix * size + row) * columns + first + width;
        // SAFETY: all are floats, the scratch memory holds a strip, and the task has its own strip of the result.
        unsafe {
            let (matrices, sides, strip) = (call.input::<f32>(0), call.input(1), call.scratch::<[f32; N]>(0, size));
            for (row, staged) in strip.iter_mut().enumerate() {
                *staged = [0.0; N];
                staged[..width].copy_from_slice(&sides[line(row)]);
            }
            let staged = &mut *strip;
            vectorized!(call.isa, self.solve(&matrices[matrix * size * size..], staged));
            for (row, solved) in strip.iter().enumerate() {
                call.result(line(row)).copy_from_slice(&solved[..width]);
            }
        }
    }
}

impl Body for Substitution {
    fn requirements(&self) -> Requirements {
        let tasks = self.batch * self.columns.div_ceil(STRIP);
        let cycles = tasks * self.size * (2 * self.size + 20);
        Requirements { tasks, cycles, scratch: self.size * STRIP * size_of::<f32>() }
    }

    unsafe fn run(&self, call: &Call<'_>, task: usize) {
        let strips = self.columns.div_ceil(STRIP);
        let (matrix, first) = (task / strips, task % strips * STRIP);
        // SAFETY: the caller guarantees the call, and the strips partition the result.
        unsafe {
            match STRIP.min(self.columns - first) {
                width @ ..=VECTOR => self.run_strip::<VECTOR>(call, matrix, first, width),
                width => self.run_strip::<STRIP>(call, matrix, first, width),
            }
        }
    }
}
