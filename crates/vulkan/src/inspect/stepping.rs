//! Running a plan one dispatch at a time, with the host waiting for each, so that each can be measured on its own.

use std::sync::Arc;

use ash::vk;
use tefra_kernels::{Clocks, Records};
use tefra_plan::{BackendError, GpuLimits, Implementation, Launch, Plan, SizeMode, Step};
use tefra_profiler::{KernelTimes, Probe, ProbeRequest, Sample, Timing};

use super::counters::CounterSession;

use super::records;
use crate::Result;
use crate::backend::Vulkan;
use crate::block::MemoryKind;
use crate::commands::QueryPool;
use crate::frame::Frame;
use crate::pool::{FirstWriter, Lease};
use crate::program::{Arguments, Program};

/// A plan's kernels with their timers compiled in, and buffers for the records of the largest.
pub struct TimedProgram {
    pub program: Arc<Program>,
    layouts: Vec<Records>,
    on_device: Lease,
    on_host: Lease,
    clocks: Clocks,
}

/// Makes an error final: a launch that has begun to write its bindings cannot be retried.
fn not_retryable(error: BackendError) -> BackendError {
    match error {
        BackendError::Lost(_) => error,
        _ => BackendError::Driver(format!("a launch that was being measured stopped part of the way: {error}")),
    }
}

/// Whether timers cannot see inside a step.
fn is_opaque(step: &Step, limits: &GpuLimits) -> bool {
    step.as_loop().is_some() || step.kind.implementation(Some(limits)) == Implementation::Hopper
}

/// The bindings that a step both reads and writes in one place, so that running it again would change its result.
fn updated_in_place(plan: &Plan, step: usize) -> Vec<usize> {
    let step = &plan.steps[step];
    let written = step.stores.iter().map(|store| plan.place(store.to.buffer));
    let updated = written.filter(|&place| step.reads().any(|access| plan.place(access.buffer) == place));
    let mut bindings: Vec<_> = updated.map(|place| place.binding).collect();
    bindings.sort_unstable();
    bindings.dedup();
    bindings
}

impl Vulkan {
    pub(super) fn with_timers(&self, plan: &Plan, sizes: SizeMode, clocks: Clocks) -> Result<TimedProgram> {
        let width = *self.subgroup_width.lock();
        let limits = self.device.physical.limits(width);
        let (mut kernels, mut layouts) = (Vec::new(), Vec::new());
        for step in &plan.steps {
            if is_opaque(step, &limits) {
                kernels.extend(tefra_kernels::kernels(std::slice::from_ref(step), &limits, sizes)?);
                layouts.push(Records::default());
            } else {
                let (shader, records) = tefra_kernels::timed_shader(step, &limits, sizes, clocks)?;
                kernels.push(shader.into());
                layouts.push(records);
            }
        }
        let program = Arc::new(Program::new(&self.device, &self.pipelines, plan, kernels, width)?);
        let bytes = layouts.iter().map(Records::bytes).max().unwrap_or(0);
        let take = |location| self.call(|| self.pool.take(location, bytes, FirstWriter::Other));
        Ok(TimedProgram {
            program,
            layouts,
            on_device: take(MemoryKind::Device)?,
            on_host: take(MemoryKind::Host)?,
            clocks,
        })
    }

