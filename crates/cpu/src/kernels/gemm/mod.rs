//! Matrix products and convolutions.
//!
//! Every element is one chain of fused multiply-adds in ascending depth, so the orientation, the blocks and the packing
//! can be chosen for speed alone. A task accumulates one tile in scratch memory, and runs the body on it there.

mod blocking;
mod depthwise;
mod geometry;
mod im2col;
mod microkernel;
mod operand;

use tefra_plan::{Gemm, Step, Strides};

use self::blocking::Blocking;
pub use self::depthwise::Depthwise;
use self::im2col::Runs;
pub use self::microkernel::{Multiply, Panels, Shape};
use self::operand::Operand;
use crate::expr::Code;
use crate::isa::Isa;
use crate::kernel::{Demand, Kernel, Worker, block_for, body_grids, transposes};
use crate::tile::{Tile, Tiling};
use crate::transfer::{Strided, clear_rows};
use crate::view::{Grid, View};

pub struct ProductKernel {
    /// Gives the rows of a tile: its elements are broadcast.
    left: Operand,
    /// Gives the columns of a tile, along which vectors run.
    right: Operand,
    /// Set if the body only stores, so that the sums may be made in place.
    destination: Option<View>,
    /// Whether the result is computed transposed, with `b` on the left.
    swapped: bool,
    shape: Shape,
    blocking: Blocking,
    batch: usize,
    /// The length of the step's first axis: every part of every product.
    layers: usize,
    depth: usize,
    chunk: usize,
}

/// One worker's scratch memory.
struct Buffers {
    sums: *mut f32,
    left: *mut f32,
    right: *mut f32,
    /// The block that `right` holds, by its place in its operand. Consecutive tasks often share it.
    packed: Option<((isize, [usize; 2]), Panels)>,
}

impl ProductKernel {
    pub fn new(step: &Step, product: &Gemm, isa: Isa, threads: usize) -> (Self, Code) {
        let (layers, m, n) = (step.axes[0], step.axes[1], step.axes[2]);
        let (shape, chunk) = (Shape::of(isa), product.chunk.min(product.k));
        let layout =
            |swapped| move |walks: &[Strides]| if swapped { Grid::of(walks).transposed() } else { Grid::of(walks) };
        let moving = |swapped| body_grids(step, layout(swapped)).map(|grid| grid.sixteenths_to_move()).sum();

        let [a, b] = Operand::of(product);
        let straight = blocking::cycles(shape, [m, n, chunk], &b, moving(false));
        let crossed = blocking::cycles(shape, [n, m, chunk], &a, moving(true));
        let swapped = crossed < straight;
        let (left, right, size) = if swapped { (b, a, [n, m, chunk]) } else { (a, b, [m, n, chunk]) };
        let cycles = straight.min(crossed).saturating_mul(layers);
        let blocking = Blocking::new(shape, size, right.lies_by_depth(), layers, cycles, threads);

        let code = Code::new(step, &layout(swapped), block_for(blocking.tile, transposes(step, layout(swapped))), None);
        let destination = code.plain_store().cloned();
        (
            Self {
                left,
                right,
                destination,
                swapped,
                shape,
                blocking,
                batch: product.batch,
                layers,
                depth: product.k,
                chunk,
            },
            code,
        )
    }

    /// The tiles of one product, transposed so that consecutive ones share their columns.
    fn tiling(&self) -> Tiling {
        let Blocking { whole, tile, .. } = self.blocking;
        Tiling { whole: [whole[1], whole[0]], tile: [tile[1], tile[0]] }
    }

    /// The elements of the sums, the left block and the right block.
    fn buffer_sizes(&self) -> [usize; 3] {
        let Blocking { tile: [rows, columns], depth, .. } = self.blocking;
        let room = |lines: usize, length: usize| lines * operand::pitch(length);
        [
            room(rows, columns),
            room(rows, depth).max(room(depth, rows)),
            room(depth, columns.next_multiple_of(self.shape.panel())),
        ]
    }

    unsafe fn run_tile(&self, worker: &mut Worker<'_>, buffers: &mut Buffers, layer: usize, tile: Tile) {
        let (frame, product) = (worker.frame, layer % self.batch);
        let first = layer / self.batch * self.chunk;
        let part = tile.with(1, first, self.chunk.min(self.depth - first));
        let width = tile.size[1].next_multiple_of(self.shape.lanes);
        // In the body's matrix, the layers lie one after another along the axis of `a`.
        let axis = usize::from(self.swapped);
        let placed = tile.with(axis, layer * self.blocking.whole[axis] + tile.start[axis], tile.size[axis]);
        let destination =
            self.destination.as_ref().filter(|_| width == tile.size[1] && part.size[1] <= self.blocking.depth);
        let in_place = destination.and_then(|view| view.bind(frame).in_place(placed)).filter(|to| to.strides[1] == 1);
        let sums = in_place.unwrap_or(Strided::rows(buffers.sums, width));
        let skipping = self.left.patches_with_gaps();
        // SAFETY: the blocks lie within the operands, and are no larger than the buffers were sized for. The tiles of
        // all layers partition the step.
        unsafe {
            if part.size[1] == 0 || skipping.is_some() {
                clear_rows(sums, [tile.size[0], width]);
            }
            for rows in part.pieces(1, self.blocking.depth) {
                let columns = rows.with(0, tile.start[1], tile.size[1]);
                let place = (self.right.product_offset(product), columns.start);
                let right = match buffers.packed {
                    Some((held, panels)) if held == place => panels,
                    _ => {
                        self.right.as_right(frame, product, columns, self.shape, self.blocking.whole[0], buffers.right)
                    }
                };
                buffers.packed = Some((place, right));
                let Some(patches) = skipping else {
                    let left = self.left.as_left(frame, product, rows, buffers.left);
                    let size = [tile.size[0], width, rows.size[1]];
                    Multiply { left, right, sums, size, resume: rows.start[1] > first }.run(frame.isa);
                    continue;
                };
                patches.visit_runs(frame, product, rows, buffers.left, &mut |Runs { left, at, apart, size }| {
                    let right = Panels { start: right.start.offset(at[1] as isize * right.depth_stride), ..right };
                    let sums = Strided {
                        strides: [sums.strides[0] * apart as isize, 1],
                        ..sums.beginning_at([at[0], 0], size_of::<f32>())
                    };
                    Multiply { left, right, sums, size: [size[0], width, size[1]], resume: true }.run(frame.isa);
                });
            }
            if in_place.is_none() {
                worker.body.run(placed, Some(sums));
            }
        }
    }
}

impl Kernel for ProductKernel {
    fn demand(&self) -> Demand {
        let scratch = self.buffer_sizes().iter().sum::<usize>() * size_of::<f32>();
        Demand { tasks: self.layers * self.tiling().count(), cycles: self.blocking.cycles, scratch }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        let ([sums_size, left_size, _], tiling) = (self.buffer_sizes(), self.tiling());
        let sums = worker.scratch.cast::<f32>();
        let left = sums.wrapping_add(sums_size);
        let mut buffers = Buffers { sums, left, right: left.wrapping_add(left_size), packed: None };
        let tiles = tiling.count();
        while let Some(task) = worker.tasks.next() {
            // SAFETY: the caller vouches for the worker.
            unsafe { self.run_tile(&mut worker, &mut buffers, task / tiles, tiling.get(task % tiles).transposed()) };
        }
    }
}
