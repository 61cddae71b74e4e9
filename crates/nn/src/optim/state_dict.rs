//! An optimizer's state by path: `PATH.exp_avg` and the like as tensors, and the counts of steps as metadata.

use std::sync::OnceLock;

use rustc_hash::FxHashMap;
use tefra_tensor::internal::SiteGuard;
use tefra_tensor::{Error, ErrorKind, Result};

use super::base::OptimizerBase;
use super::flat::FlatBuckets;
use super::grad_scaler::{LossScale, is_scale};
use super::groups::{Membership, paths_of_parameters};
use super::param_state::ParamState;
use super::rate::RateState;
use super::step_count::{RecentSteps, UpdateCount};
use crate::nn::{Mismatch, Module, StateDict, state};

const KIND_KEY: &str = "optimizer";
const STEPS_KEY: &str = "steps";
const SCALE_KEY: &str = "loss_scale";
const SCALE_COUNT_KEYS: [&str; 2] = ["loss_scale.streak", "loss_scale.skipped"];

fn updates_key(path: &str) -> String {
    format!("updates.{path}")
}

fn rate_key(group: usize) -> String {
    format!("rate.{group}")
}

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

fn count(saved: &StateDict, key: &str) -> Result<Option<u64>> {
    let parse = |text: &str| {
        let count = text.parse::<i64>().ok().and_then(|count| u64::try_from(count).ok());
        count.ok_or_else(|| invalid(format_args!("the metadata `{key}` is {text:?}, not a count of steps")))
    };
    saved.metadata(key).map(parse).transpose()
}

fn loss_scale(saved: &StateDict, model: &dyn Module) -> Result<OnceLock<LossScale>> {
    let Some(text) = saved.metadata(SCALE_KEY) else { return Ok(OnceLock::new()) };
    let scale = text.parse().ok().filter(|&scale| is_scale(scale));
    let scale =
        scale.ok_or_else(|| invalid(format_args!("the metadata `{SCALE_KEY}` is {text:?}, not a loss scale")))?;
    let [growth_tracker, skipped] = SCALE_COUNT_KEYS.map(|key| {
        let count = count(saved, key)?.and_then(|count| i32::try_from(count).ok());
        count.ok_or_else(|| invalid(format_args!("the metadata `{key}` is missing, or is 2^31 or more")))
    });
    Ok(LossScale::new(scale, [growth_tracker?, skipped?], &state::home_of(model)?).into())
}

impl OptimizerBase {
    /// The kinds of the optimizer and its groups, as in `Muon+AdamW`.
    fn kinds(&self) -> String {
        Vec::from_iter(self.groups.iter().map(|group| group.rule.name())).join("+")
    }

    #[track_caller]
    pub(super) fn state_dict(&self, model: &dyn Module) -> Result<StateDict> {
        let _site = SiteGuard::here();
        let parameters = model.named_parameters();
        // Only steps that have finished are known not to be void.
        let mut devices: Vec<_> = parameters.iter().map(|(_, param)| param.device()).collect();
        devices.dedup();
        devices.iter().try_for_each(|device| device.synchronize())?;
        let voided = self.recent_steps.voided();

        let mut saved = StateDict::new();
        saved.set_metadata(KIND_KEY, self.kinds());
        saved.set_metadata(STEPS_KEY, self.steps().to_string());
        for (index, group) in self.groups.iter().enumerate() {
            group.rate.state().text().into_iter().for_each(|text| saved.set_metadata(rate_key(index), text));
        }
        if let Some(scale) = self.loss_scale.get() {
            saved.set_metadata(SCALE_KEY, f64::from(scale.scale().item::<f32>()?).to_string());
            for (key, count) in SCALE_COUNT_KEYS.into_iter().zip([&scale.growth_tracker, scale.skipped_steps()]) {
                saved.set_metadata(key, count.item::<i32>()?.to_string());
            }
        }
        let mut flattened = FxHashMap::default();
        for flat in &self.flat_buckets.all {
            flattened.extend(flat.states()?);
        }
        for (path, param) in &parameters {
            let Some(entry) = self.states.get(&param.cell.id) else { continue };
            let skipped = entry.skipped.as_ref().map_or(Ok(0.0), |skipped| skipped.item::<f32>())?;
            let updates = entry.updates.without_latest(voided).total.saturating_sub(skipped as u64);
            if updates > 0 {
                saved.set_metadata(updates_key(path), updates.to_string());
                let state = flattened.get(&param.cell.id).unwrap_or(&entry.state);
                let state = self.groups[entry.membership.group].state_names().iter().zip(state);
                saved.extend(state.map(|(name, tensor)| (format!("{path}.{name}"), tensor.clone())));
            }
        }
        Ok(saved)
    }

    fn saved_rates(&self, saved: &StateDict) -> Result<Vec<RateState>> {
        let of_group = |index| {
            let key = rate_key(index);
            let Some(text) = saved.metadata(&key) else { return Ok(RateState::Scheduled) };
            let damaged = || invalid(format_args!("the metadata `{key}` is {text:?}, not the state of this schedule"));
            self.groups[index].rate.parse(text).ok_or_else(damaged)
        };
        (0..self.groups.len()).map(of_group).collect()
    }

    #[track_caller]
    pub(super) fn load_state_dict(&mut self, model: &dyn Module, saved: &StateDict) -> Result<()> {
        let _site = SiteGuard::here();
        let (Some(kinds), Some(steps)) = (saved.metadata(KIND_KEY), count(saved, STEPS_KEY)?) else {
            return Err(invalid(format_args!(
                "not an optimizer's state: it lacks the metadata `{KIND_KEY}` or `{STEPS_KEY}`"
            )));
        };
        if kinds != self.kinds() {
            return Err(invalid(format_args!("the state is of {kinds:?}, but this is {:?}", self.kinds())));
        }
        let (mut states, mut mismatch) = (FxHashMap::default(), Mismatch::against(saved));
        let paths = paths_of_parameters(model);
        for (path, param) in model.named_parameters() {
            // A parameter that had never been updated has no state.
            let Some(updates) = count(saved, &updates_key(&path))? else { continue };
            let membership = Membership::new(&self.groups, &paths[&param.cell.id], &param);
            let (group, spec) = (&self.groups[membership.group], param.cell.spec());
            if let Some(reason) = group.rule.unsupported_shape(&spec.shape) {
                return Err(invalid(format_args!("`{path}` is {param:?}, but {reason}")));
            }
            let found = group.state_specs(spec).filter_map(|(name, spec)| {
                mismatch.claim(saved, &format!("{path}.{name}"), &spec).map(|tensor| spec.convert(tensor))
            });
            let state = found.collect::<Result<_>>()?;
            let updates = UpdateCount::starting_at(updates);
            states.insert(param.cell.id, ParamState { state, updates, ..ParamState::new(membership) });
        }
        if !mismatch.is_empty() {
            return Err(invalid(mismatch));
        }
        let rates = self.saved_rates(saved)?;
        self.loss_scale = loss_scale(saved, model)?;
        self.groups.iter_mut().zip(rates).for_each(|(group, state)| group.rate.load(state));
        model.register_paths();
        (self.states, self.steps, self.recent_steps, self.flat_buckets) =
            (states, steps, RecentSteps::default(), FlatBuckets::default());
        Ok(())
    }
}
