//! Instrumented launches: in-kernel timers, queries, hardware counters, and markers for other tools. A launch that
//! needs none of these does not come here.

mod calibration;
mod counters;
mod immediate;
mod markers;
mod records;
mod stepping;

use std::any::Any;

pub use markers::Labels;

use tefra_graph::Site;
use tefra_kernels::Clocks;
use tefra_plan::{Backend, Launch, Sizes};
use tefra_profiler::metrics::{Metric, Source};
use tefra_profiler::{Probe, Sample, ShaderClock, Wanted};

use crate::backend::Vulkan;
use crate::pipeline::{Figure, Language, Recipe};
use crate::program::{Arguments, Program};
use crate::{Result, exit};

/// What a Vulkan device can do beyond the [`Backend`] trait.
#[derive(Clone, Copy)]
pub struct Inspector<'a>(&'a Vulkan);

impl<'a> Inspector<'a> {
    /// `None` for another back end.
    pub fn of(backend: &'a dyn Backend) -> Option<Self> {
        (backend as &dyn Any).downcast_ref().map(Self)
    }

    /// The clock that timers read, if there is one that works. The first call calibrates it.
    pub fn clock(self) -> Result<Option<ShaderClock>> {
        let known = &mut *self.0.shader_clock.lock();
        if known.is_none() {
            *known = Some(self.0.choose_clock()?);
        }
        Ok(known.flatten())
    }

    /// The compiler names its statistics only for a pipeline, so this builds one.
    fn compiler_figures(self) -> Result<Vec<Figure>> {
        if self.0.device.executables.is_none() {
            return Ok(Vec::new());
        }
        let source = "#version 460\nlayout(local_size_x = 1) in;\nshared uint word;\nvoid main() { word = 1u; }";
        let recipe = Recipe { kernel: &"statistics".into(), source, language: Language::PLAIN_GLSL };
        let slots = self.0.pipelines.obtain(&[recipe])?;
        self.0.call(|| Ok(slots[0].figures()))
    }

    /// The metrics that come from the driver or from inside kernels.
    pub fn metrics(self) -> Result<Vec<Metric>> {
        let (device, has_clock) = (&self.0.device, self.clock()?.is_some());
        let standard = [
            (Probe::Invocations, device.offer.invocations),
            (Probe::Ticks, has_clock),
            (Probe::Imbalance, has_clock),
            (Probe::Tail, has_clock && device.offer.device_clock),
        ];
        let offered = standard.into_iter().filter(|(_, offered)| *offered);
        let mut metrics: Vec<_> = offered.map(|(probe, _)| Metric::standard(probe)).collect();
        for Figure { name, description, .. } in self.compiler_figures()? {
            Metric::add_from_driver(&mut metrics, Probe::Compiler((*name).into()), [&name, "", &description], false);
        }
        for (index, counter) in (0..).zip(device.hardware.iter().flat_map(|hardware| &hardware.counters)) {
            counter.add_to(&mut metrics, index);
        }
        Ok(metrics)
    }

    /// Why the device has no metric from a source.
    pub fn lacks(self, source: Source) -> &'static str {
        match source {
            Source::HardwareCounters if self.0.device.offer.has_counters => {
                "none were found when the device was opened; metrics must be enabled before that"
            }
            Source::HardwareCounters => "the driver lacks VK_KHR_performance_query",
            Source::PipelineStatistics => "the driver lacks pipelineStatisticsQuery",
            Source::Compiler => "VK_KHR_pipeline_executable_properties is missing, gives nothing, or is switched off",
            Source::InKernelTimers => "the driver lacks VK_KHR_shader_clock, or its clock does not count up",
            _ => "its timestamps are unsupported or do not advance",
        }
    }

    /// The number of passes needed to collect these hardware counters.
    pub fn passes(self, counters: &[u32]) -> u32 {
        let _driver = exit::hold();
        self.0.device.hardware.as_ref().map_or(1, |hardware| hardware.passes(counters))
    }

    /// Opens a label on the compute queue, or without a name closes the last.
    pub fn mark(self, name: Option<&str>) {
        let _driver = exit::hold();
        self.0.compute.with_handle(|queue| self.0.device.mark_queue(queue, name));
    }

    /// As [`Backend::launch`], for a program with these `sizes`, and with a sample for each step. `sites` is empty, or
    /// has the site of each step for its markers.
    pub fn launch(self, launch: &Launch<'_>, sizes: Sizes, sites: &[Site], wanted: &Wanted) -> Result<Vec<Sample>> {
        let Self(vulkan) = self;
        let (device, plain) = (&vulkan.device, Program::recognize(&vulkan.device, launch)?);
        device.check_health()?;
        let clock = if wanted.timers { self.clock()? } else { None };
        let clocks = clock.map(|clock| Clocks { subgroup: !clock.device_wide, device: device.offer.device_clock });
        let timed = clocks.map(|clocks| vulkan.with_timers(launch.plan, sizes, clocks)).transpose()?;

        let _driver = exit::hold();
        let sample = |(step, dispatch)| {
            let figures = if wanted.compiler { plain.figures(step) } else { Vec::new() };
            let figures = figures.into_iter().map(|figure| (Probe::Compiler(figure.name.into()), figure.value));
            Sample { dispatch, timers: None, figures: figures.collect() }
        };
        let mut samples: Vec<_> = launch.ids.iter().enumerate().map(sample).collect();
        if timed.is_none() && !(Wanted { timers: false, ..wanted.clone() }).steps_through() {
            return vulkan.submit(launch, sites).map(|()| samples);
        }

        let program = timed.as_ref().map_or(plain, |timed| &timed.program);
        let _launches = vulkan.launches.lock();
        let addresses = launch.bindings.iter().map(|&memory| Ok(vulkan.pool.recognize(memory)?.address));
        let addresses = addresses.collect::<Result<Vec<_>>>()?;
        let fault_cell = vulkan.pool.recognize(&vulkan.faults_of(launch)?.on_device)?.address;
        let table = vulkan.table(program.table_bytes)?;
        let arguments =
            Arguments { launch, addresses: &addresses, fault_cell, table: table.as_ref(), sites, timers: 0 };
        program.log(launch.plan);
        vulkan.step_through(program, arguments, timed.as_ref(), wanted, &mut samples)?;
        Ok(samples)
    }
}
