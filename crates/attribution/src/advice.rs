//! Performance advice: recurring patterns in a script that cost time, each with its source line.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tefra_decisions::{FlushReason, FlushRecord};
use tefra_profiler::HostActivity;

use crate::intervals::IntervalSet;
use crate::location::LocationCache;
use crate::timeline::{HostEvent, Timeline};
use crate::units::{self, milliseconds};

/// Anything that happens fewer times than this is a warm-up or an odd last batch.
const MIN_REPEATS: usize = 6;
/// The fraction of the steps in which a read must stall.
const MIN_STEP_FRACTION: f64 = 0.75;
/// The fraction of the time for which a loader must keep the device waiting.
const STARVED_FRACTION: f64 = 0.1;

/// What a piece of advice is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AdviceKind {
    /// A read that cuts nearly every step in two, or makes the host wait for it.
    StallingRead,
    /// A shape, or anything else, that keeps changing, so that flushes keep missing the plan cache.
    CacheMisses,
    /// A loader that keeps the device waiting.
    StarvedLoader,
}

/// Something to change, at a line.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// What it is about.
    pub kind: AdviceKind,
    /// The `file:line`.
    pub source: String,
    /// What happens there, and what to do.
    pub message: String,
}

pub struct Analyzer<'a> {
    pub records: &'a [&'a FlushRecord],
    pub timeline: &'a Timeline,
    pub locations: &'a mut LocationCache,
    pub is_gpu: bool,
    /// Whether the device's times can be trusted.
    pub timed: bool,
}

/// The steps that one line's reads split in two, or made the host wait.
#[derive(Default)]
struct ReadStalls {
    cut: BTreeSet<usize>,
    waited: BTreeSet<usize>,
    idle: u64,
}

impl<'a> Analyzer<'a> {
    pub fn advise(mut self) -> Vec<Advice> {
        let computing = self.timeline.computing();
        let mut advice = self.cache_misses();
        advice.extend(self.starved_loaders(&computing));
        advice.extend(self.stalling_reads(&computing));
        advice
    }

    fn spans(&self, activity: HostActivity) -> impl Iterator<Item = &'a HostEvent> + use<'a> {
        self.timeline.spans.iter().filter(move |span| span.activity == activity)
    }

    fn stalling_reads(&mut self, computing: &IntervalSet) -> Vec<Advice> {
        let trains = self.records.iter().any(|record| record.reason == FlushReason::OptimizerStep);
        let ends_step = |record: &FlushRecord| record.reason.ends_step(trains);
        let mut lines = BTreeMap::<String, ReadStalls>::new();
        let mut steps = 0;
        for record in self.records {
            if ends_step(record) {
                steps += 1;
            } else if record.reason == FlushReason::Read && !record.explanation.steps.is_empty() {
                lines.entry(self.locations.of(record.site).source.clone()).or_default().cut.insert(steps);
            }
        }
        if self.is_gpu && self.timed {
            let flushes = self.timeline.events.chunk_by(|a, b| a.flush == b.flush).map(|events| &events[0]);
            let step_ends = flushes.filter(|event| event.flush.is_some_and(|flush| ends_step(self.records[flush])));
            let mut starts: Vec<_> = step_ends.map(|event| event.range.start).collect();
            starts.sort_unstable();
            let computing = computing.ranges();
            for HostEvent { range: read, source, .. } in self.spans(HostActivity::Read) {
                // The device must have gone idle during the read, and still be idle when it returns.
                let next = computing.partition_point(|work| work.end <= read.end);
                let idle_from = next.checked_sub(1).map(|last| computing[last].end).filter(|&end| end > read.start);
                let idle_until = computing.get(next).map_or(read.end, |work| work.start);
                if let Some(idle_from) = idle_from.filter(|_| idle_until >= read.end) {
                    let stalls = lines.entry(source.clone()).or_default();
                    stalls.waited.insert(starts.partition_point(|&start| start <= read.end));
                    stalls.idle += idle_until - idle_from;
                }
            }
        }
        let is_recurring = |count: usize| count >= MIN_REPEATS && count as f64 >= MIN_STEP_FRACTION * steps as f64;
        let advice = |(source, ReadStalls { cut, waited, idle })| {
            let mut effects = Vec::new();
            if is_recurring(cut.len()) {
                let count = cut.len().min(steps);
                effects.push(format!("cuts {count} of {steps} steps in two, so that nothing fuses across it"));
            }
            if is_recurring(waited.len()) {
                let (count, idle) = (waited.len().min(steps), units::time(milliseconds(idle)));
                effects.push(format!("drains the GPU in {count} of {steps} steps, which then idles for {idle} in all"));
            }
            let remedy = match trains {
                true => "Read less often, or use `try_item` after the optimizer's step.",
                false => "If the next step does not need the value, gather results on the device and read them once.",
            };
            let message = format!("This read {}. {remedy}", effects.join(", and "));
            (!effects.is_empty()).then_some(Advice { kind: AdviceKind::StallingRead, source, message })
        };
        lines.into_iter().filter_map(advice).collect()
    }

