//! Flash attention, one block of scores at a time.
//!
//! Blocks are keys by queries, so SIMD vectors run along the queries. Then each query's max and sum are sequential over
//! its keys, whatever the instruction set, and keys and values are multiplied in place, without packing.

mod backward;
mod decode;
mod forward;
mod scores;

use tefra_plan::{Access, Attention, AttentionPass, AttentionSizes, ScalarOperand, Step};

use super::gemm::{Microkernel, Panels, RegisterTile};
use crate::context::LaunchContext;
use crate::expr::CompiledExpr;
use crate::isa::VECTOR;
use crate::kernel::{Kernel, Requirements, Worker};
use crate::tile::Tile;
use crate::transfer::RawMatrix;
use crate::view::{View, origin};

/// The keys of a block. The forward pass rescales its accumulators after each, so this affects the bits.
const KEYS: usize = 96;
/// The most queries of a block.
const QUERIES: usize = 64;

pub struct AttentionKernel {
    attention: Attention,
    query: View,
    key: View,
    value: View,
    mask: Option<View>,
    gradient: Option<View>,
    /// Where each result goes.
    results: [Vec<View>; 3],
    /// The queries of a block.
    block: usize,
    /// Whether one task computes all the gradients of a key and value head, which saves computing its scores twice. It
    /// changes no bit: each gradient is one chain over ascending keys or queries.
    whole_heads: bool,
}

/// A kernel with the scalars of one launch.
struct AttentionLaunch<'a> {
    kernel: &'a AttentionKernel,
    context: &'a LaunchContext<'a>,
    sizes: AttentionSizes,
    scale: f32,
    valid: usize,
    /// If causal, how many keys would be visible to a head's first query if all were valid.
    diagonal: Option<isize>,
    /// The seeds and the threshold.
    dropout: Option<(&'a [i32], i32)>,
    keep_scale: f32,
}

/// Consecutive queries of one head.
#[derive(Clone, Copy)]
struct QueryBlock {
    head: usize,
    first: usize,
    count: usize,
    /// The number of the first among those of all heads.
    row: usize,
    /// The count in whole vectors: the length of a row of scores.
    pitch: usize,
    /// The number of leading keys that are visible to any of them.
    visible_keys: usize,
}

/// A bump allocator over scratch memory. With a null address it only adds up sizes.
struct ScratchAllocator {
    start: *mut f32,
    floats: usize,
}

impl ScratchAllocator {
    fn take(&mut self, floats: usize) -> *mut f32 {
        let start = self.start.wrapping_add(self.floats);
        self.floats += floats.next_multiple_of(VECTOR);
        start
    }
}

impl AttentionKernel {
    pub fn new(step: &Step, attention: &Attention, threads: usize) -> (Self, CompiledExpr) {
        let stores = |result| step.stores.iter().filter(move |store| store.value.index() == result);
        let (sizes, kv_head) = (attention.sizes, attention.sizes.kv_heads());
        let kernel = Self {
            attention: attention.clone(),
            query: View::of(&attention.query),
            key: View::of(&attention.key),
            value: View::of(&attention.value),
            mask: attention.mask.as_ref().map(View::of),
            gradient: attention.backward.as_ref().map(|back| View::of(&back.gradient)),
            results: [0, 1, 2].map(|result| stores(result).map(|store| View::of(&store.to)).collect()),
            // Shorter blocks follow the diagonal more closely.
            block: if attention.causal && sizes.queries <= 2 * QUERIES { QUERIES / 2 } else { QUERIES },
            whole_heads: 5 * kv_head.next_multiple_of(threads) <= 7 * kv_head,
        };
        (kernel, CompiledExpr::default())
    }

    fn query_blocks(&self) -> usize {
        self.attention.sizes.heads * self.attention.sizes.queries.div_ceil(self.block)
    }
}

impl Kernel for AttentionKernel {
    fn requirements(&self) -> Requirements {
        let (sizes, mut scratch) = (self.attention.sizes, ScratchAllocator { start: std::ptr::null_mut(), floats: 0 });
        let tasks = if self.attention.pass == AttentionPass::Forward {
            forward::Buffers::new(&mut scratch, &sizes);
            self.query_blocks()
        } else {
            backward::Buffers::new(&mut scratch, self);
            backward::tasks(self)
        };
        // A single query waits for memory, not for arithmetic.
        let cycles = self.attention.flops() as usize / if sizes.queries == 1 { 4 } else { 16 };
        Requirements { tasks, cycles, scratch: scratch.floats * size_of::<f32>() }
    }

    unsafe fn run(&self, worker: Worker<'_>) {
        let mut scratch = ScratchAllocator { start: worker.scratch.cast(), floats: 0 };
        // SAFETY: the caller guarantees the context, and the scratch memory that `requirements` added up.
        unsafe {
            let launch = AttentionLaunch::new(self, worker.context);
            if self.attention.pass == AttentionPass::Forward {
                let buffers = forward::Buffers::new(&mut scratch, &launch.sizes);
                for task in worker.tasks {
                    match launch.sizes.queries {
                        1 => launch.decode(&buffers, launch.queries(task)),
                        _ => launch.forward(&buffers, launch.queries(task)),
                    }
                }
            } else {
                let buffers = backward::Buffers::new(&mut scratch, self);
                for task in worker.tasks {
                    launch.backward(&buffers, task);
                }
            }
        }
    }
}

