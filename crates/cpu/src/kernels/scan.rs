//! Running sums. Each chunk is summed from its start in order, floats in `f64`.

use tefra_plan::{Access, Step, Ty};

use crate::element::{Number, with_number};
use crate::expr::{BLOCK, CompiledExpr};
use crate::kernel::{Kernel, Requirements, Worker, epilogue};
use crate::tile::{Tile, TileGrid};
use crate::transfer::RawMatrix;
use crate::view::View;

pub struct Scan {
    source: View,
    carry: Option<View>,
    /// A tile is one chunk of as many rows as fit a block.
    tiling: TileGrid,
}

trait Summand: Number {
    type Sum: Copy + Default;

    /// Adds itself to the sum, and returns the new one.
    fn accumulate(self, sum: &mut Self::Sum) -> Self;
}

impl Summand for f32 {
    type Sum = f64;

    fn accumulate(self, sum: &mut f64) -> f32 {
        *sum += f64::from(self);
        *sum as f32
    }
}

impl Summand for i64 {
    type Sum = i64;

    fn accumulate(self, sum: &mut i64) -> i64 {
        *sum = sum.wrapping_add(self);
        *sum
    }
}

impl Summand for i32 {
    type Sum = i64;

    fn accumulate(self, sum: &mut i64) -> i32 {
        i64::from(self).accumulate(sum) as i32
    }
}

impl Scan {
    pub fn new(step: &Step, source: &Access, chunk: usize, carry: Option<&Access>) -> (Self, CompiledExpr) {
        let whole = [step.axes[0], step.axes[1]];
        let chunk = chunk.min(whole[1]);
        let tiling = TileGrid { whole, tile: [(BLOCK / chunk).clamp(1, whole[0]), chunk] };
        (Self { source: View::of(source), carry: carry.map(View::of), tiling }, epilogue(step, tiling.tile))
    }

    unsafe fn scan<T: Summand>(&self, worker: &mut Worker<'_>, tile: Tile) {
        let (values, carries) = (worker.scratch.cast::<T>(), worker.scratch.cast::<T>().wrapping_add(BLOCK));
        let chunk_index = tile.start[1] / self.tiling.tile[1];
        let carry = self.carry.as_ref().filter(|_| chunk_index > 0);
        // A chunk takes several blocks only if the tile has one row.
        let mut sum = T::Sum::default();
        // SAFETY: the tiles partition the step, and the scratch memory holds a block of values and one of carries.
        unsafe {
            if let Some(carry) = carry {
                carry.bind(worker.context).read(tile.with(1, chunk_index - 1, 1), RawMatrix::rows(carries, 1));
            }
            for block in tile.pieces(1, BLOCK) {
                let dense = RawMatrix::rows(values, block.size[1]);
                self.source.bind(worker.context).read(block, dense);
                let lines = std::slice::from_raw_parts_mut(values, block.count()).chunks_exact_mut(block.size[1]);
                for (row, line) in lines.enumerate() {
                    if block.start[1] == tile.start[1] {
                        sum = T::Sum::default();
                    }
                    line.iter_mut().for_each(|value| *value = value.accumulate(&mut sum));
                    if carry.is_some() {
                        let before = *carries.add(row);
                        line.iter_mut().for_each(|value| *value = value.add(before));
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
        Requirements { tasks: self.tiling.count(), cycles: 3 * rows * length, scratch: 2 * BLOCK * size_of::<i64>() }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        while let Some(task) = worker.tasks.next() {
            // SAFETY: the caller guarantees the worker, and the type is that of the source's register.
            unsafe {
                with_number!(Ty::from(self.source.dtype), T => self.scan::<T>(&mut worker, self.tiling.get(task)))
            }
        }
    }
}
