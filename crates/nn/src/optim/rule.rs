//! The update rule: what distinguishes one optimizer from another.

use tefra_graph::Shape;
use tefra_tensor::{Device, Tensor};

/// One step's hyperparameters. An update's graph must not depend on their values, or each step would need a new plan.
#[derive(Clone, Copy)]
pub struct Hyperparams<'a> {
    pub rate: f64,
    /// A schedule's replacement for the momentum, or for Adam's first beta.
    pub momentum: Option<f64>,
    /// The number of times that the parameter has been updated before.
    pub updates: u64,
    /// Under loss scaling, how many of those were skipped: a 0-dim `f32`, as only the device knows.
    pub skipped: Option<&'a Tensor>,
    /// `None` if there is no weight decay.
    pub decay: Option<f64>,
    pub device: Device,
}

impl Hyperparams<'_> {
    /// A run-time input of the plan, recorded once for all the parameters that use it.
    pub fn scalar(&self, value: f64) -> Tensor {
        Tensor::full((), value, &self.device)
    }

    /// Under loss scaling, the number of updates that have taken effect.
    pub fn steps_taken(&self) -> Option<Tensor> {
        self.skipped.map(|skipped| self.scalar(self.updates as f64) - skipped)
    }

    /// Decay as a term of the gradient: maps `(gradient, weight)` to the whole gradient.
    pub fn coupled_decay(&self) -> impl Fn(&Tensor, &Tensor) -> Tensor + use<> {
        let decay = self.decay.map(|decay| self.scalar(decay));
        move |gradient, weight| decay.as_ref().map_or_else(|| gradient.clone(), |decay| gradient + weight * decay)
    }

    /// Decay that shrinks the weight itself.
    pub fn decoupled_decay(&self) -> impl Fn(&Tensor) -> Tensor + use<> {
        let kept = self.decay.map(|decay| self.scalar(1.0 - self.rate * decay));
        move |weight| kept.as_ref().map_or_else(|| weight.clone(), |kept| weight * kept)
    }
}

/// Maps `(weight, gradient, state)`, all `f32`, to the new weight, and replaces the state.
pub type UpdateFn = Box<dyn Fn(&Tensor, &Tensor, &mut [Tensor]) -> Tensor>;

/// The formula of an optimizer, with its settings. Unlike a script's [`UpdateRule`](super::UpdateRule), it prepares its
/// scalars once for all parameters, which small models notice.
pub trait Algorithm: std::any::Any + Send + Sync {
    /// The name of the optimizer, for files and messages.
    fn name(&self) -> &'static str;

    /// PyTorch's names for the tensors that it keeps for each parameter. They start as zeros.
    fn state(&self, schedule_has_momentum: bool) -> &'static [&'static str];

    /// The shape of one of those, for a parameter of this shape.
    fn state_shape(&self, _name: &str, parameter: &[usize]) -> Shape {
        parameter.into()
    }

    /// Why it cannot update a parameter of this shape, if it cannot.
    fn unsupported_shape(&self, _shape: &[usize]) -> Option<&'static str> {
        None
    }

    /// Whether each element's update depends on that element alone.
    fn is_elementwise(&self) -> bool {
        true
    }

    /// The update of one step.
    fn update(&self, hyper: &Hyperparams<'_>) -> UpdateFn;
}

/// Returns a setting that must be finite and not negative.
#[track_caller]
pub fn non_negative(name: &str, value: f64) -> f64 {
    assert!(value.is_finite() && value >= 0.0, "{name}: expected a finite number of at least 0, but got {value}");
    value
}

/// Returns a setting that must lie in `[0, 1)`.
#[track_caller]
pub fn fraction(name: &str, value: f64) -> f64 {
    assert!((0.0..1.0).contains(&value), "{name}: expected at least 0 and less than 1, but got {value}");
    value
}
