//! The records that the profiler keeps.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use tefra_graph::{DispatchId, Site};

/// The one clock of all profiles: the time since its first use in this process.
pub fn now() -> Duration {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed()
}

/// Names one batch of work handed to a device. Ids compare for equality and nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SubmissionId(u64);

/// An interval of time on a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interval {
    /// A kernel's name, `upload`, `download`, or `submission`.
    pub label: Arc<str>,
    /// From the start of its submission.
    pub start: Duration,
    /// Its length.
    pub duration: Duration,
    /// The submission that it is part of.
    pub submission: SubmissionId,
    /// Absent for a copy, and for the whole submission.
    pub dispatch: Option<DispatchId>,
}

impl Interval {
    /// Its start and end, from the start of its submission.
    pub fn range(&self) -> Range<Duration> {
        self.start..self.start + self.duration
    }
}

/// The intervals of one submission.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    started: Duration,
    intervals: Vec<Interval>,
}

impl Profile {
    /// A submission with nothing in it yet, which the device began at `started` on the clock of [`now`].
    #[doc(hidden)]
    pub fn new(started: Duration, duration: Duration) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        static LABEL: LazyLock<Arc<str>> = LazyLock::new(|| "submission".into());
        let submission = SubmissionId(NEXT.fetch_add(1, Ordering::Relaxed));
        let whole = Interval { label: LABEL.clone(), start: Duration::ZERO, duration, submission, dispatch: None };
        Self { started, intervals: vec![whole] }
    }

    /// Adds a dispatch or a copy.
    #[doc(hidden)]
    pub fn push(&mut self, label: Arc<str>, start: Duration, duration: Duration, dispatch: Option<DispatchId>) {
        self.intervals.push(Interval { label, start, duration, submission: self.whole().submission, dispatch });
    }

    /// When the device began it, on the host's clock, whose origin is the same throughout the process.
    pub fn started(&self) -> Duration {
        self.started
    }

    /// The entry for the whole submission, then its dispatches and copies.
    pub fn intervals(&self) -> &[Interval] {
        &self.intervals
    }

    /// The entry for the whole submission.
    pub fn whole(&self) -> &Interval {
        &self.intervals[0]
    }

    /// Its dispatches and copies.
    pub fn parts(&self) -> &[Interval] {
        &self.intervals[1..]
    }

    /// The time during which at least one dispatch or copy ran.
    pub fn gpu_time(&self) -> Duration {
        let mut ranges: Vec<_> = self.parts().iter().map(Interval::range).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        let (mut covered, mut reached) = (Duration::ZERO, Duration::ZERO);
        for range in ranges {
            covered += range.end.saturating_sub(range.start.max(reached));
            reached = reached.max(range.end);
        }
        covered
    }
}

/// What the host was doing on a device's behalf.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HostActivity {
    /// Making a plan that the cache did not have.
    Schedule,
    /// Building pipelines.
    Compile,
    /// Allocating, recording and submitting; on the CPU back end, also computing.
    Launch,
    /// Waiting for a result, and copying it.
    Read,
    /// Copying data to the device.
    Upload,
    /// Waiting for a loader's next batch.
    LoaderWait,
    /// A collective of several ranks, from this one's arrival to its end. It runs beside the script.
    Collective,
    /// The script waiting for collectives to end.
    RankWait,
}

/// An interval of time on the host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostSpan {
    /// What it was spent on.
    pub activity: HostActivity,
    /// Its start and end, on the clock of [`Profile::started`].
    pub range: Range<Duration>,
    /// The line that caused it.
    pub site: Site,
}

impl HostSpan {
    #[doc(hidden)]
    pub fn new(activity: HostActivity, range: Range<Duration>, site: Site) -> Self {
        Self { activity, range, site }
    }
}
