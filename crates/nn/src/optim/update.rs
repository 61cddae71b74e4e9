//! Recording the new weights and state of a step, and then storing them.

use std::sync::Arc;

use smallvec::SmallVec;
use tefra_tensor::internal::{commit, flat_view, with_half_copy};
use tefra_tensor::{DType, Device, Result, Tensor};

use super::base::OptimizerBase;
use super::flat::{GradBucket, offsets};
use super::grad_scaler::device_scalar;
use super::groups::ParamGroup;
use super::param_state::{Cells, ParamState, StateTensors, UpdateKey, state_mut};
use super::rule::{Hyperparams, UpdateFn, non_negative};
use crate::nn::cell::{Cell, Content, TensorSpec};

/// What a step will store for one parameter, or for a flat bucket.
pub struct NewValues {
    cells: Cells,
    flat: Option<usize>,
    pub weight: Tensor,
    half_copy: Option<Tensor>,
    state: StateTensors,
    skipped: Option<Arc<Tensor>>,
}

/// The update of all the parameters that have the same hyperparameters.
struct SharedUpdate {
    key: (UpdateKey, Device),
    update: UpdateFn,
    /// Under loss scaling, whether the step counts.
    finite: Option<Tensor>,
    new_skipped: Option<Arc<Tensor>>,
}

impl SharedUpdate {
    #[track_caller]
    fn stage(&self, cells: Cells, weight: &Tensor, gradient: &Tensor, old_state: &StateTensors) -> Result<NewValues> {
        let commit_if_finite = |new: &Tensor, old: &Tensor| match &self.finite {
            Some(finite) => commit(&finite.where_cond(new, old), old),
            None => commit(new, old),
        };
        let mut state = old_state.clone();
        // Depending on `finite` delays the new state to the kernel that commits it, so it takes no memory of its own.
        let gated = self.finite.as_ref().map(|finite| finite.where_cond(gradient, 0.0));
        let updated = (self.update)(&weight.to_dtype(DType::F32), gated.as_ref().unwrap_or(gradient), &mut state);
        let weight = commit_if_finite(&updated.to_dtype(weight.dtype()), weight)?;
        for (new, old) in state.iter_mut().zip(old_state) {
            *new = commit_if_finite(new, old)?;
        }
        Ok(NewValues { cells, flat: None, weight, half_copy: None, state, skipped: self.new_skipped.clone() })
    }
}

impl NewValues {
    /// Has the update overwrite the weight's half copy too, if there is one.
    #[track_caller]
    fn with_copy(self, half_copy: Option<Tensor>) -> Self {
        let Some(old) = half_copy else { return self };
        let (weight, copy) = with_half_copy(&self.weight, old.dtype(), Some(&old));
        Self { weight, half_copy: Some(copy), ..self }
    }
}

/// The updates that one step has needed so far.
struct UpdateCache {
    finite: Option<Tensor>,
    entries: SmallVec<[SharedUpdate; 4]>,
}

impl UpdateCache {
    #[track_caller]
    fn of(&mut self, base: &OptimizerBase, entry: &ParamState, device: Device) -> Result<&SharedUpdate> {
        let key = (entry.key(), device);
        if let Some(position) = self.entries.iter().position(|entry| entry.key == key) {
            return Ok(&self.entries[position]);
        }
        let ParamGroup { rule, rate, decay, .. } = &base.groups[entry.membership.group];
        let finite = self.finite.as_ref().map(|finite| finite.to_device(&device));
        let skipped = finite.as_ref().map(|_| match &entry.skipped {
            Some(skipped) => skipped.to_device(&device),
            None => device_scalar(0.0, DType::F32, &device),
        });
        let new_skipped =
            finite.as_ref().zip(skipped.as_ref()).map(|(finite, old)| commit(&finite.where_cond(old, old + 1.0), old));
        let update = rule.update(&Hyperparams {
            rate: non_negative("the learning rate", rate.at(base.steps)),
            momentum: rate.momentum(base.steps),
            updates: entry.updates.total,
            skipped: skipped.as_ref(),
            decay: (entry.membership.decays && *decay != 0.0).then_some(*decay),
            device,
        });
        self.entries.push(SharedUpdate { key, update, finite, new_skipped: new_skipped.transpose()?.map(Arc::new) });
        Ok(&self.entries[self.entries.len() - 1])
    }
}

