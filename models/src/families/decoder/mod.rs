//! What the causal language models have in common.
//!
//! Llama and its descendants are one [`Decoder`] with one [`DecoderConfig`]. Each family's file is a [`Variant`]: the keys
//! that it adds to `config.json`, and the [`Architecture`] that follows from them.

mod config;
mod layers;
mod rope;
mod sequence;

pub use config::{Architecture, DecoderConfig, Sizes, Variant, read_layer_types, write_layer_types};
pub use layers::Decoder;
pub use rope::Rope;
pub use sequence::Sequence;
use tefra::nn::{Init, Param};
use tefra::prelude::*;

/// The standard deviation of the initial weights.
pub const INIT_STD: f64 = 0.02;

/// `[batch, time, heads * width]` as `[batch, heads, time, width]`.
pub fn split_heads(x: &Tensor, heads: usize) -> Tensor {
    x.unflatten(-1, [heads, x.size(-1) / heads]).transpose(1, 2)
}

/// A linear layer whose weight starts normal with this standard deviation, and whose bias starts at zero.
pub fn linear(inputs: usize, outputs: usize, std: f64, has_bias: bool, device: &Device) -> nn::Linear {
    let weight = Param::new([outputs, inputs], Init::normal(0.0, std), device);
    nn::Linear::from_parameters(weight, has_bias.then(|| Param::new(outputs, Init::zeros(), device)))
}

pub fn embedding(count: usize, width: usize, device: &Device) -> nn::Embedding {
    nn::Embedding::from_parameter(Param::new([count, width], Init::normal(0.0, INIT_STD), device))
}

/// The layer that gives the logits, with the token embedding's weight or one of the same shape.
pub fn lm_head(tokens: &nn::Embedding, is_tied: bool) -> nn::Linear {
    let (weight, shape) = (tokens.weight(), tokens.weight().shape());
    match is_tied {
        true => nn::Linear::from_parameters(weight.tied(), None),
        false => linear(shape[1], shape[0], INIT_STD, false, &weight.device()),
    }
}
