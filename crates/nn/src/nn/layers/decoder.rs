//! The transformer's decoder block.

use tefra_tensor::{Device, Tensor};

use super::{Attend, LayerNorm, MultiheadAttention, TransformerBlock};
use crate::internal::enter;
use crate::nn::Module;

/// A [`TransformerBlock`] that also attends to an encoder's output, between its self-attention and its MLP:
/// `torch.nn.TransformerDecoderLayer`, with the same defaults.
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// let block = nn::TransformerDecoderBlock::new(64, 4, 256, &device).batch_first().causal();
/// let (target, memory) = (Tensor::randn([2, 10, 64], &device), Tensor::randn([2, 30, 64], &device));
/// assert_eq!(block.forward(&target, &memory).shape(), [2, 10, 64]);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct TransformerDecoderBlock {
    /// Here its `norm2` belongs to the attention to the memory.
    #[module(flatten)]
    block: TransformerBlock,
    multihead_attn: MultiheadAttention,
    norm3: LayerNorm,
}

impl TransformerDecoderBlock {
    /// With this many heads, and `hidden` features between the two linear layers.
    #[track_caller]
    pub fn new(width: usize, heads: usize, hidden: usize, device: &Device) -> Self {
        Self {
            block: TransformerBlock::new(width, heads, hidden, device),
            multihead_attn: MultiheadAttention::new(width, heads, device).dropout(0.1),
            norm3: LayerNorm::new(width, device),
        }
    }

    /// Sets the probability of all its dropout.
    #[track_caller]
    #[must_use]
    pub fn dropout(self, probability: f64) -> Self {
        Self {
            block: self.block.dropout(probability),
            multihead_attn: self.multihead_attn.dropout(probability),
            ..self
        }
    }

    /// Sets the function between the two linear layers.
    #[must_use]
    pub fn activation(self, activation: fn(&Tensor) -> Tensor) -> Self {
        Self { block: self.block.activation(activation), ..self }
    }

    /// Normalizes the input of each branch, and not the sum after it.
    #[must_use]
    pub fn norm_first(self) -> Self {
        Self { block: self.block.norm_first(), ..self }
    }

    /// Sets the `eps` of all three norms.
    #[track_caller]
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { block: self.block.eps(eps), norm3: self.norm3.eps(eps), ..self }
    }

    /// Without any bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        let (multihead_attn, norm3) = (self.multihead_attn.without_bias(), self.norm3.without_bias());
        Self { block: self.block.without_bias(), multihead_attn, norm3 }
    }

    /// Takes and gives `[batch, time, width]`.
    #[must_use]
    pub fn batch_first(self) -> Self {
        Self { block: self.block.batch_first(), multihead_attn: self.multihead_attn.batch_first(), ..self }
    }

    /// Lets no position of the target see a later one. Each still sees the whole memory.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { block: self.block.causal(), ..self }
    }

    /// The next state of a target sequence, given the encoder's output.
    #[track_caller]
    pub fn forward(&self, target: &Tensor, memory: &Tensor) -> Tensor {
        self.forward_with(target, Attend::new(), memory, Attend::new())
    }

    /// As [`Self::forward`], with masks or a cache for the target, and masks for the memory.
    #[track_caller]
    pub fn forward_with<'a>(
        &self,
        target: &Tensor,
        to_target: Attend<'_>,
        memory: &'a Tensor,
        to_memory: Attend<'a>,
    ) -> Tensor {
        let (_scope, block) = (enter(self), &self.block);
        let attended = block.self_attn.forward_with(&block.before(&block.norm1, target), to_target);
        let x = block.after(&block.norm1, target, &attended);
        let recalled =
            self.multihead_attn.forward_with(&block.before(&block.norm2, &x), to_memory.key_value(memory, memory));
        let x = block.after(&block.norm2, &x, &recalled);
        block.after(&self.norm3, &x, &block.feed_forward(&block.before(&self.norm3, &x)))
    }
}
