//! What is asked of a back end about each dispatch, and what it answers.

use std::sync::Arc;

use tefra_graph::DispatchId;

use crate::KernelTimes;

/// Where a metric's value comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Probe {
    /// The interval of a dispatch that ran alone.
    Isolated,
    /// A dispatch's share of its level's interval.
    Overlapped,
    /// The pipeline-statistics query.
    Invocations,
    /// The compiler's statistic of this name.
    Compiler(Arc<str>),
    /// The hardware counter with this index.
    Counter(u32),
    /// The ticks in all regions.
    Ticks,
    /// The greatest imbalance of a region.
    Imbalance,
    /// The ragged last wave.
    Tail,
    /// Arithmetic, from shapes.
    Flops,
    /// Memory traffic, from shapes.
    Bytes,
    /// `Flops` over `Isolated`.
    FlopRate,
    /// `Bytes` over `Isolated`.
    ByteRate,
}

/// What to find out about each dispatch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProbeRequest {
    /// The regions of kernels that have marks.
    pub timers: bool,
    /// The count of invocations.
    pub invocations: bool,
    /// The compiler's statistics.
    pub compiler: bool,
    /// Hardware counters, which exclude timers and the count of invocations.
    pub counters: Vec<u32>,
    /// That nothing disturbs the times of dispatches, which excludes all but the compiler's statistics.
    pub undisturbed: bool,
}

impl ProbeRequest {
    /// Whether dispatches must run one at a time, with the host waiting for each.
    pub fn steps_through(&self) -> bool {
        self.timers || self.invocations || !self.counters.is_empty()
    }

    /// What serves both, if anything can.
    pub fn and(&self, other: &Self) -> Option<Self> {
        let excludes = |a: &Self, b: &Self| (a.undisturbed || !a.counters.is_empty()) && b.steps_through();
        (!excludes(self, other) && !excludes(other, self)).then(|| Self {
            timers: self.timers || other.timers,
            invocations: self.invocations || other.invocations,
            compiler: self.compiler || other.compiler,
            counters: [&self.counters[..], &other.counters].concat(),
            undisturbed: self.undisturbed || other.undisturbed,
        })
    }
}

/// What was found out about one dispatch.
#[derive(Clone, Debug)]
pub struct Sample {
    /// The dispatch.
    pub dispatch: DispatchId,
    /// Its regions, if it has marks and timers were on.
    pub timers: Option<KernelTimes>,
    /// The answers of queries and of the compiler.
    pub figures: Vec<(Probe, f64)>,
}
