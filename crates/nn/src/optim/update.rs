//! Recording the new weights and state of a step, and then storing them.

use std::sync::Arc;

use smallvec::SmallVec;
use tefra_tensor::internal::{commit, part, with_half_copy};
use tefra_tensor::{DType, Device, Result, Tensor};

use super::engine::{Engine, Key, Settings, Slot, State};
use super::pack::{Bundle, Cells, places};
use super::rule::{Factors, Rule, Update, non_negative};
use super::scaling::stored;
use crate::nn::cell::{Cell, Content, Form};

/// What a step will store for one parameter, or for a pack.
pub struct Change {
    cells: Cells,
    pack: Option<usize>,
    pub weight: Tensor,
    half_copy: Option<Tensor>,
    state: State,
    skipped: Option<Arc<Tensor>>,
}

/// The update of all the parameters whose factors are the same.
struct Shared {
    key: (Key, Device),
    update: Update,
    /// Under loss scaling, whether the step counts.
    finite: Option<Tensor>,
    new_skipped: Option<Arc<Tensor>>,
}

impl Shared {
    #[track_caller]
    fn change(&self, cells: Cells, weight: &Tensor, gradient: &Tensor, old_state: &State) -> Result<Change> {
        let settled = |new: &Tensor, old: &Tensor| match &self.finite {
            Some(finite) => commit(&finite.where_cond(new, old), old),
            None => commit(new, old),
        };
        let mut state = old_state.clone();
        // Made to wait for `finite`, the new state is computed where it is committed, and takes no memory of its own.
        let gated = self.finite.as_ref().map(|finite| finite.where_cond(gradient, 0.0));
        let updated = (self.update)(&weight.to_dtype(DType::F32), gated.as_ref().unwrap_or(gradient), &mut state);
        let weight = settled(&updated.to_dtype(weight.dtype()), weight)?;
        for (new, old) in state.iter_mut().zip(old_state) {
            *new = settled(new, old)?;
        }
        Ok(Change { cells, pack: None, weight, half_copy: None, state, skipped: self.new_skipped.clone() })
    }
}

impl Change {
    /// Has the update overwrite the weight's half copy too, if there is one.
    #[track_caller]
    fn updating(self, half_copy: Option<Tensor>) -> Self {
        let Some(old) = half_copy else { return self };
        let (weight, copy) = with_half_copy(&self.weight, old.dtype(), Some(&old));
        Self { weight, half_copy: Some(copy), ..self }
    }
}

/// The updates that one step has needed so far.
struct Updates<'a> {
    rule: &'a dyn Rule,
    finite: Option<Tensor>,
    known: SmallVec<[Shared; 4]>,
}

impl Updates<'_> {
    #[track_caller]
    fn of(&mut self, engine: &Engine, slot: &Slot, device: Device) -> Result<&Shared> {
        let key = (slot.key(), device);
        if let Some(position) = self.known.iter().position(|known| known.key == key) {
            return Ok(&self.known[position]);
        }
        let (rule, Settings { schedule, decay, .. }) = engine.group_of(self.rule, slot.membership);
        let finite = self.finite.as_ref().map(|finite| finite.to_device(&device));
        let skipped = finite.as_ref().map(|_| match &slot.skipped {
            Some(skipped) => skipped.to_device(&device),
            None => stored(0.0, DType::F32, &device),
        });
        let counted =
            finite.as_ref().zip(skipped.as_ref()).map(|(finite, old)| commit(&finite.where_cond(old, old + 1.0), old));
        let update = rule.update(&Factors {
            rate: non_negative("the learning rate", schedule.rate(engine.steps)),
            momentum: schedule.momentum(engine.steps),
            updates: slot.updates.total(),
            skipped: skipped.as_ref(),
            decay: (slot.membership.decays && *decay != 0.0).then_some(*decay),
            device,
        });
        self.known.push(Shared { key, update, finite, new_skipped: counted.transpose()?.map(Arc::new) });
        Ok(&self.known[self.known.len() - 1])
    }
}

impl Engine {
    /// Turns gradients into new weights and state. Nothing is stored, so an error leaves all as it was. Under loss
    /// scaling, they differ from the old only if `finite` holds.
    #[track_caller]
    pub(super) fn record(
        &mut self,
        rule: &dyn Rule,
        bundles: &[Bundle],
        finite: Option<Tensor>,
    ) -> Result<Vec<Change>> {
        let (mut updates, mut changes) = (Updates { rule, finite, known: SmallVec::new() }, Vec::new());
        for Bundle { cells, gradient } in bundles {
            let device = gradient.device();
            if let Some((number, pack)) = self.packs.all.iter().enumerate().find(|(_, pack)| pack.serves(cells)) {
                let (shared, weights) =
                    (updates.of(self, &self.slots[&cells[0].id], device)?, pack.weights.lock().clone());
                let change = shared.change(cells.clone(), &weights, gradient, &pack.state)?;
                changes.push(Change { pack: Some(number), ..change.updating(self.copy_to_update(cells, &weights)) });
                continue;
            }
            for (cell, start) in places(cells) {
                let (value, alone) = (cell.computed_value()?, Cells::from([cell.clone()]));
                let (weight, half_copy) = (value.detach(), self.copy_to_update(&alone, &value));
                self.ready_state(rule, cell, &weight)?;
                let own = if cells.len() == 1 { gradient.clone() } else { part(gradient, start, &weight) };
                let slot = &self.slots[&cell.id];
                let change = updates.of(self, slot, device)?.change(alone, &weight, &own, &slot.state)?;
                changes.push(change.updating(half_copy));
            }
        }
        Ok(changes)
    }

    /// This drops the last handles to the old values, which lets the flush update them in place.
    #[track_caller]
    pub(super) fn store(&mut self, Change { cells, pack, weight, half_copy, state, skipped }: Change) {
        if let Some(copy) = half_copy {
            self.slot(&cells[0]).lost_copies = 0;
            self.half_copies.push(copy);
        }
        cells.iter().for_each(|cell| self.slot(cell).skipped.clone_from(&skipped));
        match pack.map(|number| &mut self.packs.all[number]) {
            Some(pack) => (*pack.weights.lock(), pack.state) = (weight, state),
            None => {
                cells[0].store(Content::Ready(weight));
                self.slot(&cells[0]).state = state;
            }
        }
    }

    /// Gives a parameter state on its own device. State that starts as memory, and not as a constant, lets the first
    /// step have the plan of all the others.
    fn ready_state(&mut self, rule: &dyn Rule, cell: &Cell, weight: &Tensor) -> Result<()> {
        let (slot, device) = (&self.slots[&cell.id], weight.device());
        let state = match slot.state.first() {
            Some(tensor) if tensor.device() == device => return Ok(()),
            Some(tensor) => {
                let form = Form { device, ..Form::of(tensor) };
                slot.state.iter().map(|tensor| form.convert(tensor)).collect::<Result<_>>()?
            }
            None => {
                let zeros = |_| {
                    let (zeros, result) = Form::of(weight).evaluate(|| Tensor::zeros(weight.shape(), &device));
                    result.map(|()| zeros)
                };
                self.state_names(rule, slot.membership).iter().map(zeros).collect::<Result<_>>()?
            }
        };
        self.slot(cell).state = state;
        Ok(())
    }
}
