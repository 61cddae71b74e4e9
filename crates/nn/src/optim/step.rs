//! The step that all optimizers share: pair parameters with gradients, record their updates, commit them, flush.

use std::sync::OnceLock;

use smallvec::SmallVec;
use tefra_tensor::internal::{
    AutocastGuard, FlushReason, SiteGuard, enter_label, flush_because, gradient_map, next_launch,
};
use tefra_tensor::{DType, Device, ErrorKind, Gradients, Result};

use super::base::OptimizerBase;
use super::flat::bucket_gradients;
use super::grad_scaler::restore_buffers_if_skipped;
use super::groups::{Membership, paths_of_parameters};
use super::param_state::{CellValues, Cells, ParamState, state_mut};
use crate::nn::cell::Content;
use crate::nn::visitor::{Leaf, walk};
use crate::nn::{Module, Param};

impl OptimizerBase {
    #[track_caller]
    pub(super) fn step(&mut self, model: &dyn Module, gradients: Gradients) -> Result<()> {
        let _scope = enter_label("optimizer");
        let _modes = (SiteGuard::here(), AutocastGuard::off());

        self.forget_void_steps();
        self.attempts += 1;
        let (paired, buffers) = self.pair_grads(model, gradients);
        // If gradients may be missing, each step could have different buckets.
        let shares_buckets = self.needs_gradient_norm() && !self.allows_missing;
        let mut buckets = bucket_gradients(paired, |cell| {
            let membership = shares_buckets.then(|| self.states[&cell.id].membership)?;
            self.groups[membership.group].rule.is_elementwise().then_some(membership)
        });
        self.flat_buckets.unflatten_stale(&buckets, &mut self.states)?;
        self.early_flush.before_update(&buckets);
        let gradients = buckets.iter().map(|bucket| &bucket.gradient);
        let checked = self.loss_scale.get().map(|scale| scale.update(self.scaling, gradients));
        let (finite, loss_scale) = checked.transpose()?.unzip();
        self.clipping.apply(buckets.iter_mut().map(|bucket| &mut bucket.gradient));
        let buffers = restore_buffers_if_skipped(finite.as_ref(), buffers)?;
        let new_values = self.record_updates(&buckets, finite)?;
        let was_cast = |cells: &&Cells| cells.iter().any(|cell| self.states[&cell.id].cast.is_some());
        let cast: Vec<_> = buckets.iter().map(|bucket| &bucket.cells).filter(was_cast).cloned().collect();
        let held = buckets.iter().filter(|_| self.needs_gradient_norm());
        let gradient_bytes = held.map(|bucket| bucket.gradient.numel() * DType::F32.size()).sum();
        let is_unflattened = |cells: &Cells| cells.len() > 1 && self.flat_buckets.find(cells).is_none();
        let unflattened: Vec<_> = buckets.into_iter().map(|bucket| bucket.cells).filter(is_unflattened).collect();

        let mut devices = SmallVec::<[Device; 1]>::new();
        for device in new_values.iter().map(|new| new.weight.device()) {
            if !devices.contains(&device) {
                devices.push(device);
            }
        }
        let receipts = devices.iter().map(next_launch).collect::<Result<_>>()?;
        buffers.into_iter().for_each(|(cell, value)| cell.store(Content::Ready(value)));
        self.half_copies.clear();
        new_values.into_iter().for_each(|new| self.store_update(new));
        self.loss_scale = loss_scale.map_or_else(OnceLock::new, OnceLock::from);
        let result = self.early_flush.watch(&devices, || flush_because(FlushReason::OptimizerStep));
        if result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Fault) {
            self.recent_steps.push(receipts);
            self.steps += 1;
            for entry in self.states.values_mut() {
                entry.updates = entry.updates.after_step(entry.attempt == self.attempts);
            }
        }
        result?;
        unflattened.into_iter().for_each(|cells| self.flat_buckets.flatten(cells, &mut self.states));
        self.add_half_copies(&cast, gradient_bytes);
        Ok(())
    }

    fn forget_void_steps(&mut self) {
        let voided = self.recent_steps.voided();
        if voided > 0 {
            self.recent_steps.forget(voided);
            self.steps -= u64::from(voided);
            self.states.values_mut().for_each(|entry| entry.updates = entry.updates.without_latest(voided));
        }
    }

    /// Each trainable parameter, once even if it is tied, with its gradient; other gradients are dropped. Also each
    /// buffer that a skipped step would have to restore, with its earlier value.
    #[track_caller]
    fn pair_grads(&mut self, model: &dyn Module, mut gradients: Gradients) -> (CellValues, CellValues) {
        let gradients = gradient_map(&mut gradients);
        let (mut paired, mut missing, mut refused) = (Vec::with_capacity(gradients.len()), Vec::new(), None);
        let (known, mut any_trainable) = (self.states.len(), false);
        let (mut buffers, mut paths) = (Vec::new(), None);
        walk(model, |path, leaf| {
            if let Leaf::Buffer(buffer) = leaf {
                buffers.extend(buffer.cell.take_value_before_step().map(|before| (buffer.cell.clone(), before)));
            }
            let Leaf::Param(param @ Param { cell, .. }) = leaf else { return };
            if !cell.is_trainable() {
                return;
            }
            any_trainable = true;
            if !self.states.contains_key(&cell.id) {
                let paths = paths.get_or_insert_with(|| paths_of_parameters(model));
                let membership = Membership::new(&self.groups, &paths[&cell.id], param);
                if let Some(reason) = self.groups[membership.group].rule.unsupported_shape(&param.sizes()) {
                    refused.get_or_insert_with(|| format!("`{path}` is {param:?}, but {reason}"));
                    return;
                }
                self.states.insert(cell.id, ParamState::new(membership));
            }
            let entry = state_mut(&mut self.states, cell);
            if let Some(gradient) = gradients.remove(&cell.id) {
                (entry.attempt, entry.cast) = (self.attempts, cell.casts.take());
                paired.push((cell.clone(), gradient.detach().to_dtype(DType::F32)));
            } else if entry.attempt != self.attempts && !self.allows_missing {
                missing.push(format!("`{path}`"));
            }
        });
        if self.states.len() > known {
            model.register_paths();
        }
        if let Some(refused) = refused {
            panic!("step: {refused}");
        }
        assert!(any_trainable, "step: the model has no trainable parameter; all are frozen, or in skipped fields");
        assert!(
            missing.is_empty(),
            "step: no gradient for {}; the loss does not depend on it, or it was used under no_grad or detached. \
             If that is meant, freeze it, or set allow_missing_gradients() on the optimizer",
            missing.join(", ")
        );
        (paired, buffers)
    }
}
