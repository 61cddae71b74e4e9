//! Metrics from several runs of the same work, joined by dispatch.
//!
//! A dispatch has a different id in each run, so it is identified by the index of its flush and its step in that.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;
use tefra_decisions::StepInfo;
use tefra_graph::DispatchId;
use tefra_profiler::metrics::Metric;
use tefra_profiler::{KernelTimes, Probe, Sample, ShaderClock, Timing};

use crate::catalog::Catalog;
use crate::timeline::{CompleteWindow, Timeline};
use crate::timers::ticks;
use crate::{ProfileWindow, Report, TimerReport};

/// One run of the work, and what was collected from it.
#[doc(hidden)]
pub struct MetricsPass {
    pub metrics: Vec<Metric>,
    pub window: ProfileWindow,
    pub samples: Vec<Sample>,
    /// Set if timers were on.
    pub clock: Option<ShaderClock>,
}

/// The metrics of one dispatch.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DispatchMetrics {
    /// Its kernel's label.
    pub kernel: String,
    /// The `file:line` of its main operation.
    pub source: String,
    /// The number of its flush, counted from 0.
    pub flush: usize,
    /// By name. One that does not apply, as a timer's to a kernel without marks, is absent.
    pub values: BTreeMap<String, f64>,
    #[serde(skip)]
    pub(crate) work: usize,
    /// Its time in the run that gave its rates.
    #[serde(skip)]
    rate_nanoseconds: Option<f64>,
}

/// The metrics of all dispatches of one kernel; see [`Metric::adds_up`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KernelMetrics {
    /// Its label.
    pub kernel: String,
    /// The `file:line` of its first dispatch.
    pub source: String,
    /// The number of its dispatches.
    pub dispatches: u64,
    /// By name.
    pub values: BTreeMap<String, f64>,
}

/// The metrics of some work. It displays as tables for a terminal.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Measurements {
    /// What was collected.
    pub metrics: Vec<Metric>,
    /// The times that the work ran.
    pub replays: usize,
    /// The names of the metrics of each run.
    pub sets: Vec<Vec<String>>,
    /// Each kernel, by the first metric, greatest first.
    pub by_kernel: Vec<KernelMetrics>,
    /// Each dispatch, in the order of the run.
    pub by_dispatch: Vec<DispatchMetrics>,
    /// The regions inside kernels, if a metric came from their timers.
    pub timers: Option<TimerReport>,
}

fn is_rate(metric: &Metric) -> bool {
    matches!(metric.probe, Probe::FlopRate | Probe::ByteRate)
}

/// A metric's value for one dispatch, from what one pass knows of that.
fn value_of(probe: &Probe, step: &StepInfo, nanoseconds: Option<f64>, sample: Option<&Sample>) -> Option<f64> {
    let timers = sample.and_then(|sample| sample.timers.as_ref()).filter(|timers| !timers.is_opaque);
    let rate =
        |amount: u64| nanoseconds.filter(|&time| time > 0.0 && amount > 0).map(|time| amount as f64 / time * 1e9);
    match probe {
        Probe::Isolated | Probe::Overlapped => nanoseconds,
        Probe::Flops => Some(step.flops as f64),
        Probe::Bytes => Some(step.bytes as f64),
        Probe::FlopRate => rate(step.flops),
        Probe::ByteRate => rate(step.bytes),
        Probe::Ticks => Some(ticks(timers?) as f64),
        Probe::Imbalance => timers?.regions.iter().map(|region| region.imbalance).reduce(f64::max),
        Probe::Tail => Some(100.0 * timers?.waves?.tail),
        _ => sample?.figures.iter().find(|(other, _)| other == probe).map(|&(_, value)| value),
    }
}

impl MetricsPass {
    fn dispatches(&self) -> Vec<DispatchMetrics> {
        let complete = CompleteWindow::of(&self.window);
        let mut catalog = Catalog::new(&complete.entries);
        let events = Timeline::new(&self.window, &complete, &mut catalog).events;
        let mut times = FxHashMap::<_, f64>::default();
        events.iter().for_each(|event| *times.entry((event.work, event.flush)).or_default() += event.nanoseconds);
        let samples: FxHashMap<DispatchId, _> = self.samples.iter().map(|sample| (sample.dispatch, sample)).collect();
        let mut dispatches = Vec::new();
        for (flush, record) in complete.records.iter().enumerate() {
            for (step, id) in record.explanation.steps.iter().zip(record.ids.iter()) {
                let key @ (work, _) = catalog.join(&step.label, Some(id));
                let (nanoseconds, sample) = (times.get(&key).copied(), samples.get(&id).copied());
                let value =
                    |metric: &Metric| Some((metric.name.clone(), value_of(&metric.probe, step, nanoseconds, sample)?));
                let (kernel, values) = (step.label.to_string(), self.metrics.iter().filter_map(value).collect());
                let rate_nanoseconds = nanoseconds.filter(|_| self.metrics.iter().any(is_rate));
                let source = catalog.works[work].location().map(|location| location.source.clone()).unwrap_or_default();
                dispatches.push(DispatchMetrics { kernel, source, flush, values, work, rate_nanoseconds });
            }
        }
        dispatches
    }

