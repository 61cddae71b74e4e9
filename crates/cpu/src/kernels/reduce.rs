//! Steps that reduce rows.
//!
//! Vectors run along whichever axis is contiguous in memory: when that is across the step's rows, those become the
//! columns of the blocks.

use tefra_plan::{RowReduction, Step};

use crate::expr::{BLOCK, CompiledExpr, ReduceSpec};
use crate::kernel::{ExprKernel, TASK};
use crate::tile::TileGrid;
use crate::view::MatrixStrides;

/// The longest chunk that is held in one block, so that nothing is computed twice.
const MAX_UNSTREAMED: usize = 4 * BLOCK;

/// The fewest rows that a block takes side by side, if there are so many.
const SIDE_BY_SIDE: usize = 64;

const MIN_VECTOR_ROW: usize = 5;

impl ExprKernel {
    /// A tile is one chunk of a task's rows, and they are run a block at a time.
    pub fn reduce(step: &Step, &RowReduction { partials, chunk, across }: &RowReduction) -> (Self, CompiledExpr) {
        let whole = [step.axes[0], step.axes[1]];
        let chunk = chunk.min(whole[1]);
        // A few elements are no vector, however they lie.
        let across = across || (chunk < MIN_VECTOR_ROW && whole[0] >= SIDE_BY_SIDE);
        let rows = if across { (BLOCK / chunk / 16 * 16).max(SIDE_BY_SIDE) } else { (BLOCK / chunk).max(1) };
        let rows = rows.min(whole[0]);
        let length = if rows * chunk <= MAX_UNSTREAMED { chunk } else { (BLOCK / rows / partials).max(1) * partials };

        let (block, axis) = if across { ([length, rows], 0) } else { ([rows, length], 1) };
        let compiled =
            CompiledExpr::new(step, &MatrixStrides::layout(across), block, Some(ReduceSpec { axis, partials, chunk }));
        let tile = [rows * (TASK / (rows * chunk)).max(1), chunk];
        (Self { tiling: TileGrid { whole, tile }, rows, transposed: across, cycles: 20 * whole[0] }, compiled)
    }
}
