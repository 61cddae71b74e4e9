//! What a program asked of a metered dry device.

use std::sync::Arc;

use tefra_decisions::{Explanation, FlushReason};
use tefra_graph::{Graph, NodeId, Op, Phase};
use tefra_machine::{Picoseconds, Route};
use tefra_runtime::Flush;
use tefra_runtime::machine::{HeldTensors, Usage, largest_tensors};
use tefra_schedule::Pricing;

pub struct LoggedFlush {
    pub reason: FlushReason,
    pub explanation: Arc<Explanation>,
    pub pricing: Arc<Pricing>,
    pub operations: usize,
    pub submissions: usize,
    pub backward: BackwardStats,
    /// The transfers since the previous flush.
    pub transfers: Vec<Route>,
}

#[derive(Default)]
pub struct UsageLog {
    flushes: Vec<LoggedFlush>,
    transfers: Vec<Route>,
    /// The most bytes in the main space.
    pub peak: u64,
    /// The bytes of the plan that needs the most.
    plan_peak: u64,
    /// What that plan holds.
    pub largest: Vec<HeldTensors>,
}

impl UsageLog {
    pub fn record(&mut self, usage: Usage<'_>) {
        match usage {
            Usage::Allocation(bytes) => self.peak = self.peak.max(bytes),
            Usage::Plan(bytes, schedule, flush) => {
                self.peak = self.peak.max(bytes);
                if bytes > self.plan_peak {
                    (self.plan_peak, self.largest) = (bytes, largest_tensors(&schedule.explanation, flush.graph));
                }
            }
            Usage::Transfer(route) => self.transfers.push(route),
            // Initializing a parameter is no part of a step.
            Usage::Launch(_, _, flush, _) if flush.reason == FlushReason::Initializer => {}
            Usage::Launch(schedule, pricing, flush, routes) => self.flushes.push(LoggedFlush {
                reason: flush.reason,
                explanation: schedule.explanation.clone(),
                pricing: pricing.clone(),
                operations: flush.graph.nodes().len(),
                submissions: schedule.plan.submissions().count(),
                backward: BackwardStats::of(flush, &schedule.explanation, pricing),
                transfers: self.transfers.drain(..).chain(routes).collect(),
            }),
        }
    }

    /// The flushes of each step.
    pub fn steps(&self) -> Vec<&[LoggedFlush]> {
        let is_training = self.flushes.iter().any(|flush| flush.reason == FlushReason::OptimizerStep);
        let ends_step = |flush: &LoggedFlush| flush.reason.ends_step(is_training);
        self.flushes.split_inclusive(ends_step).filter(|step| step.last().is_some_and(ends_step)).collect()
    }
}

/// A step's gradients, and the time in which their all-reduce can hide.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BackwardStats {
    /// The elements of the parameters that it updates.
    pub elements: u64,
    /// The time of its backward pass.
    pub time: Picoseconds,
    /// Whether it was recorded on one of several ranks, and so already uploads its all-reduced gradients.
    pub is_distributed: bool,
}

impl BackwardStats {
    /// The contribution of one flush.
    pub fn of(flush: &Flush<'_>, explanation: &Explanation, pricing: &Pricing) -> Self {
        let is_backward = |node: NodeId| flush.graph.sites()[node.index()].info().phase == Phase::Backward;
        let dispatches = explanation.steps.iter().zip(&pricing.steps);
        Self {
            elements: if flush.reason == FlushReason::OptimizerStep { updated_elements(flush.graph) } else { 0 },
            time: dispatches.filter(|(info, _)| is_backward(info.main)).map(|(_, &(time, _))| time).sum(),
            is_distributed: flush.reason == FlushReason::Bucket,
        }
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            elements: self.elements.saturating_add(other.elements),
            time: self.time + other.time,
            is_distributed: self.is_distributed || other.is_distributed,
        }
    }
}

/// The elements of the parameters that an optimizer's flush updates. The flush commits the optimizer's state too. New
/// state feeds the new weights, while new weights feed only their commit, which tells the two apart.
fn updated_elements(graph: &Graph) -> u64 {
    let mut uses = vec![0_usize; graph.nodes().len()];
    graph.nodes().iter().flat_map(|node| &node.inputs).for_each(|input| uses[input.index()] += 1);
    // Under loss scaling, a select between the new value and the old one precedes the commit.
    let computed = |new: NodeId, old: NodeId| match graph[new].inputs[..] {
        [_, computed, kept] if graph[new].op == Op::Select && kept == old => computed,
        _ => new,
    };
    let commits = graph.nodes().iter().zip(graph.sites()).filter(|(node, _)| node.op == Op::Commit);
    let weights = commits.filter(|(node, site)| {
        let is_optimizers = site.info().scope.labels().last().is_some_and(|label| &**label == "optimizer");
        is_optimizers && !node.shape.is_empty() && uses[computed(node.inputs[0], node.inputs[1]).index()] == 1
    });
    weights.fold(0, |total, (node, _)| total.saturating_add(node.count() as u64))
}
