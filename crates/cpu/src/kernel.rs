//! The trait that every kernel implements, and what kernels share.

use tefra_plan::{Step, Strides};

use crate::context::LaunchContext;
use crate::expr::{BLOCK, CompiledExpr, Interpreter};
use crate::threads::Tasks;
use crate::tile::TileGrid;
use crate::view::MatrixStrides;

/// The least work, in cycles, that repays handing it to another thread.
const CYCLES_PER_WORKER: usize = 12_000;

/// The positions that make a task, where a kernel is free to choose.
pub const TASK: usize = 4 * BLOCK;

/// What a kernel needs in order to run.
#[derive(Clone, Copy)]
pub struct Requirements {
    pub tasks: usize,
    /// A rough count of the cycles that the whole kernel takes, without its fused expression.
    pub cycles: usize,
    /// Bytes for each worker.
    pub scratch: usize,
}

/// What one thread works with.
pub struct Worker<'a> {
    pub context: &'a LaunchContext<'a>,
    pub expr: Interpreter<'a>,
    /// Aligned to a cache line.
    pub scratch: *mut u8,
    pub tasks: Tasks<'a>,
}

pub trait Kernel: Send + Sync {
    fn requirements(&self) -> Requirements;

    /// Does the worker's tasks.
    ///
    /// # Safety
    /// The worker must have the scratch memory that it required, the expression that was compiled with this kernel, and
    /// a context that passed the plan's bounds check.
    unsafe fn run(&self, worker: Worker<'_>);
}

/// The kernel of a step that is nothing but its fused expression: an element-wise one, or a reduction.
pub struct ExprKernel {
    pub tiling: TileGrid,
    /// The rows of a tile that are run at a time.
    pub rows: usize,
    /// Whether the expression was compiled for transposed tiles.
    pub transposed: bool,
    pub cycles: usize,
}

impl Kernel for ExprKernel {
    fn requirements(&self) -> Requirements {
        Requirements { tasks: self.tiling.count(), cycles: self.cycles, scratch: 0 }
    }

    unsafe fn run(&self, mut worker: Worker<'_>) {
        for tile in worker.tasks.flat_map(|task| self.tiling.get(task).pieces(0, self.rows)) {
            // SAFETY: the tiles partition the step.
            unsafe { worker.expr.run(if self.transposed { tile.transposed() } else { tile }, None) };
        }
    }
}

/// How many threads a piece of work deserves.
pub fn workers_for(cycles: usize, threads: usize) -> usize {
    (cycles / CYCLES_PER_WORKER).clamp(1, threads)
}

/// The block for tiles of `rows` by `columns`: as wide as it can be, unless memory has to be transposed on the way.
pub fn block_for([rows, columns]: [usize; 2], transposes: bool) -> [usize; 2] {
    let width = columns.min(if transposes { BLOCK / rows.min(16) } else { BLOCK });
    [rows.min(BLOCK / width), width]
}

/// The loads and stores of a step's fused expression, laid out as matrices.
pub fn expr_strides(step: &Step, layout: impl Fn(&[Strides]) -> MatrixStrides) -> impl Iterator<Item = MatrixStrides> {
    let loads = step.expr.iter().filter_map(|instr| instr.kind.access());
    loads.chain(step.stores.iter().map(|store| &store.to)).map(move |access| layout(&access.axes))
}

/// Whether any of them is column-major.
pub fn transposes(step: &Step, layout: impl Fn(&[Strides]) -> MatrixStrides) -> bool {
    expr_strides(step, layout).any(|grid| grid.is_transposed())
}

/// Compiles the epilogue of a step with two axes, for tiles of at most this size.
pub fn epilogue(step: &Step, tile: [usize; 2]) -> CompiledExpr {
    CompiledExpr::new(step, &MatrixStrides::of, block_for(tile, transposes(step, MatrixStrides::of)), None)
}
