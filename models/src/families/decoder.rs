//! What the causal language models have in common.

use tefra::nn::{Init, KvCache, Param};
use tefra::options::Attention;
use tefra::prelude::*;

use super::Inputs;

/// The standard deviation of the initial weights.
pub const INIT_STD: f64 = 0.02;

/// A decoder's inputs.
pub struct Sequence<'a> {
    pub ids: &'a Tensor,
    /// The number of tokens in the cache.
    pub start: usize,
    /// `[batch, time]`, if they do not count on from `start`.
    pub positions: Option<&'a Tensor>,
    /// `[batch, start + time]`, and 0 at padding.
    mask: Option<&'a Tensor>,
    /// One for each layer, or none.
    caches: &'a mut [KvCache],
}

impl<'a> Sequence<'a> {
    /// # Panics
    /// If the ids are not a matrix, the cache is another model's, or the last token lies beyond the context.
    pub fn take(inputs: &mut Inputs<'a>, layers: usize, context: usize) -> Self {
        let (ids, mask, positions) = (inputs.main(), inputs.take("mask"), inputs.take("positions"));
        assert!(ids.rank() == 2, "a language model expects ids [batch, time], but got {ids:?}");
        let caches = inputs.take_cache().map(|caches| {
            if caches.is_empty() {
                caches.resize(layers, KvCache::with_block(context.min(256)));
            }
            assert!(caches.len() == layers, "the model has {layers} layers, but the cache has {}", caches.len());
            &mut caches[..]
        });
        let caches = caches.unwrap_or_default();
        let start = caches.first().map_or(0, KvCache::len);
        let end = start + ids.size(1);
        assert!(end <= context, "the model's context is {context} tokens, but it was given {end}");
        Self { ids, start, positions, mask, caches }
    }

    /// Causal attention in one layer, over its cache too: `[batch, heads, time, width]` to
    /// `[batch, time, heads * width]`. Groups of query heads may share keys and values.
    pub fn attend(&mut self, layer: usize, [q, mut k, mut v]: [Tensor; 3], dropout: &nn::Dropout) -> Tensor {
        let mut options =
            Attention::new().is_causal(true).dropout_p(dropout.active_probability()).enable_gqa(q.size(1) != k.size(1));
        if let Some(cache) = self.caches.get_mut(layer) {
            (k, v) = cache.append(&k, &v);
            options = options.valid_keys(cache.len());
        }
        if let Some(mask) = self.mask {
            // A cache pads its keys to whole blocks.
            let padded = mask.to_dtype(DType::I32).pad([0, k.size(2) - mask.size(1)]);
            options = options.attn_mask(&padded.ne(0).reshape([q.size(0), 1, 1, k.size(2)]));
        }
        q.scaled_dot_product_attention_with(&k, &v, options).transpose(1, 2).flatten(2, 3)
    }
}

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
