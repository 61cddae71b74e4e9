//! A model's inputs, by name.

use std::collections::BTreeMap;

use tefra::Tensor;
use tefra::nn::KvCache;
use tefra_datasets::TokenBatch;

/// What a [`Model`](crate::Model) is given: a main input, such as token ids or images, and others by name. The model
/// takes those that it uses, and one that it leaves is a panic that names it.
#[derive(Debug)]
#[must_use]
pub struct Inputs<'a> {
    main: &'a Tensor,
    named: BTreeMap<&'a str, &'a Tensor>,
    cache: Option<&'a mut Vec<KvCache>>,
}

impl<'a> Inputs<'a> {
    /// The main input alone.
    pub fn new(main: &'a Tensor) -> Self {
        Self { main, named: BTreeMap::new(), cache: None }
    }

    /// An encoder's inputs: the ids, the `mask` and the `token_types`.
    pub fn tokens(batch: &'a TokenBatch) -> Self {
        Self::new(&batch.ids).mask(&batch.mask).with("token_types", &batch.token_types)
    }

    /// Adds an input under a name that the model knows.
    pub fn with(mut self, name: &'a str, input: &'a Tensor) -> Self {
        self.named.insert(name, input);
        self
    }

    /// Adds `mask`, `[batch, cached + time]`, which is false or 0 at padding: `attention_mask` in `transformers`.
    /// With a cache it may be longer, so that it keeps its shape from token to token.
    pub fn mask(self, mask: &'a Tensor) -> Self {
        self.with("mask", mask)
    }

    /// Adds `positions`, integers `[batch, time]`. By default they count on from the cache's length, padding included.
    pub fn positions(self, positions: &'a Tensor) -> Self {
        self.with("positions", positions)
    }

    /// Adds `segments`, integers `[batch, time]`, for rows into which several examples are packed: a token sees only those
    /// with its own number. Give [`Inputs::positions`] too, starting anew with each example.
    pub fn segments(self, segments: &'a Tensor) -> Self {
        self.with("segments", segments)
    }

    /// Continues the sequence in a key-value cache, and appends to it. It starts as an empty vector.
    pub fn cache(self, cache: &'a mut Vec<KvCache>) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// The main input.
    pub fn main(&self) -> &'a Tensor {
        self.main
    }

    /// For a model: takes an input, if it was given.
    pub fn take(&mut self, name: &str) -> Option<&'a Tensor> {
        self.named.remove(name)
    }

    /// For a model: takes the cache, if one was given. It has an entry for each layer, or none yet.
    pub fn take_cache(&mut self) -> Option<&'a mut Vec<KvCache>> {
        self.cache.take()
    }

    /// Checks the mask and the other inputs that follow the tokens against a main input of ids, `[batch, time]`.
    #[track_caller]
    pub(super) fn check_shapes(&self) {
        let &[batch, time] = self.main.shape() else { return };
        let cached = self.cache.as_ref().and_then(|cache| cache.first()).map_or(0, KvCache::len);
        let spare =
            self.named.get("mask").filter(|_| self.cache.is_some()).and_then(|mask| mask.shape().last().copied());
        for (name, shape) in [
            ("mask", [batch, spare.unwrap_or(0).max(cached + time)]),
            ("positions", [batch, time]),
            ("segments", [batch, time]),
            ("token_types", [batch, time]),
        ] {
            if let Some(input) = self.named.get(name).filter(|input| input.shape() != shape || input.dtype().is_float())
            {
                panic!("expected `{name}` of shape {shape:?}, and not of floats, but got {input:?}");
            }
        }
    }

    /// The name of an input that has not been taken.
    pub(super) fn unused(&self) -> Option<&'a str> {
        self.named.keys().next().copied().or(self.cache.as_ref().map(|_| "cache"))
    }
}
