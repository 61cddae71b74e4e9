//! A kernel for each [`KernelKind`]. It cuts a step into tasks, and runs the epilogue on their tiles.

mod attention;
mod elementwise;
mod gemm;
pub mod int8;
mod pool;
mod reduce;
mod routines;
mod scan;
mod scatter;
mod sort;

use tefra_plan::{KernelKind, Step};

use self::attention::AttentionKernel;
use self::gemm::{DepthwiseKernel, GemmKernel};
use crate::context::LaunchContext;
use crate::expr::{CompiledExpr, Interpreter};
use crate::isa::Isa;
use crate::kernel::{ExprKernel, Kernel, Requirements, Worker, workers_for};
use crate::memory::Allocation;
use crate::threads::Threads;

/// A step, ready to run.
pub struct Dispatch {
    kernel: Box<dyn Kernel>,
    expr: CompiledExpr,
    pub requirements: Requirements,
    pub workers: usize,
}

impl Dispatch {
    pub fn new(step: &Step, isa: Isa, threads: usize) -> Self {
        fn boxed((kernel, expr): (impl Kernel + 'static, CompiledExpr)) -> (Box<dyn Kernel>, CompiledExpr) {
            (Box::new(kernel), expr)
        }
        let (kernel, expr) = match &step.kind {
            KernelKind::Elementwise => boxed(ExprKernel::elementwise(step)),
            KernelKind::Reduce(rows) => boxed(ExprKernel::reduce(step, rows)),
            KernelKind::Depthwise(conv) => boxed(DepthwiseKernel::new(step, conv)),
            KernelKind::Loop(_) => unreachable!("only a loop's body has kernels"),
            KernelKind::Gemm(gemm) => boxed(GemmKernel::new(step, gemm, isa, threads)),
            KernelKind::Int8Gemm(gemm) => boxed(int8::Int8Kernel::new(step, gemm)),
            KernelKind::Attention(attention) => boxed(AttentionKernel::new(step, attention, threads)),
            KernelKind::MaxPool(pool) => boxed(pool::PoolKernel::new(step, pool, false)),
            KernelKind::MaxPoolGrad(pool) => boxed(pool::PoolKernel::new(step, pool, true)),
            KernelKind::Scan { op, source, factors, chunk, carry } => {
                boxed(scan::Scan::new(step, *op, source, [factors, carry].map(Option::as_ref), *chunk))
            }
            KernelKind::Routine(routine) => boxed(routines::RoutineKernel::new(step, routine, isa)),
            // Sorted halves would only save time: sorting the keys anew gives the same indices.
            KernelKind::Sort { keys, descending, run, halves: _, only } => {
                boxed(sort::Sort::new(step, keys, *descending, *run, *only))
            }
            KernelKind::Custom { .. } => unreachable!("a plan with a custom kernel is refused before it is prepared"),
            KernelKind::Scatter { op, index, order, source, .. } => {
                boxed(scatter::Scatter::new(step, *op, index, order, source))
            }
        };
        let requirements = kernel.requirements();
        let cycles = requirements.cycles.saturating_add(expr.cycles(step.axes.iter().product()));
        Self { workers: workers_for(cycles, threads).min(requirements.tasks), kernel, expr, requirements }
    }

    /// The bytes that each of its workers needs.
    pub fn scratch_bytes(&self) -> usize {
        self.expr.bytes + self.requirements.scratch
    }

    /// # Safety
    /// The context must have passed the plan's bounds check, and each worker's scratch memory must be large enough.
    pub unsafe fn run(&self, context: &LaunchContext<'_>, threads: &mut Threads, scratch: &[Allocation]) {
        threads.run(self.workers, self.requirements.tasks, |worker, tasks| {
            let memory = scratch[worker].start();
            // SAFETY: the caller guarantees the context and the memory, which no other worker uses.
            unsafe {
                let expr = Interpreter::new(&self.expr, context, memory);
                self.kernel.run(Worker { context, expr, scratch: memory.add(self.expr.bytes), tasks });
            }
        });
    }
}
