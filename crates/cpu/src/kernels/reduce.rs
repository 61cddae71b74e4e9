//! Steps that reduce rows.
//!
//! Vectors run along whichever axis is contiguous in memory: when that is across the step's rows, those become the
//! columns of the blocks.

use tefra_plan::{RowReduction, Step, Strides};

use crate::expr::{BLOCK, CompiledExpr, ReduceSpec};
use crate::kernel::{Kernel, Requirements, TASK, Worker};
use crate::tile::TileGrid;
use crate::view::MatrixStrides;

/// The longest chunk that is held in one block, so that nothing is computed twice.
const MAX_UNSTREAMED: usize = 4 * BLOCK;

/// The fewest rows that a block takes side by side, if there are so many.
const SIDE_BY_SIDE: usize = 64;

pub struct ReduceKernel {
    /// Over the step's axes. A tile is one chunk of a task's rows.
    tiling: TileGrid,
    /// The rows in a block.
    rows: usize,
    across: bool,
}

impl ReduceKernel {
    pub fn new(step: &Step, &RowReduction { partials, chunk, across }: &RowReduction) -> (Self, CompiledExpr) {
        let whole = [step.axes[0], step.axes[1]];
        let chunk = chunk.min(whole[1]);
        let rows = if across { (BLOCK / chunk / 16 * 16).max(SIDE_BY_SIDE) } else { (BLOCK / chunk).max(1) };
        let rows = rows.min(whole[0]);
        let length = if rows * chunk <= MAX_UNSTREAMED { chunk } else { (BLOCK / rows / partials).max(1) * partials };

        let layout = |axis_strides: &[Strides]| {
            if across { MatrixStrides::of(axis_strides).transposed() } else { MatrixStrides::of(axis_strides) }
        };
        let (block, axis) = if across { ([length, rows], 0) } else { ([rows, length], 1) };
        let compiled = CompiledExpr::new(step, &layout, block, Some(ReduceSpec { axis, partials, chunk }));
        let tile = [rows * (TASK / (rows * chunk)).max(1), chunk];
        (Self { tiling: TileGrid { whole, tile }, rows, across }, compiled)
    }
}

impl Kernel for ReduceKernel {
    fn requirements(&self) -> Requirements {
        Requirements { tasks: self.tiling.count(), cycles: 20 * self.tiling.whole[0], scratch: 0 }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        for tile in worker.tasks.flat_map(|task| self.tiling.get(task).pieces(0, self.rows)) {
            // SAFETY: the tiles partition the step.
            unsafe { worker.expr.run(if self.across { tile.transposed() } else { tile }, None) };
        }
    }
}