/// The elements of a dense access of 32-bit numbers.
///
/// # Safety
/// The context must have passed the bounds check of the access's plan, and `T` be its dtype.
unsafe fn dense<'a, T>(context: &'a LaunchContext<'_>, access: &Access) -> &'a [T] {
    // SAFETY: the caller guarantees the bounds, and no kernel reads what its step writes.
    unsafe { std::slice::from_raw_parts(origin(access, context).cast(), access.axes[0].count()) }
}

impl<'a> AttentionLaunch<'a> {
    /// # Safety
    /// The context must have passed the plan's bounds check. Its methods rely on that; and the unsafe ones, on buffers
    /// of the sizes that the kernel required, and on tasks that no other thread has.
    unsafe fn new(kernel: &'a AttentionKernel, context: &'a LaunchContext<'a>) -> Self {
        let (attention, sizes) = (&kernel.attention, kernel.attention.sizes);
        let bits = |setting: &ScalarOperand| match setting {
            ScalarOperand::Scalar(slot) => context.scalar(*slot) as u32,
            // SAFETY: the caller guarantees the context.
            ScalarOperand::Memory(access) => unsafe { dense::<u32>(context, access)[0] },
        };
        let valid = attention.valid.as_ref().map(|valid| ((bits(valid) as i32).max(0) as usize).min(sizes.keys));
        let dropout = attention.dropout.as_ref();
        Self {
            kernel,
            context,
            sizes,
            scale: f32::from_bits(bits(&attention.scale)),
            valid: valid.unwrap_or(sizes.keys),
            diagonal: attention.causal.then(|| valid.map_or(1, |valid| valid as isize + 1 - sizes.queries as isize)),
            // SAFETY: likewise.
            dropout: dropout
                .map(|dropout| (unsafe { dense(context, &dropout.seeds) }, bits(&dropout.threshold) as i32)),
            keep_scale: dropout.map_or(1.0, |dropout| f32::from_bits(bits(&dropout.keep_scale))),
        }
    }

    /// A block of queries, by its number among those of all heads.
    fn queries(&self, number: usize) -> QueryBlock {
        let (block, all) = (self.kernel.block, self.sizes.queries);
        let (head, first) = (number / all.div_ceil(block), number % all.div_ceil(block) * block);
        let count = block.min(all - first);
        let visible_keys = self
            .diagonal
            .map_or(self.valid, |visible_keys| (visible_keys + (first + count - 1) as isize).max(0) as usize);
        let pitch = count.next_multiple_of(RegisterTile::of(self.context.isa).lanes);
        QueryBlock { head, first, count, row: head * all + first, pitch, visible_keys: visible_keys.min(self.valid) }
    }

    /// Rows of the keys or of the values of one head: in place, or else widened into `staging`.
    unsafe fn rows(&self, view: &View, kv_head: usize, [first, count]: [usize; 2], staging: *mut f32) -> RawMatrix {
        let (head_dim, bound) = (view.grid.columns(), view.bind(self.context));
        let tile = Tile { start: [kv_head * self.sizes.keys + first, 0], size: [count, head_dim] };
        bound.in_place(tile).filter(|place| place.strides[1] == 1).unwrap_or_else(|| {
            // SAFETY: the rows exist, and the staging area holds a block of the wider operand.
            unsafe { bound.read(tile, RawMatrix::rows(staging, head_dim)) };
            RawMatrix::rows(staging, head_dim)
        })
    }

    /// Reads the rows of a block of queries as columns, and pads them with zeros.
    unsafe fn read_columns(&self, view: &View, queries: QueryBlock, to: *mut f32) {
        let tile = Tile { start: [queries.row, 0], size: [queries.count, view.grid.columns()] };
        // SAFETY: the rows exist, and the buffer holds a block of them.
        unsafe {
            if queries.count < queries.pitch {
                to.write_bytes(0, tile.size[1] * queries.pitch);
            }
            view.bind(self.context).read(tile, RawMatrix::rows(to, queries.pitch).transposed());
        }
    }

    /// Stores a tile of a result, rounded to its dtype.
    unsafe fn write(&self, result: usize, tile: Tile, from: RawMatrix) {
        for view in &self.kernel.results[result] {
            // SAFETY: the tile belongs to this task.
            unsafe { view.bind(self.context).write(tile, from) };
        }
    }

    /// `sums = left * right`, or with `resume`, `sums += left * right`. The rows of `right` and of `sums` are `columns`
    /// long, in whole vectors.
    unsafe fn multiply(&self, left: RawMatrix, right: *const f32, sums: *mut f32, size: [usize; 3], resume: bool) {
        let (isa, columns) = (self.context.isa, size[1]);
        let right =
            Panels { start: right, depth_stride: columns as isize, panel_stride: RegisterTile::of(isa).panel() };
        // SAFETY: the caller guarantees the three matrices.
        unsafe { Microkernel { left, right, sums: RawMatrix::rows(sums, columns), size, resume }.run(isa) }
    }
}

/// # Safety
/// The memory must be valid and initialized for as long as the slice is used, and be reached in no other way meanwhile.
unsafe fn floats<'a>(start: *mut f32, count: usize) -> &'a mut [f32] {
    // SAFETY: the caller guarantees it.
    unsafe { std::slice::from_raw_parts_mut(start, count) }
}

/// The softmax's normalizer, given a row sum.
fn reciprocal(row_sum: f32) -> f32 {
    if row_sum == 0.0 { 0.0 } else { 1.0 / row_sum }
}
