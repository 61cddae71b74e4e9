//! Figures for each dispatch, from counters, queries, the compiler, timers and timestamps.
//!
//! ```
//! use tefra::metrics;
//! use tefra::prelude::*;
//!
//! metrics::enable();
//! let device = Device::cpu()?;
//! let x = Tensor::from_slice(&[1.0_f32; 4096], [64, 64], &device);
//! let wanted = metrics::named(&device, ["time.isolated", "model.flops"])?;
//! let report = metrics::collect(&device, &wanted, || Ok(x.matmul(&x)))?;
//! let measurements = report.measurements.unwrap();
//! assert_eq!(measurements.by_kernel[0].values["model.flops"], 2.0 * 64.0 * 64.0 * 64.0);
//! # Ok::<(), tefra::Error>(())
//! ```
//!
//! Not all metrics can be had from one run. [`groups`] puts together those whose resources do not overlap, [`sets`]
//! says which groups one run can collect, and a [`Collection`] collects one set. [`collect`] does all three, and joins
//! the runs by dispatch.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tefra_attribution::MetricsPass;
pub use tefra_attribution::{DispatchMetrics, KernelMetrics, Measurements};
use tefra_profiler::metrics::{self as inner, CollectionGuard};
pub use tefra_profiler::metrics::{Basis, Group, Metric as DeviceMetric, Set, Source};
use tefra_profiler::{Sample, ShaderClock};
use tefra_runtime::{ListenerGuard, read_metrics_variable};
use tefra_tensor::internal::runtime_device;

use crate::profile::{Report, Session};
use crate::{Device, Error, ErrorKind, Result};

/// Allows collection in this process, as `TEFRA_ENABLE_METRICS=1` does. Enabling twice does nothing.
///
/// A device has hardware counters only if it is opened after this.
pub fn enable() {
    inner::enable();
}

/// Forbids collection again. While a [`Collection`], a [`Group`] or a [`Set`] is alive, that is an
/// [`ErrorKind::InUse`] error, and changes nothing.
pub fn disable() -> Result<()> {
    read_metrics_variable()?;
    let advice = "metrics are in use: drop every collection, group and set before disabling them";
    if inner::disable() { Ok(()) } else { Err(Error::new(ErrorKind::InUse, advice)) }
}

/// Whether collection is allowed. A bad value of `TEFRA_ENABLE_METRICS` is an error.
pub fn is_enabled() -> Result<bool> {
    read_metrics_variable().map(|()| inner::is_enabled())
}

/// The metrics that a device can collect.
pub fn list(device: &Device) -> Result<Vec<DeviceMetric>> {
    runtime_device(device).metrics()
}

/// The sources from which a device has no metric, each with the reason.
pub fn missing(device: &Device) -> Result<Vec<(Source, String)>> {
    use Source::*;
    let offered = list(device)?;
    let sources = [HardwareCounters, PipelineStatistics, Compiler, InKernelTimers, Timestamps].into_iter();
    let sources = sources.filter(|&source| offered.iter().all(|metric| metric.source != source));
    Ok(sources.map(|source| (source, runtime_device(device).backend().why_no_metrics(source).into())).collect())
}

fn unknown(device: &Device, name: &str, offered: &[DeviceMetric]) -> Error {
    const SHOWN: usize = 16;
    let source = match name.split('.').next() {
        Some("hardware") => Source::HardwareCounters,
        Some("pipeline") => Source::PipelineStatistics,
        Some("compiler") => Source::Compiler,
        Some("timers") => Source::InKernelTimers,
        Some("time" | "rate") => Source::Timestamps,
        _ => Source::Derived,
    };
    if offered.iter().all(|metric| metric.source != source) {
        let why = runtime_device(device).backend().why_no_metrics(source);
        return Error::new(ErrorKind::Unsupported, format_args!("{device} has no metric {name:?}: {why}"));
    }
    let names: Vec<_> = offered.iter().take(SHOWN).map(|metric| &*metric.name).collect();
    let (names, more) = (names.join(", "), if offered.len() > SHOWN { " and more" } else { "" });
    let message =
        format!("{device} has no metric {name:?}; it has {names}{more}, which `tefra metrics list` describes");
    Error::new(ErrorKind::Invalid, message)
}

/// A device's metrics with these names, each once. A name that ends in `*` stands for all that start so.
pub fn named(device: &Device, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<DeviceMetric>> {
    let (offered, mut chosen) = (list(device)?, Vec::new());
    for name in names {
        let name = name.as_ref().trim();
        let fits = |metric: &&DeviceMetric| {
            name.strip_suffix('*').map_or(metric.name == name, |start| metric.name.starts_with(start))
        };
        if !offered.iter().any(|metric| fits(&metric)) {
            return Err(unknown(device, name, &offered));
        }
        for metric in offered.iter().filter(fits) {
            chosen.extend((!chosen.contains(metric)).then(|| metric.clone()));
        }
    }
    Ok(chosen)
}

/// Fails for a metric that came from another device's list, and means nothing or something else on this one.
fn expect_offered<'a>(device: &Device, metrics: impl IntoIterator<Item = &'a DeviceMetric>) -> Result<()> {
    let offered = list(device)?;
    let foreign = metrics.into_iter().find(|metric| !offered.contains(metric));
    foreign.map_or(Ok(()), |metric| Err(unknown(device, &metric.name, &offered)))
}

