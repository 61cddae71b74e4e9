//! The back end as the runtime sees it. A launch runs to its end before it returns, and launches take turns.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;
use tefra_plan::{
    Backend, BackendError, Buffer, Capabilities, Counters, DeviceReport, FaultCell, Launch, Memory, Plan, Program,
    SizeMode,
};
use tefra_profiler::{Profile, Profiler, Timing, now};

use crate::bounds::Bounds;
use crate::context::{FirstFault, LaunchContext};
use crate::isa::Isa;
use crate::kernels::Dispatch;
use crate::memory::{Allocation, MemoryPool};
use crate::numa::Nodes;
use crate::system;
use crate::threads::Threads;

/// Starts the CPU back end, with as many threads as `TEFRA_THREADS` says, or else one for each core.
pub fn open(profiler: Arc<Profiler>, counters: Arc<Counters>) -> Result<Box<dyn Backend>, BackendError> {
    Ok(Box::new(Cpu::new(Isa::best(), system::thread_count()?, profiler, counters)?))
}

pub struct Cpu {
    isa: Isa,
    thread_count: usize,
    /// Held for the whole of a launch.
    threads: Mutex<Threads>,
    memory: Arc<MemoryPool>,
    nodes: Nodes,
    profiler: Arc<Profiler>,
    counters: Arc<Counters>,
}

struct Prepared {
    /// Those of each step's body.
    dispatches: Vec<Vec<Dispatch>>,
    bounds: Bounds,
    /// The bytes of scratch memory that each worker needs.
    scratch: Vec<usize>,
}

impl Prepared {
    /// Logs each dispatch with its shape and its grid of tasks, if anything listens.
    fn log(&self, plan: &Plan) {
        if tracing::enabled!(target: "tefra::dispatch", tracing::Level::TRACE) {
            for ((step, kernel), body) in plan.steps.iter().zip(&plan.labels).zip(&self.dispatches) {
                let (grid, threads) = ([body[0].requirements.tasks], body[0].workers);
                tracing::trace!(target: "tefra::dispatch", ?kernel, shape = ?step.axes, ?grid, threads, level = step.level);
            }
        }
    }
}

/// Marks the bindings of a launch as in use for as long as it lives.
struct InUse<'a>(Vec<&'a Allocation>);

impl<'a> InUse<'a> {
    fn new(bindings: &[&'a dyn Memory]) -> Result<Self, BackendError> {
        let bindings = bindings.iter().map(|&memory| own(memory, "memory"));
        let bindings: Vec<&Allocation> = bindings.collect::<Result<_, _>>()?;
        for binding in &bindings {
            binding.launches.fetch_add(1, Release);
        }
        Ok(Self(bindings))
    }
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        for binding in &self.0 {
            binding.launches.fetch_sub(1, Release);
        }
    }
}

fn own<'a, T: Any>(thing: &'a dyn Any, what: &str) -> Result<&'a T, BackendError> {
    thing.downcast_ref().ok_or_else(|| BackendError::Driver(format!("the CPU back end was given another's {what}")))
}

impl Cpu {
    pub fn new(
        isa: Isa,
        thread_count: usize,
        profiler: Arc<Profiler>,
        counters: Arc<Counters>,
    ) -> Result<Self, BackendError> {
        let limit = system::memory_bytes().and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX);
        let threads = Mutex::new(Threads::new(thread_count)?);
        let memory = MemoryPool::new(limit);
        Ok(Self { isa, thread_count, threads, memory, nodes: Nodes::default(), profiler, counters })
    }

    /// Memory on the home node, if there is one.
    fn allocate_local(&self, bytes: usize) -> Result<Allocation, BackendError> {
        self.nodes.home().as_ref().unwrap_or(&self.memory).allocate(bytes)
    }

    fn filled(&self, memory: Allocation, bytes: &[u8]) -> Buffer {
        assert_eq!(memory.bytes(), bytes.len());
        // SAFETY: the allocation is this long, and nothing else knows of it yet.
        self.timed_copy("upload", || unsafe { memory.start().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) });
        Box::new(memory)
    }

    fn timed_copy(&self, label: &str, copy: impl FnOnce()) {
        if self.profiler.timing() == Timing::Off {
            return copy();
        }
        let started = now();
        copy();
        let duration = now() - started;
        let mut profile = Profile::new(started, duration);
        profile.push(label.into(), Default::default(), duration, None);
        self.profiler.publish(profile);
    }

    fn submit(&self, launch: &Launch<'_>, batch: Range<usize>, mut run: impl FnMut(usize)) {
        let steps = &launch.plan.steps[batch.clone()];
        self.counters.submissions.add(1);
        self.counters.barriers.add(steps.windows(2).filter(|pair| pair[0].level != pair[1].level).count());
        if self.profiler.timing() == Timing::Off {
            return batch.for_each(run);
        }
        let mut marks = Vec::with_capacity(batch.len() + 1);
        marks.push(now());
        for step in batch.clone() {
            run(step);
            marks.push(now());
        }
        let mut profile = Profile::new(marks[0], marks[batch.len()] - marks[0]);
        for (step, ends) in batch.zip(marks.windows(2)) {
            let (label, id) = (launch.plan.labels[step].clone(), launch.ids.get(step));
            profile.push(label, ends[0] - marks[0], ends[1] - ends[0], Some(id));
        }
        self.profiler.publish(profile);
    }
}

