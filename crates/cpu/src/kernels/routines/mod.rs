//! Routines. Each sees its operands as slices, and each of its tasks writes its own part of the result.

mod ctc;
mod fft;
mod lu;
mod scatter;
mod sparse;
mod triangular;

use std::ops::Range;

use tefra_plan::{Access, Routine, RoutineKind, Step};

use crate::context::LaunchContext;
use crate::expr::CompiledExpr;
use crate::isa::{Isa, VECTOR};
use crate::kernel::{Kernel, Requirements, Worker};
use crate::view::origin;

/// What differs from routine to routine.
trait Body: Send + Sync {
    fn requirements(&self) -> Requirements;

    /// # Safety
    /// The call must have the operands and the result of the routine's sizes, and the scratch memory that it required.
    unsafe fn run(&self, call: &Call<'_>, task: usize);
}

pub struct RoutineKernel {
    body: Box<dyn Body>,
    inputs: Vec<Access>,
    result: Access,
}

/// The memory of one launch, as one worker has it.
struct Call<'a> {
    isa: Isa,
    kernel: &'a RoutineKernel,
    context: &'a LaunchContext<'a>,
    scratch: *mut u8,
}

impl<'a> Call<'a> {
    /// # Safety
    /// `T` must be the operand's type.
    unsafe fn input<T>(&self, number: usize) -> &'a [T] {
        let access = &self.kernel.inputs[number];
        // SAFETY: the access is dense, the context has checked its bounds, and no step of this level writes it.
        unsafe { std::slice::from_raw_parts(origin(access, self.context).cast(), access.axes[0].count()) }
    }

    /// # Safety
    /// `T` must be the result's type, and nothing else may refer to these elements.
    unsafe fn result<T>(&self, elements: Range<usize>) -> &'a mut [T] {
        let access = &self.kernel.result;
        assert!(elements.end <= access.axes[0].count(), "a routine leaves its result; this is a bug in Tefra");
        // SAFETY: the access is dense, and the context has checked its bounds.
        unsafe {
            std::slice::from_raw_parts_mut(origin(access, self.context).cast::<T>().add(elements.start), elements.len())
        }
    }

    /// # Safety
    /// The scratch memory must hold `count` of `T` after `skipped` bytes, and nothing else may refer to them.
    unsafe fn scratch<T>(&self, skipped: usize, count: usize) -> &'a mut [T] {
        // SAFETY: the caller guarantees the room.
        unsafe { std::slice::from_raw_parts_mut(self.scratch.add(skipped).cast(), count) }
    }
}

impl RoutineKernel {
    pub fn new(step: &Step, routine: &Routine, isa: Isa) -> (Self, CompiledExpr) {
        let result = step.stores[0].to.clone();
        let body: Box<dyn Body> = match routine.kind {
            RoutineKind::Fft(sizes) => fft::body(sizes, isa),
            RoutineKind::FftStage(..) => unreachable!("only a GPU runs an FFT in stages"),
            RoutineKind::CtcLattice { times, batch, states } => Box::new(ctc::Lattice { times, batch, states }),
            RoutineKind::Lu { batch, rows, columns, pivots } => Box::new(lu::Lu { batch, rows, columns, pivots }),
            RoutineKind::SolveTriangular { batch, size, columns, upper, unit } => {
                Box::new(triangular::Substitution { batch, size, columns, upper, unit })
            }
            RoutineKind::SparseMatmul { rows, width, entries, taps, .. } => {
                Box::new(sparse::SparseMatmul { rows, width, entries, taps })
            }
            RoutineKind::Scatter { op, width } => {
                Box::new(scatter::Scatter { op, dtype: result.dtype, width, count: step.axes[0] })
            }
        };
        (Self { body, inputs: routine.inputs.clone(), result }, CompiledExpr::default())
    }
}

impl Kernel for RoutineKernel {
    fn requirements(&self) -> Requirements {
        self.body.requirements()
    }

    unsafe fn run(&self, worker: Worker<'_>) {
        let call = Call { isa: worker.context.isa, kernel: self, context: worker.context, scratch: worker.scratch };
        for task in worker.tasks {
            // SAFETY: the caller guarantees the worker, and the body was made for these operands.
            unsafe { self.body.run(&call, task) }
        }
    }
}
