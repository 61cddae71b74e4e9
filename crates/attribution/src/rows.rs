//! Tables of the busy time.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use serde::Serialize;

use crate::catalog::{DeviceWork, WorkOrigin};
use crate::location::SourceLocation;
use crate::timeline::Timeline;
use crate::{CountedDecision, Operation};

pub const NO_MODULE: &str = "(no module)";
pub const NO_SCOPE: &str = "(no scope)";
pub const COPIES: &str = "(copies)";
pub const UNKNOWN: &str = "(decisions dropped)";

/// The dispatches that have a kernel, a line, a module or a scope in common. A fused dispatch counts, whole, where its
/// main operation does.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// What they have in common. Those that have no such thing are under a name in parentheses.
    pub name: String,
    /// Whether they compute gradients. A row by kernel holds both passes, and says `false`.
    pub backward: bool,
    /// Their part of the busy time; 0 where the report has no times.
    pub ms: f64,
    /// What a machine file predicts for `ms`, if it has a prediction for each of them.
    pub predicted_ms: Option<f64>,
    /// Whether `ms` is partly an estimate, because some of them shared an interval with other dispatches.
    pub shared: bool,
    /// The number of dispatches or copies.
    pub count: u64,
    /// Their arithmetic operations, counted from their shapes.
    pub flops: u64,
    /// The least that they must read and write, counted from their shapes. Copies count none.
    pub bytes: u64,
    /// `flops` over their time.
    pub flops_per_s: Option<f64>,
    /// `bytes` over their time.
    pub bytes_per_s: Option<f64>,
    /// The `file:line` of the slowest of them.
    pub source: Option<String>,
    /// Their kernels, slowest first.
    pub kernels: Vec<String>,
    /// Every operation that they hold, each with its own line.
    pub operations: Vec<Operation>,
    /// The decisions that shaped them.
    pub decisions: Vec<Arc<CountedDecision>>,
    #[serde(skip)]
    pub(crate) works: Vec<usize>,
}

#[derive(Clone, Copy, Default)]
struct BusyTotal {
    nanoseconds: f64,
    count: u64,
    shared: bool,
}

/// Groups one timeline in any way.
pub struct RowBuilder<'a> {
    works: &'a [DeviceWork],
    decisions: &'a [Arc<CountedDecision>],
    totals: Vec<BusyTotal>,
}

fn distinct<T: Copy + Eq + Hash>(items: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    let mut seen = FxHashSet::default();
    items.filter(move |&item| seen.insert(item))
}

impl<'a> RowBuilder<'a> {
    pub fn new(timeline: &Timeline, works: &'a [DeviceWork], decisions: &'a [Arc<CountedDecision>]) -> Self {
        let mut totals = vec![BusyTotal::default(); works.len()];
        for event in &timeline.events {
            let total = &mut totals[event.work];
            total.nanoseconds += event.nanoseconds;
            total.count += u64::from(!event.continues);
            total.shared |= event.shared;
        }
        Self { works, decisions, totals }
    }

    pub fn by_kernel(&self) -> Vec<Row> {
        self.by(|work| (work.label.to_string(), false))
    }

    /// By a name for the source location of each main operation, with forward and backward in separate rows.
    pub fn by_location(&self, name: impl Fn(&SourceLocation) -> String) -> Vec<Row> {
        self.by(|work| match &work.origin {
            WorkOrigin::Script(location) => (name(location), location.backward),
            WorkOrigin::Copy => (COPIES.into(), false),
            WorkOrigin::Unknown => (UNKNOWN.into(), false),
        })
    }

    fn by(&self, key: impl Fn(&DeviceWork) -> (String, bool)) -> Vec<Row> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (index, work) in self.works.iter().enumerate().filter(|&(index, _)| self.totals[index].count > 0) {
            groups.entry(key(work)).or_default().push(index);
        }
        let mut rows: Vec<_> = groups.into_iter().map(|(key, members)| self.row(key, members)).collect();
        rows.sort_by(|a, b| b.ms.total_cmp(&a.ms).then(b.flops.cmp(&a.flops)));
        rows
    }

    fn row(&self, (name, backward): (String, bool), mut members: Vec<usize>) -> Row {
        members.sort_by(|&a, &b| self.totals[b].nanoseconds.total_cmp(&self.totals[a].nanoseconds));
        let works = || members.iter().map(|&member| &self.works[member]);
        let totals = || members.iter().map(|&member| self.totals[member]);
        let sum = |figure: fn(&DeviceWork) -> u64| {
            let amounts = works().zip(totals()).map(|(work, total)| figure(work).saturating_mul(total.count));
            amounts.fold(0, u64::saturating_add)
        };
        let (flops, bytes) = (sum(|work| work.flops), sum(|work| work.bytes));
        let nanoseconds: f64 = totals().map(|total| total.nanoseconds).sum();
        let rate = |amount: u64| (amount > 0 && nanoseconds > 0.0).then(|| amount as f64 / nanoseconds * 1e9);
        let decisions = distinct(works().flat_map(|work| &work.decisions));
        let predicted = |(work, total): (&DeviceWork, BusyTotal)| {
            Some(work.predicted?.picoseconds as f64 / 1e9 * total.count as f64)
        };
        Row {
            name,
            backward,
            ms: nanoseconds / 1e6,
            predicted_ms: works().zip(totals()).map(predicted).sum(),
            shared: totals().any(|total| total.shared),
            count: totals().map(|total| total.count).sum(),
            flops,
            bytes,
            flops_per_s: rate(flops),
            bytes_per_s: rate(bytes),
            source: works().find_map(DeviceWork::location).map(|location| location.source.clone()),
            kernels: distinct(works().map(|work| &*work.label)).map(String::from).collect(),
            operations: distinct(works().flat_map(|work| &work.operations)).cloned().collect(),
            decisions: decisions.map(|&decision| self.decisions[decision].clone()).collect(),
            works: members,
        }
    }
}
