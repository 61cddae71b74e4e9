//! Predicted times beside measured ones.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tefra_decisions::FlushRecord;

use crate::catalog::DeviceWork;
use crate::timeline::Timeline;

/// The runs of one kernel from one line, as a machine file predicts them and as they were measured.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Gap {
    /// The kernel.
    pub kernel: String,
    /// The `file:line` of its main operation.
    pub source: String,
    /// Whether it computes a gradient.
    pub backward: bool,
    /// The number of dispatches.
    pub count: u64,
    /// Their part of the busy time.
    pub measured_ms: f64,
    /// Whether that is partly an estimate, because some shared an interval with other dispatches.
    pub shared: bool,
    /// The prediction for them all.
    pub predicted_ms: f64,
    /// What is predicted to limit them: `arithmetic`, `bandwidth` or `latency`.
    pub bound: &'static str,
}

/// The largest differences first.
pub fn gaps(timeline: &Timeline, works: &[DeviceWork]) -> Vec<Gap> {
    let mut gaps = BTreeMap::new();
    for event in &timeline.events {
        let work = &works[event.work];
        let Some((predicted, location)) = work.predicted.zip(work.location()) else { continue };
        let gap =
            gaps.entry((&work.label, &location.source, location.backward, predicted.bound)).or_insert_with(|| Gap {
                kernel: work.label.to_string(),
                source: location.source.clone(),
                backward: location.backward,
                count: 0,
                measured_ms: 0.0,
                shared: false,
                predicted_ms: 0.0,
                bound: predicted.bound,
            });
        gap.measured_ms += event.nanoseconds / 1e6;
        gap.shared |= event.shared;
        if !event.continues {
            gap.count += 1;
            gap.predicted_ms += predicted.picoseconds as f64 / 1e9;
        }
    }
    let mut gaps: Vec<_> = gaps.into_values().collect();
    let size = |gap: &Gap| (gap.measured_ms - gap.predicted_ms).abs();
    gaps.sort_by(|a, b| size(b).total_cmp(&size(a)));
    gaps
}

/// For each machine that predicted something, what its predictions rest on.
pub fn notices(records: &[&FlushRecord]) -> Vec<String> {
    let mut machines = BTreeMap::<_, [BTreeSet<&str>; 2]>::new();
    for forecast in records.iter().filter_map(|record| record.explanation.forecast.as_ref()) {
        let [unverified, gaps] = machines.entry(&forecast.machine).or_default();
        unverified.extend(forecast.unverified.iter().map(String::as_str));
        gaps.extend(forecast.gaps.iter().map(String::as_str));
    }
    let describe = |(machine, [unverified, gaps]): (&String, [BTreeSet<&str>; 2])| {
        let figures = Vec::from_iter(unverified).join(", ");
        let resting = if figures.is_empty() { figures } else { format!(", and rest on unverified figures: {figures}") };
        gaps.into_iter()
            .fold(format!("Predictions are for {machine}{resting}."), |text, gap| format!("{text} Note: {gap}."))
    };
    machines.into_iter().map(describe).collect()
}
