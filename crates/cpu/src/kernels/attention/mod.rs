//! Attention, one block of scores at a time.
//!
//! A block lies as keys by queries, so vectors run along the queries. Then each query's maximum and sum are plain chains
//! over its keys, whatever the instruction set, and keys and values are multiplied where they lie, without packing.

mod backward;
mod decode;
mod forward;
mod scores;

use tefra_plan::{Access, Attention, AttentionPass, AttentionSizes, Setting, Step};

use super::gemm::{Multiply, Panels, Shape};
use crate::expr::Code;
use crate::frame::Frame;
use crate::kernel::{Demand, Kernel, Worker};
use crate::tile::Tile;
use crate::transfer::Strided;
use crate::view::View;

/// The keys of a block. The forward pass rescales its sums after each, so this is part of their order.
const KEYS: usize = 96;
/// The most queries of a block.
const QUERIES: usize = 64;
/// The floats in the widest vector. Rows in scratch memory are padded to a multiple.
const LANES: usize = 16;

pub struct AttentionKernel {
    core: Attention,
    query: View,
    key: View,
    value: View,
    mask: Option<View>,
    gradient: Option<View>,
    /// Where each result goes.
    results: [Vec<View>; 3],
    /// The queries of a block.
    block: usize,
    /// Whether one task makes all the gradients of a shared head, which saves computing its scores twice. It changes
    /// no bit: each gradient is one chain over ascending keys or queries.
    whole_heads: bool,
}

/// What one launch fixes.
struct Run<'a> {
    kernel: &'a AttentionKernel,
    frame: &'a Frame<'a>,
    sizes: AttentionSizes,
    scale: f32,
    valid: usize,
    /// If causal, how many keys the first query of a head would see if all were valid.
    first_sees: Option<isize>,
    /// The seeds and the threshold.
    dropout: Option<(&'a [i32], i32)>,
    boost: f32,
}

/// Consecutive queries of one head.
#[derive(Clone, Copy)]
struct Queries {
    head: usize,
    first: usize,
    count: usize,
    /// The number of the first among those of all heads.
    row: usize,
    /// The count in whole vectors: the length of a row of scores.
    pitch: usize,
    /// The keys that any of them sees.
    sees: usize,
}

/// Scratch memory that is handed out piece by piece. Until it has an address, it only adds up.
struct Room {
    start: *mut f32,
    floats: usize,
}

impl Room {
    fn take(&mut self, floats: usize) -> *mut f32 {
        let start = self.start.wrapping_add(self.floats);
        self.floats += floats.next_multiple_of(LANES);
        start
    }
}

impl AttentionKernel {
    pub fn new(step: &Step, core: &Attention, threads: usize) -> (Self, Code) {
        let stores = |result| step.stores.iter().filter(move |store| store.value.index() == result);
        let (sizes, shared) = (core.sizes, core.sizes.shared_heads());
        let kernel = Self {
            core: core.clone(),
            query: View::of(&core.query),
            key: View::of(&core.key),
            value: View::of(&core.value),
            mask: core.mask.as_ref().map(View::of),
            gradient: core.backward.as_ref().map(|back| View::of(&back.gradient)),
            results: [0, 1, 2].map(|result| stores(result).map(|store| View::of(&store.to)).collect()),
            // Shorter blocks follow the diagonal more closely.
            block: if core.causal && sizes.queries <= 2 * QUERIES { QUERIES / 2 } else { QUERIES },
            whole_heads: 5 * shared.next_multiple_of(threads) <= 7 * shared,
        };
        (kernel, Code::empty())
    }

    fn query_blocks(&self) -> usize {
        self.core.sizes.heads * self.core.sizes.queries.div_ceil(self.block)
    }
}

impl Kernel for AttentionKernel {
    fn demand(&self) -> Demand {
        let (sizes, mut room) = (self.core.sizes, Room { start: std::ptr::null_mut(), floats: 0 });
        let tasks = if self.core.pass == AttentionPass::Forward {
            forward::Buffers::new(&mut room, &sizes);
            self.query_blocks()
        } else {
            backward::Buffers::new(&mut room, self);
            backward::tasks(self)
        };
        // A single query waits for memory, not for arithmetic.
        let cycles = self.core.flops() as usize / if sizes.queries == 1 { 4 } else { 16 };
        Demand { tasks, cycles, scratch: room.floats * size_of::<f32>() }
    }

    unsafe fn run(&self, worker: Worker<'_>) {
        let mut room = Room { start: worker.scratch.cast(), floats: 0 };
        // SAFETY: the caller vouches for the frame, and for the room that `demand` added up in the same way.
        unsafe {
            let run = Run::new(self, worker.frame);
            if self.core.pass == AttentionPass::Forward {
                let buffers = forward::Buffers::new(&mut room, &run.sizes);
                for task in worker.tasks {
                    match run.sizes.queries {
                        1 => run.decode(&buffers, run.queries(task)),
                        _ => run.forward(&buffers, run.queries(task)),
                    }
                }
            } else {
                let buffers = backward::Buffers::new(&mut room, self);
                for task in worker.tasks {
                    run.backward(&buffers, task);
                }
            }
        }
    }
}

