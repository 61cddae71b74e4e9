//! Repeating operations of the forward pass just before the backward pass reads their results.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use tefra_graph::{Graph, Node, NodeId, Op, Phase};

use super::activations::Activations;
use crate::Request;
use crate::simplify::simplify;

/// Operations that are repeated together, by their indices.
#[derive(Default)]
pub struct Region {
    pub operations: BTreeSet<usize>,
    /// Those of them whose results the backward pass takes from the repeat.
    pub dropped: BTreeSet<usize>,
    /// Only nodes after this one do so.
    pub from: usize,
    /// What later regions start from.
    pub checkpoints: Vec<usize>,
}

/// A graph, with what each of its nodes stands for in the recorded one.
#[derive(Default)]
pub struct Rewritten {
    pub graph: Graph,
    pub outputs: Vec<NodeId>,
    pub origins: Vec<NodeId>,
    /// A repeat counts as part of the backward pass.
    pub is_backward: Vec<bool>,
    pub is_repeat: Vec<bool>,
    /// Values that must be stored as they are, and not as the several that a kernel could make them from.
    pub checkpoints: Vec<NodeId>,
    is_output: Vec<bool>,
}

impl Rewritten {
    /// The recorded graph, without its repeated and unused operations.
    pub fn of(request: Request<'_>) -> Self {
        let (simplified, mut rewritten, mut ids) = (simplify(request), Self::beside(request.graph), Vec::new());
        for (at, (node, recorded)) in simplified.nodes.iter().zip(request.graph.nodes()).enumerate() {
            // Inputs are numbered in order, used or not.
            let node = node.as_ref().or(Some(recorded).filter(|node| matches!(node.op, Op::Input(_))));
            let is_backward = request.graph.sites()[at].info().phase == Phase::Backward;
            ids.push(node.map_or(NodeId(u32::MAX), |node| {
                let node =
                    Node { inputs: node.inputs.iter().map(|input| ids[input.index()]).collect(), ..node.clone() };
                rewritten.push(node, request.graph, at, NodeId(at as u32), [is_backward, false])
            }));
        }
        rewritten.ending_in(simplified.outputs.iter().map(|output| ids[output.index()]).collect())
    }

    /// An empty graph with the same scalars.
    fn beside(graph: &Graph) -> Self {
        let mut rewritten = Self::default();
        graph.scalars().iter().for_each(|&bits| _ = rewritten.graph.push_scalar(bits));
        rewritten
    }

    fn push(
        &mut self,
        node: Node,
        source: &Graph,
        at: usize,
        origin: NodeId,
        [is_backward, is_repeat]: [bool; 2],
    ) -> NodeId {
        self.origins.push(origin);
        self.is_backward.push(is_backward);
        self.is_repeat.push(is_repeat);
        self.graph.push(node, source.sites()[at])
    }

    fn ending_in(mut self, outputs: Vec<NodeId>) -> Self {
        self.is_output = vec![false; self.origins.len()];
        outputs.iter().for_each(|output| self.is_output[output.index()] = true);
        Self { outputs, ..self }
    }

    pub fn bytes(&self, at: usize) -> usize {
        let node = &self.graph.nodes()[at];
        node.count().saturating_mul(node.dtype.size())
    }

    /// The node whose memory a view reads; for any other, itself.
    pub fn base(&self, mut at: usize) -> usize {
        while self.graph.nodes()[at].op.is_view() {
            at = self.graph.nodes()[at].inputs[0].index();
        }
        at
    }

    /// Whether a node is an operation of the forward pass, which may run twice, and whose result need not be kept.
    pub fn may_repeat(&self, at: usize) -> bool {
        let node = &self.graph.nodes()[at];
        !(self.is_backward[at] || self.is_output[at] || node.inputs.is_empty() || node.op == Op::Commit)
    }

