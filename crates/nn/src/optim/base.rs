//! The state and the settings that every optimizer has.

use std::any::Any;
use std::sync::OnceLock;

use tefra_tensor::internal::{SiteGuard, enter_label};
use tefra_tensor::{Gradients, Tensor};

use super::Schedule;
use super::clip::Clipping;
use super::flat::FlatBuckets;
use super::grad_scaler::{LossScale, ScalerConfig};
use super::groups::{ParamGroup, Selector};
use super::param_state::ParamStates;
use super::rule::{UpdateRule, non_negative};
use super::step_count::RecentSteps;

pub struct OptimizerBase {
    /// The optimizer's own, which is the default, and then those that were added.
    pub(super) groups: Vec<ParamGroup>,
    pub(super) clipping: Clipping,
    pub(super) allows_missing: bool,
    pub(super) scaling: ScalerConfig,
    /// Set by the first scaled backward pass.
    pub(super) loss_scale: OnceLock<LossScale>,
    pub(super) flat_buckets: FlatBuckets,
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
    pub(super) fn new(rule: impl UpdateRule, schedule: impl Schedule + 'static, decay: f64) -> Self {
        non_negative("the learning rate", schedule.rate(0));
        let (rule, schedule) = (Box::new(rule), Box::new(schedule));
        Self {
            groups: vec![ParamGroup { select: None, rule, schedule, decay, decay_only: None }],
            clipping: Clipping::default(),
            allows_missing: false,
            scaling: ScalerConfig::default(),
            loss_scale: OnceLock::new(),
            flat_buckets: FlatBuckets::default(),
            half_copies: Vec::new(),
            states: ParamStates::default(),
            steps: 0,
            recent_steps: RecentSteps::default(),
            attempts: 0,
        }
    }

    #[track_caller]
    pub(super) fn add_group(&mut self, select: Selector, other: &mut Self) {
        let is_plain = other.clipping == Clipping::default() && other.scaling == ScalerConfig::default();
        assert!(
            other.groups.len() == 1 && is_plain && !other.allows_missing,
            "group: groups, clipping, loss scaling and allow_missing_gradients act on the whole model; set them on \
             the outer optimizer"
        );
        self.assert_unused("group");
        other.assert_unused("group");
        self.groups.push(ParamGroup { select: Some(select), ..other.groups.remove(0) });
    }

    /// The default group's update rule, which must be an `R`.
    pub(super) fn rule_mut<R: UpdateRule>(&mut self) -> &mut R {
        (&mut *self.groups[0].rule as &mut dyn Any).downcast_mut().expect("an optimizer keeps its kind of rule")
    }

    /// For a setting that decides what state a parameter has.
    #[track_caller]
    pub(super) fn assert_unused(&self, setting: &str) {
        assert!(self.states.is_empty(), "{setting}: set it before the optimizer's first step or load");
    }

    pub(super) fn steps(&self) -> u64 {
        self.steps - u64::from(self.recent_steps.voided())
    }

    #[track_caller]
    pub(super) fn scaled_backward(&self, loss: &Tensor) -> Gradients {
        let _scope = enter_label("optimizer");
        let _site = SiteGuard::here();
        self.loss_scale.get_or_init(|| LossScale::new(self.scaling.init_scale, [0, 0], &loss.device())).backward(loss)
    }

    /// Whether every gradient must be there before any update.
    pub(super) fn needs_gradient_norm(&self) -> bool {
        self.clipping.norm.is_some() || self.loss_scale.get().is_some()
    }
}
