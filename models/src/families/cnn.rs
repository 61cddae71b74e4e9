//! A small convolutional network.

use serde_json::{Value, json};
use tefra::Result;
use tefra::prelude::*;

use super::{Family, Inputs, Model};
use crate::checkpoint::{Checkpoint, Config, FORMAT_VERSION};

/// Classifies images through three stages of a 3 x 3 convolution, ReLU and 2 x 2 max pooling, and a linear layer.
#[derive(Debug, Module)]
pub struct Cnn {
    conv1: nn::Conv2d,
    conv2: nn::Conv2d,
    conv3: nn::Conv2d,
    out: nn::Linear,
}

impl Cnn {
    /// How many times smaller the poolings make each side of an image, and so the least that a side can be.
    pub(crate) const SHRINK: usize = 8;

    /// A model for images of these channels, height and width.
    ///
    /// # Panics
    /// If the images are smaller than 8 x 8.
    #[track_caller]
    pub fn new([channels, height, width]: [usize; 3], classes: usize, device: &Device) -> Self {
        let positions = (height / Self::SHRINK) * (width / Self::SHRINK);
        assert!(positions > 0, "Cnn::new: expected images of at least 8 x 8, but they are {height} x {width}");
        Self {
            conv1: nn::Conv2d::new(channels, 32, 3, device).padding(1),
            conv2: nn::Conv2d::new(32, 64, 3, device).padding(1),
            conv3: nn::Conv2d::new(64, 128, 3, device).padding(1),
            out: nn::Linear::new(128 * positions, classes, device),
        }
    }
}

impl Forward for Cnn {
    /// Maps `[batch, channels, height, width]` to logits, `[batch, classes]`.
    fn forward(&self, images: &Tensor) -> Tensor {
        self.forward_with(Inputs::new(images))
    }
}

impl Model for Cnn {
    fn backbone(&self, inputs: &mut Inputs<'_>) -> Tensor {
        let x = self.conv1.forward(inputs.main()).relu().max_pool2d(2);
        let x = self.conv2.forward(&x).relu().max_pool2d(2);
        let x = self.conv3.forward(&x).relu().max_pool2d(2);
        x.flatten(1, -1)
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

impl Family for Cnn {
    const MODEL_TYPES: &[&str] = &["tefra-cnn"];

    fn default_task(_: &Config) -> &'static str {
        "image-classes"
    }

    fn open(checkpoint: &mut Checkpoint<'_>) -> Result<Self> {
        let shape @ [_, height, width] = checkpoint.input_shape()?;
        checkpoint.config.check("preprocessing", &height.min(width), &(Self::SHRINK..=usize::MAX))?;
        Ok(Self::new(shape, checkpoint.outputs()?, &checkpoint.device))
    }
}