    /// Fills in a sample for each step. Everything is allocated before the first runs.
    pub(super) fn step_through(
        &self,
        program: &Arc<Program>,
        arguments: Arguments<'_>,
        timed: Option<&TimedProgram>,
        wanted: &ProbeRequest,
        samples: &mut [Sample],
    ) -> Result<()> {
        let (device, plan, timing) = (&self.device, arguments.launch.plan, self.timing()?);
        if !wanted.counters.is_empty() {
            return self.collect_counters(program, &arguments, &wanted.counters, samples);
        }
        let info = vk::QueryPoolCreateInfo::default()
            .query_type(vk::QueryType::PIPELINE_STATISTICS)
            .pipeline_statistics(vk::QueryPipelineStatisticFlags::COMPUTE_SHADER_INVOCATIONS)
            .query_count(1);
        let queries = (wanted.invocations && device.physical.optional.invocations)
            .then(|| QueryPool::new(device, &info))
            .transpose()?;
        let arguments = Arguments { timers: timed.map_or(0, |timed| timed.on_device.address), ..arguments };

        let limits = device.physical.limits(None);
        for (step, sample) in samples.iter_mut().enumerate() {
            if timed.is_some() && is_opaque(&plan.steps[step], &limits) {
                sample.timers = Some(KernelTimes::opaque(&plan.labels[step]));
            }
            let timed = timed.filter(|timed| timed.layouts[step].bytes() > 0);
            let run = |part| {
                let record = |_, frame: &mut Frame| {
                    self.record_part(frame, (program, &arguments, [step, part]), timing, timed, queries.as_ref())
                };
                self.compute.finish(self.compute.submit(1, record, drop)?)?;
                self.counters.submissions.add(1);
                queries.as_ref().map_or(Ok(0), |queries| Ok(queries.read([0])?[0]))
            };
            let invocations = (0..plan.steps[step].parts).map(run).sum::<Result<u64>>();
            let invocations = invocations.map_err(not_retryable).inspect_err(|_| self.compute.timeline.drain())?;
            sample.figures.extend(queries.is_some().then_some((Probe::Invocations, invocations as f64)));
            if let Some(TimedProgram { layouts, on_host, clocks, .. }) = timed {
                let mut words = vec![[0; 4]; layouts[step].bytes() / 4];
                // SAFETY: the copy has finished.
                unsafe { on_host.read(0, words.as_flattened_mut()) };
                let words: Vec<_> = words.into_iter().map(u32::from_le_bytes).collect();
                sample.timers = Some(records::read(&plan.labels[step], &layouts[step], &words, clocks.device));
            }
        }
        Ok(())
    }

    fn record_part(
        &self,
        frame: &mut Frame,
        (program, arguments, [step, part]): (&Arc<Program>, &Arguments<'_>, [usize; 2]),
        timing: Timing,
        timed: Option<&TimedProgram>,
        queries: Option<&QueryPool>,
    ) -> Result<()> {
        let (device, commands) = (&self.device, frame.commands);
        let bytes = timed.map_or(0, |timed| timed.layouts[step].bytes() as u64);
        // SAFETY: the frame is recording; the records fit both buffers, and they and the query outlive the wait for it.
        unsafe {
            if let Some(timed) = timed.filter(|_| part == 0) {
                device.raw.cmd_fill_buffer(commands, timed.on_device.buffer, 0, bytes, 0);
                device.full_barrier(commands, true);
            }
            if let Some(queries) = queries {
                device.raw.cmd_reset_query_pool(commands, queries.raw, 0, 1);
                device.raw.cmd_begin_query(commands, queries.raw, 0, vk::QueryControlFlags::empty());
            }
            program.record(frame, (step..step + 1, part), arguments, timing)?;
            if let Some(queries) = queries {
                device.raw.cmd_end_query(commands, queries.raw, 0);
            }
            if let Some(timed) = timed {
                device.full_barrier(commands, true);
                frame.copy(&timed.on_device, &timed.on_host, vk::BufferCopy::default().size(bytes));
            }
        }
        Ok(())
    }

    fn collect_counters(
        &self,
        program: &Program,
        arguments: &Arguments<'_>,
        indices: &[u32],
        samples: &mut [Sample],
    ) -> Result<()> {
        let Launch { plan, bindings, .. } = arguments.launch;
        let hardware = self.device.hardware.as_ref().expect("only a device with counters lists any");
        let mut session = CounterSession::new(&self.device, hardware, indices)?;
        let updated = |step| {
            let updated = if session.repeats() { updated_in_place(plan, step) } else { Vec::new() };
            updated.into_iter().map(|binding| self.pool.recognize(bindings[binding])).collect::<Result<Vec<_>>>()
        };
        let updated = (0..samples.len()).map(updated).collect::<Result<Vec<_>>>()?;
        let largest = updated.iter().map(|leases| leases.iter().map(|buffer| buffer.bytes).sum()).max();
        let backup = self.pool.take(MemoryKind::Device, largest.unwrap_or(0), FirstWriter::Other)?;

        self.compute.when_idle(|queue| {
            for (step, sample) in samples.iter_mut().enumerate() {
                let place = |offset: &mut u64, buffer: &Lease| std::mem::replace(offset, *offset + buffer.bytes as u64);
                let saved: Vec<_> = updated[step]
                    .iter()
                    .scan(0, |offset, &buffer| Some((buffer, &backup, place(offset, buffer))))
                    .collect();
                let dispatch = |commands| program.record_alone(commands, step, arguments);
                sample.figures.extend(session.measure(queue, &saved, dispatch).map_err(not_retryable)?);
                self.counters.submissions.add(1);
            }
            Ok(())
        })
    }
}
