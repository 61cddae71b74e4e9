//! Instrumented launches: in-kernel timers, queries, hardware counters, and markers for other tools. A launch that
//! needs none of these does not come here.

mod calibration;
mod counters;
mod markers;
mod records;
mod stepping;

pub use markers::Labels;

use tefra_graph::Site;
use tefra_kernels::Clocks;
use tefra_plan::{Backend, Launch, SizeMode};
use tefra_profiler::metrics::Metric;
use tefra_profiler::{Probe, ProbeRequest, Sample};

use crate::backend::Vulkan;
use crate::pipeline::{Figure, Language, Recipe};
use crate::program::{Arguments, Program};
use crate::{Result, exit};

impl Vulkan {
    /// The compiler names its statistics only for a pipeline, so this builds one.
    fn compiler_figures(&self) -> Result<Vec<Figure>> {
        if self.device.executables.is_none() {
            return Ok(Vec::new());
        }
        let source = "#version 460\nlayout(local_size_x = 1) in;\nshared uint word;\nvoid main() { word = 1u; }";
        let recipe = Recipe { kernel: &"statistics".into(), source, language: Language::PLAIN_GLSL };
        let slots = self.pipelines.get_or_compile(&[recipe])?;
        self.call(|| Ok(slots[0].figures()))
    }

    /// The metrics that come from the driver or from inside kernels.
    pub fn driver_metrics(&self) -> Result<Vec<Metric>> {
        let (device, has_clock) = (&self.device, self.shader_clock()?.is_some());
        let standard = [
            (Probe::Invocations, device.physical.optional.invocations),
            (Probe::Ticks, has_clock),
            (Probe::Imbalance, has_clock),
            (Probe::Tail, has_clock && device.physical.optional.device_clock),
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

    pub fn submit_instrumented(
        &self,
        launch: &Launch<'_>,
        sizes: SizeMode,
        sites: &[Site],
        wanted: &ProbeRequest,
    ) -> Result<Vec<Sample>> {
        let (device, plain) = (&self.device, Program::recognize(&self.device, launch)?);
        device.check_health()?;
        let clock = if wanted.timers { self.shader_clock()? } else { None };
        let clocks =
            clock.map(|clock| Clocks { subgroup: !clock.device_wide, device: device.physical.optional.device_clock });
        let timed = clocks.map(|clocks| self.with_timers(launch.plan, sizes, clocks)).transpose()?;

        let _driver = exit::hold();
        let sample = |(step, dispatch)| {
            let figures = if wanted.compiler { plain.figures(step) } else { Vec::new() };
            let figures = figures.into_iter().map(|figure| (Probe::Compiler(figure.name.into()), figure.value));
            Sample { dispatch, timers: None, figures: figures.collect() }
        };
        let mut samples: Vec<_> = launch.ids.iter().enumerate().map(sample).collect();
        if timed.is_none() && !(ProbeRequest { timers: false, ..wanted.clone() }).steps_through() {
            return self.submit(launch, sites, true).map(|()| samples);
        }

        let program = timed.as_ref().map_or(plain, |timed| &timed.program);
        let _launches = self.launches.lock();
        let addresses = launch.bindings.iter().map(|&memory| Ok(self.pool.recognize(memory)?.address));
        let addresses = addresses.collect::<Result<Vec<_>>>()?;
        let fault_cell = self.pool.recognize(&self.faults_of(launch)?.on_device)?.address;
        let table = self.table(program.table_bytes)?;
        let arguments =
            Arguments { launch, addresses: &addresses, fault_cell, table: table.as_ref(), sites, timers: 0 };
        program.log(launch.plan);
        self.step_through(program, arguments, timed.as_ref(), wanted, &mut samples)?;
        Ok(samples)
    }
}
