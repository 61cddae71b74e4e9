//! The transformer block.

use tefra_tensor::internal::SiteGuard;
use tefra_tensor::{Device, Tensor};

use super::{Attend, Dropout, LayerNorm, Linear, MultiheadAttention, Rotary};
use crate::internal::enter;
use crate::nn::{Forward, Module};

/// Self-attention and an MLP, each with a residual connection and a layer norm:
/// `torch.nn.TransformerEncoderLayer`. As there, the default is `[time, batch, width]`, dropout of 0.1, ReLU, and each
/// norm after its sum.
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// let block = nn::TransformerBlock::new(64, 4, 256, &device).batch_first().norm_first().activation(Tensor::gelu);
/// assert_eq!(block.forward(&Tensor::randn([2, 10, 64], &device)).shape(), [2, 10, 64]);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct TransformerBlock {
    pub(super) self_attn: MultiheadAttention,
    linear1: Linear,
    linear2: Linear,
    pub(super) norm1: LayerNorm,
    pub(super) norm2: LayerNorm,
    dropout: Dropout,
    #[module(skip)]
    activation: fn(&Tensor) -> Tensor,
    #[module(skip)]
    norm_first: bool,
}

impl TransformerBlock {
    /// With this many heads, and `hidden` features between the two linear layers.
    #[track_caller]
    pub fn new(width: usize, heads: usize, hidden: usize, device: &Device) -> Self {
        Self {
            self_attn: MultiheadAttention::new(width, heads, device).dropout(0.1),
            linear1: Linear::new(width, hidden, device),
            linear2: Linear::new(hidden, width, device),
            norm1: LayerNorm::new(width, device),
            norm2: LayerNorm::new(width, device),
            dropout: Dropout::new(0.1),
            activation: Tensor::relu,
            norm_first: false,
        }
    }

    /// Sets the probability of all its dropout.
    #[track_caller]
    #[must_use]
    pub fn dropout(self, probability: f64) -> Self {
        let dropout = self.dropout.with_probability(probability);
        Self { self_attn: self.self_attn.dropout(probability), dropout, ..self }
    }

    /// Sets the function between the two linear layers.
    #[must_use]
    pub fn activation(self, activation: fn(&Tensor) -> Tensor) -> Self {
        Self { activation, ..self }
    }

    /// Normalizes the input of each branch, and not the sum after it, as GPT-2 does.
    #[must_use]
    pub fn norm_first(self) -> Self {
        Self { norm_first: true, ..self }
    }

    /// Sets the `eps` of both norms.
    #[track_caller]
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { norm1: self.norm1.eps(eps), norm2: self.norm2.eps(eps), ..self }
    }

    /// Without any bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self {
            self_attn: self.self_attn.without_bias(),
            linear1: self.linear1.without_bias(),
            linear2: self.linear2.without_bias(),
            norm1: self.norm1.without_bias(),
            norm2: self.norm2.without_bias(),
            ..self
        }
    }

    /// See [`MultiheadAttention::batch_first`].
    #[must_use]
    pub fn batch_first(self) -> Self {
        Self { self_attn: self.self_attn.batch_first(), ..self }
    }

    /// See [`MultiheadAttention::causal`].
    #[must_use]
    pub fn causal(self) -> Self {
        Self { self_attn: self.self_attn.causal(), ..self }
    }

    /// See [`MultiheadAttention::rotary`].
    #[must_use]
    pub fn rotary(self, rotary: Rotary) -> Self {
        Self { self_attn: self.self_attn.rotary(rotary), ..self }
    }

    /// See [`MultiheadAttention::kv_heads`].
    #[track_caller]
    #[must_use]
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        Self { self_attn: self.self_attn.kv_heads(kv_heads), ..self }
    }

    /// The block with masks or a cache for its attention.
    #[track_caller]
    pub fn forward_with(&self, input: &Tensor, inputs: Attend<'_>) -> Tensor {
        let _scope = enter(self);
        let attended = self.self_attn.forward_with(&self.before(&self.norm1, input), inputs);
        let x = self.after(&self.norm1, input, &attended);
        self.after(&self.norm2, &x, &self.feed_forward(&self.before(&self.norm2, &x)))
    }

    /// The input of a residual branch.
    #[track_caller]
    pub(super) fn before(&self, norm: &LayerNorm, x: &Tensor) -> Tensor {
        if self.norm_first { norm.forward(x) } else { x.clone() }
    }

    /// The sum of `x` and what its branch made of it.
    #[track_caller]
    pub(super) fn after(&self, norm: &LayerNorm, x: &Tensor, branch: &Tensor) -> Tensor {
        let sum = x + self.dropout.forward(branch);
        if self.norm_first { sum } else { norm.forward(&sum) }
    }

    #[track_caller]
    pub(super) fn feed_forward(&self, input: &Tensor) -> Tensor {
        let hidden = self.linear1.forward(input);
        let activated = {
            // A function pointer does not pass the caller's line on.
            let _site = SiteGuard::here();
            (self.activation)(&hidden)
        };
        self.linear2.forward(&self.dropout.forward(&activated))
    }
}

impl Forward for TransformerBlock {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        self.forward_with(input, Attend::new())
    }
}