    /// The same graph, with each region's operations repeated as late as they can be.
    pub fn recomputing(&self, regions: &[Region], activations: &Activations) -> Self {
        let owners = FxHashMap::from_iter(
            (0..).zip(regions).flat_map(|(number, region)| region.dropped.iter().map(move |&at| (at, number))),
        );
        let mut writer =
            Writer { old: self, new: Self::beside(&self.graph), ids: Vec::new(), repeats: FxHashMap::default() };
        // Repeats wait for the stored value that has the longest chain behind it: the backward pass's front.
        let (mut depths, mut front) = (Vec::<usize>::new(), None);
        for (at, node) in self.graph.nodes().iter().enumerate() {
            let operand =
                |input: &NodeId| match (owners.get(&input.index()).map(|&number: &usize| &regions[number]), front) {
                    (Some(region), Some(front)) if self.is_backward[at] && at > region.from => {
                        writer.repeat(input.index(), region, front)
                    }
                    _ => writer.ids[input.index()],
                };
            let inputs = node.inputs.iter().map(operand).collect();
            let id = writer.push(Node { inputs, ..node.clone() }, at, [self.is_backward[at], self.is_repeat[at]]);
            writer.ids.push(id);
            depths.push(node.inputs.iter().map(|input| depths[input.index()] + 1).max().unwrap_or(0));
            if activations.is_stored[at] && front.is_none_or(|front: usize| depths[at] > depths[front]) {
                front = Some(at);
            }
        }
        let Writer { mut new, ids, .. } = writer;
        new.checkpoints = regions.iter().flat_map(|region| &region.checkpoints).map(|&at| ids[at]).collect();
        new.ending_in(self.outputs.iter().map(|output| ids[output.index()]).collect())
    }
}

struct Writer<'a> {
    old: &'a Rewritten,
    new: Rewritten,
    /// Each old node's place in the new graph, and that of its repeat.
    ids: Vec<NodeId>,
    repeats: FxHashMap<usize, NodeId>,
}

impl Writer<'_> {
    fn push(&mut self, node: Node, at: usize, flags: [bool; 2]) -> NodeId {
        self.new.push(node, &self.old.graph, at, self.old.origins[at], flags)
    }

    /// Repeats a node, after those of its region that it needs and that have not been repeated yet.
    fn repeat(&mut self, wanted: usize, region: &Region, front: usize) -> NodeId {
        let (nodes, mut needed, mut pending) = (self.old.graph.nodes(), BTreeSet::new(), vec![wanted]);
        while let Some(at) = pending.pop() {
            if region.operations.contains(&at) && !self.repeats.contains_key(&at) && needed.insert(at) {
                pending.extend(nodes[at].inputs.iter().map(|input| input.index()));
            }
        }
        for at in needed {
            let repeat = self.repeat_one(at, region, front);
            self.repeats.insert(at, repeat);
        }
        self.repeats[&wanted]
    }

    /// If no operand is a repeat, the smallest is copied after the front. Otherwise the repeat would be taken for a common
    /// subexpression, or be fused into the forward pass. A result that is far smaller than any operand is kept instead.
    fn repeat_one(&mut self, at: usize, region: &Region, front: usize) -> NodeId {
        let (old, mut node) = (self.old, self.old.graph.nodes()[at].clone());
        let operands = Vec::from_iter(node.inputs.iter().map(|input| input.index()));
        let repeat_of = |at: &usize| self.repeats.get(at).filter(|_| region.operations.contains(at));
        node.inputs = operands.iter().map(|at| *repeat_of(at).unwrap_or(&self.ids[*at])).collect();
        if operands.iter().zip(&node.inputs).all(|(&operand, &id)| self.ids[operand] == id) {
            let is_data = |operand: usize| matches!(&old.graph.nodes()[old.base(operand)], Node { op, inputs, .. } if !inputs.is_empty() || matches!(op, Op::Input(_)));
            let copyable =
                |&(_, &operand): &(usize, &usize)| is_data(operand) && old.bytes(operand) <= 2 * old.bytes(at);
            let smallest = operands.iter().enumerate().filter(copyable).min_by_key(|&(_, &operand)| old.bytes(operand));
            let Some((place, &operand)) = smallest.filter(|_| !node.op.is_view()) else { return self.ids[at] };
            let inputs = [self.ids[operand], self.ids[front]].into_iter().collect();
            node.inputs[place] =
                self.push(Node { op: Op::Opaque, inputs, ..old.graph.nodes()[operand].clone() }, operand, [true; 2]);
        }
        self.push(node, at, [true; 2])
    }
}