impl OptimizerBase {
    /// Turns gradients into new weights and state. Nothing is stored, so an error leaves all as it was. Under loss
    /// scaling, they differ from the old only if `finite` holds.
    #[track_caller]
    pub(super) fn record_updates(&mut self, buckets: &[GradBucket], finite: Option<Tensor>) -> Result<Vec<NewValues>> {
        let (mut updates, mut results) = (UpdateCache { finite, entries: SmallVec::new() }, Vec::new());
        for GradBucket { cells, gradient } in buckets {
            let device = gradient.device();
            if let Some(index) = self.flat_buckets.find(cells) {
                let flat = &self.flat_buckets.all[index];
                let (shared, weights) =
                    (updates.of(self, &self.states[&cells[0].id], device)?, flat.weights.lock().clone());
                let staged = shared.stage(cells.clone(), &weights, gradient, &flat.state)?;
                results.push(NewValues { flat: Some(index), ..staged.with_copy(self.copy_to_update(cells, &weights)) });
                continue;
            }
            for (cell, start) in offsets(cells) {
                let (value, single) = (cell.computed_value()?, Cells::from([cell.clone()]));
                let (weight, half_copy) = (value.detach(), self.copy_to_update(&single, &value));
                self.init_state(cell, &weight)?;
                let own = if cells.len() == 1 { gradient.clone() } else { flat_view(gradient, start, &weight) };
                let entry = &self.states[&cell.id];
                let staged = updates.of(self, entry, device)?.stage(single, &weight, &own, &entry.state)?;
                results.push(staged.with_copy(half_copy));
            }
        }
        Ok(results)
    }

    /// This drops the last handles to the old values, which lets the flush update them in place.
    #[track_caller]
    pub(super) fn store_update(&mut self, NewValues { cells, flat, weight, half_copy, state, skipped }: NewValues) {
        if let Some(copy) = half_copy {
            state_mut(&mut self.states, &cells[0]).lost_copies = 0;
            self.half_copies.push(copy);
        }
        cells.iter().for_each(|cell| state_mut(&mut self.states, cell).skipped.clone_from(&skipped));
        match flat.map(|index| &mut self.flat_buckets.all[index]) {
            Some(flat) => (*flat.weights.lock(), flat.state) = (weight, state),
            None => {
                cells[0].store(Content::Ready(weight));
                state_mut(&mut self.states, &cells[0]).state = state;
            }
        }
    }

    /// Gives a parameter state on its own device. It starts in device memory rather than as a constant, so that the
    /// first step has the same plan as all later ones.
    fn init_state(&mut self, cell: &Cell, weight: &Tensor) -> Result<()> {
        let (entry, device) = (&self.states[&cell.id], weight.device());
        let state = match entry.state.first() {
            Some(tensor) if tensor.device() == device => return Ok(()),
            Some(_) => {
                let moved = |tensor| TensorSpec { device, ..TensorSpec::of(tensor) }.convert(tensor);
                entry.state.iter().map(moved).collect::<Result<_>>()?
            }
            None => {
                let zeros = |(_, spec): (_, TensorSpec)| {
                    spec.evaluate(|| Tensor::zeros(&spec.shape[..], &device)).into_result()
                };
                self.groups[entry.membership.group].state_specs(cell.spec()).map(zeros).collect::<Result<_>>()?
            }
        };
        state_mut(&mut self.states, cell).state = state;
        Ok(())
    }
}
