//! A kernel for each kind of core: it cuts a step into tasks, and feeds their tiles to the body.

pub mod int8;
mod map;
mod pool;
mod rows;
mod scan;
mod scatter;
mod sort;

use tefra_plan::{Gemm, KernelKind, Step, Strides};

use crate::attention::AttentionKernel;
use crate::body::{BLOCK, Code, Machine};
use crate::frame::Frame;
use crate::isa::Isa;
use crate::memory::Allocation;
use crate::product::{Depthwise, ProductKernel};
use crate::threads::{Tasks, Threads};
use crate::view::Grid;

/// The least work, in cycles, that repays handing it to another thread.
const CYCLES_PER_WORKER: usize = 12_000;

/// The positions that make a task, where a kernel is free to choose.
pub const TASK: usize = 4 * BLOCK;

/// What a kernel asks for.
#[derive(Clone, Copy)]
pub struct Demand {
    pub tasks: usize,
    /// A rough count of the cycles that the whole core takes, without the body.
    pub cycles: usize,
    /// Bytes for each worker.
    pub scratch: usize,
}

/// What one thread works with.
pub struct Worker<'a> {
    pub frame: &'a Frame<'a>,
    pub body: Machine<'a>,
    /// Aligned to a cache line.
    pub scratch: *mut u8,
    pub tasks: Tasks<'a>,
}

pub trait Kernel: Send + Sync {
    fn demand(&self) -> Demand;

    /// Does the worker's tasks.
    ///
    /// # Safety
    /// The worker must have the scratch memory demanded, the body that was compiled with this kernel, and a frame that
    /// passed the plan's bounds check.
    unsafe fn run(&self, worker: Worker<'_>);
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

/// The loads and stores of a step's body, laid out as matrices.
pub fn body_grids(step: &Step, layout: impl Fn(&[Strides]) -> Grid) -> impl Iterator<Item = Grid> {
    let loads = step.body.iter().filter_map(|instr| instr.kind.access());
    loads.chain(step.stores.iter().map(|store| &store.to)).map(move |access| layout(&access.axes))
}

/// Whether any of them has its neighbours down the columns.
pub fn transposes(step: &Step, layout: impl Fn(&[Strides]) -> Grid) -> bool {
    body_grids(step, layout).any(|grid| grid.is_transposed())
}

/// Compiles the body of a step with two axes, for tiles of at most this size.
fn epilogue(step: &Step, tile: [usize; 2]) -> Code {
    Code::new(step, &Grid::of, block_for(tile, transposes(step, Grid::of)), None)
}

/// A step, ready to run.
pub struct Dispatch {
    kernel: Box<dyn Kernel>,
    body: Code,
    pub demand: Demand,
    pub workers: usize,
}

impl Dispatch {
    pub fn new(step: &Step, isa: Isa, threads: usize) -> Self {
        fn boxed((kernel, body): (impl Kernel + 'static, Code)) -> (Box<dyn Kernel>, Code) {
            (Box::new(kernel), body)
        }
        let (kernel, body) = match &step.core {
            KernelKind::Map => boxed(map::Map::new(step)),
            KernelKind::Rows(rows) => boxed(rows::RowsKernel::new(step, rows)),
            KernelKind::Gemm(product @ Gemm { conv: Some(shape), .. }) if Depthwise::suits(shape) => {
                boxed(Depthwise::new(step, product, shape))
            }
            KernelKind::Gemm(product) => boxed(ProductKernel::new(step, product, isa, threads)),
            KernelKind::Int8Product(product) => boxed(int8::Int8Kernel::new(step, product)),
            KernelKind::Attention(attention) => boxed(AttentionKernel::new(step, attention, threads)),
            KernelKind::MaxPool(pool) => boxed(pool::Pooling::new(step, pool, false)),
            KernelKind::MaxPoolGrad(pool) => boxed(pool::Pooling::new(step, pool, true)),
            KernelKind::Scan { source, chunk, carry } => boxed(scan::Scan::new(step, source, *chunk, carry.as_ref())),
            // Sorted halves would only save time: sorting the keys anew gives the same indices.
            KernelKind::Sort { keys, descending, run, halves: _ } => {
                boxed(sort::Sort::new(step, keys, *descending, *run))
            }
            KernelKind::Custom { .. } => unreachable!("a plan with a custom kernel is refused before it is prepared"),
            KernelKind::Scatter { op, index, order, source } => {
                boxed(scatter::Scatter::new(step, *op, index, order, source))
            }
        };
        let demand = kernel.demand();
        let cycles = demand.cycles.saturating_add(body.cycles(step.axes.iter().product()));
        Self { workers: workers_for(cycles, threads).min(demand.tasks), kernel, body, demand }
    }

    /// The bytes that each of its workers needs.
    pub fn scratch_bytes(&self) -> usize {
        self.body.bytes + self.demand.scratch
    }

    /// # Safety
    /// The frame must have passed the plan's bounds check, and each worker's scratch memory must be large enough.
    pub unsafe fn run(&self, frame: &Frame<'_>, threads: &mut Threads, scratch: &[Allocation]) {
        threads.run(self.workers, self.demand.tasks, |worker, tasks| {
            let memory = scratch[worker].start();
            // SAFETY: the caller vouches for the frame and the memory, which no other worker uses.
            unsafe {
                let body = Machine::new(&self.body, frame, memory);
                self.kernel.run(Worker { frame, body, scratch: memory.add(self.body.bytes), tasks });
            }
        });
    }
}