/// The elements of a dense access of 32-bit numbers.
///
/// # Safety
/// The frame must have passed the bounds check of the access's plan, and `T` be its dtype.
unsafe fn dense<'a, T>(frame: &'a Frame<'_>, access: &Access) -> &'a [T] {
    let start = frame.buffer(access.buffer).start.cast::<T>().wrapping_offset(frame.resolve(&access.offset));
    // SAFETY: the caller vouches for the bounds, and no core reads what its step writes.
    unsafe { std::slice::from_raw_parts(start, access.axes[0].count()) }
}

impl<'a> Run<'a> {
    /// # Safety
    /// The frame must have passed the plan's bounds check. The methods of a run rely on that; and the unsafe ones, on
    /// buffers of the sizes that the kernel demanded, and on tasks that no other thread has.
    unsafe fn new(kernel: &'a AttentionKernel, frame: &'a Frame<'a>) -> Self {
        let (core, sizes) = (&kernel.core, kernel.core.sizes);
        let bits = |setting: &Setting| match setting {
            Setting::Scalar(slot) => frame.scalar(*slot) as u32,
            // SAFETY: the caller vouches for the frame.
            Setting::Memory(access) => unsafe { dense::<u32>(frame, access)[0] },
        };
        let valid = core.valid.as_ref().map(|valid| ((bits(valid) as i32).max(0) as usize).min(sizes.keys));
        let dropout = core.dropout.as_ref();
        Self {
            kernel,
            frame,
            sizes,
            scale: f32::from_bits(bits(&core.scale)),
            valid: valid.unwrap_or(sizes.keys),
            first_sees: core.causal.then(|| valid.map_or(1, |valid| valid as isize + 1 - sizes.queries as isize)),
            // SAFETY: likewise.
            dropout: dropout.map(|dropout| (unsafe { dense(frame, &dropout.seeds) }, bits(&dropout.threshold) as i32)),
            boost: dropout.map_or(1.0, |dropout| f32::from_bits(bits(&dropout.boost))),
        }
    }

    /// A block of queries, by its number among those of all heads.
    fn queries(&self, number: usize) -> Queries {
        let (block, all) = (self.kernel.block, self.sizes.queries);
        let (head, first) = (number / all.div_ceil(block), number % all.div_ceil(block) * block);
        let count = block.min(all - first);
        let sees = self.first_sees.map_or(self.valid, |sees| (sees + (first + count - 1) as isize).max(0) as usize);
        let pitch = count.next_multiple_of(Shape::of(self.frame.isa).lanes);
        Queries { head, first, count, row: head * all + first, pitch, sees: sees.min(self.valid) }
    }

    /// Rows of the keys or of the values of a shared head: where they lie, or else widened into `staging`.
    unsafe fn rows(&self, view: &View, shared: usize, [first, count]: [usize; 2], staging: *mut f32) -> Strided {
        let (width, bound) = (view.grid.columns(), view.bind(self.frame));
        let tile = Tile { start: [shared * self.sizes.keys + first, 0], size: [count, width] };
        bound.in_place(tile).filter(|place| place.strides[1] == 1).unwrap_or_else(|| {
            // SAFETY: the rows exist, and the staging area holds a block of the wider kind.
            unsafe { bound.read(tile, Strided::rows(staging, width)) };
            Strided::rows(staging, width)
        })
    }

    /// Reads the rows of a block of queries as columns, and pads them with zeros.
    unsafe fn read_columns(&self, view: &View, queries: Queries, to: *mut f32) {
        let tile = Tile { start: [queries.row, 0], size: [queries.count, view.grid.columns()] };
        // SAFETY: the rows exist, and the buffer holds a block of them.
        unsafe {
            if queries.count < queries.pitch {
                to.write_bytes(0, tile.size[1] * queries.pitch);
            }
            view.bind(self.frame).read(tile, Strided::rows(to, queries.pitch).transposed());
        }
    }

    /// Stores a tile of a result, rounded to its dtype.
    unsafe fn write(&self, result: usize, tile: Tile, from: Strided) {
        for view in &self.kernel.results[result] {
            // SAFETY: the tile belongs to this task.
            unsafe { view.bind(self.frame).write(tile, from) };
        }
    }

    /// `sums = left * right`, or with `resume`, `sums += left * right`. The rows of `right` and of `sums` are `columns`
    /// long, in whole vectors.
    unsafe fn multiply(&self, left: Strided, right: *const f32, sums: *mut f32, size: [usize; 3], resume: bool) {
        let (isa, columns) = (self.frame.isa, size[1]);
        let right = Panels { start: right, depth_stride: columns as isize, panel_stride: Shape::of(isa).panel() };
        // SAFETY: the caller vouches for the three matrices.
        unsafe { Multiply { left, right, sums: Strided::rows(sums, columns), size, resume }.run(isa) }
    }
}

/// # Safety
/// The memory must be valid and initialized for as long as the slice is used, and be reached in no other way meanwhile.
unsafe fn floats<'a>(start: *mut f32, count: usize) -> &'a mut [f32] {
    // SAFETY: the caller vouches for it.
    unsafe { std::slice::from_raw_parts_mut(start, count) }
}

/// What turns sums of powers into weights.
fn reciprocal(total: f32) -> f32 {
    if total == 0.0 { 0.0 } else { 1.0 / total }
}
