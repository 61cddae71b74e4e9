//! A kernel for each kind of core: it cuts a step into tasks, and feeds their tiles to the body.

mod attention;
mod elementwise;
mod gemm;
pub mod int8;
mod pool;
mod reduce;
mod scan;
mod scatter;
mod sort;

use tefra_plan::{Gemm, KernelKind, Step};

use self::attention::AttentionKernel;
use self::gemm::{Depthwise, ProductKernel};
use crate::expr::{Code, Machine};
use crate::frame::Frame;
use crate::isa::Isa;
use crate::kernel::{Demand, Kernel, Worker, workers_for};
use crate::memory::Allocation;
use crate::threads::Threads;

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
            KernelKind::Map => boxed(elementwise::Map::new(step)),
            KernelKind::Rows(rows) => boxed(reduce::RowsKernel::new(step, rows)),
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
