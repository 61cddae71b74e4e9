//! The sizes of a stack of layers, from `config.json`.

use tefra::Result;
use tefra::prelude::*;

use crate::checkpoint::{Config, MAX_LAYERS};

pub type Activation = fn(&Tensor) -> Tensor;

const TANH_GELU: Activation = |x| x.gelu_with(Approximate::Tanh);
const ACTIVATIONS: [(&str, Activation); 9] = [
    ("gelu", Tensor::gelu),
    ("gelu_python", Tensor::gelu),
    ("gelu_new", TANH_GELU),
    ("gelu_fast", TANH_GELU),
    ("gelu_pytorch_tanh", TANH_GELU),
    ("quick_gelu", |x| x * (x * 1.702).sigmoid()),
    ("relu", Tensor::relu),
    ("silu", Tensor::silu),
    ("swish", Tensor::silu),
];

/// What a family calls each of the [`Sizes`], with its default.
pub struct SizeKeys {
    pub layers: (&'static str, usize),
    pub heads: (&'static str, usize),
    pub width: (&'static str, usize),
    pub mlp_width: (&'static str, usize),
    pub activation: &'static str,
    pub dropout: (&'static str, f64),
    pub attention_dropout: (&'static str, f64),
}

impl SizeKeys {
    /// BERT's, which most families have taken over, with their own default for dropout.
    pub const fn bert(dropout: f64) -> Self {
        Self {
            layers: ("num_hidden_layers", 12),
            heads: ("num_attention_heads", 12),
            width: ("hidden_size", 768),
            mlp_width: ("intermediate_size", 3072),
            activation: "hidden_act",
            dropout: ("hidden_dropout_prob", dropout),
            attention_dropout: ("attention_probs_dropout_prob", dropout),
        }
    }

    /// Their values. What only some families have is off.
    pub fn read(&self, config: &Config, eps: f64) -> Result<Sizes> {
        let (heads, width) = (config.size(self.heads.0, self.heads.1)?, config.size(self.width.0, self.width.1)?);
        if !width.is_multiple_of(heads) {
            return Err(config.wrong(self.heads.0, format_args!("is {heads}, which does not divide the width {width}")));
        }
        let dropout = probability(config, self.dropout.0, self.dropout.1)?;
        Ok(Sizes {
            layers: config.within(self.layers.0, self.layers.1, 1..=MAX_LAYERS)?,
            heads,
            width,
            mlp_width: config.size(self.mlp_width.0, self.mlp_width.1)?,
            activation: config.choice(self.activation, &ACTIVATIONS)?,
            eps,
            dropout,
            branch_dropout: [dropout; 2],
            attention_dropout: probability(config, self.attention_dropout.0, self.attention_dropout.1)?,
            mlp_dropout: 0.0,
            drop_path: 0.0,
            has_bias: [true; 3],
            is_gated: false,
            is_pre_norm: false,
        })
    }
}

/// The sizes and the kind of a [`Layer`](super::Layer), and how many of them there are.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub layers: usize,
    pub heads: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub activation: Activation,
    /// That of the layer norms.
    pub eps: f64,
    /// On the embeddings, on the two residual branches, on the attention's weights, and within the MLP.
    pub dropout: f64,
    pub branch_dropout: [f64; 2],
    pub attention_dropout: f64,
    pub mlp_dropout: f64,
    /// The chance that an item skips a whole branch: stochastic depth.
    pub drop_path: f64,
    /// For the queries, the keys and the values.
    pub has_bias: [bool; 3],
    /// Whether half of the MLP's first layer gates the other half, as in SwiGLU.
    pub is_gated: bool,
    /// Whether each norm is before its branch, and not after the sum.
    pub is_pre_norm: bool,
}

impl Sizes {
    pub fn norm(&self, device: &Device) -> nn::LayerNorm {
        nn::LayerNorm::new(self.width, device).eps(self.eps)
    }
}

pub fn probability(config: &Config, key: &str, default: f64) -> Result<f64> {
    config.within(key, default, 0.0..=1.0)
}
