//! What a step's backward pass means for data-parallel training.

use tefra_decisions::{Explanation, FlushReason};
use tefra_graph::{Graph, NodeId, Op, Phase};
use tefra_machine::Picoseconds;
use tefra_runtime::Flush;
use tefra_schedule::Pricing;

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
            time: dispatches.filter(|(facts, _)| is_backward(facts.main)).map(|(_, &(time, _))| time).sum(),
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
