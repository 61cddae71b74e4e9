//! Everything that the scheduler says about a plan, and the record of one run of it.

use std::sync::Arc;

use serde::Serialize;
use tefra_graph::{DispatchIds, NodeId, Site};

use crate::{Decision, FlushReason, Topic};

/// A decision of the scheduler, which holds for every run of its plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlanDecision {
    /// The decision, without a dispatch or a source.
    pub decision: Decision,
    /// The step that it shaped.
    pub step: Option<usize>,
    /// The node that it concerns.
    pub node: Option<NodeId>,
}

/// What one step of a plan does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepInfo {
    /// The label of its intervals: the kernel, what is fused into it, and its sizes.
    pub label: Arc<str>,
    /// The operations that it holds, in the order of their recording.
    pub operations: Vec<(Arc<str>, NodeId)>,
    /// The one that does most of its work.
    pub main: NodeId,
    /// Its dependency level.
    pub level: u32,
    /// Arithmetic operations, counted from its shapes.
    pub flops: u64,
    /// The least that it must read and write, counted from its shapes.
    pub bytes: u64,
}

/// Why memory is held during a flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MemoryRole {
    /// It existed before: a parameter, an optimizer's state, a batch. Its line is the first in the flush that uses it.
    Input,
    /// It outlives the flush.
    Output,
    /// It lives within the flush: an activation, a gradient, a partial sum. Its line is that of the main operation of
    /// the dispatch that writes it.
    Temporary,
    /// Tensors that the flush does not touch, and the gaps in its scratch memory.
    Other,
}

/// A buffer that is alive when a plan's memory peaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeakBuffer {
    /// The node whose value it holds.
    pub node: NodeId,
    /// Its size.
    pub bytes: u64,
    /// Why it is held.
    pub role: MemoryRole,
}

/// The predicted time of one dispatch, with its share of the wait before its level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Predicted {
    /// The time.
    pub picoseconds: u64,
    /// `arithmetic`, `bandwidth` or `latency`.
    pub bound: &'static str,
}

/// The predictions for one plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Forecast {
    /// The machine's name.
    pub machine: String,
    /// One for each step.
    pub steps: Vec<Predicted>,
    /// The figures in them that nobody has measured.
    pub unverified: Vec<String>,
    /// What the file lacks, and what was done without it.
    pub gaps: Vec<String>,
}

/// The scheduler's explanation of one plan.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Explanation {
    /// Its decisions. Every step has at least one.
    pub choices: Vec<PlanDecision>,
    /// Its steps.
    pub steps: Vec<StepInfo>,
    /// The buffers that are alive at the level where its memory peaks.
    pub peak: Vec<PeakBuffer>,
    /// What a declared machine predicts for its steps.
    pub forecast: Option<Forecast>,
}

/// Why a flush found no plan in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheMiss {
    /// How it differs from the most similar recent flush.
    pub difference: String,
    /// The first node that differs.
    pub node: Option<NodeId>,
    /// Whether that node differs in its shape alone.
    pub shape_changed: bool,
}

/// One run of a plan. It is all that a flush publishes; it expands into decisions when someone reads them.
#[derive(Clone, Debug)]
pub struct FlushRecord {
    /// The plan's explanation, shared by all its runs.
    pub explanation: Arc<Explanation>,
    /// Where each node was recorded this time.
    pub sites: Arc<[Site]>,
    /// The id of each step in this run.
    pub ids: DispatchIds,
    /// What caused the flush.
    pub reason: FlushReason,
    /// The line that caused it.
    pub site: Site,
    /// Set if the plan had to be made.
    pub miss: Option<CacheMiss>,
    /// The number of runs so far, if this one had the plan's kernels specialized.
    pub specialized_after: Option<usize>,
    /// The device's live bytes while it ran, those of tensors that it does not touch included.
    pub live_bytes: u64,
}

impl FlushRecord {
    /// The number of decisions that it expands into.
    pub fn decision_count(&self) -> usize {
        1 + usize::from(self.miss.is_some())
            + usize::from(self.specialized_after.is_some())
            + self.explanation.choices.len()
    }

    /// Its decisions.
    pub fn decisions(&self) -> impl Iterator<Item = Decision> {
        let source = |node: Option<NodeId>| node.map(|node| self.sites[node.index()]);
        let here = |decision| Decision { source: Some(self.site), ..decision };
        let run = format!("run {} operations as {} dispatches", self.sites.len(), self.explanation.steps.len());
        let flush = here(Decision::new(Topic::Flush, run, "recording more", self.reason.to_string()));
        let miss = self.miss.as_ref().map(|miss| Decision {
            source: source(miss.node).or(Some(self.site)),
            ..Decision::new(Topic::Cache, "make a new plan", "a cached one", &miss.difference)
        });
        let specialized = self.specialized_after.map(|runs| {
            let because = format!("the plan has come up {runs} times");
            here(Decision::new(Topic::Cache, "kernels with their sizes compiled in", "sizes at run time", because))
        });
        let choices = self.explanation.choices.iter().map(move |choice| Decision {
            dispatch: choice.step.map(|step| self.ids.get(step)),
            source: source(choice.node),
            ..choice.decision.clone()
        });
        [flush].into_iter().chain(miss).chain(specialized).chain(choices)
    }
}
