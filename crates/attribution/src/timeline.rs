//! The timings' side of the join: what ran when, within the part of the region that the window covers in full.

use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashSet;
use tefra_decisions::{FlushRecord, LogEntry};
use tefra_profiler::{HostActivity, Profile, Timing};

use crate::ProfileWindow;
use crate::catalog::Catalog;
use crate::intervals::{self, IntervalSet, TimeRange};

/// One dispatch or copy.
#[derive(Debug)]
pub struct DeviceEvent {
    /// An index into the catalog's works.
    pub work: usize,
    /// An index into the catalog's flushes.
    pub flush: Option<usize>,
    pub range: TimeRange,
    /// Its part of the busy time.
    pub nanoseconds: f64,
    /// Whether other dispatches have the same interval, so that its part is an estimate.
    pub shared: bool,
    /// Whether it is a later part of a dispatch that was spread over several submissions.
    pub continues: bool,
}

#[derive(Debug)]
pub struct SubmissionEvent {
    pub range: TimeRange,
    /// Whether it holds dispatches, and not only a copy.
    pub computes: bool,
}

#[derive(Debug)]
pub struct HostEvent {
    pub activity: HostActivity,
    pub range: TimeRange,
    /// `file:line`.
    pub source: String,
}

#[derive(Debug, Default)]
pub struct Timeline {
    /// Its start, on the clock of the profiles.
    pub origin: Duration,
    pub length: u64,
    pub submissions: Vec<SubmissionEvent>,
    pub events: Vec<DeviceEvent>,
    pub spans: Vec<HostEvent>,
}

fn computes(profile: &Profile) -> bool {
    profile.parts().iter().any(|part| part.dispatch.is_some())
}

/// The end of a window, from which nothing has been dropped.
pub struct CompleteWindow<'a> {
    pub truncated: bool,
    pub entries: Vec<&'a LogEntry>,
    /// The flushes among them, as the catalog numbers them.
    pub records: Vec<&'a FlushRecord>,
    wall: Range<Duration>,
    profiles: Vec<&'a Profile>,
}

impl<'a> CompleteWindow<'a> {
    pub fn of(window: &'a ProfileWindow) -> Self {
        let (mut wall, mut entries) = (window.wall.clone(), Vec::from_iter(&window.entries));
        let mut profiles: Vec<_> = window.profiles.iter().map(|profile| &**profile).collect();
        let lost_spans = window.offered.spans > window.spans.len() as u64;
        let lost_profiles = window.offered.submissions > profiles.len() as u64;
        if lost_spans {
            wall.start = wall.start.max(window.spans.first().map_or(wall.end, |span| span.range.end));
        }
        if lost_spans || lost_profiles {
            // A copy may overlap a submission that was dropped; the next one with dispatches cannot.
            let later = || profiles.iter().filter(|profile| profile.started() >= wall.start);
            let first = later().find(|profile| computes(profile)).or_else(|| later().next());
            let without_any = if lost_profiles { wall.end } else { wall.start };
            wall.start = first.map_or(without_any, |profile| profile.started());
            profiles.retain(|profile| profile.started() >= wall.start);

            let parts = profiles.iter().flat_map(|profile| profile.parts());
            let ids: FxHashSet<_> = parts.filter_map(|part| part.dispatch).collect();
            let mut reached = false;
            entries.retain(|entry| match entry {
                LogEntry::Single(_) => true,
                LogEntry::Flush(record) => {
                    reached = reached || record.ids.iter().any(|id| ids.contains(&id));
                    reached
                }
            });
        }
        wall.end = wall.end.max(wall.start);
        let flush = |&entry: &&'a LogEntry| if let LogEntry::Flush(record) = entry { Some(record) } else { None };
        let records = entries.iter().filter_map(flush).collect();
        Self { truncated: lost_spans || lost_profiles, entries, records, wall, profiles }
    }

    fn range(&self, start: Duration, length: Duration) -> TimeRange {
        let within = |moment: Duration| moment.clamp(self.wall.start, self.wall.end) - self.wall.start;
        let nanoseconds = |moment| within(moment).as_nanos().try_into().unwrap_or(u64::MAX);
        nanoseconds(start)..nanoseconds(start.saturating_add(length))
    }
}

impl Timeline {
    pub fn new(window: &ProfileWindow, complete: &CompleteWindow<'_>, catalog: &mut Catalog) -> Self {
        let (origin, length) = (complete.wall.start, complete.range(complete.wall.start, Duration::MAX).end);
        let mut timeline = Self { origin, length, ..Self::default() };
        for span in window.spans.iter().filter(|span| span.range.end >= complete.wall.start) {
            timeline.spans.push(HostEvent {
                activity: span.activity,
                range: complete.range(span.range.start, span.range.end.saturating_sub(span.range.start)),
                source: catalog.locations.of(span.site).source.clone(),
            });
        }
        let mut add = |(work, flush), range, continues| {
            timeline.events.push(DeviceEvent { work, flush, range, nanoseconds: 0.0, shared: false, continues });
        };
        if window.timing == Timing::Off {
            for record in &complete.records {
                for (step, id) in record.explanation.steps.iter().zip(record.ids.iter()) {
                    add(catalog.join(&step.label, Some(id)), 0..0, false);
                }
            }
            return timeline;
        }
        let mut last_dispatch = None;
        for profile in &complete.profiles {
            for part in profile.parts() {
                let range = complete.range(profile.started().saturating_add(part.start), part.duration);
                let continues = part.dispatch.is_some_and(|id| last_dispatch.replace(id) == Some(id));
                add(catalog.join(&part.label, part.dispatch), range, continues);
            }
            let range = complete.range(profile.started(), profile.whole().duration);
            timeline.submissions.push(SubmissionEvent { range, computes: computes(profile) });
        }
        timeline.apportion_busy_time(catalog);
        timeline
    }

    /// Divides the busy time among intervals, and each interval's among its dispatches by their modelled work.
    fn apportion_busy_time(&mut self, catalog: &Catalog) {
        let mut levels: Vec<_> = self.events.chunk_by_mut(|a, b| a.range == b.range).collect();
        let ranges: Vec<_> = levels.iter().map(|level| level[0].range.clone()).collect();
        let weight = |event: &DeviceEvent| catalog.works[event.work].weight();
        for (level, nanoseconds) in levels.iter_mut().zip(intervals::apportion(&ranges)) {
            let (total, shared) = (level.iter().map(weight).sum::<f64>(), level.len() > 1 && nanoseconds > 0.0);
            for event in level.iter_mut() {
                (event.nanoseconds, event.shared) = (nanoseconds * weight(event) / total, shared);
            }
        }
    }

    /// When at least one dispatch or copy ran.
    pub fn busy(&self) -> IntervalSet {
        self.events.iter().map(|event| event.range.clone()).collect()
    }

    /// When the device was inside a submission.
    pub fn occupied(&self) -> IntervalSet {
        let wholes = self.submissions.iter().map(|submission| submission.range.clone());
        wholes.chain(self.busy().ranges().iter().cloned()).collect()
    }

    /// When the device was inside a submission with dispatches.
    pub fn computing(&self) -> IntervalSet {
        let submissions = self.submissions.iter().filter(|submission| submission.computes);
        submissions.map(|submission| submission.range.clone()).collect()
    }
}
