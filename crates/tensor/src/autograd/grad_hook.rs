//! A backward pass that hands over each leaf's gradient as soon as it is complete, so that an all-reduce can overlap
//! the rest of the pass.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::engine::{BackwardOptions, root, run_backward};
use super::node::GradNode;
use crate::Tensor;

/// For each leaf that `root` depends on, the sequence number of the earliest node that uses it.
fn first_uses(root: &Arc<GradNode>) -> FxHashMap<u64, u64> {
    let (mut uses, mut seen, mut stack) = (FxHashMap::default(), FxHashSet::default(), vec![root.clone()]);
    while let Some(node) = stack.pop() {
        let state = node.state.lock();
        for input in state.iter().flat_map(|state| &state.edges).filter_map(|edge| edge.node.as_ref()) {
            if let Some(id) = input.leaf_id {
                let first = uses.entry(id).or_insert(node.sequence_nr);
                *first = node.sequence_nr.min(*first);
            } else if seen.insert(input.sequence_nr) {
                stack.push(input.clone());
            }
        }
    }
    uses
}

/// As [`Tensor::backward`], with the same bits, but `hook` gets each leaf's id and gradient before the rest of the pass
/// has been recorded.
#[track_caller]
pub fn backward_with_grad_hook(loss: &Tensor, mut hook: impl FnMut(u64, Tensor)) {
    let root = root("backward", loss, None);
    let options = BackwardOptions { early_leaves: first_uses(&root.0), ..BackwardOptions::default() };
    // A parameter that was assigned during the forward pass has several nodes, which are visited one after another.
    let mut current: Option<(u64, Tensor)> = None;
    run_backward([root], options, |node, gradient| {
        if let Some((id, total)) = current.take_if(|(id, _)| node.leaf_id != Some(*id)) {
            hook(id, total);
        }
        if let Some(id) = node.leaf_id {
            current = Some((id, current.take().map_or_else(|| gradient.clone(), |(_, earlier)| earlier + gradient)));
        }
    });
    current.into_iter().for_each(|(id, total)| hook(id, total));
}
