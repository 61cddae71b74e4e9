//! The report.

use std::sync::Arc;

use serde::Serialize;
use tefra_decisions::FlushReason;
use tefra_profiler::Timing;

use crate::advice::Analyzer;
use crate::catalog::{Catalog, DeviceWork, WorkOrigin};
use crate::rows::{NO_MODULE, NO_SCOPE, RowBuilder, UNKNOWN};
use crate::timeline::{CompleteWindow, Timeline};
use crate::units::{self, milliseconds};
use crate::{Advice, CountedDecision, HostRow, Measurements, MemoryPeak, ProfileWindow, Row, host, memory};

/// Where the time of a region went, and why. It displays as tables for a terminal, and serializes under the names of
/// its fields.
///
/// `gpu_busy_ms`, `gpu_idle_ms` and `host_ms` add up to `wall_ms`, and the rows of each table to `gpu_busy_ms`. On
/// the CPU back end, "GPU" stands for its kernels.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// `cpu` or `vulkan:N`.
    pub device: String,
    /// The device's name.
    pub device_name: String,
    /// What to know before trusting the figures, in words; empty if they are complete and exact.
    pub notices: Vec<String>,
    /// Whether the start of the region has been dropped. Every figure then covers the rest alone.
    pub truncated: bool,
    /// Whether the work was timed by a clock that advances. If not, the three parts of the wall time are unknown.
    pub timed: bool,
    /// Whether dispatches ran one at a time.
    pub isolated: bool,
    /// The time of the whole region, of which `wall_ms` is the end.
    pub region_ms: f64,
    /// The time that the report covers.
    pub wall_ms: f64,
    /// The time during which at least one dispatch or copy ran.
    pub gpu_busy_ms: Option<f64>,
    /// The time inside submissions during which none did.
    pub gpu_idle_ms: Option<f64>,
    /// The time outside submissions: the host and the driver.
    pub host_ms: Option<f64>,
    /// Optimizer steps.
    pub steps: u64,
    /// Submissions, copies among them.
    pub submissions: u64,
    /// Submissions in the whole region.
    pub submissions_offered: u64,
    /// Dispatches.
    pub dispatches: u64,
    /// Those whose decisions and line are not known, because the log had dropped them.
    pub unjoined_dispatches: u64,
    /// Decisions in the whole region. If the counts of `decisions` add up to less, some were dropped.
    pub decisions_published: u64,
    /// What to change.
    pub advice: Vec<Advice>,
    /// Busy time by the user's scopes and then the module, as in `train/blocks.3.attn`. Rows come slowest first.
    pub by_scope: Vec<Row>,
    /// Busy time by module path.
    pub by_module: Vec<Row>,
    /// Busy time by the user's scopes.
    pub by_user_scope: Vec<Row>,
    /// Busy time by `file:line`.
    pub by_source: Vec<Row>,
    /// Busy time by kernel.
    pub by_kernel: Vec<Row>,
    /// Under a machine file, each kernel of each line with its prediction. The largest differences come first.
    pub gaps: Vec<crate::Gap>,
    /// The parts of `host_ms`.
    pub host: Vec<HostRow>,
    /// Memory at its peak; absent if nothing was flushed.
    pub memory: Option<MemoryPeak>,
    /// Each distinct decision, in the order of their first appearances.
    pub decisions: Vec<Arc<CountedDecision>>,
    /// Metrics, if they were collected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measurements: Option<Measurements>,
    #[serde(skip)]
    pub(crate) detail: Arc<TimelineDetail>,
}

/// What only the timelines show.
pub struct TimelineDetail {
    pub is_gpu: bool,
    pub timeline: Timeline,
    pub works: Vec<DeviceWork>,
    /// For each flush, the decisions about it as a whole.
    pub flushes: Vec<Vec<usize>>,
}

