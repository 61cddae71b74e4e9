//! Scatters. The sources are sorted by destination, so a tile finds its first by bisection and takes the rest in turn.

use tefra_graph::Reduction;
use tefra_plan::{Access, Step, Strides, Ty};

use crate::element::{Number, with_number, with_reduction};
use crate::expr::{BLOCK, Code};
use crate::frame::Frame;
use crate::isa::vectorized;
use crate::kernel::{Demand, Kernel, Worker, block_for, epilogue};
use crate::tile::{Tile, Tiling};
use crate::transfer::Strided;
use crate::view::View;

/// A list of `i32`.
struct List {
    view: View,
    walk: Strides,
}

impl List {
    fn new(access: &Access) -> Self {
        Self { view: View::of(access), walk: access.axes[0].clone() }
    }

    fn reader<'a>(&'a self, frame: &Frame<'_>) -> impl Fn(usize) -> i32 + 'a {
        let (origin, count, stride) =
            (self.view.bind(frame).origin.cast::<i32>(), self.walk.count(), self.walk.stride());
        move |at| {
            assert!(at < count, "a scatter's order is not a permutation; this is a bug in Tefra");
            // SAFETY: the position is within the access, whose bounds the frame has checked.
            unsafe { *origin.offset(stride.map_or_else(|| self.walk.at(at), |stride| at as isize * stride)) }
        }
    }
}

pub struct Scatter {
    op: Reduction,
    index: List,
    order: List,
    source: View,
    tiling: Tiling,
}

impl Scatter {
    pub fn new(step: &Step, op: Reduction, index: &Access, order: &Access, source: &Access) -> (Self, Code) {
        let whole = [step.axes[0], step.axes[1]];
        let tiling = Tiling { whole, tile: block_for(whole, false) };
        let kernel = Self { op, index: List::new(index), order: List::new(order), source: View::of(source), tiling };
        (kernel, epilogue(step, tiling.tile))
    }

    unsafe fn scatter<T: Number>(&self, worker: &mut Worker<'_>, tile: Tile) {
        let (frame, width) = (worker.frame, tile.size[1]);
        let (index, order, count) = (self.index.reader(frame), self.order.reader(frame), self.index.walk.count());
        let (mut low, mut high) = (0, count);
        while low < high {
            let middle = low.midpoint(high);
            if index(order(middle) as usize) < tile.start[0] as i32 {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        let (source, staging) = (self.source.bind(frame), worker.scratch.cast::<T>().wrapping_add(BLOCK));
        // SAFETY: the tiles partition the step; the scratch memory holds two blocks; and `index` has checked that the
        // source has the row.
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
                        source.read(line, Strided::rows(staging, width));
                        staging
                    }
                };
                let values = std::slice::from_raw_parts(values, width);
                let sums = &mut sums[(destination - tile.start[0]) * width..][..width];
                with_reduction!(self.op, T, combine => vectorized!(frame.isa, {
                    for (sum, &value) in sums.iter_mut().zip(values) {
                        *sum = combine(*sum, value);
                    }
                }));
            }
            worker.body.run(tile, Some(Strided::rows(worker.scratch, width)));
        }
    }
}

impl Kernel for Scatter {
    fn demand(&self) -> Demand {
        let cycles = self.index.walk.count() * (30 + self.tiling.whole[1] / 4);
        Demand { tasks: self.tiling.count(), cycles, scratch: 2 * BLOCK * size_of::<i64>() }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        while let Some(task) = worker.tasks.next() {
            let tile = self.tiling.get(task);
            // SAFETY: the caller vouches for the worker, and the type is that of the source's register.
            unsafe { with_number!(Ty::from(self.source.dtype), T => self.scatter::<T>(&mut worker, tile)) }
        }
    }
}
