//! Running sums. Each chunk is summed from its start in order, floats in `f64`.

use tefra_plan::{Access, Step, Ty};

use crate::element::Number;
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

fn accumulate_float(sum: &mut f64, value: f32) -> f32 {
    *sum += f64::from(value);
    *sum as f32
}

fn accumulate_integer<T: Number>(sum: &mut T, value: T) -> T {
    *sum = sum.add(value);
    *sum
}

impl Scan {
    pub fn new(step: &Step, source: &Access, chunk: usize, carry: Option<&Access>) -> (Self, CompiledExpr) {
        let whole = [step.axes[0], step.axes[1]];
        let chunk = chunk.min(whole[1]);
        let tiling = TileGrid { whole, tile: [(BLOCK / chunk).clamp(1, whole[0]), chunk] };
        (Self { source: View::of(source), carry: carry.map(View::of), tiling }, epilogue(step, tiling.tile))
    }

    /// `accumulate` adds an element to the running sum, and returns the result there.
    unsafe fn scan<T: Number, Sum: Default>(
        &self,
        worker: &mut Worker<'_>,
        tile: Tile,
        accumulate: impl Fn(&mut Sum, T) -> T,
    ) {
        let (values, carries) = (worker.scratch.cast::<T>(), worker.scratch.cast::<T>().wrapping_add(BLOCK));
        let chunk_index = tile.start[1] / self.tiling.tile[1];
        let carry = self.carry.as_ref().filter(|_| chunk_index > 0);
        // A chunk takes several blocks only if the tile has one row.
        let mut sum = Sum::default();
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
                        sum = Sum::default();
                    }
                    line.iter_mut().for_each(|value| *value = accumulate(&mut sum, *value));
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
            let (worker, tile) = (&mut worker, self.tiling.get(task));
            // SAFETY: the caller guarantees the worker, and the type is that of the source's register.
            unsafe {
                match Ty::from(self.source.dtype) {
                    Ty::F32 => self.scan(worker, tile, accumulate_float),
                    Ty::I32 => self.scan(worker, tile, accumulate_integer::<i32>),
                    Ty::I64 => self.scan(worker, tile, accumulate_integer::<i64>),
                    Ty::Bool => unreachable!("the plan sums bools"),
                }
            }
        }
    }
}