    fn cache_misses(&mut self) -> Vec<Advice> {
        let mut lines = BTreeMap::<String, Vec<_>>::new();
        for record in self.records.iter().filter(|record| record.reason != FlushReason::Initializer) {
            if let Some((miss, node)) = record.miss.as_ref().and_then(|miss| Some((miss, miss.node?))) {
                let source = self.locations.of(record.sites[node.index()]).source.clone();
                lines.entry(source).or_default().push((miss, self.locations.of(record.site)));
            }
        }
        lines.retain(|_, misses| misses.len() >= MIN_REPEATS);
        let mut advice = Vec::new();
        for (source, misses) in lines {
            let flushed_at: BTreeSet<_> = misses.iter().map(|(_, location)| &location.source).collect();
            let planning = self.spans(HostActivity::Schedule).chain(self.spans(HostActivity::Compile));
            let planning = planning.filter(|span| flushed_at.contains(&span.source)).map(|span| span.range.clone());
            let cost = match IntervalSet::from_iter(planning).length() {
                0 => String::new(),
                time => format!(" Planning and building kernels took {}.", units::time(milliseconds(time))),
            };
            let shapes = misses.iter().filter(|(miss, _)| miss.shape_changed).count();
            let (what, remedy) = match 2 * shapes > misses.len() {
                true => ("A shape here keeps", "If that is much of a step, round it to fewer sizes."),
                false => ("The work from here on keeps", "Record the same operations in every step."),
            };
            let (count, last) = (misses.len(), &misses[misses.len() - 1].0.difference);
            let message = format!(
                "{what} changing: {count} flushes missed the plan cache, the last because {last}.{cost} {remedy}"
            );
            advice.push(Advice { kind: AdviceKind::CacheMisses, source, message });
        }
        advice
    }

    fn starved_loaders(&self, computing: &IntervalSet) -> Vec<Advice> {
        let mut lines = BTreeMap::<&str, Vec<u64>>::new();
        for span in self.spans(HostActivity::LoaderWait).filter(|_| self.timed) {
            lines.entry(&span.source).or_default().push(computing.gaps(&span.range).length());
        }
        let bound = STARVED_FRACTION * self.timeline.length as f64;
        let advice = |(source, waits): (&str, Vec<u64>)| {
            // The first batch of an epoch is always late, so the total alone proves nothing.
            let late = waits.iter().filter(|&&wait| wait as f64 >= bound / waits.len() as f64).count();
            let total = waits.iter().copied().fold(0, u64::saturating_add);
            (late >= MIN_REPEATS && 5 * late >= waits.len() && total as f64 >= bound).then(|| {
                let message = format!(
                    "The loader is starved: {late} of {} batches were late, and the device waited {} for them, \
                     {:.0}% of the time. Make fetching a batch cheaper, or prepare the data once beforehand.",
                    waits.len(),
                    units::time(milliseconds(total)),
                    100.0 * total as f64 / self.timeline.length as f64,
                );
                Advice { kind: AdviceKind::StarvedLoader, source: source.into(), message }
            })
        };
        lines.into_iter().filter(|_| bound > 0.0).filter_map(advice).collect()
    }
}
