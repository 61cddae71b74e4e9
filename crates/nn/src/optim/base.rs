//! The state and the settings that every optimizer has.

use std::sync::OnceLock;

use tefra_tensor::Tensor;

use super::Schedule;
use super::clip::Clipping;
use super::early_flush::EarlyFlush;
use super::flat::FlatBuckets;
use super::grad_scaler::{LossScale, ScalerConfig};
use super::groups::{ParamGroup, Selector};
use super::param_state::ParamStates;
use super::rate::GroupRate;
use super::rule::{Algorithm, non_negative};
use super::step_count::RecentSteps;

#[derive(Default)]
pub struct OptimizerBase {
    /// The optimizer's own, which is the default, and then those that were added.
    pub(super) groups: Vec<ParamGroup>,
    pub(super) clipping: Clipping,
    pub(super) allows_missing: bool,
    pub(super) scaling: ScalerConfig,
    /// Set by the first scaled backward pass.
    pub(super) loss_scale: OnceLock<LossScale>,
    pub(super) flat_buckets: FlatBuckets,
    pub(super) early_flush: EarlyFlush,
    /// Weights link to these weakly.
    pub(super) half_copies: Vec<Tensor>,
    pub(super) states: ParamStates,
    /// Includes steps that a fault has voided, until the next step subtracts them.
    pub(super) steps: u64,
    pub(super) recent_steps: RecentSteps,
    /// Calls of `step`, failed ones included.
    pub(super) attempts: u64,
}

impl OptimizerBase {
    #[track_caller]
    pub(super) fn new(rule: impl Algorithm, schedule: impl Schedule + 'static, decay: f64) -> Self {
        non_negative("the learning rate", schedule.rate(0));
        let (rule, rate) = (Box::new(rule), GroupRate::new(schedule));
        Self { groups: vec![ParamGroup { select: None, rule, rate, decay, decay_only: None }], ..Self::default() }
    }

    #[track_caller]
    pub(super) fn add_group(&mut self, select: Selector, other: &mut Self) {
        let is_plain = other.clipping == Clipping::default() && other.scaling == ScalerConfig::default();
        assert!(
            other.groups.len() == 1 && is_plain && !other.allows_missing,
            "group: groups, clipping, loss scaling and allow_missing_gradients act on the whole model; set them on \
             the outer optimizer"
        );
        let goal = |group: &ParamGroup| Some(group.rate.schedule.feedback()?.goal());
        let (ours, theirs) = (self.groups.iter().find_map(goal), goal(&other.groups[0]));
        assert!(
            ours.zip(theirs).is_none_or(|(ours, theirs)| ours == theirs),
            "group: all schedules follow one metric, but one maximizes it and another minimizes it"
        );
        self.assert_unused("group");
        other.assert_unused("group");
        self.groups.push(ParamGroup { select: Some(select), ..other.groups.remove(0) });
    }

    /// For a setting that decides what state a parameter has.
    #[track_caller]
    pub(super) fn assert_unused(&self, setting: &str) {
        assert!(self.states.is_empty(), "{setting}: set it before the optimizer's first step or load");
    }

    pub(super) fn steps(&self) -> u64 {
        self.steps - u64::from(self.recent_steps.voided())
    }

    /// Returns the index of a group, which must exist.
    #[track_caller]
    pub(super) fn checked_group(&self, index: usize) -> usize {
        let last = self.groups.len() - 1;
        assert!(index <= last, "there is no group {index}; expected 0 for the optimizer's own, and at most {last}");
        index
    }

    /// Whether every gradient must be there before any update.
    pub(super) fn needs_gradient_norm(&self) -> bool {
        self.clipping.norm.is_some() || self.loss_scale.get().is_some()
    }
}
