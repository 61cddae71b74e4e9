//! What all optimizers have in common.

use std::path::Path;

use tefra_tensor::internal::{SiteGuard, enter_label};
use tefra_tensor::{Gradients, Result, Tensor};

use super::base::OptimizerBase;
use super::{Goal, LossScale};
use crate::nn::{Module, StateDict, state};

/// Gives [`Optimizer`] the state that all have.
#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot implement `Optimizer` itself",
    label = "implement `optim::UpdateRule` for it, and make the optimizer with `optim::Custom::new(rule, rate)`"
)]
pub trait Sealed {
    fn base(&self) -> &OptimizerBase;
    fn base_mut(&mut self) -> &mut OptimizerBase;
}

/// Updates a model from its gradients. It is not bound to a model: it keeps state for each parameter that it has met.
///
/// To write one, implement [`UpdateRule`](super::UpdateRule).
pub trait Optimizer: Sealed + Send + Sync {
    /// Updates every trainable parameter, and starts all pending work without waiting for it. It reads nothing from the
    /// device.
    ///
    /// A step that fails changes no parameter, no state and no count. A GPU may report a bad index a few steps late; the
    /// steps in between then change nothing either.
    ///
    /// # Panics
    /// If a trainable parameter has no gradient, unless `allow_missing_gradients` was set; or if none is trainable.
    #[track_caller]
    fn step(&mut self, model: &mut dyn Module, gradients: Gradients) -> Result<()> {
        self.base_mut().step(model, gradients)
    }

    /// Stands in for `loss.backward()` where the loss was computed in `f16`, whose small gradients would vanish. The
    /// loss is multiplied by a scale, and the gradients are divided by it again, so they are those of the loss itself.
    ///
    /// From then on, a step whose gradients are not all finite changes no parameter and no state, and halves the
    /// scale; 2,000 good steps in a row double it. The schedule goes on either way. None of this reads from the device.
    #[track_caller]
    #[must_use = "gradients are returned, not stored: give them to an optimizer's step"]
    fn scaled_backward(&self, loss: &Tensor) -> Gradients {
        let _scope = enter_label("optimizer");
        let (_site, base) = (SiteGuard::here(), self.base());
        base.loss_scale.get_or_init(|| LossScale::new(base.scaling.init_scale, [0, 0], &loss.device())).backward(loss)
    }

    /// The present scale, and the steps skipped so far; `None` before the first [`Optimizer::scaled_backward`].
    fn loss_scale(&self) -> Option<&LossScale> {
        self.base().loss_scale.get()
    }

    /// The number of steps that have taken effect, which is the position in the schedule.
    fn steps(&self) -> u64 {
        self.base().steps()
    }

    /// The learning rate of the next step, for parameters that are in no group.
    #[track_caller]
    fn rate(&self) -> f64 {
        self.group_rate(0)
    }

    /// Sets the [rate](Optimizer::rate) by hand, in place of the schedule from now on. A schedule that follows a metric
    /// goes on from it instead. Groups keep their own rates. It is saved with the optimizer's state.
    ///
    /// # Panics
    /// If the rate is negative or not finite.
    #[track_caller]
    fn set_rate(&mut self, rate: f64) {
        self.set_group_rate(0, rate);
    }

    /// As [`Optimizer::rate`], for a group: 0 is the optimizer's own, and those that were added count from 1.
    #[track_caller]
    fn group_rate(&self, group: usize) -> f64 {
        self.base().groups[self.base().checked_group(group)].rate.at(self.steps())
    }

    /// As [`Optimizer::set_rate`], for a group, numbered as in [`Optimizer::group_rate`].
    #[track_caller]
    fn set_group_rate(&mut self, group: usize, rate: f64) {
        let (group, step) = (self.base().checked_group(group), self.steps());
        self.base_mut().groups[group].rate.set(rate, step);
    }

    /// Gives a metric's latest value to each schedule that follows one, as [`ReduceOnPlateau`](super::ReduceOnPlateau)
    /// does. With several ranks, all must give the same.
    ///
    /// # Panics
    /// If no schedule follows a metric.
    #[track_caller]
    fn observe(&mut self, value: f64) {
        assert!(self.goal().is_some(), "observe: no schedule follows a metric; use optim::ReduceOnPlateau as the rate");
        let groups = self.base_mut().groups.iter_mut();
        groups.filter_map(|group| group.rate.schedule.feedback_mut()).for_each(|feedback| feedback.observe(value));
    }

    /// Which way the metric that [`Optimizer::observe`] takes should go; `None` if no schedule follows one.
    fn goal(&self) -> Option<Goal> {
        self.base().groups.iter().find_map(|group| Some(group.rate.schedule.feedback()?.goal()))
    }

    /// The counts of steps, and the state of each of the model's parameters under its path. It waits for the device.
    /// Settings and schedules are code, and are not part of it; a rate that was set by hand or follows a metric is.
    #[track_caller]
    fn state_dict(&self, model: &dyn Module) -> Result<StateDict> {
        self.base().state_dict(model)
    }

    /// Continues from an [`Optimizer::state_dict`]. If that does not match, it changes nothing, and the error lists every
    /// difference.
    #[track_caller]
    fn load_state_dict(&mut self, model: &dyn Module, state: &StateDict) -> Result<()> {
        self.base_mut().load_state_dict(model, state)
    }

