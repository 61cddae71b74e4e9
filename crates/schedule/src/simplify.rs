//! Common-subexpression and dead-code elimination. There is no algebra: rewriting a formula would change its rounding.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use tefra_decisions::{Decision, Topic};
use tefra_graph::{Node, NodeId, Op};

use crate::Request;
use crate::kernel::Note;

/// How a node's value is used.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// The operations that read it, directly or through views. Being an output counts as one.
    pub readers: usize,
    /// The times that it is an operand or an output itself.
    pub uses: usize,
    /// The last node that has it as an operand.
    pub last: usize,
    /// Whether it must end up in memory.
    pub kept: bool,
}

/// The graph that is left. Nodes keep their ids.
pub struct Simplified {
    /// `None` for a node that was removed.
    pub nodes: Vec<Option<Node>>,
    pub usage: Vec<Usage>,
    pub outputs: Vec<NodeId>,
    pub notes: Vec<Note>,
}

pub fn simplify(request: Request<'_>) -> Simplified {
    let count = request.graph.nodes().len();
    let (mut nodes, mut first_of) = (Vec::<Option<Node>>::with_capacity(count), Vec::<NodeId>::with_capacity(count));
    // By hash alone, so that no node is copied. A collision only leaves a repeat in the graph.
    let mut seen = FxHashMap::with_capacity_and_hasher(count, FxBuildHasher);
    for (index, node) in request.graph.nodes().iter().enumerate() {
        let id = NodeId(index as u32);
        let mut node = node.clone();
        node.inputs.iter_mut().for_each(|input| *input = first_of[input.index()]);
        let alike = *seen.entry(FxBuildHasher.hash_one(&node)).or_insert(id);
        let is_repeat =
            node.op != Op::Opaque && nodes.get(alike.index()).is_some_and(|other| other.as_ref() == Some(&node));
        let first = if is_repeat { alike } else { id };
        first_of.push(first);
        nodes.push((first == id).then_some(node));
    }
    let is_work = |index: &usize| !request.graph.nodes()[*index].inputs.is_empty();
    let repeated: Vec<_> = (0..nodes.len()).filter(|&index| nodes[index].is_none()).filter(is_work).collect();

    let outputs: Vec<_> = request.outputs.iter().map(|output| first_of[output.index()]).collect();
    let mut usage = vec![Usage::default(); nodes.len()];
    for output in &outputs {
        usage[output.index()] = Usage { readers: 1, uses: 1, last: usize::MAX, kept: true };
    }
    let mut unused = Vec::new();
    for index in (0..nodes.len()).rev() {
        let own = usage[index];
        if own.readers == 0 && nodes[index].take().is_some() && is_work(&index) {
            unused.push(index);
        }
        let Some(node) = &nodes[index] else { continue };
        let passes_through = node.op.is_view() || (node.op == Op::Opaque && node.inputs.len() == 1);
        for (place, input) in node.inputs.iter().enumerate() {
            let operand = &mut usage[input.index()];
            // `x * x` reads `x` once.
            let again =
                place < 3 && node.inputs[..place].contains(input) && matches!(node.op, Op::Binary(_) | Op::Select);
            operand.readers =
                operand.readers.saturating_add(if passes_through { own.readers } else { usize::from(!again) });
            operand.uses += 1;
            operand.last = operand.last.max(index);
            // A view that repeats elements is best kept as a view of its operand.
            operand.kept |= own.kept && matches!(node.op, Op::Expand | Op::Unfold { .. });
        }
    }

    let note = |removed: &[usize], because: &str| {
        let chosen = format!("drop {} of the recorded operations", removed.len());
        let decision = Decision::new(Topic::Simplify, chosen, "running them", because);
        removed.iter().min().map(|&first| (NodeId(first as u32), decision))
    };
    let notes =
        [note(&repeated, "each repeats an earlier one"), note(&unused, "nothing that is still held depends on them")];
    Simplified { nodes, usage, outputs, notes: notes.into_iter().flatten().collect() }
}
