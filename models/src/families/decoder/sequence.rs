//! A decoder's inputs, and the attention that honours them.

use tefra::nn::KvCache;
use tefra::options::Attention;
use tefra::prelude::*;

use crate::families::Inputs;

/// A decoder's inputs.
pub struct Sequence<'a> {
    pub ids: &'a Tensor,
    /// The number of tokens in the cache.
    pub start: usize,
    /// `[batch, time]`, if they do not count on from `start`.
    pub positions: Option<&'a Tensor>,
    /// `[batch, start + time]` or longer, and 0 at padding.
    mask: Option<&'a Tensor>,
    /// `[batch, time]`: the example that each token belongs to.
    segments: Option<&'a Tensor>,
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
        let (caches, segments) = (caches.unwrap_or_default(), inputs.take("segments"));
        assert!(segments.is_none() || caches.is_empty(), "packed `segments` cannot be continued in a cache");
        let start = caches.first().map_or(0, KvCache::len);
        let end = start + ids.size(1);
        assert!(end <= context, "the model's context is {context} tokens, but it was given {end}");
        Self { ids, start, positions, mask, segments, caches }
    }

    /// Causal attention in one layer, over its cache too: `[batch, heads, time, width]` to
    /// `[batch, time, heads * width]`. Groups of query heads may share keys and values.
    pub fn attend(&mut self, layer: usize, [q, mut k, mut v]: [Tensor; 3], options: Attention) -> Tensor {
        let mut options = options.is_causal(true).enable_gqa(q.size(1) != k.size(1));
        if let Some(cache) = self.caches.get_mut(layer) {
            (k, v) = cache.append(&k, &v);
            options = options.valid_keys(cache.len());
        }
        // A cache pads its keys to whole blocks.
        let (keys, columns) = (k.size(2), |mask: &Tensor| mask.size(1).min(k.size(2)));
        let real = self.mask.map(|mask| {
            mask.i((.., ..columns(mask))).to_dtype(DType::I32).pad([0, keys - columns(mask)]).ne(0).unsqueeze(1)
        });
        let own = self.segments.map(|segments| segments.unsqueeze(2).eq(segments.unsqueeze(1)));
        if let Some(visible) = real.into_iter().chain(own).reduce(|real, own| real & own) {
            options = options.attn_mask(&visible.unsqueeze(1));
        }
        q.scaled_dot_product_attention_with(&k, &v, options).transpose(1, 2).flatten(2, 3)
    }
}
