//! Scans. Each chunk is scanned from its start in order. Floats are added and multiplied in `f64`.

use tefra_graph::Reduction;
use tefra_plan::{Access, Step, Ty};

use crate::element::{Number, with_number, with_reduction};
use crate::expr::{BLOCK, CompiledExpr};
use crate::isa::{VECTOR, vectorized};
use crate::kernel::{Kernel, Requirements, Worker, epilogue};
use crate::tile::{Tile, TileGrid};
use crate::transfer::RawMatrix;
use crate::view::View;

pub struct Scan {
    op: Reduction,
    source: View,
    factors: Option<View>,
    carry: Option<View>,
    /// A tile is one chunk of as many rows as fit a block.
    tiling: TileGrid,
}

/// A scan of floats whose state is wider than they are.
fn in_f64(next: impl Fn(f64, f64, f64) -> f64) -> impl Fn(&mut f64, &mut [f32], &[f32]) {
    move |state, line, factors| {
        for (column, value) in line.iter_mut().enumerate() {
            *state = next(*state, (*value).into(), factors.get(column).copied().unwrap_or_default().into());
            *value = *state as f32;
        }
    }
}

/// A scan in the elements' own type. New extremes are rare, so a vector all of which the total `exceeds` is just filled.
#[inline(always)]
fn scan_without_widening<T: Copy>(
    total: &mut T,
    line: &mut [T],
    combine: impl Fn(T, T) -> T,
    exceeds: impl Fn(T, T) -> bool,
) {
    for vector in line.chunks_mut(VECTOR) {
        let before = *total;
        match <&mut [T; VECTOR]>::try_from(&mut *vector) {
            Ok(whole) if whole.iter().fold(true, |all, &x| all & exceeds(before, x)) => *whole = [before; VECTOR],
            _ => vector.iter_mut().for_each(|x| {
                *total = combine(*total, *x);
                *x = *total;
            }),
        }
    }
}

impl Scan {
    pub fn new(
        step: &Step,
        op: Reduction,
        source: &Access,
        others: [Option<&Access>; 2],
        chunk: usize,
    ) -> (Self, CompiledExpr) {
        let whole = [step.axes[0], step.axes[1]];
        let chunk = chunk.min(whole[1]);
        let tiling = TileGrid { whole, tile: [(BLOCK / chunk).clamp(1, whole[0]), chunk] };
        let [factors, carry] = others.map(|access| access.map(View::of));
        (Self { op, source: View::of(source), factors, carry, tiling }, epilogue(step, tiling.tile))
    }

    /// `advance` scans a piece of a row in place, given its factors, from a state that it carries on.
    unsafe fn scan<T: Number, State: Copy>(
        &self,
        worker: &mut Worker<'_>,
        tile: Tile,
        start: State,
        advance: impl Fn(&mut State, &mut [T], &[T]),
    ) {
        let [values, factors, carries] = [0, 1, 2].map(|block| worker.scratch.cast::<T>().wrapping_add(block * BLOCK));
        let chunk_index = tile.start[1] / self.tiling.tile[1];
        let carry = self.carry.as_ref().filter(|_| chunk_index > 0);
        // A chunk takes several blocks only if the tile has one row.
        let mut state = start;
        // SAFETY: the tiles partition the step, and the scratch memory holds a block of each of the three.
        unsafe {
            if let Some(carry) = carry {
                carry.bind(worker.context).read(tile.with(1, chunk_index - 1, 1), RawMatrix::rows(carries, 1));
            }
            for block in tile.pieces(1, BLOCK) {
                let dense = RawMatrix::rows(values, block.size[1]);
                self.source.bind(worker.context).read(block, dense);
                if let Some(view) = &self.factors {
                    view.bind(worker.context).read(block, RawMatrix::rows(factors, block.size[1]));
                }
                let lines = std::slice::from_raw_parts_mut(values, block.count()).chunks_exact_mut(block.size[1]);
                for (row, line) in lines.enumerate() {
                    if block.start[1] == tile.start[1] {
                        state = start;
                    }
                    let factors = self
                        .factors
                        .as_ref()
                        .map(|_| std::slice::from_raw_parts(factors.add(row * line.len()), line.len()));
                    advance(&mut state, line, factors.unwrap_or_default());
                    if carry.is_some() {
                        let before = *carries.add(row);
                        with_reduction!(self.op, T, combine => line.iter_mut().for_each(|x| *x = combine(*x, before)));
                    }
                }
                worker.expr.run(block, Some(dense));
            }
        }
    }
}

impl Kernel for Scan {
    fn requirements(&self) -> Requirements {
        let [rows, length] = self.tiling.whole;
        Requirements { tasks: self.tiling.count(), cycles: 3 * rows * length, scratch: 3 * BLOCK * size_of::<i64>() }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        while let Some(task) = worker.tasks.next() {
            let (worker, tile) = (&mut worker, self.tiling.get(task));
            // SAFETY: the caller guarantees the worker, and the type is that of the source's register.
            unsafe {
                match (Ty::from(self.source.dtype), self.op) {
                    _ if self.factors.is_some() => self.scan(worker, tile, 0.0, in_f64(|y, b, a| a * y + b)),
                    (Ty::F32, Reduction::Sum) => self.scan(worker, tile, 0.0, in_f64(|sum, x, _| sum + x)),
                    (Ty::F32, Reduction::Prod) => self.scan(worker, tile, 1.0, in_f64(|product, x, _| product * x)),
                    (ty, op) => with_number!(ty, T => with_reduction!(op, T, combine => {
                        let (isa, start) = (worker.context.isa, T::decode(op.identity(self.source.dtype)));
                        self.scan(worker, tile, start, |total: &mut T, line, _| {
                            vectorized!(isa, match op {
                                Reduction::Max => scan_without_widening(total, line, combine, |total, x| total > x),
                                Reduction::Min => scan_without_widening(total, line, combine, |total, x| total < x),
                                _ => scan_without_widening(total, line, combine, |_, _| false),
                            })
                        })
                    })),
                }
            }
        }
    }
}
