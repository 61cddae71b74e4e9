//! Scatters. The sources are sorted by destination, so a tile finds its first by bisection and takes the rest in turn.

use tefra_graph::Reduction;
use tefra_plan::{Access, Step, Ty};

use crate::context::LaunchContext;
use crate::element::{Number, with_number, with_reduction};
use crate::expr::{BLOCK, CompiledExpr};
use crate::isa::vectorized;
use crate::kernel::{Kernel, Requirements, Worker, block_for, epilogue};
use crate::tile::{Tile, TileGrid};
use crate::transfer::RawMatrix;
use crate::view::{View, origin};

/// Reads the elements of a list of `i32`.
fn reader<'a>(list: &'a Access, context: &LaunchContext<'_>) -> impl Fn(usize) -> i32 + 'a {
    let (origin, strides) = (origin(list, context).cast::<i32>(), &list.axes[0]);
    let (count, stride) = (strides.count(), strides.stride());
    move |at| {
        assert!(at < count, "a scatter's order is not a permutation; this is a bug in Tefra");
        // SAFETY: the position is within the access, whose bounds the context has checked.
        unsafe { *origin.offset(stride.map_or_else(|| strides.at(at), |stride| at as isize * stride)) }
    }
}

pub struct Scatter {
    op: Reduction,
    index: Access,
    order: Access,
    source: View,
    tiling: TileGrid,
}

impl Scatter {
    pub fn new(step: &Step, op: Reduction, index: &Access, order: &Access, source: &Access) -> (Self, CompiledExpr) {
        let whole = [step.axes[0], step.axes[1]];
        let tiling = TileGrid { whole, tile: block_for(whole, false) };
        let kernel = Self { op, index: index.clone(), order: order.clone(), source: View::of(source), tiling };
        (kernel, epilogue(step, tiling.tile))
    }

    unsafe fn scatter<T: Number>(&self, worker: &mut Worker<'_>, tile: Tile) {
        let (context, width) = (worker.context, tile.size[1]);
        let (index, order) = (reader(&self.index, context), reader(&self.order, context));
        let count = self.index.axes[0].count();
        let (mut low, mut high) = (0, count);
        while low < high {
            let middle = low.midpoint(high);
            if index(order(middle) as usize) < tile.start[0] as i32 {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        let (source, staging) = (self.source.bind(context), worker.scratch.cast::<T>().wrapping_add(BLOCK));
        // SAFETY: the tiles partition the step, the scratch holds two blocks, and `index` has checked the row.
        unsafe {
            let sums = std::slice::from_raw_parts_mut(worker.scratch.cast::<T>(), tile.count());
            sums.fill(T::decode(self.op.identity(self.source.dtype)));
            for row in (low..count).map(|at| order(at) as usize) {
                let destination = index(row) as usize;
                if destination >= tile.end(0) {
                    break;
                }
                let line = tile.with(0, row, 1);
                let values = match source.in_place(line) {
                    Some(place) if place.is_dense(line.size) => place.start.cast(),
                    _ => {
                        source.read(line, RawMatrix::rows(staging, width));
                        staging
                    }
                };
                let values = std::slice::from_raw_parts(values, width);
                let sums = &mut sums[(destination - tile.start[0]) * width..][..width];
                with_reduction!(self.op, T, combine => vectorized!(context.isa, {
                    for (sum, &value) in sums.iter_mut().zip(values) {
                        *sum = combine(*sum, value);
                    }
                }));
            }
            worker.expr.run(tile, Some(RawMatrix::rows(worker.scratch, width)));
        }
    }
}

impl Kernel for Scatter {
    fn requirements(&self) -> Requirements {
        let cycles = self.index.axes[0].count() * (30 + self.tiling.whole[1] / 4);
        Requirements { tasks: self.tiling.count(), cycles, scratch: 2 * BLOCK * size_of::<i64>() }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        while let Some(task) = worker.tasks.next() {
            let tile = self.tiling.get(task);
            // SAFETY: the caller guarantees the worker, and the type is that of the source's register.
            unsafe { with_number!(Ty::from(self.source.dtype), T => self.scatter::<T>(&mut worker, tile)) }
        }
    }
}
