//! A learning rate that falls when a metric stops improving.

use super::rule::{fraction, non_negative};
use super::{Feedback, Goal, Schedule};

/// A reduction that is no larger than this is left out, as by PyTorch's `eps`.
const SMALLEST_REDUCTION: f64 = 1e-8;

/// `ReduceLROnPlateau`: a rate that is multiplied by a factor once a metric has stopped improving. Give it each value with
/// [`Optimizer::observe`](super::Optimizer::observe). Its state is saved with the optimizer's.
///
/// ```
/// # use tefra::prelude::*;
/// let mut optimizer = optim::Sgd::new(optim::ReduceOnPlateau::new(0.1).factor(0.5).patience(1));
/// for validation_loss in [3.0, 2.0, 2.1, 2.0] {
///     optimizer.observe(validation_loss);
/// }
/// assert_eq!(optimizer.rate(), 0.05);
/// ```
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ReduceLROnPlateau")]
#[must_use]
pub struct ReduceOnPlateau {
    goal: Goal,
    factor: f64,
    patience: usize,
    threshold: Threshold,
    cooldown: usize,
    floor: f64,
    rate: f64,
    best: f64,
    /// Values in a row that were no improvement.
    bad_values: usize,
    cooldown_left: usize,
}

#[derive(Clone, Copy, Debug)]
enum Threshold {
    Relative(f64),
    Absolute(f64),
}

impl ReduceOnPlateau {
    /// From a first rate, for a metric that should fall.
    #[track_caller]
    pub fn new(rate: f64) -> Self {
        Self {
            goal: Goal::Minimize,
            factor: 0.1,
            patience: 10,
            threshold: Threshold::Relative(1e-4),
            cooldown: 0,
            floor: 0.0,
            rate: non_negative("the learning rate", rate),
            best: f64::INFINITY,
            bad_values: 0,
            cooldown_left: 0,
        }
    }

    /// For a metric that should rise, `mode="max"`.
    pub fn maximize(self) -> Self {
        Self { goal: Goal::Maximize, best: f64::NEG_INFINITY, ..self }
    }

    /// Sets what the rate is multiplied by: 0.1 by default.
    #[track_caller]
    pub fn factor(self, factor: f64) -> Self {
        Self { factor: fraction("factor", factor), ..self }
    }

    /// Sets how many values in a row may be no improvement: 10 by default. The next such value reduces the rate.
    pub fn patience(self, values: usize) -> Self {
        Self { patience: values, ..self }
    }

    /// Sets the share of the best value by which an improvement must beat it: 1e-4 by default.
    #[track_caller]
    pub fn threshold(self, share: f64) -> Self {
        Self { threshold: Threshold::Relative(non_negative("threshold", share)), ..self }
    }

    /// As [`ReduceOnPlateau::threshold`], in the metric's own units: `threshold_mode="abs"`.
    #[track_caller]
    pub fn absolute_threshold(self, amount: f64) -> Self {
        Self { threshold: Threshold::Absolute(non_negative("absolute_threshold", amount)), ..self }
    }

    /// Sets how many values after a reduction do not count against the patience: none by default.
    pub fn cooldown(self, values: usize) -> Self {
        Self { cooldown: values, ..self }
    }

    /// Sets the lowest rate, `min_lr`: 0 by default.
    #[track_caller]
    pub fn floor(self, rate: f64) -> Self {
        Self { floor: non_negative("floor", rate), ..self }
    }

    fn is_improvement(&self, value: f64) -> bool {
        match (self.goal, self.threshold) {
            (Goal::Minimize, Threshold::Relative(share)) => value < self.best * (1.0 - share),
            (Goal::Minimize, Threshold::Absolute(amount)) => value < self.best - amount,
            (Goal::Maximize, Threshold::Relative(share)) => value > self.best * (1.0 + share),
            (Goal::Maximize, Threshold::Absolute(amount)) => value > self.best + amount,
        }
    }
}

impl Schedule for ReduceOnPlateau {
    fn rate(&self, _: u64) -> f64 {
        self.rate
    }

    fn feedback(&self) -> Option<&dyn Feedback> {
        Some(self)
    }

    fn feedback_mut(&mut self) -> Option<&mut dyn Feedback> {
        Some(self)
    }
}

impl Feedback for ReduceOnPlateau {
    fn goal(&self) -> Goal {
        self.goal
    }

    fn observe(&mut self, value: f64) {
        if self.is_improvement(value) {
            (self.best, self.bad_values) = (value, 0);
        } else {
            self.bad_values = self.bad_values.saturating_add(1);
        }
        if self.cooldown_left > 0 {
            (self.cooldown_left, self.bad_values) = (self.cooldown_left - 1, 0);
        }
        if self.bad_values > self.patience {
            let reduced = (self.rate * self.factor).max(self.floor);
            if self.rate - reduced > SMALLEST_REDUCTION {
                self.rate = reduced;
            }
            (self.cooldown_left, self.bad_values) = (self.cooldown, 0);
        }
    }

    fn set_rate(&mut self, rate: f64) {
        self.rate = rate;
    }

    fn state(&self) -> Vec<f64> {
        vec![self.rate, self.best, self.bad_values as f64, self.cooldown_left as f64]
    }

    fn load_state(&mut self, state: &[f64]) {
        let &[rate, best, bad_values, cooldown_left] = state else {
            panic!("expected four numbers, but got {state:?}")
        };
        (self.rate, self.best) = (rate, best);
        (self.bad_values, self.cooldown_left) = (bad_values as usize, cooldown_left as usize);
    }
}
