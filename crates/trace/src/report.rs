//! The attribution report, from the file alone.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tefra_attribution::{DeviceInfo, ProfileWindow, Report};
use tefra_decisions::{Explanation, FlushRecord, LogEntry};
use tefra_graph::DispatchIds;
use tefra_predict::with_forecast;
use tefra_profiler::{HostSpan, Profile, Timing};
use tefra_runtime::Result;

use crate::Trace;
use crate::format::explanations::parse_activity;
use crate::format::{self, Nanos, Submission, Work};
use crate::read::{Event, RecordedFlush};

/// Longer than any run, and short enough that sums of times cannot overflow.
const LONGEST: Nanos = 1 << 56;

fn time(nanos: Nanos) -> Duration {
    Duration::from_nanos(nanos.min(LONGEST))
}

fn record(flush: &RecordedFlush<'_>) -> Option<FlushRecord> {
    let results = flush.results.as_ref()?;
    Some(FlushRecord {
        explanation: results.explanation.clone(),
        sites: flush.sites.clone(),
        ids: DispatchIds::reserve(results.explanation.steps.len()),
        reason: flush.reason,
        site: flush.site,
        miss: results.outcome.miss.as_ref().map(Into::into),
        specialized_after: results.outcome.specialized_after.map(|runs| runs as usize),
        live_bytes: results.outcome.live_bytes,
    })
}

/// `None` if it names a dispatch that its flush lacks.
fn profile(submission: &Submission, plan: Option<&(Arc<Explanation>, DispatchIds)>) -> Option<Profile> {
    let mut profile = Profile::new(time(submission.started), time(submission.duration));
    for (work, start, duration) in &submission.intervals {
        let (label, id) = match work {
            Work::Copy(label) => ((**label).into(), None),
            Work::Dispatch(step) => {
                let (explanation, ids) = plan?;
                (explanation.steps.get(*step as usize)?.label.clone(), Some(ids.get(*step as usize)))
            }
        };
        profile.push(label, time(*start), time(*duration), id);
    }
    Some(profile)
}

impl Trace {
    /// The recorded device with this selector, or else the one that ran the most operations in these steps.
    fn device_to_report(&self, steps: &RangeInclusive<u64>, selector: Option<&str>) -> Result<&format::Device> {
        let (mut cursor, mut work) = (self.cursor()?, Vec::<(&format::Device, usize)>::new());
        while let Some(flush) = cursor.next_flush()? {
            let operations = if steps.contains(&flush.step) { flush.graph.nodes().len() } else { continue };
            match work.iter_mut().find(|(device, _)| device.selector == flush.device.selector) {
                Some((_, total)) => *total += operations,
                None => work.push((flush.device, operations)),
            }
        }
        let busiest = work.iter().max_by_key(|(_, operations)| *operations).ok_or_else(|| self.missing_steps(steps))?;
        let Some(selector) = selector else { return Ok(busiest.0) };
        let found = work.iter().map(|&(device, _)| device).find(|device| &*device.selector == selector);
        let names: Vec<_> = work.iter().map(|(device, _)| device.selector.to_string()).collect();
        found.ok_or_else(|| self.error(format_args!("it was recorded on {}, not on `{selector}`", names.join(" and "))))
    }

    /// Where the time of some steps went on one of the recorded devices: that with this selector, or else the busiest.
    pub fn report(&self, steps: RangeInclusive<u64>, selector: Option<&str>) -> Result<Report> {
        let device = self.device_to_report(&steps, selector)?;
        let is_its = |id| self.catalog.devices.get(id, "device").is_ok_and(|other| other.selector == device.selector);
        let mut window = ProfileWindow::default();
        window.entries.extend(device.choice.as_ref().map(|choice| LogEntry::Single(choice.into())));

        let (mut cursor, mut plans) = (self.cursor()?, FxHashMap::default());
        let mut forecasts = FxHashMap::default();
        let (mut began, mut ended, mut last_seen) = (None, None, 0);
        // A copy or a span is written with the flush that follows it, so times decide which belong to the steps.
        let is_within = |at: Nanos, began: Option<Nanos>, ended: Option<Nanos>| {
            began.is_some_and(|began| at >= began) && ended.is_none_or(|ended| at < ended)
        };
        while let Some(event) = cursor.next()? {
            match event {
                Event::Flush(flush) if steps.contains(&flush.step) => {
                    began.get_or_insert(flush.frame.since);
                    last_seen = flush.frame.since;
                    if let Some(mut record) = record(&flush).filter(|_| is_its(flush.call.device)) {
                        if let Some(machine) = &self.machine {
                            let priced = || Arc::new(with_forecast(&record.explanation, &flush.graph, machine));
                            let key = (Arc::as_ptr(&record.explanation), flush.call.graph);
                            record.explanation = forecasts.entry(key).or_insert_with(priced).clone();
                        }
                        plans.insert(flush.frame.serial, (record.explanation.clone(), record.ids));
                        window.entries.push(LogEntry::Flush(record));
                    }
                }
                Event::Flush(flush) if began.is_some() => drop(ended.get_or_insert(flush.frame.since)),
                Event::Submission(submission) if is_its(submission.device) => {
                    let plan = submission.flush.and_then(|serial| plans.get(&serial));
                    if plan.is_some() || (submission.flush.is_none() && is_within(submission.started, began, ended)) {
                        let lacking = || self.error("a submission names a dispatch that its flush lacks");
                        window.profiles.push(Arc::new(profile(&submission, plan).ok_or_else(lacking)?));
                    }
                }
                Event::Decided(decided, source) if is_its(decided.device) && is_within(decided.at, began, ended) => {
                    let mut decision = tefra_decisions::Decision::from(&decided.decision);
                    decision.source = source;
                    window.entries.push(LogEntry::Single(decision));
                }
                Event::Span(span, site) if is_its(span.device) && is_within(span.started, began, ended) => {
                    let range = time(span.started)..time(span.started) + time(span.duration);
                    window.spans.extend(parse_activity(&span.activity).map(|what| HostSpan::new(what, range, site)));
                }
                _ => {}
            }
        }

        let began = time(began.unwrap_or_default());
        let device_ends = window.profiles.iter().map(|profile| profile.started() + profile.whole().duration);
        let ends = device_ends.chain(window.spans.iter().map(|span| span.range.end));
        window.wall = began..ends.fold(time(ended.or(self.catalog.end).unwrap_or(last_seen)).max(began), Duration::max);
        window.timing = match (self.summary.submissions, device.isolated) {
            (0, _) => Timing::Off,
            (_, false) => Timing::On,
            (_, true) => Timing::Isolated,
        };
        window.device = DeviceInfo {
            selector: device.selector.0.clone(),
            name: device.name.0.clone(),
            is_gpu: &*device.selector != "cpu",
            clock_advances: device.clock_advances,
        };
        let mut report = Report::new(&window);
        if !self.summary.complete {
            report.truncated = true;
            report.notices.insert(0, "Truncated: the file was cut short, so the end of the run is missing.".into());
        }
        if !self.summary.structure_only && report.timed {
            let notice = "Recorded in full: each result was read back for its checksum, which is in the host's time and keeps \
                          a GPU from running ahead. For undisturbed times, record structure only.";
            report.notices.push(notice.into());
        }
        Ok(report)
    }
}
