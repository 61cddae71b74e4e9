//! The cache blocking of a GEMM. None of this changes a result.

use super::microkernel::{ROWS, RegisterTile};
use super::operand::Operand;
use crate::kernel::workers_for;

/// The elements of a packed right block that stay in the second-level cache while tiles stream past.
const RESIDENT: usize = 120 * 1024;

/// The most rows in a tile.
const TALL: usize = 32 * ROWS;

/// The depth of a block when the whole depth is not kept packed.
const DEPTH: usize = 256;

/// A rough count of the cycles for one GEMM of `[rows, columns, depth]`, with this operand on the right, and an
/// epilogue whose loads and stores take `moving` sixteenths of a cycle for each result.
pub fn cycles(shape: RegisterTile, [rows, columns, depth]: [usize; 3], right: &Operand, moving: usize) -> usize {
    let Some(packing) = right.packing_cost() else { return usize::MAX };
    // Two multiply-adds a cycle, but no faster than the chain of one sum, or the loads of a narrow panel, allow.
    let vectors = columns.div_ceil(shape.lanes);
    let multiplying = depth * (rows * vectors / 2).max(rows * 2 / 3).max(4 * vectors.div_ceil(shape.vectors));
    multiplying + columns * (depth * packing + rows * moving) / 16
}

#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    /// The rows and columns of one GEMM.
    pub whole: [usize; 2],
    pub tile: [usize; 2],
    /// The depth that is packed at a time.
    pub depth: usize,
    /// The estimate for the whole step.
    pub cycles: usize,
}

impl Blocking {
    /// `by_depth` says whether the right operand is K-major.
    pub fn new(
        shape: RegisterTile,
        size: [usize; 3],
        by_depth: bool,
        batch_splits: usize,
        cycles: usize,
        threads: usize,
    ) -> Self {
        let [rows, columns, depth] = size;
        let (whole, units, depth) = ([rows, columns], [ROWS, shape.panel()], depth.max(1));
        let (most, block_depth) = if rows > TALL && depth * columns.min(128) <= RESIDENT {
            // Many rows pass one block of columns, which is packed once to its whole depth.
            let width = (RESIDENT / depth / shape.panel() * shape.panel()).clamp(shape.panel(), 512);
            ([if columns <= 32 { 16 * ROWS } else { 8 * ROWS }, width], depth)
        } else if rows <= ROWS {
            // Nothing is used twice, so what counts is that memory is read in long runs.
            if by_depth { ([ROWS, shape.panel()], depth.min(4 * DEPTH)) } else { ([ROWS, 1024], depth.min(32)) }
        } else {
            ([TALL, 384], depth.div_ceil(depth.div_ceil(DEPTH)))
        };

        // Tiles of even size; and where there are few, a number that the workers can share evenly.
        let even =
            |axis: usize, count: usize| whole[axis].div_ceil(count).next_multiple_of(units[axis]).min(whole[axis]);
        let mut counts = [0, 1].map(|axis| whole[axis].div_ceil(most[axis]));
        let workers = workers_for(cycles, threads);
        loop {
            let tile = [0, 1].map(|axis| even(axis, counts[axis]));
            let tasks = batch_splits * rows.div_ceil(tile[0]) * columns.div_ceil(tile[1]);
            let shared_well = tasks.is_multiple_of(workers) || tasks >= 4 * workers;
            match [0, 1].into_iter().filter(|&axis| tile[axis] > units[axis]).max_by_key(|&axis| tile[axis]) {
                Some(axis) if !shared_well => counts[axis] += 1,
                _ => return Self { whole, tile, depth: block_depth, cycles },
            }
        }
    }
}
