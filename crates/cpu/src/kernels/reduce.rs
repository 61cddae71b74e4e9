//! Steps that reduce rows.
//!
//! Vectors run along whichever axis has the neighbours in memory: when that is across the step's rows, those become the
//! columns of the blocks.

use tefra_plan::{Rows, Step, Strides};

use crate::expr::{BLOCK, Code, Reducing};
use crate::kernel::{Demand, Kernel, TASK, Worker};
use crate::tile::Tiling;
use crate::view::Grid;

/// The longest part that is held whole, so that nothing is computed twice.
const LONGEST_HELD: usize = 4 * BLOCK;

/// The fewest rows that a block takes side by side, if there are so many.
const SIDE_BY_SIDE: usize = 64;

pub struct RowsKernel {
    /// Over the step's axes. A tile is one part of a task's rows.
    tiling: Tiling,
    /// The rows in a block.
    rows: usize,
    across: bool,
}

impl RowsKernel {
    pub fn new(step: &Step, &Rows { lanes, chunk, across }: &Rows) -> (Self, Code) {
        let whole = [step.axes[0], step.axes[1]];
        let chunk = chunk.min(whole[1]);
        let rows = if across { (BLOCK / chunk / 16 * 16).max(SIDE_BY_SIDE) } else { (BLOCK / chunk).max(1) };
        let rows = rows.min(whole[0]);
        let length = if rows * chunk <= LONGEST_HELD { chunk } else { (BLOCK / rows / lanes).max(1) * lanes };

        let layout = |walks: &[Strides]| if across { Grid::of(walks).transposed() } else { Grid::of(walks) };
        let (block, axis) = if across { ([length, rows], 0) } else { ([rows, length], 1) };
        let code = Code::new(step, &layout, block, Some(Reducing { axis, lanes, chunk }));
        let tile = [rows * (TASK / (rows * chunk)).max(1), chunk];
        (Self { tiling: Tiling { whole, tile }, rows, across }, code)
    }
}

impl Kernel for RowsKernel {
    fn demand(&self) -> Demand {
        Demand { tasks: self.tiling.count(), cycles: 20 * self.tiling.whole[0], scratch: 0 }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        for tile in worker.tasks.flat_map(|task| self.tiling.get(task).pieces(0, self.rows)) {
            // SAFETY: the tiles partition the step.
            unsafe { worker.body.run(if self.across { tile.transposed() } else { tile }, None) };
        }
    }
}