/// Puts each metric into one group, so that those whose resources do not overlap share one. The groups are named
/// `prefix` and a number, counted from 0. Collection must be enabled.
pub fn groups(device: &Device, metrics: &[DeviceMetric], prefix: &str, description: &str) -> Result<Vec<Group>> {
    read_metrics_variable()?;
    let advice = "metrics are not enabled; call tefra::metrics::enable, or set TEFRA_ENABLE_METRICS=1";
    let hold = CollectionGuard::take().ok_or_else(|| Error::new(ErrorKind::Unavailable, advice))?;
    expect_offered(device, metrics)?;
    let backend = runtime_device(device).backend();
    Ok(inner::groups(metrics, prefix, description, &|counters| backend.counter_passes(counters), &hold))
}

/// Puts each group into one set of groups that can be collected together. Their number is that of the runs it takes.
/// It is the least possible, unless more than nine groups have hardware counters; then the search is bounded.
pub fn sets(device: &Device, groups: &[Group]) -> Result<Vec<Set>> {
    expect_offered(device, groups.iter().flat_map(Group::metrics))?;
    Ok(inner::sets(groups, &|counters| runtime_device(device).backend().counter_passes(counters)))
}

/// Runs `work` once for each set that the metrics need, and gives a report with [`Report::measurements`].
///
/// The work must be the same each time, so it must restore what it changes, and nothing else may use the device. What it
/// returns is held until it has run. Each run starts with an empty plan cache, so that all meet the same kernels.
#[track_caller]
pub fn collect<T>(device: &Device, metrics: &[DeviceMetric], mut work: impl FnMut() -> Result<T>) -> Result<Report> {
    let mut passes = Vec::new();
    for set in sets(device, &groups(device, metrics, "", "")?)? {
        runtime_device(device).clear_plan_cache();
        let collection = Collection::start(device, &set)?;
        let _held = work()?;
        passes.push(collection.into_pass()?);
    }
    join(metrics, &passes)
}

fn join(metrics: &[DeviceMetric], passes: &[MetricsPass]) -> Result<Report> {
    let distinct = metrics.iter().enumerate().filter(|&(at, metric)| !metrics[..at].contains(metric));
    Report::with_metrics(distinct.map(|(_, metric)| metric.clone()).collect(), passes)
        .map_err(|why| Error::new(ErrorKind::Invalid, why))
}

/// One set of metrics, being collected from the work of all threads on a device. It keeps every dispatch until it ends.
#[must_use = "collection stops when this is dropped"]
pub struct Collection {
    session: Session,
    samples: Arc<Mutex<Vec<Sample>>>,
    clock: Option<ShaderClock>,
    _listener: ListenerGuard,
    /// Holding it keeps collection enabled.
    set: Set,
}

impl Collection {
    /// Finishes this thread's pending work, and starts collecting.
    ///
    /// It is an [`ErrorKind::InUse`] error if the device's timers are on, or another collection is under way, and that
    /// would disturb this set or be disturbed by it.
    #[track_caller]
    pub fn start(device: &Device, set: &Set) -> Result<Self> {
        let ((timing, wanted), runtime) = (set.needs(), runtime_device(device));
        expect_offered(device, &set.metrics())?;
        let clock = if wanted.timers { runtime.backend().shader_clock()? } else { None };
        let session = Session::start(device, timing, usize::MAX)?;
        let samples = Arc::<Mutex<Vec<Sample>>>::default();
        let found = samples.clone();
        let _listener = runtime.listen(wanted, move |samples| found.lock().extend_from_slice(samples))?;
        Ok(Self { set: set.clone(), session, samples, clock, _listener })
    }

    #[track_caller]
    fn into_pass(self) -> Result<MetricsPass> {
        let window = self.session.window()?;
        let samples = std::mem::take(&mut *self.samples.lock());
        Ok(MetricsPass { metrics: self.set.metrics(), window, samples, clock: self.clock })
    }

    /// Finishes this thread's pending work, and gives a report with [`Report::measurements`].
    #[track_caller]
    pub fn finish(self) -> Result<Report> {
        let pass = self.into_pass()?;
        join(&pass.metrics, std::slice::from_ref(&pass))
    }
}

impl fmt::Debug for Collection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collection").field("session", &self.session).finish_non_exhaustive()
    }
}
