//! The [`Backend`] itself, which ties queues, memory and pipelines together.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tefra_graph::Site;
use tefra_kernels::Kernel;
use tefra_plan::{
    Backend, BackendError, Buffer, Capabilities, Counters, DeviceReport, DiskCache, FaultCell, Launch, Memory,
    PipelineStatistics, Plan, SizeMode, Step,
};
use tefra_profiler::metrics::{Metric, Source};
use tefra_profiler::{ProbeRequest, Profiler, Sample, ShaderClock, Timing};

use crate::block::MemoryKind;
use crate::check::Verdicts;
use crate::device::Device;
use crate::fault::VulkanFaultCell;
use crate::instance::Instance;
use crate::options::Options;
use crate::pipeline_cache::Pipelines;
use crate::pool::{FirstWriter, Lease, Pool};
use crate::program::{Arguments, Program, generate_kernels, recipes};
use crate::queue::Queue;
use crate::{Result, exit};

/// The submissions that may be unfinished once a launch of one batch has returned.
pub const IN_FLIGHT: usize = 3;

/// State that is carried from one launch to the next.
#[derive(Default)]
pub struct LaunchState {
    /// The numbers of the latest submissions, oldest first.
    recent: VecDeque<u64>,
    addresses: Vec<u64>,
}

pub struct Vulkan {
    pub compute: Arc<Queue>,
    /// The queue for staged copies, if they need not share the one for kernels.
    pub transfer_queue: Option<Queue>,
    pub pool: Arc<Pool>,
    pub pipelines: Pipelines,
    pub device: Arc<Device>,
    pub profiler: Arc<Profiler>,
    pub counters: Arc<Counters>,
    pub verdicts: Mutex<Verdicts>,
    /// The clock of in-kernel timers, once it has been looked for.
    pub shader_clock: Mutex<Option<Option<ShaderClock>>>,
    pub launches: Mutex<LaunchState>,
    pub subgroup_width: Mutex<Option<usize>>,
    clock_advances: OnceLock<bool>,
}

impl Vulkan {
    pub fn open(
        instance: &Instance,
        index: usize,
        options: &Options,
        profiler: Arc<Profiler>,
        counters: Arc<Counters>,
    ) -> Result<Self> {
        let physical = instance.devices.get(index).ok_or_else(|| {
            let count = instance.devices.len();
            BackendError::Unsupported(format!("there is no vulkan:{index}: Vulkan lists {count}; see `tefra devices`"))
        })?;
        if let Some(reason) = physical.unusable() {
            return Err(BackendError::Unsupported(reason.to_string()));
        }
        if options.validate && !instance.validated {
            return Err(BackendError::Unsupported(
                "TEFRA_VALIDATE is on, but VK_LAYER_KHRONOS_validation is not installed; install it (Debian and \
                 Ubuntu: vulkan-validationlayers), or unset the variable"
                    .into(),
            ));
        }
        let _driver = exit::hold();
        let device = Arc::new(Device::new(instance, physical, options)?);
        let queue = |id, after| Queue::new(device.clone(), id, profiler.clone(), after);
        let compute = Arc::new(queue(device.compute, None)?);
        let transfer_queue = device.transfer.map(|id| queue(id, Some(compute.clone()))).transpose()?;
        let pool = Arc::new(Pool::new(instance, device.clone(), compute.timeline.clone(), counters.clone())?);
        let disk = DiskCache::new(options.cache.clone());
        Ok(Self {
            pipelines: Pipelines::new(device.clone(), disk, counters.clone())?,
            compute,
            transfer_queue,
            pool,
            device,
            profiler,
            counters,
            verdicts: Mutex::default(),
            shader_clock: Mutex::default(),
            launches: Mutex::default(),
            subgroup_width: Mutex::default(),
            clock_advances: OnceLock::new(),
        })
    }