impl Backend for Cpu {
    fn report(&self) -> DeviceReport {
        system::describe(self.isa, Some(self.thread_count))
    }

    fn capabilities(&self) -> Capabilities {
        let most = isize::MAX as usize;
        Capabilities {
            max_buffer_bytes: most,
            max_elements: most,
            submission_flops: u64::MAX,
            gpu: None,
            integers: crate::kernels::int8::units(),
        }
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer, BackendError> {
        Ok(Box::new(self.allocate_local(bytes)?))
    }

    fn allocate_scratch(&self, bytes: usize) -> Result<Buffer, BackendError> {
        Ok(Box::new(self.nodes.home().as_ref().unwrap_or(&self.memory).allocate_scratch(bytes)?))
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer, BackendError> {
        Ok(self.filled(self.allocate_local(bytes.len())?, bytes))
    }

    fn upload_to_node(&self, node: Option<u32>, bytes: &[u8]) -> Result<Buffer, BackendError> {
        let pool = node.map_or_else(|| Ok(self.memory.clone()), |node| self.nodes.pool(node))?;
        Ok(self.filled(pool.allocate(bytes.len())?, bytes))
    }

    fn set_home_node(&self, node: Option<u32>) -> Result<(), BackendError> {
        self.nodes.set_home(node)
    }

    fn download(&self, memory: &dyn Memory, offset: usize, into: &mut [u8]) -> Result<(), BackendError> {
        let memory: &Allocation = own(memory, "memory")?;
        let (wanted, held) = (into.len(), memory.bytes());
        if offset.checked_add(wanted).is_none_or(|end| end > held) {
            return Err(BackendError::Driver(format!("cannot read {wanted} bytes at {offset} of a buffer of {held}")));
        }
        // The lock goes to waiting launches in their order, so it is ours only after earlier launches have run.
        let _turn = (memory.launches.load(Acquire) > 0).then(|| self.threads.lock());
        // SAFETY: the range is within the allocation, and the launches that write it have finished.
        self.timed_copy("download", || unsafe { memory.start().add(offset).copy_to(into.as_mut_ptr(), wanted) });
        Ok(())
    }

    fn is_ready(&self, memory: &dyn Memory) -> Result<bool, BackendError> {
        Ok(own::<Allocation>(memory, "memory")?.launches.load(Acquire) == 0)
    }

    fn fault_cell(&self) -> Result<Box<dyn FaultCell>, BackendError> {
        Ok(Box::new(FirstFault::default()))
    }

    fn prepare(&self, plan: &Plan, _: SizeMode) -> Result<Program, BackendError> {
        for step in &plan.steps {
            if let tefra_plan::KernelKind::Custom { kernel, .. } = &step.kind {
                return Err(BackendError::Unsupported(format!(
                    "the kernel {:?} is GLSL, which the CPU back end cannot run; use a Vulkan device, or give it a form \
                     for the CPU with Kernel::on_cpu",
                    kernel.name
                )));
            }
        }
        let dispatch = |step| Dispatch::new(step, self.isa, self.thread_count);
        let dispatches: Vec<Vec<_>> =
            plan.steps.iter().map(|step| step.body().iter().map(dispatch).collect()).collect();
        let needs =
            |worker| dispatches.iter().flatten().filter(|d| worker < d.workers).map(Dispatch::scratch_bytes).max();
        let scratch = (0..self.thread_count).map_while(needs).collect();
        Ok(Box::new(Prepared { dispatches, bounds: Bounds::of(plan)?, scratch }))
    }

    fn launch(&self, launch: &Launch<'_>) -> Result<(), BackendError> {
        let prepared: &Prepared = own(&**launch.program, "program")?;
        let bindings = InUse::new(launch.bindings)?;
        let mut context = LaunchContext::new(self.isa, launch, &bindings.0, own(launch.faults, "fault cell")?);
        prepared.bounds.check(&context)?;
        let mut threads = self.threads.lock();
        let _pinned = self.nodes.pin(&threads, &bindings.0)?;
        let scratch =
            prepared.scratch.iter().map(|&bytes| self.allocate_local(bytes)).collect::<Result<Vec<_>, _>>()?;
        prepared.log(launch.plan);
        for batch in &launch.plan.batches {
            self.submit(launch, batch.clone(), |step| {
                for turn in 0..launch.plan.steps[step].turns() {
                    if let Some(repeated) = launch.plan.steps[step].as_loop() {
                        context.set_scalar(repeated.counter, turn as u64);
                    }
                    for dispatch in &prepared.dispatches[step] {
                        // SAFETY: the bounds were checked above, and the scratch has the sizes that `prepare` found.
                        unsafe { dispatch.run(&context, &mut threads, &scratch) };
                    }
                }
                context.end_step();
            });
        }
        // In reverse, so that the pool gives each worker the same block, warm in its cache, next time.
        scratch.into_iter().rev().for_each(drop);
        parking_lot::MutexGuard::unlock_fair(threads);
        Ok(())
    }

    fn synchronize(&self) -> Result<(), BackendError> {
        drop(self.threads.lock());
        Ok(())
    }

    fn release_memory(&self) {
        self.memory.release();
        self.nodes.release();
    }

    fn clock_advances(&self) -> bool {
        true
    }
}
