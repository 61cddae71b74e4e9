//! Walking the tape from a result back to its leaves.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tefra_graph::{Op, Start, Window, same_items};

use super::tape::{Backward, Rule, Tape};
use super::total::Total;
use super::{Gradients, rules};
use crate::autocast::AutocastGuard;
use crate::context::{GradGuard, SiteGuard};
use crate::{Tensor, spares};

/// How to walk.
#[derive(Clone, Copy, Default)]
pub struct Walk {
    /// Leaves the tape as it is, for another walk.
    pub keep: bool,
    /// Puts the gradients' own operations on the tape.
    pub differentiable: bool,
    /// Entries before this place are not visited.
    pub floor: u64,
}

/// The entries that a gradient has reached, by their place on the tape.
struct Pending {
    entries: BTreeMap<(u64, u64, u64), (Arc<Tape>, Total)>,
    /// The leaves, by id, that are to come right after the entry at a place, and not at their own.
    leaves_after: FxHashMap<u64, u64>,
}

impl Pending {
    fn total(&mut self, tape: &Arc<Tape>) -> &mut Total {
        let after = tape.leaf.and_then(|id| self.leaves_after.get(&id).map(|&place| (place, id)));
        let key = after.map_or((tape.order, u64::MAX, 0), |(place, id)| (place, id, tape.order));
        &mut self.entries.entry(key).or_insert_with(|| (tape.clone(), Total::default())).1
    }

    fn send(&mut self, tape: &Arc<Tape>, gradient: Tensor) {
        // Most gradients fit, and converting would only copy the handle twice. A tracked one may have to be detached.
        let fits = gradient.dtype() == tape.dtype && same_items(gradient.shape(), &tape.shape);
        let is_ready = fits && !gradient.requires_grad();
        self.total(tape).add(if is_ready { gradient } else { gradient.summed_to(&tape.shape).to_dtype(tape.dtype) });
    }
}

/// Sends each seed back through its tape, and shows `visit` each entry with its whole gradient.
///
/// Entries are visited latest first, so the order in which gradients add up follows from the script alone.
#[track_caller]
pub fn walk(seeds: impl IntoIterator<Item = (Arc<Tape>, Tensor)>, how: Walk, visit: impl FnMut(&Tape, &Tensor)) {
    walk_with(seeds, how, FxHashMap::default(), visit);
}

/// As [`walk`], but visits some leaves early: each right after the entry at a place, below which nothing may use it.
#[track_caller]
pub(super) fn walk_with(
    seeds: impl IntoIterator<Item = (Arc<Tape>, Tensor)>,
    how: Walk,
    leaves_after: FxHashMap<u64, u64>,
    mut visit: impl FnMut(&Tape, &Tensor),
) {
    let _modes = (GradGuard::set(how.differentiable), AutocastGuard::off());
    let (mut pending, replay) = (Pending { entries: BTreeMap::new(), leaves_after }, RefCell::default());
    let done = |tape| {
        if !how.keep {
            spares::give_back(tape);
        }
    };
    for (tape, seed) in seeds {
        let _site = SiteGuard::backward_of(tape.site);
        pending.send(&tape, seed);
    }
    while let Some((_, (tape, total))) = pending.entries.pop_last() {
        let _site = SiteGuard::backward_of(tape.site);
        let gradient = total.finish(&tape);
        visit(&tape, &gradient);
        if tape.leaf.is_some() || tape.order <= how.floor {
            continue;
        }
        let saved = if how.keep { tape.saved.lock().clone() } else { tape.saved.lock().take() };
        let Some(saved) = saved else {
            panic!(
                "backward: the operation at {} has been differentiated already, which freed what it needs; \
                 detach a tensor that is carried over from an earlier step, or add the losses and call backward once",
                tape.site
            )
        };
        if let Rule::Primitive { op: Op::Slice(Window { axis, start: Start::Fixed(start), step: 1 }), .. } = saved.rule
        {
            let whole = saved.edges[0].tape.as_ref().expect("a slice is on the tape because its operand is");
            pending.total(whole).add_piece(axis, start, gradient);
            done(tape);
            continue;
        }
        let back = Backward { gradient: &gradient, tape: &tape, saved: &saved, replay: &replay };
        let gradients = match &saved.rule {
            Rule::Primitive { op, scalar, count } => {
                back.each(|operand| rules::gradient(op, *scalar, *count, &back, operand))
            }
            Rule::Custom(rule) => rule(&back),
        };
        for (edge, gradient) in saved.edges.iter().zip(gradients) {
            if let (Some(tape), Some(gradient)) = (&edge.tape, gradient) {
                pending.send(tape, gradient);
            }
        }
        done(tape);
    }
}

impl Tensor {
    /// The gradients of this one-element tensor for every parameter and leaf that it depends on. It frees what the
    /// forward pass kept for them.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let x = Tensor::new([1.0, 2.0], &Device::cpu()?).with_grad();
    /// let gradients = x.square().sum(..).backward();
    /// assert_eq!(gradients.get(&x).unwrap().to_vec::<f32>()?, [2.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Panics
    /// If there is more than one element, if nothing here requires a gradient, or on a second call.
    #[track_caller]
    #[must_use = "gradients are returned, not stored: give them to an optimizer's step"]
    pub fn backward(&self) -> Gradients {
        Gradients::collect([seed("backward", self, None)], Walk::default())
    }
}

/// Where a walk starts: a result, and its gradient, which for a single element may be left out.
#[track_caller]
pub fn seed(name: &str, result: &Tensor, cotangent: Option<&Tensor>) -> (Arc<Tape>, Tensor) {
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
    let Some(tape) = result.tape.clone() else {
        panic!(
            "{name}: this tensor depends on nothing that requires a gradient; it was detached, computed under no_grad, \
             or made from no parameter and no tensor from with_grad"
        )
    };
    (tape, cotangent.cloned().unwrap_or_else(|| result.ones_like()))
}
