//! Optimizers that a script writes itself.

use std::sync::Arc;

use tefra_graph::Shape;
use tefra_tensor::{DType, Tensor};

use super::Schedule;
use super::base::OptimizerBase;
use super::rule::{Algorithm, Hyperparams, UpdateFn};

/// The formula of an optimizer of your own, which [`Custom`] runs.
///
/// ```
/// # use tefra::prelude::*;
/// struct Adagrad;
///
/// impl optim::UpdateRule for Adagrad {
///     const NAME: &str = "Adagrad";
///     const STATE: &[&str] = &["sum"];
///     const IS_ELEMENTWISE: bool = true;
///
///     fn update(&self, step: &optim::StepInfo, weight: &Tensor, gradient: &Tensor, state: &mut [Tensor]) -> Tensor {
///         let gradient = gradient + weight * step.weight_decay;
///         state[0] += gradient.square();
///         weight - gradient / (state[0].sqrt() + 1e-10) * step.rate
///     }
/// }
///
/// let optimizer = optim::Custom::new(Adagrad, 0.01).clip_norm(1.0);
/// ```
pub trait UpdateRule: Send + Sync + 'static {
    /// Its name in messages and in saved state. State that was saved under another name is refused.
    const NAME: &'static str;

    /// The names of the `f32` tensors that it keeps for each parameter. They start as zeros.
    const STATE: &'static [&'static str];

    /// Whether each element's update depends on that element alone, and on no shape. [`UpdateRule::update`] may then be
    /// given many parameters as one vector, which takes fewer kernels.
    const IS_ELEMENTWISE: bool = false;

    /// Returns a parameter's new weight, and replaces its state. All are `f32`, and the gradient has been clipped.
    ///
    /// It only records operations: reading a tensor here would wait for the device in every step. Whatever changes from
    /// step to step belongs in `state`, which is saved, and kept as it was if the step fails or is skipped.
    fn update(&self, step: &StepInfo, weight: &Tensor, gradient: &Tensor, state: &mut [Tensor]) -> Tensor;

    /// The shape of the state of a name, for a parameter of this shape: the same, unless it is factored or a scalar.
    fn state_shape(&self, _name: &str, parameter: &[usize]) -> Vec<usize> {
        parameter.into()
    }
}

/// What an [`UpdateRule`] is told about a step. Its numbers are inputs of the plan, so they may change at no cost.
#[derive(Clone, Debug)]
pub struct StepInfo {
    /// The learning rate.
    pub rate: f64,
    /// The weight decay, which the rule must apply itself; 0 for a parameter that `decay_only` leaves out.
    pub weight_decay: f64,
    /// What the schedule has in place of the rule's own momentum, as [`OneCycle`](super::OneCycle) does.
    pub momentum: Option<f64>,
    /// The number of this update of the parameter, from 1. It is a 0-dim `f32` tensor, since under loss scaling only the
    /// device knows which steps were skipped.
    pub count: Tensor,
    /// The same, where the host knows it.
    host_count: Option<f64>,
}

impl StepInfo {
    /// `1 - beta^count`, by which Adam divides a moving average that started at zero. Unless the loss is scaled, it is
    /// computed on the host, and costs no kernel.
    pub fn bias_correction(&self, beta: f64) -> Tensor {
        match self.host_count {
            Some(count) => Tensor::full((), 1.0 - beta.powf(count), &self.count.device()),
            None => -(&self.count * beta.ln()).expm1(),
        }
    }
}

optimizer! {
    /// An optimizer with an [`UpdateRule`] of your own, and all the settings of the others. Its weight decay is 0 by default.
    Custom
}

impl Custom {
    /// With a learning rate, or a [`Schedule`] of them.
    ///
    /// # Panics
    /// If two of the rule's states have one name.
    #[track_caller]
    pub fn new<R: UpdateRule>(rule: R, rate: impl Schedule + 'static) -> Self {
        let are_distinct = (0..R::STATE.len()).all(|index| !R::STATE[..index].contains(&R::STATE[index]));
        assert!(are_distinct, "{}: expected distinct names of state, but they are {:?}", R::NAME, R::STATE);
        Self(OptimizerBase::new(Arc::new(rule), rate, 0.0))
    }
}

impl<R: UpdateRule> Algorithm for Arc<R> {
    fn name(&self) -> &'static str {
        R::NAME
    }

    fn state(&self, _: bool) -> &'static [&'static str] {
        R::STATE
    }

    fn state_shape(&self, name: &str, parameter: &[usize]) -> Shape {
        let shape = R::state_shape(self, name, parameter);
        assert!(
            shape == parameter || !R::IS_ELEMENTWISE,
            "{}: `{name}` has the shape {shape:?} for a parameter of {parameter:?}, so IS_ELEMENTWISE must be false",
            R::NAME
        );
        shape[..].into()
    }

    fn is_elementwise(&self) -> bool {
        R::IS_ELEMENTWISE
    }

    fn update(&self, hyper: &Hyperparams<'_>) -> UpdateFn {
        let count = (hyper.updates + 1) as f64;
        let step = StepInfo {
            rate: hyper.rate,
            weight_decay: hyper.decay.unwrap_or(0.0),
            momentum: hyper.momentum,
            count: hyper.steps_taken().map_or_else(|| hyper.scalar(count), |taken| taken + 1.0),
            host_count: hyper.skipped.is_none().then_some(count),
        };
        let rule = self.clone();
        Box::new(move |weight, gradient, state| {
            let before = state.to_vec();
            let updated = R::update(&rule, &step, weight, gradient, state);
            let results = R::STATE.iter().zip(&*state).zip(&before).chain([((&"weight", &updated), weight)]);
            for ((name, new), old) in results {
                let fits = new.dtype() == DType::F32 && new.shape() == old.shape();
                assert!(fits, "{}: `{name}` was {old:?}, but the update makes it {new:?}", R::NAME);
            }
            updated
        })
    }
}
