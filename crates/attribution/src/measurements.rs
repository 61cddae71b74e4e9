//! Metrics from several runs of the same work, joined by dispatch.
//!
//! A dispatch has a different id in each run, so it is identified by the index of its flush and its step in that.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;
use tefra_graph::DispatchId;
use tefra_profiler::metrics::Metric;
use tefra_profiler::{KernelTimes, Probe, Sample, ShaderClock, Timing};

use crate::catalog::Catalog;
use crate::timeline::{CompleteWindow, Timeline};
use crate::timers::ticks;
use crate::{ProfileWindow, TimerReport};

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

/// What one pass knows of a dispatch.
struct DispatchSample<'a> {
    flops: f64,
    bytes: f64,
    nanoseconds: Option<f64>,
    sample: Option<&'a Sample>,
}

impl DispatchSample<'_> {
    fn value(&self, probe: &Probe) -> Option<f64> {
        let timers = self.sample.and_then(|sample| sample.timers.as_ref()).filter(|timers| !timers.is_opaque);
        let rate =
            |amount: f64| self.nanoseconds.filter(|&time| time > 0.0 && amount > 0.0).map(|time| amount / time * 1e9);
        match probe {
            Probe::Isolated | Probe::Overlapped => self.nanoseconds,
            Probe::Flops => Some(self.flops),
            Probe::Bytes => Some(self.bytes),
            Probe::FlopRate => rate(self.flops),
            Probe::ByteRate => rate(self.bytes),
            Probe::Ticks => Some(ticks(timers?) as f64),
            Probe::Imbalance => timers?.regions.iter().map(|region| region.imbalance).reduce(f64::max),
            Probe::Tail => Some(100.0 * timers?.waves?.tail),
            _ => self.sample?.figures.iter().find(|(other, _)| other == probe).map(|&(_, value)| value),
        }
    }
}

/// For each kernel and metric, the weighted sum of its values, and the sum of the weights.
type Totals = FxHashMap<(String, String), (f64, f64)>;

impl MetricsPass {
    fn dispatches(&self, totals: &mut Totals) -> Vec<DispatchMetrics> {
        let complete = CompleteWindow::of(&self.window);
        let mut catalog = Catalog::new(&complete.entries);
        let events = Timeline::new(&self.window, &complete, &mut catalog).events;
        let times: FxHashMap<_, _> =
            events.iter().map(|event| ((event.work, event.flush), event.nanoseconds)).collect();
        let samples: FxHashMap<DispatchId, _> = self.samples.iter().map(|sample| (sample.dispatch, sample)).collect();
        let mut dispatches = Vec::new();
        for (flush, record) in complete.records.iter().enumerate() {
            for (step, id) in record.explanation.steps.iter().zip(record.ids.iter()) {
                let key @ (work, _) = catalog.join(&step.label, Some(id));
                let (nanoseconds, sample) = (times.get(&key).copied(), samples.get(&id).copied());
                let seen = DispatchSample { flops: step.flops as f64, bytes: step.bytes as f64, nanoseconds, sample };
                let (kernel, mut values) = (step.label.to_string(), BTreeMap::new());
                for metric in &self.metrics {
                    let Some(value) = seen.value(&metric.probe) else { continue };
                    let is_rate = matches!(metric.probe, Probe::FlopRate | Probe::ByteRate);
                    let weight = nanoseconds.filter(|_| is_rate).unwrap_or(1.0);
                    let total = totals.entry((kernel.clone(), metric.name.clone())).or_default();
                    *total = (total.0 + weight * value, total.1 + weight);
                    values.insert(metric.name.clone(), value);
                }
                let source = catalog.works[work].location().map(|location| location.source.clone()).unwrap_or_default();
                dispatches.push(DispatchMetrics { kernel, source, flush, values, work });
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

fn by_kernel(dispatches: &[DispatchMetrics], metrics: &[Metric], totals: &Totals) -> Vec<KernelMetrics> {
    let mut kernels = BTreeMap::new();
    for DispatchMetrics { kernel, source, .. } in dispatches {
        let value = |metric: &Metric| {
            let (sum, weight) = totals.get(&(kernel.clone(), metric.name.clone()))?;
            Some((metric.name.clone(), if metric.adds_up { *sum } else { sum / weight }))
        };
        let describe = || {
            let values = metrics.iter().filter_map(value).collect();
            KernelMetrics { kernel: kernel.clone(), source: source.clone(), dispatches: 0, values }
        };
        kernels.entry(kernel).or_insert_with(describe).dispatches += 1;
    }
    let first = |kernel: &KernelMetrics| metrics.first().and_then(|metric| kernel.values.get(&metric.name).copied());
    let mut kernels: Vec<_> = kernels.into_values().collect();
    kernels.sort_by(|a, b| first(b).unwrap_or(f64::MIN).total_cmp(&first(a).unwrap_or(f64::MIN)));
    kernels
}

impl Measurements {
    /// Joins the passes by dispatch, or says how their work differed. Also returns the window of the least disturbed.
    pub(crate) fn join(metrics: Vec<Metric>, passes: &[MetricsPass]) -> Result<(Self, &ProfileWindow), String> {
        let disturbance =
            |pass: &&MetricsPass| [Timing::On, Timing::Isolated, Timing::Off].map(|t| t != pass.window.timing);
        let base = passes.iter().min_by_key(disturbance).ok_or("there is no metric to collect")?;
        let mut totals = Totals::default();
        let mut by_dispatch = base.dispatches(&mut totals);
        for pass in passes.iter().filter(|pass| !std::ptr::eq(*pass, base)) {
            let others = pass.dispatches(&mut totals);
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
            by_dispatch.iter_mut().zip(others).for_each(|(joined, other)| joined.values.extend(other.values));
        }
        let names = |pass: &MetricsPass| pass.metrics.iter().map(|metric| metric.name.clone()).collect();
        let measurements = Self {
            by_kernel: by_kernel(&by_dispatch, &metrics, &totals),
            by_dispatch,
            metrics,
            replays: passes.len(),
            sets: passes.iter().map(names).collect(),
            timers: passes.iter().find_map(MetricsPass::timers),
        };
        Ok((measurements, &base.window))
    }
}