    fn timers(&self) -> Option<TimerReport> {
        let mut kernels = Vec::<KernelTimes>::new();
        self.samples.iter().flat_map(|sample| &sample.timers).for_each(|times| times.add_to(&mut kernels));
        Some(TimerReport::new(Ok(self.clock?), kernels))
    }
}

/// The figure of several dispatches: their sum or their mean. Rates are weighted by time.
fn aggregate(metric: &Metric, dispatches: &[&DispatchMetrics]) -> Option<(String, f64)> {
    let weighted = dispatches.iter().filter_map(|dispatch| {
        let weight = dispatch.rate_nanoseconds.filter(|_| is_rate(metric)).unwrap_or(1.0);
        Some((weight * dispatch.values.get(&metric.name)?, weight))
    });
    let (sum, weight) = weighted.reduce(|a, b| (a.0 + b.0, a.1 + b.1))?;
    Some((metric.name.clone(), if metric.adds_up { sum } else { sum / weight }))
}

fn by_kernel(dispatches: &[DispatchMetrics], metrics: &[Metric]) -> Vec<KernelMetrics> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    dispatches.iter().for_each(|dispatch| groups.entry(&dispatch.kernel).or_default().push(dispatch));
    let kernel = |group: Vec<&DispatchMetrics>| KernelMetrics {
        kernel: group[0].kernel.clone(),
        source: group[0].source.clone(),
        dispatches: group.len() as u64,
        values: metrics.iter().filter_map(|metric| aggregate(metric, &group)).collect(),
    };
    let first = |kernel: &KernelMetrics| metrics.first().and_then(|metric| kernel.values.get(&metric.name).copied());
    let mut kernels: Vec<_> = groups.into_values().map(kernel).collect();
    kernels.sort_by(|a, b| first(b).unwrap_or(f64::MIN).total_cmp(&first(a).unwrap_or(f64::MIN)));
    kernels
}

impl Report {
    /// The report of the least disturbed of some passes, with the `metrics` of all; or how their work differed.
    #[doc(hidden)]
    pub fn with_metrics(metrics: Vec<Metric>, passes: &[MetricsPass]) -> Result<Self, String> {
        let disturbance =
            |pass: &&MetricsPass| [Timing::On, Timing::Isolated, Timing::Off].map(|t| t != pass.window.timing);
        let base = passes.iter().min_by_key(disturbance).ok_or("there is no metric to collect")?;
        let mut by_dispatch = base.dispatches();
        for pass in passes.iter().filter(|pass| !std::ptr::eq(*pass, base)) {
            let others = pass.dispatches();
            let describe = |list: &[DispatchMetrics], at: usize| {
                list.get(at).map_or("nothing".into(), |one| format!("{:?} in flush {}", one.kernel, one.flush))
            };
            let count = others.len().max(by_dispatch.len());
            if let Some(at) = (0..count).find(|&at| describe(&others, at) != describe(&by_dispatch, at)) {
                let (one, other) = (describe(&by_dispatch, at), describe(&others, at));
                return Err(format!(
                    "the runs cannot be joined: dispatch {at} is {one} in one, and {other} in another; the work must be \
                     the same each time, and alone on its device"
                ));
            }
            for (joined, other) in by_dispatch.iter_mut().zip(others) {
                joined.values.extend(other.values);
                joined.rate_nanoseconds = joined.rate_nanoseconds.or(other.rate_nanoseconds);
            }
        }
        let names = |pass: &MetricsPass| pass.metrics.iter().map(|metric| metric.name.clone()).collect();
        let measurements = Measurements {
            by_kernel: by_kernel(&by_dispatch, &metrics),
            by_dispatch,
            metrics,
            replays: passes.len(),
            sets: passes.iter().map(names).collect(),
            timers: passes.iter().find_map(MetricsPass::timers),
        };
        Ok(Self { measurements: Some(measurements), ..Self::new(&base.window) })
    }
}
