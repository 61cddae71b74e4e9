//! What the host did while the device had nothing.

use std::collections::BTreeMap;

use serde::Serialize;
use tefra_profiler::HostActivity;

use crate::intervals::IntervalSet;
use crate::timeline::Timeline;
use crate::units::milliseconds;

/// Each activity's name and description. Where threads overlap, a moment goes to the earliest in this list.
pub const ACTIVITIES: [(HostActivity, &str, &str); 8] = [
    (HostActivity::LoaderWait, "loader", "waiting for the loader"),
    (HostActivity::Compile, "compile", "building kernels"),
    (HostActivity::Schedule, "schedule", "making new plans"),
    (HostActivity::Read, "read", "reading results"),
    (HostActivity::Launch, "launch", "allocating and launching"),
    (HostActivity::Upload, "upload", "uploading"),
    (HostActivity::RankWait, "ranks", "waiting for the other ranks"),
    (HostActivity::Collective, "collective", "a collective"),
];

const SCRIPT: &str = "script";

/// A part of the host's time.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HostRow {
    /// `loader`, `compile`, `schedule`, `read`, `launch`, `upload`, `ranks`, or `script`: the script's own code, and
    /// the recording of its operations.
    pub activity: &'static str,
    /// The `file:line` that caused it; for `script`, that of the flush, read or wait that came next.
    pub source: Option<String>,
    /// Its time.
    pub ms: f64,
}

impl HostRow {
    pub(crate) fn description(&self) -> &'static str {
        match ACTIVITIES.iter().find(|(_, name, _)| *name == self.activity) {
            Some((_, _, description)) => description,
            None if self.source.is_some() => "the script's code, on its way to",
            None => "the script's code, at the end",
        }
    }
}

/// The rows, longest first. They add up to the time outside submissions.
pub fn rows(timeline: &Timeline) -> Vec<HostRow> {
    let mut left = timeline.occupied().gaps(&(0..timeline.length));
    let mut totals = BTreeMap::<(&str, Option<&str>), u64>::new();
    // Collectives run beside the script, and cost it time only when it waits for them.
    for (activity, name, _) in ACTIVITIES.into_iter().filter(|(activity, ..)| *activity != HostActivity::Collective) {
        let mut by_source = BTreeMap::<&str, Vec<_>>::new();
        for span in timeline.spans.iter().filter(|span| span.activity == activity) {
            by_source.entry(&span.source).or_default().push(span.range.clone());
        }
        for (source, ranges) in by_source {
            let before = left.length();
            left = left.without(&IntervalSet::from_iter(ranges));
            totals.insert((name, Some(source)), before - left.length());
        }
    }
    // Uploads may come from a loader's threads, so they say nothing of where the script is.
    let is_stop = |activity| !matches!(activity, HostActivity::Upload | HostActivity::Collective);
    let mut stops: Vec<_> = timeline.spans.iter().filter(|span| is_stop(span.activity)).collect();
    stops.sort_by_key(|span| span.range.start);
    for range in left.ranges() {
        let next = stops.get(stops.partition_point(|span| span.range.start < range.end));
        *totals.entry((SCRIPT, next.map(|span| &*span.source))).or_default() += range.end - range.start;
    }
    let row = |((activity, source), time): ((_, Option<&str>), _)| HostRow {
        activity,
        source: source.map(String::from),
        ms: milliseconds(time),
    };
    let mut rows: Vec<_> = totals.into_iter().filter(|&(_, time)| time > 0).map(row).collect();
    rows.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    rows
}
