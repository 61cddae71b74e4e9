//! Dropout.

use tefra_tensor::Tensor;
use tefra_tensor::internal::enter_module;

use crate::nn::{Forward, Mode, Module};

/// In training, zeroes each element with a probability and scales up the rest. In evaluation, the identity.
#[derive(Debug, Module)]
pub struct Dropout {
    mode: Mode,
    #[module(skip)]
    probability: f64,
}

impl Dropout {
    /// With this probability of dropping an element.
    #[track_caller]
    pub fn new(probability: f64) -> Self {
        assert!(
            (0.0..=1.0).contains(&probability),
            "Dropout: expected a probability from 0 to 1, but got {probability}"
        );
        Self { mode: Mode::default(), probability }
    }

    /// With another probability, in the same mode.
    #[track_caller]
    pub(super) fn with_probability(self, probability: f64) -> Self {
        Self { mode: self.mode, ..Self::new(probability) }
    }

    /// The probability in the present mode: 0 in evaluation.
    pub fn active_probability(&self) -> f64 {
        if self.mode.is_training() { self.probability } else { 0.0 }
    }
}

impl Forward for Dropout {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = enter_module("Dropout", self.mode.scope_id, 1);
        input.dropout(self.active_probability())
    }
}

/// As [`Dropout`], for whole channels of `[batch, channels, ..]`: PyTorch's `Dropout1d`, `2d` and `3d`.
#[derive(Debug, Module)]
pub struct Dropout2d(Dropout);

impl Dropout2d {
    /// With this probability of dropping a channel.
    #[track_caller]
    pub fn new(probability: f64) -> Self {
        Self(Dropout::new(probability))
    }
}

impl Forward for Dropout2d {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = enter_module("Dropout2d", self.0.mode.scope_id, 1);
        input.dropout2d(self.0.active_probability())
    }
}