    /// Writes [`Optimizer::state_dict`] as a safetensors file.
    #[track_caller]
    fn save(&self, model: &dyn Module, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        self.state_dict(model)?.save(path)
    }

    /// Continues from a file that [`Optimizer::save`] wrote.
    #[track_caller]
    fn load(&mut self, model: &dyn Module, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        let saved = StateDict::load(&path, &state::home_of(model)?)?;
        self.load_state_dict(model, &saved).map_err(|error| state::naming(path.as_ref(), &error))
    }
}

impl Sealed for Box<dyn Optimizer> {
    fn base(&self) -> &OptimizerBase {
        (**self).base()
    }

    fn base_mut(&mut self) -> &mut OptimizerBase {
        (**self).base_mut()
    }
}

impl Optimizer for Box<dyn Optimizer> {}

/// Declares an optimizer with the settings that all have in common; a built-in one, from its default rule and weight decay.
macro_rules! optimizer {
    ($(#[$doc:meta])* $type:ident, $rule:ty = $default:expr, weight_decay: $decay:literal) => {
        optimizer!($(#[$doc])* $type);

        impl $type {
            /// With a learning rate, or a [`Schedule`](crate::optim::Schedule) of them.
            #[track_caller]
            pub fn new(rate: impl $crate::optim::Schedule + 'static) -> Self {
                Self($crate::optim::base::OptimizerBase::new($default, rate, $decay))
            }

            fn rule(&mut self) -> &mut $rule {
                let rule: &mut dyn std::any::Any = &mut *self.0.groups[0].rule;
                rule.downcast_mut().expect("an optimizer keeps its kind of rule")
            }
        }
    };
    ($(#[$doc:meta])* $type:ident) => {
        $(#[$doc])*
        #[must_use]
        pub struct $type($crate::optim::base::OptimizerBase);

        const _: () = {
            use $crate::nn::Param;
            use $crate::optim::base::OptimizerBase;
            use $crate::optim::grad_scaler::ScalerConfig;
            use $crate::optim::optimizer::{Optimizer, Sealed};
            use $crate::optim::rule::non_negative;

            impl $type {
                /// Sets the weight decay.
                #[track_caller]
                pub fn weight_decay(mut self, decay: f64) -> Self {
                    self.0.groups[0].decay = non_negative("weight_decay", decay);
                    self
                }

                /// Keeps weight decay to the parameters that `select` picks by path and handle, as in
                /// `|_, param| param.rank() >= 2`.
                #[track_caller]
                pub fn decay_only(mut self, select: impl Fn(&str, &Param) -> bool + Send + Sync + 'static) -> Self {
                    self.0.assert_unused("decay_only");
                    self.0.groups[0].decay_only = Some(Box::new(select));
                    self
                }

                /// Adds a param group: another optimizer, with its own schedule and settings, updates the parameters
                /// that `select` picks. A parameter joins the first group that picks it, when it is first met.
                ///
                /// # Panics
                /// If the other has groups, clipping or `allow_missing_gradients`, which belong on this one; or if
                /// either has taken a step.
                #[track_caller]
                pub fn group(
                    mut self,
                    select: impl Fn(&str, &Param) -> bool + Send + Sync + 'static,
                    mut optimizer: impl Optimizer,
                ) -> Self {
                    self.0.add_group(Box::new(select), optimizer.base_mut());
                    self
                }

                /// Scales all gradients down together where their joint L2 norm is above a bound, as `clip_grad_norm_`.
                #[track_caller]
                pub fn clip_norm(mut self, bound: f64) -> Self {
                    self.0.clipping.norm = Some(non_negative("clip_norm", bound));
                    self
                }

                /// Clamps each element of each gradient within a bound, before any clipping by norm.
                #[track_caller]
                pub fn clip_value(mut self, bound: f64) -> Self {
                    self.0.clipping.value = Some(non_negative("clip_value", bound));
                    self
                }

                /// Sets the first scale of [`Optimizer::scaled_backward`], 65,536 by default, and the number of good
                /// steps in a row after which it doubles, 2,000 by default.
                ///
                /// # Panics
                /// Unless the scale is a power of two from 2^-24 to 2^48, and the interval from 1 to 2^31 - 1.
                #[track_caller]
                pub fn loss_scaling(mut self, initial: f64, growth_interval: u32) -> Self {
                    self.0.assert_unused("loss_scaling");
                    self.0.scaling = ScalerConfig::new(initial, growth_interval);
                    self
                }

                /// Leaves a parameter with no gradient, and its state, as they are, where a step would panic: for models
                /// that do not use all their parts in every step.
                pub fn allow_missing_gradients(mut self) -> Self {
                    self.0.allows_missing = true;
                    self
                }
            }

            impl Sealed for $type {
                fn base(&self) -> &OptimizerBase {
                    &self.0
                }

                fn base_mut(&mut self) -> &mut OptimizerBase {
                    &mut self.0
                }
            }

            impl Optimizer for $type {}

            impl std::fmt::Debug for $type {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    write!(f, "{}({} steps)", stringify!($type), self.steps())
                }
            }
        };
    };
}
