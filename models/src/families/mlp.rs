//! An MLP with one hidden layer.

use serde_json::{Value, json};
use tefra::Result;
use tefra::prelude::*;

use super::{Family, Inputs, Model};
use crate::checkpoint::{Checkpoint, Config, FORMAT_VERSION};

const HIDDEN: usize = 128;

/// Classifies images, or predicts a column of a table, through one hidden layer of 128 units.
#[derive(Debug, Module)]
pub struct Mlp {
    hidden: nn::Linear,
    out: nn::Linear,
}

impl Mlp {
    /// A model for images of these channels, height and width.
    pub fn new([channels, height, width]: [usize; 3], classes: usize, device: &Device) -> Self {
        Self {
            hidden: nn::Linear::new(channels * height * width, HIDDEN, device),
            out: nn::Linear::new(HIDDEN, classes, device),
        }
    }
}

impl Forward for Mlp {
    /// Maps `[batch, channels, height, width]` to logits, `[batch, classes]`.
    fn forward(&self, images: &Tensor) -> Tensor {
        self.forward_with(Inputs::new(images))
    }
}

impl Model for Mlp {
    fn backbone(&self, inputs: &mut Inputs<'_>) -> Tensor {
        let x = inputs.main().flatten(1, -1);
        self.hidden.forward(&x).relu()
    }

    fn logits(&self, hidden_states: &Tensor) -> Tensor {
        self.out.forward(hidden_states)
    }

    fn head(&self) -> Option<&nn::Linear> {
        Some(&self.out)
    }

    fn config(&self) -> Value {
        json!({ "model_type": Self::MODEL_TYPES[0], "format_version": FORMAT_VERSION })
    }
}

impl Family for Mlp {
    const MODEL_TYPES: &[&str] = &["tefra-mlp"];

    fn default_task(config: &Config) -> &'static str {
        if config.get("table").is_some() { "table" } else { "image-classes" }
    }

    fn open(checkpoint: &mut Checkpoint<'_>) -> Result<Self> {
        Ok(Self::new(checkpoint.input_shape()?, checkpoint.outputs()?, &checkpoint.device))
    }
}