    /// Does work that calls the driver, on a healthy device, and fails if it leaves the device otherwise.
    pub fn call<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.device.check_health()?;
        let _driver = exit::hold();
        let result = work()?;
        self.device.check_health()?;
        Ok(result)
    }

    /// A program from one kernel for each step, written for subgroups of the default or the given width.
    pub fn link(&self, plan: &Plan, kernels: Vec<Kernel>, width: Option<usize>) -> Result<tefra_plan::Program> {
        self.device.check_health()?;
        let program = Program::new(&self.device, &self.pipelines, plan, kernels, width)?;
        self.device.check_health()?;
        Ok(Box::new(Arc::new(program)))
    }

    fn allocate_for(&self, writer: FirstWriter, bytes: usize) -> Result<Buffer> {
        self.device.check_health()?;
        let location = self.pool.output_location(bytes);
        match self.pool.reuse(location, bytes, writer) {
            Some(buffer) => Ok(Box::new(buffer)),
            None => Ok(Box::new(self.call(|| self.pool.take(location, bytes, writer))?)),
        }
    }

    /// As [`Backend::prepare`], with no check.
    pub fn prepare_unchecked(&self, plan: &Plan, sizes: SizeMode) -> Result<tefra_plan::Program> {
        let width = *self.subgroup_width.lock();
        self.link(plan, generate_kernels(plan, &self.device.physical.limits(width), sizes)?, width)
    }

    /// Builds a plan's program, and meanwhile checks those of its kernels that have not been used yet.
    fn checked(&self, plan: &Plan, build: impl FnOnce() -> Result<tefra_plan::Program>) -> Result<tefra_plan::Program> {
        let unchecked = self.unchecked_kernels(plan);
        if unchecked.is_empty() {
            return build();
        }
        std::thread::scope(|scope| {
            let check = scope.spawn(|| self.check_kernels(&unchecked));
            let program = build();
            check.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(program)
        })
    }

    fn probe_clock(&self) -> Result<bool> {
        if let Some(&advances) = self.clock_advances.get() {
            return Ok(advances);
        }
        let advances = self.compute.probe_clock()?;
        Ok(*self.clock_advances.get_or_init(|| advances))
    }

    /// How to time the next work. A clock that the driver cannot calibrate is measured first.
    pub fn timing(&self) -> Result<Timing> {
        let timing = self.profiler.timing();
        if timing != Timing::Off && self.device.calibrate.is_none() {
            self.probe_clock()?;
        }
        Ok(timing)
    }

    pub fn table(&self, bytes: usize) -> Result<Option<Lease>> {
        if bytes == 0 {
            return Ok(None);
        }
        let mapped = self.pool.take_mapped(bytes)?;
        mapped.map_or_else(|| self.pool.take(MemoryKind::Host, bytes, FirstWriter::Other), Ok).map(Some)
    }

    pub fn faults_of<'a>(&self, launch: &Launch<'a>) -> Result<&'a VulkanFaultCell> {
        let faults = (launch.faults as &dyn Any).downcast_ref::<VulkanFaultCell>();
        faults.ok_or_else(|| BackendError::Unsupported("the fault cell is another device's".into()))
    }

    /// `sites` is empty, or has the site of each step for its markers. Work that is not the script's has no decisions to
    /// be attributed to, so it is not `profiled`.
    pub fn submit(&self, launch: &Launch<'_>, sites: &[Site], profiled: bool) -> Result<()> {
        let program = Program::recognize(&self.device, launch)?;
        let faults = self.faults_of(launch)?;
        let fault_cell = self.pool.recognize(&faults.on_device)?.address;
        let batches: SmallVec<[_; 4]> = launch.plan.submissions().collect();
        if batches.is_empty() {
            return Ok(());
        }
        // Compilers on other threads, ours or a software driver's, register exit handlers after the submission.
        exit::reregister_on_thread_exit();
        let LaunchState { recent, addresses } = &mut *self.launches.lock();
        addresses.clear();
        for &memory in launch.bindings {
            addresses.push(self.pool.recognize(memory)?.address);
        }
        if recent.len() == IN_FLIGHT {
            self.compute.timeline.wait(recent[0])?;
        }
        let timing = if profiled { self.timing()? } else { Timing::Off };
        let table = self.table(program.table_bytes)?;
        let arguments = Arguments { launch, addresses, fault_cell, table: table.as_ref(), sites, timers: 0 };
        program.log(launch.plan);

        let mut barriers = 0;
        let record = |index: usize, frame: &mut _| {
            barriers += program.record(frame, batches[index].clone(), &arguments, timing)?;
            Ok(())
        };
        let mark = |number| {
            let bindings = launch.bindings.iter().flat_map(|&memory| self.pool.recognize(memory));
            bindings.chain(&table).chain([&faults.on_device, &faults.mirror]).for_each(|buffer| buffer.used_by(number));
        };
        let last = self.compute.submit(batches.len(), record, mark)?;
        recent.extend(last + 1 - batches.len() as u64..=last);
        recent.drain(..recent.len().saturating_sub(IN_FLIGHT));
        self.counters.submissions.add(batches.len());
        self.counters.barriers.add(barriers);
        Ok(())
    }
}

impl Backend for Vulkan {
    fn report(&self) -> DeviceReport {
        self.verdicts.lock().amend(self.device.physical.report())
    }

    fn capabilities(&self) -> Capabilities {
        let (physical, width) = (&self.device.physical, *self.subgroup_width.lock());
        physical.capabilities(self.verdicts.lock().narrow(physical.limits(width)))
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.allocate_for(FirstWriter::Launch, bytes)
    }

    fn allocate_scratch(&self, bytes: usize) -> Result<Buffer> {
        self.allocate_for(FirstWriter::Scratch, bytes)
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        Ok(Box::new(self.call(|| self.copy_to_device(bytes, self.timing()? != Timing::Off))?))
    }

