//! Which metrics can be collected in one run.
//!
//! Two resources are scarce. The queue runs dispatches in one way at a time, and the hardware has only so many counters
//! of each kind, which the driver alone knows.

use serde::Serialize;

use super::partition::partition;
use super::{CollectionGuard, Metric};
use crate::{Probe, ProbeRequest, Timing};

/// The driver's answer to how many passes some hardware counters need.
pub type Passes<'a> = &'a dyn Fn(&[u32]) -> u32;

/// How dispatches must run for a metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RunMode {
    Overlapped,
    Isolated,
    /// With queries around them or timers inside, which disturb their times and the hardware's counts.
    Instrumented,
    /// Under hardware counters.
    Counted,
    /// Several times each, for counters that need that even alone.
    Repeated,
}

fn run_mode(metric: &Metric, passes: Passes<'_>) -> Option<RunMode> {
    match metric.probe {
        Probe::Overlapped => Some(RunMode::Overlapped),
        Probe::Isolated | Probe::FlopRate | Probe::ByteRate => Some(RunMode::Isolated),
        Probe::Invocations | Probe::Ticks | Probe::Imbalance | Probe::Tail => Some(RunMode::Instrumented),
        Probe::Counter(index) => Some(if passes(&[index]) > 1 { RunMode::Repeated } else { RunMode::Counted }),
        Probe::Compiler(_) | Probe::Flops | Probe::Bytes => None,
    }
}

fn counters<'a>(metrics: impl Iterator<Item = &'a Metric>) -> Vec<u32> {
    let index = |metric: &Metric| if let Probe::Counter(index) = metric.probe { Some(index) } else { None };
    let mut counters: Vec<_> = metrics.filter_map(index).collect();
    counters.sort_unstable();
    counters.dedup();
    counters
}

/// Divides lists of metrics, each of which can be collected at once, into as few parts as can.
fn divide(lists: &[&[Metric]], passes: Passes<'_>) -> Vec<Vec<usize>> {
    let run_modes: Vec<_> = lists.iter().map(|list| list.iter().find_map(|metric| run_mode(metric, passes))).collect();
    let needing = |wanted| (0..lists.len()).filter(|&list| run_modes[list] == wanted).collect::<Vec<_>>();
    let mut parts: Vec<_> = [RunMode::Overlapped, RunMode::Isolated, RunMode::Instrumented, RunMode::Repeated]
        .map(|run_mode| needing(Some(run_mode)))
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect();

    let counted = needing(Some(RunMode::Counted));
    let fits = |part: &[usize]| passes(&counters(part.iter().flat_map(|&at| lists[counted[at]]))) <= 1;
    parts.extend(partition(counted.len(), fits).iter().map(|part| part.iter().map(|&at| counted[at]).collect()));

    let free = needing(None);
    match parts.first_mut() {
        Some(first) => first.extend(free),
        None => parts.extend(Some(free).filter(|free| !free.is_empty())),
    }
    parts.iter_mut().for_each(|part| part.sort_unstable());
    parts
}

fn distinct<'a>(metrics: impl Iterator<Item = &'a Metric>) -> Vec<Metric> {
    let mut seen = std::collections::HashSet::new();
    metrics.filter(|metric| seen.insert(&metric.probe)).cloned().collect()
}

/// Metrics that are always collected together. While it lives, collection cannot be disabled.
#[derive(Clone, Debug, Serialize)]
pub struct Group {
    name: String,
    description: String,
    metrics: Vec<Metric>,
    #[serde(skip)]
    _hold: CollectionGuard,
}

impl Group {
    /// The prefix that it was built with, and its number.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The description that it was built with.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// Its metrics.
    pub fn metrics(&self) -> &[Metric] {
        &self.metrics
    }
}

/// Groups that one run can collect. While it lives, collection cannot be disabled.
#[derive(Clone, Debug, Serialize)]
pub struct Set {
    groups: Vec<Group>,
}

impl Set {
    /// Its groups: at least one.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// The metrics of all its groups, each once.
    pub fn metrics(&self) -> Vec<Metric> {
        distinct(self.groups.iter().flat_map(Group::metrics))
    }

    /// How a run must be timed and probed to collect it.
    #[doc(hidden)]
    pub fn needs(&self) -> (Timing, ProbeRequest) {
        let metrics = self.metrics();
        let any = |test: fn(&Probe) -> bool| metrics.iter().any(|metric| test(&metric.probe));
        let timing = if any(|probe| matches!(probe, Probe::Isolated | Probe::FlopRate | Probe::ByteRate)) {
            Timing::Isolated
        } else if any(|probe| *probe == Probe::Overlapped) {
            Timing::On
        } else {
            Timing::Off
        };
        let wanted = ProbeRequest {
            timers: any(|probe| matches!(probe, Probe::Ticks | Probe::Imbalance | Probe::Tail)),
            invocations: any(|probe| *probe == Probe::Invocations),
            compiler: any(|probe| matches!(probe, Probe::Compiler(_))),
            counters: counters(metrics.iter()),
            undisturbed: timing != Timing::Off,
        };
        (timing, wanted)
    }
}

/// Puts each metric into one group, with those whose resources do not overlap.
pub fn groups(
    metrics: &[Metric],
    prefix: &str,
    description: &str,
    passes: Passes<'_>,
    hold: &CollectionGuard,
) -> Vec<Group> {
    let metrics = distinct(metrics.iter());
    let group = |(number, part): (usize, Vec<usize>)| Group {
        name: format!("{prefix}{number}"),
        description: description.into(),
        metrics: part.into_iter().map(|at| metrics[at].clone()).collect(),
        _hold: hold.clone(),
    };
    divide(&metrics.chunks(1).collect::<Vec<_>>(), passes).into_iter().enumerate().map(group).collect()
}

/// Puts each group into one set, with those that can be collected along with it.
pub fn sets(groups: &[Group], passes: Passes<'_>) -> Vec<Set> {
    let set = |part: Vec<usize>| Set { groups: part.into_iter().map(|at| groups[at].clone()).collect() };
    divide(&groups.iter().map(Group::metrics).collect::<Vec<_>>(), passes).into_iter().map(set).collect()
}
