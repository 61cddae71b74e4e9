//! The architecture.

// ANCHOR: family
use tefra::Result;
use tefra::prelude::*;
use tefra_models::serde_json::{Value, json};
use tefra_models::{Checkpoint, Config, Family, Inputs, Model};

/// The mean of a text's byte embeddings, through an MLP.
#[derive(Debug, Module)]
pub struct BagOfBytes {
    bytes: nn::Embedding,
    hidden: nn::Linear,
    head: nn::Linear,
}

impl BagOfBytes {
    /// A model with random weights.
    pub fn new(width: usize, outputs: usize, device: &Device) -> Self {
        Self {
            bytes: nn::Embedding::new(256, width, device),
            hidden: nn::Linear::new(width, width, device),
            head: nn::Linear::new(width, outputs, device),
        }
    }
}

impl Model for BagOfBytes {
    fn backbone(&self, inputs: &mut Inputs<'_>) -> Tensor {
        let embedded = self.bytes.forward(inputs.main());
        let mean = match inputs.take("mask") {
            Some(mask) => {
                let weights = mask.to_dtype(DType::F32).unsqueeze(-1);
                (embedded * &weights).sum(1) / weights.sum(1).clamp_min(1.0)
            }
            None => embedded.mean(1),
        };
        self.hidden.forward(&mean).relu()
    }

    fn logits(&self, hidden_states: &Tensor) -> Tensor {
        self.head.forward(hidden_states)
    }

    fn head(&self) -> Option<&nn::Linear> {
        Some(&self.head)
    }

    fn config(&self) -> Value {
        json!({ "model_type": "bag-of-bytes", "hidden_size": self.bytes.weight().shape()[1] })
    }
}

impl Family for BagOfBytes {
    const MODEL_TYPES: &[&str] = &["bag-of-bytes"];

    fn default_task(_: &Config) -> &'static str {
        "line-classes"
    }

    fn open(checkpoint: &mut Checkpoint<'_>) -> Result<Self> {
        let width = checkpoint.config.size("hidden_size", 32)?;
        Ok(Self::new(width, checkpoint.outputs()?, &checkpoint.device))
    }
}
// ANCHOR_END: family
