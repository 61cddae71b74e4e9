//! GEMMs, and convolutions as implicit GEMMs.
//!
//! Every element is one chain of fused multiply-adds in ascending depth, so the orientation, the blocks and the packing
//! can be chosen for speed alone. A task accumulates one tile in scratch memory, and runs the epilogue on it there.

mod blocking;
mod depthwise;
mod geometry;
mod im2col;
mod microkernel;
mod operand;

use tefra_plan::{Gemm, Step};

use self::blocking::Blocking;
pub use self::depthwise::DepthwiseKernel;
pub use self::microkernel::{Microkernel, Panels, RegisterTile};
use self::operand::Operand;
use crate::expr::CompiledExpr;
use crate::isa::Isa;
use crate::kernel::{Kernel, Requirements, Worker, block_for, expr_strides, transposes};
use crate::tile::{Tile, TileGrid};
use crate::transfer::{RawMatrix, clear_rows};
use crate::view::{MatrixStrides, View};

pub struct GemmKernel {
    /// Gives the rows of a tile: its elements are broadcast.
    left: Operand,
    /// Gives the columns of a tile, along which vectors run.
    right: Operand,
    /// Set if the epilogue only stores, so that the result can be accumulated in place.
    destination: Option<View>,
    /// Whether the result is computed transposed, with `b` on the left.
    swapped: bool,
    shape: RegisterTile,
    blocking: Blocking,
    batch: usize,
    /// The length of the step's first axis: every split-K partition of every GEMM of the batch.
    batch_splits: usize,
    depth: usize,
    chunk: usize,
}

/// One worker's scratch memory.
struct Buffers {
    sums: *mut f32,
    left: *mut f32,
    right: *mut f32,
    /// The block that `right` holds, by its position in its operand. Consecutive tasks often share it.
    packed: Option<((isize, [usize; 2]), Panels)>,
}

impl GemmKernel {
    pub fn new(step: &Step, gemm: &Gemm, isa: Isa, threads: usize) -> (Self, CompiledExpr) {
        let (batch_splits, m, n) = (step.axes[0], step.axes[1], step.axes[2]);
        let (shape, chunk) = (RegisterTile::of(isa), gemm.chunk.min(gemm.k));
        let layout = MatrixStrides::layout;
        let moving = |swapped| expr_strides(step, layout(swapped)).map(|grid| grid.copy_cost()).sum();

        let [a, b] = Operand::of(gemm);
        let unswapped = blocking::cycles(shape, [m, n, chunk], &b, moving(false));
        let transposed = blocking::cycles(shape, [n, m, chunk], &a, moving(true));
        let swapped = transposed < unswapped;
        let (left, right, size) = if swapped { (b, a, [n, m, chunk]) } else { (a, b, [m, n, chunk]) };
        let cycles = unswapped.min(transposed).saturating_mul(batch_splits);
        let blocking = Blocking::new(shape, size, right.is_k_major(), batch_splits, cycles, threads);

        let block = block_for(blocking.tile, transposes(step, layout(swapped)));
        let compiled = CompiledExpr::new(step, &layout(swapped), block, None);
        let destination = compiled.plain_store().cloned();
        let (batch, depth) = (gemm.batch, gemm.k);
        (Self { left, right, destination, swapped, shape, blocking, batch, batch_splits, depth, chunk }, compiled)
    }

    /// The tiles of one GEMM, transposed so that consecutive ones share their columns.
    fn tiling(&self) -> TileGrid {
        let Blocking { whole, tile, .. } = self.blocking;
        TileGrid { whole: [whole[1], whole[0]], tile: [tile[1], tile[0]] }
    }

    /// The elements of the sums, the left block and the right block.
    fn buffer_sizes(&self) -> [usize; 3] {
        let Blocking { tile: [rows, columns], depth, .. } = self.blocking;
        let elements = |lines: usize, length: usize| lines * operand::pitch(length);
        [
            elements(rows, columns),
            elements(rows, depth).max(elements(depth, rows)),
            elements(depth, columns.next_multiple_of(self.shape.panel())),
        ]
    }

    unsafe fn run_tile(&self, worker: &mut Worker<'_>, buffers: &mut Buffers, batch_split: usize, tile: Tile) {
        let (context, batch_index) = (worker.context, batch_split % self.batch);
        let first = batch_split / self.batch * self.chunk;
        let split = tile.with(1, first, self.chunk.min(self.depth - first));
        let width = tile.size[1].next_multiple_of(self.shape.lanes);
        // In the epilogue's matrix, partitions and batch entries follow one another along the axis of `a`.
        let axis = usize::from(self.swapped);
        let placed = tile.with(axis, batch_split * self.blocking.whole[axis] + tile.start[axis], tile.size[axis]);
        let destination =
            self.destination.as_ref().filter(|_| width == tile.size[1] && split.size[1] <= self.blocking.depth);
        let in_place = destination.and_then(|view| view.bind(context).in_place(placed)).filter(|to| to.strides[1] == 1);
        let sums = in_place.unwrap_or(RawMatrix::rows(buffers.sums, width));
        let skipping = self.left.strided_dgrad();
        // SAFETY: the blocks lie within the operands, and are no larger than the buffers were sized for. The tiles of
        // the whole batch partition the step.
        unsafe {
            if split.size[1] == 0 || skipping.is_some() {
                clear_rows(sums, [tile.size[0], width]);
            }
            for rows in split.pieces(1, self.blocking.depth) {
                let columns = rows.with(0, tile.start[1], tile.size[1]);
                let place = (self.right.batch_offset(batch_index), columns.start);
                let all_rows = self.blocking.whole[0];
                let right = match buffers.packed {
                    Some((held, panels)) if held == place => panels,
                    _ => self.right.as_right(context, batch_index, columns, self.shape, all_rows, buffers.right),
                };
                buffers.packed = Some((place, right));
                if let Some(im2col) = skipping {
                    im2col.multiply_sparse(context, batch_index, rows, buffers.left, right, (sums, width));
                } else {
                    let left = self.left.as_left(context, batch_index, rows, buffers.left);
                    let size = [tile.size[0], width, rows.size[1]];
                    Microkernel { left, right, sums, size, resume: rows.start[1] > first }.run(context.isa);
                }
            }
            if in_place.is_none() {
                worker.expr.run(placed, Some(sums));
            }
        }
    }
}

impl Kernel for GemmKernel {
    fn requirements(&self) -> Requirements {
        let scratch = self.buffer_sizes().iter().sum::<usize>() * size_of::<f32>();
        Requirements { tasks: self.batch_splits * self.tiling().count(), cycles: self.blocking.cycles, scratch }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        let ([sums_size, left_size, _], tiling) = (self.buffer_sizes(), self.tiling());
        let sums = worker.scratch.cast::<f32>();
        let left = sums.wrapping_add(sums_size);
        let mut buffers = Buffers { sums, left, right: left.wrapping_add(left_size), packed: None };
        let tiles = tiling.count();
        while let Some(task) = worker.tasks.next() {
            // SAFETY: the caller guarantees the worker.
            unsafe { self.run_tile(&mut worker, &mut buffers, task / tiles, tiling.get(task % tiles).transposed()) };
        }
    }
}