impl Report {
    #[doc(hidden)]
    pub fn new(window: &ProfileWindow) -> Self {
        let complete = CompleteWindow::of(window);
        let records = &complete.records;
        let mut catalog = Catalog::new(&complete.entries);
        let timeline = Timeline::new(window, &complete, &mut catalog);
        let Catalog { works, decisions, flushes, mut locations, .. } = catalog;
        let decisions: Vec<_> = decisions.into_iter().map(Arc::new).collect();

        let count = |wanted: fn(&WorkOrigin) -> bool| {
            timeline.events.iter().filter(|event| !event.continues && wanted(&works[event.work].origin)).count() as u64
        };
        let timed = window.timing != Timing::Off && window.device.clock_advances;
        let (busy, occupied) = (timeline.busy().length(), timeline.occupied().length());
        let is_gpu = window.device.is_gpu;
        let tables = RowBuilder::new(&timeline, &works, &decisions);
        let mut report = Self {
            device: window.device.selector.clone(),
            device_name: window.device.name.clone(),
            notices: Vec::new(),
            truncated: complete.truncated,
            timed,
            isolated: window.timing == Timing::Isolated,
            region_ms: window.wall.end.saturating_sub(window.wall.start).as_nanos() as f64 / 1e6,
            wall_ms: milliseconds(timeline.length),
            gpu_busy_ms: timed.then(|| milliseconds(busy)),
            gpu_idle_ms: timed.then(|| milliseconds(occupied - busy)),
            host_ms: timed.then(|| milliseconds(timeline.length - occupied)),
            steps: records.iter().filter(|record| record.reason == FlushReason::OptimizerStep).count() as u64,
            submissions: timeline.submissions.len() as u64,
            submissions_offered: window.offered.submissions.max(window.profiles.len() as u64),
            dispatches: count(|origin| !matches!(origin, WorkOrigin::Copy)),
            unjoined_dispatches: count(|origin| matches!(origin, WorkOrigin::Unknown)),
            decisions_published: window.published.max(window.entries.iter().map(|entry| entry.decision_count()).sum()),
            advice: Analyzer { records, timeline: &timeline, locations: &mut locations, is_gpu, timed }.advise(),
            by_scope: tables.by_location(|location| match (&location.labels, &location.module) {
                (Some(labels), Some(module)) => format!("{labels}/{module}"),
                (labels, module) => labels.as_deref().or(module.as_deref()).unwrap_or(NO_SCOPE).into(),
            }),
            by_module: tables.by_location(|location| location.module.as_deref().unwrap_or(NO_MODULE).into()),
            by_user_scope: tables.by_location(|location| location.labels.as_deref().unwrap_or(NO_SCOPE).into()),
            by_source: tables.by_location(|location| location.source.clone()),
            by_kernel: tables.by_kernel(),
            gaps: if timed { crate::predictions::gaps(&timeline, &works) } else { Vec::new() },
            host: if timed { host::rows(&timeline) } else { Vec::new() },
            memory: memory::peak(records, &mut locations),
            decisions,
            measurements: None,
            detail: Arc::new(TimelineDetail { is_gpu, timeline, works, flushes }),
        };
        report.notices = report.find_notices(window.timing);
        report.notices.extend(crate::predictions::notices(records));
        report
    }

    /// What text calls the device.
    pub(crate) fn noun(&self) -> &'static str {
        if self.detail.is_gpu { "GPU" } else { "device" }
    }

    fn find_notices(&self, timing: Timing) -> Vec<String> {
        let mut notices = Vec::new();
        if self.truncated {
            notices.push(format!(
                "Truncated: the window kept the last {} of {} submissions, and every figure covers only the last \
                 {} of {}. Ask for a larger window to see the rest.",
                self.submissions,
                self.submissions_offered,
                units::time(self.wall_ms),
                units::time(self.region_ms),
            ));
        }
        if !self.timed {
            let cause = match timing {
                Timing::Off => "Not timed: the profiler was off",
                _ => "Dead clock: the device's timestamps are unsupported or do not advance",
            };
            notices
                .push(format!("{cause}, so the wall time cannot be divided. Counts, lines and decisions still hold."));
        }
        if self.unjoined_dispatches > 0 {
            notices.push(format!(
                "Decisions dropped: the log no longer holds the lines of {} of {} dispatches. Their time is \
                 under {UNKNOWN}.",
                self.unjoined_dispatches, self.dispatches,
            ));
        }
        if self.by_kernel.iter().any(|row| row.shared) {
            notices.push(
                "Shared figures: dispatches that run side by side have one interval, which is divided among them by \
                 their modelled work (marked ~). For exact figures, isolate them with --profile-isolated, or \
                 Options::isolated in a script."
                    .into(),
            );
        }
        let recomputed = self.by_kernel.iter().filter(|row| row.name.ends_with(tefra_decisions::RECOMPUTED));
        if let Some(ms) = recomputed.map(|row| row.ms).reduce(|sum, ms| sum + ms) {
            let busy = self.gpu_busy_ms.filter(|&busy| busy > 0.0);
            let cost =
                busy.map_or(String::new(), |busy| format!(" That took {:.0}% of the busy time.", 100.0 * ms / busy));
            notices.push(format!(
                "Memory was short, so the kernels marked {} ran a second time, in the backward pass.{cost}",
                tefra_decisions::RECOMPUTED
            ));
        }
        if self.isolated && self.detail.is_gpu {
            notices.push(
                "Isolated: dispatches ran one at a time, so each figure is exact and the whole is slower.".into(),
            );
        }
        notices
    }
}

impl std::fmt::Debug for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}
