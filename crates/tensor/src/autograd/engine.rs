//! The backward engine: runs the backward functions of the tape, from the roots to the leaves.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tefra_graph::{Op, Window, same_items};

use super::accumulator::{GradAccumulator, Punctured};
use super::derivatives;
use super::node::{BackwardCtx, GradFn, GradInputs, GradNode};
use crate::Tensor;
use crate::autocast::AutocastGuard;
use crate::context::{GradModeGuard, SiteGuard, backward_site};
use crate::primitives::SliceSpec;

/// Where a backward pass starts: a result's node, and its gradient.
pub type Root = (Arc<GradNode>, Tensor);

#[derive(Default)]
pub struct BackwardOptions {
    /// Keeps the saved tensors, for another pass.
    pub retain_graph: bool,
    /// Puts the backward pass's own operations on the tape.
    pub create_graph: bool,
    /// The backward functions of nodes up to this sequence number do not run.
    pub stop_at: u64,
    /// Leaves, by id, to visit right after the node with a sequence number. No earlier node may use them.
    pub early_leaves: FxHashMap<u64, u64>,
}

/// The nodes that a gradient has reached, in the reverse of the order in which to visit them.
struct NodeQueue {
    nodes: BTreeMap<(u64, u64, u64), (Arc<GradNode>, GradAccumulator)>,
    early_leaves: FxHashMap<u64, u64>,
}

impl NodeQueue {
    fn accumulator(&mut self, node: &Arc<GradNode>) -> &mut GradAccumulator {
        let early = node.leaf_id.and_then(|id| self.early_leaves.get(&id).map(|&after| (after, id, node.sequence_nr)));
        let key = early.unwrap_or((node.sequence_nr, u64::MAX, 0));
        &mut self.nodes.entry(key).or_insert_with(|| (node.clone(), GradAccumulator::default())).1
    }

    /// Adds to a node's gradient, after undoing any broadcast and type promotion.
    fn accumulate(&mut self, node: &Arc<GradNode>, gradient: Tensor) {
        // Most gradients match already, and converting would only clone the handle twice. One that requires a gradient
        // itself may have to be detached.
        let matches = gradient.dtype() == node.dtype && same_items(gradient.shape(), &node.shape);
        let is_ready = matches && !gradient.requires_grad();
        let gradient = if is_ready { gradient } else { gradient.sum_to_size(&node.shape).to_dtype(node.dtype) };
        self.accumulator(node).add(gradient);
    }
}

/// Propagates the roots' gradients through the tape, and calls `visit` with each node and its complete gradient.
///
/// Nodes are visited latest first, so the order in which gradients add up depends on the script alone.
#[track_caller]
pub fn run_backward(
    roots: impl IntoIterator<Item = Root>,
    BackwardOptions { retain_graph, create_graph, stop_at, early_leaves }: BackwardOptions,
    mut visit: impl FnMut(&GradNode, &Tensor),
) {
    let _modes = (GradModeGuard::set(create_graph), AutocastGuard::off());
    let (mut queue, unpack_cache) = (NodeQueue { nodes: BTreeMap::new(), early_leaves }, RefCell::default());
    for (node, gradient) in roots {
        let _site = SiteGuard::at(backward_site(node.site));
        queue.accumulate(&node, gradient);
    }
    while let Some((_, (node, accumulator))) = queue.nodes.pop_last() {
        let _site = SiteGuard::at(backward_site(node.site));
        let (gradient, history) = accumulator.finish(&node.shape);
        visit(&node, &gradient);
        if node.leaf_id.is_some() || node.sequence_nr <= stop_at {
            continue;
        }
        let state = if retain_graph { node.state.lock().clone() } else { node.state.lock().take() };
        let Some(state) = state else {
            panic!(
                "backward: the operation at {} has been differentiated already, which freed its saved tensors; \
                 detach a tensor that is carried over from an earlier step, or add the losses and call backward once",
                node.site
            )
        };
        let ctx = BackwardCtx { grad_output: &gradient, node: &node, state: &state, unpack_cache: &unpack_cache };
        let input = |number: usize| state.edges[number].node.as_ref();
        let grad_inputs = match &state.grad_fn {
            GradFn::Primitive { op: Op::Slice(window @ Window { step: 1, .. }), scalar, .. } => {
                let sliced = input(0).expect("a slice is on the tape because its input is");
                queue.accumulator(sliced).add_slice(SliceSpec::of(window, *scalar), gradient.clone());
                GradInputs::new()
            }
            GradFn::Primitive { op: op @ Op::Overwrite(window @ Window { step: 1, .. }), scalar, length } => {
                let (of_update, history) = Punctured::take(history, &gradient, SliceSpec::of(window, *scalar), *length);
                if let Some(base) = input(0) {
                    queue
                        .accumulator(base)
                        .add_punctured(derivatives::grad_input(op, *scalar, *length, &ctx, 0), history);
                }
                [None, Some(of_update)].into_iter().collect()
            }
            GradFn::Primitive { op, scalar, length } => {
                ctx.grad_inputs(|input| derivatives::grad_input(op, *scalar, *length, &ctx, input))
            }
            GradFn::Custom(backward) => backward(&ctx),
        };
        for (edge, gradient) in state.edges.iter().zip(grad_inputs) {
            if let (Some(input), Some(gradient)) = (&edge.node, gradient) {
                queue.accumulate(input, gradient);
            }
        }
        if !retain_graph {
            node.recycle();
        }
    }
}

/// Checks a result and its gradient, which may be left out for a single element.
#[track_caller]
pub fn root(name: &str, result: &Tensor, cotangent: Option<&Tensor>) -> Root {
    let shape = result.shape();
    match cotangent.map(Tensor::shape) {
        Some(other) => {
            assert!(other == shape, "{name}: a cotangent of shape {other:?} does not match a result of shape {shape:?}")
        }
        None => assert!(
            result.numel() == 1,
            "{name}: expected one element, but the shape is {shape:?}; take a sum or a mean first"
        ),
    }
    let Some(node) = result.grad_node.clone() else {
        panic!(
            "{name}: this tensor depends on nothing that requires a gradient; it was detached, computed under no_grad, \
             or made from no parameter and no tensor from with_grad"
        )
    };
    (node, cotangent.cloned().unwrap_or_else(|| result.ones_like()))
}