    fn download(&self, memory: &dyn Memory, offset: usize, into: &mut [u8]) -> Result<()> {
        let buffer = self.pool.recognize(memory)?;
        self.call(|| self.copy_to_host(buffer, offset, into, self.timing()? != Timing::Off))
    }

    fn is_ready(&self, memory: &dyn Memory) -> Result<bool> {
        let buffer = self.pool.recognize(memory)?;
        self.call(|| {
            let ready = self.compute.timeline.has_finished(buffer.last_use())?;
            self.compute.retire()?;
            Ok(ready)
        })
    }

    fn fault_cell(&self) -> Result<Box<dyn FaultCell>> {
        Ok(Box::new(self.call(|| VulkanFaultCell::new(self))?))
    }

    fn prepare(&self, plan: &Plan, sizes: SizeMode) -> Result<tefra_plan::Program> {
        self.checked(plan, || self.prepare_unchecked(plan, sizes))
    }

    fn prepare_if_built(&self, plan: &Plan, sizes: SizeMode) -> Result<Option<tefra_plan::Program>> {
        let width = *self.subgroup_width.lock();
        let kernels = generate_kernels(plan, &self.device.physical.limits(width), sizes)?;
        let is_built = self.pipelines.has_built(&recipes(&self.device, plan, &kernels, width)?);
        is_built.then(|| self.checked(plan, || self.link(plan, kernels, width))).transpose()
    }

    fn custom_shared_bytes(&self, step: &Step) -> Result<u64> {
        crate::custom::custom_shared_bytes(step, &self.device.physical.limits(*self.subgroup_width.lock()))
    }

    fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        // A validation error in the submission itself is left to the next call, since bindings have been written.
        self.device.check_health()?;
        let _driver = exit::hold();
        self.submit(launch, &[], true)
    }

    fn launch_instrumented(
        &self,
        launch: &Launch<'_>,
        sizes: SizeMode,
        sites: &[Site],
        wanted: &ProbeRequest,
    ) -> Result<Vec<Sample>> {
        self.submit_instrumented(launch, sizes, sites, wanted)
    }

    fn shader_clock(&self) -> Result<Option<ShaderClock>> {
        let known = &mut *self.shader_clock.lock();
        if known.is_none() {
            *known = Some(self.choose_clock()?);
        }
        Ok(known.flatten())
    }

    fn metrics(&self) -> Result<Vec<Metric>> {
        self.driver_metrics()
    }

    fn why_no_metrics(&self, source: Source) -> &'static str {
        match source {
            Source::HardwareCounters if self.device.physical.optional.perf_counters => {
                "none were found when the device was opened; metrics must be enabled before that"
            }
            Source::HardwareCounters => "the driver lacks VK_KHR_performance_query",
            Source::PipelineStatistics => "the driver lacks pipelineStatisticsQuery",
            Source::Compiler => "VK_KHR_pipeline_executable_properties is missing, gives nothing, or is switched off",
            Source::InKernelTimers => "the driver lacks VK_KHR_shader_clock, or its clock does not count up",
            _ => "its timestamps are unsupported or do not advance",
        }
    }

    fn counter_passes(&self, counters: &[u32]) -> u32 {
        let _driver = exit::hold();
        self.device.hardware.as_ref().map_or(1, |hardware| hardware.passes(counters))
    }

    fn mark(&self, name: Option<&str>) {
        let _driver = exit::hold();
        self.compute.with_handle(|queue| self.device.mark_queue(queue, name));
    }

    fn synchronize(&self) -> Result<()> {
        let queues = self.transfer_queue.iter().chain([&*self.compute]);
        self.call(|| queues.into_iter().try_for_each(|queue| queue.finish(queue.timeline.submitted())))
    }

    fn release_memory(&self) {
        if let Err(error) = self.call(|| self.pool.release()) {
            tracing::warn!(%error, "pooled memory could not be released");
        }
    }

    fn clock_advances(&self) -> bool {
        self.call(|| self.probe_clock()).unwrap_or(false)
    }

    fn pipeline_statistics(&self) -> Vec<PipelineStatistics> {
        let _driver = exit::hold();
        self.pipelines.statistics()
    }

    fn spills(&self, program: &tefra_plan::Program, step: usize) -> u64 {
        let _driver = exit::hold();
        program.downcast_ref::<Arc<Program>>().map_or(0, |program| program.spills(step))
    }

    fn set_subgroup_width(&self, width: Option<usize>) -> Result<()> {
        let physical = &self.device.physical;
        let refusal = match (width, physical.optional.subgroup_range) {
            (Some(width), None) => format!("cannot pin subgroups to {width}: it lacks subgroupSizeControl"),
            (Some(width), Some((least, most))) if !width.is_power_of_two() || !(least..=most).contains(&width) => {
                format!("has no subgroups of {width}: expected a power of two from {least} to {most}")
            }
            _ => {
                *self.subgroup_width.lock() = width;
                return Ok(());
            }
        };
        Err(BackendError::Unsupported(format!("{} {refusal}", physical.name())))
    }
}
