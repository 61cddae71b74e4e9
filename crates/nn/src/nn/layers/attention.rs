//! Multi-head attention.

use tefra_tensor::options::Attention;
use tefra_tensor::{DType, Device, Tensor};

use super::{Dropout, KvCache, Linear, Rotary, value_of};
use crate::nn::{Forward, Init, Module, Param};

/// The rare inputs of [`MultiheadAttention::forward_with`].
///
/// As in PyTorch's layer, and unlike in `scaled_dot_product_attention`, a `true` in a mask hides a key. A mask of floats
/// is added to the scores.
#[derive(Debug, Default)]
#[must_use]
pub struct Attend<'a> {
    sources: Option<(&'a Tensor, &'a Tensor)>,
    attn_mask: Option<&'a Tensor>,
    key_padding_mask: Option<&'a Tensor>,
    cache: Option<&'a mut KvCache>,
}

impl<'a> Attend<'a> {
    /// Plain self-attention.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes keys and values from other sequences than the queries', which may be longer or shorter.
    pub fn key_value(self, key: &'a Tensor, value: &'a Tensor) -> Self {
        Self { sources: Some((key, value)), ..self }
    }

    /// Sets a mask `[queries, keys]`, or `[batch * heads, queries, keys]`.
    pub fn attn_mask(self, mask: &'a Tensor) -> Self {
        Self { attn_mask: Some(mask), ..self }
    }

    /// Sets a mask `[batch, keys]`.
    pub fn key_padding_mask(self, mask: &'a Tensor) -> Self {
        Self { key_padding_mask: Some(mask), ..self }
    }

    /// Continues the sequence in a cache, and adds to it. Masks then cover the cached keys too.
    pub fn cache(self, cache: &'a mut KvCache) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// The caller's masks as one additive mask for scores `[batch, heads, queries, keys]`.
    #[track_caller]
    fn additive_mask(&self, scores: [usize; 4], dtype: DType) -> Option<Tensor> {
        let [batch, heads, queries, keys] = scores;
        let mut total = None;
        if let Some(mask) = self.attn_mask {
            let (shared, each) = ([queries, keys], [batch * heads, queries, keys]);
            let fits = mask.shape() == shared || mask.shape() == each;
            assert!(fits, "attn_mask: expected shape {shared:?} or {each:?}, but got {mask:?}");
            total = Some(additive(mask, dtype).reshape(if mask.rank() == 2 { [1, 1, queries, keys] } else { scores }));
        }
        if let Some(mask) = self.key_padding_mask {
            let shape = [batch, keys];
            assert!(mask.shape() == shape, "key_padding_mask: expected shape {shape:?}, but got {mask:?}");
            let padding = additive(mask, dtype).reshape([batch, 1, 1, keys]);
            total = Some(if let Some(total) = total { total + padding } else { padding });
        }
        total
    }
}

#[track_caller]
fn additive(mask: &Tensor, dtype: DType) -> Tensor {
    assert!(
        !mask.dtype().is_integer(),
        "a mask holds bools, where true hides a key, or floats to add, but got {mask:?}"
    );
    if mask.dtype() == DType::Bool {
        mask.where_cond(f64::NEG_INFINITY, 0.0).to_dtype(dtype)
    } else {
        mask.to_dtype(dtype)
    }
}

/// `torch.nn.MultiheadAttention`, with grouped heads, rotary positions and a cache besides. As there, inputs are
/// `[time, batch, width]` unless it is [`batch_first`](Self::batch_first).
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// let attention = nn::MultiheadAttention::new(64, 4, &device).batch_first().causal().rotary(nn::Rotary::new(1e4));
/// let mut cache = nn::KvCache::new();
/// for time in [5, 1, 1] {
///     let tokens = Tensor::randn([1, time, 64], &device);
///     no_grad(|| attention.forward_with(&tokens, nn::Attend::new().cache(&mut cache)));
/// }
/// assert_eq!(cache.len(), 7);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct MultiheadAttention {
    in_proj_weight: Param,
    in_proj_bias: Option<Param>,
    out_proj: Linear,
    dropout: Dropout,
    #[module(skip)]
    settings: AttentionConfig,
}

#[derive(Clone, Copy, Debug)]
struct AttentionConfig {
    heads: usize,
    kv_heads: usize,
    head_width: usize,
    causal: bool,
    batch_first: bool,
    rotary: Option<Rotary>,
}

impl AttentionConfig {
    /// The widths of the queries, the keys and the values.
    fn widths(self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_width)
    }

    #[track_caller]
    fn input_parameters(self, device: &Device) -> (Param, Option<Param>) {
        let rows: usize = self.widths().iter().sum();
        let weight = Param::new([rows, self.widths()[0]], Init::xavier_uniform(1.0), device);
        (weight, Some(Param::new(rows, Init::zeros(), device)))
    }
}

impl MultiheadAttention {
    /// With this many heads, which must divide the width.
    #[track_caller]
    pub fn new(width: usize, heads: usize, device: &Device) -> Self {
        assert!(
            width > 0 && width.is_multiple_of(heads),
            "MultiheadAttention: {heads} heads do not divide a width of {width}"
        );
        let settings = AttentionConfig {
            heads,
            kv_heads: heads,
            head_width: width / heads,
            causal: false,
            batch_first: false,
            rotary: None,
        };
        let (in_proj_weight, in_proj_bias) = settings.input_parameters(device);
        let out_weight = Param::new([width, width], Init::layer_default(width), device);
        let out_proj = Linear::from_parameters(out_weight, Some(Param::new(width, Init::zeros(), device)));
        Self { in_proj_weight, in_proj_bias, out_proj, dropout: Dropout::new(0.0), settings }
    }

    /// Gives keys and values fewer heads, each shared by a group of the queries'. That shortens `in_proj_weight` and
    /// `in_proj_bias`, so those are new.
    #[track_caller]
    #[must_use]
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        let heads = self.settings.heads;
        assert!(
            heads.is_multiple_of(kv_heads),
            "kv_heads: {kv_heads} does not divide the {heads} heads of the queries"
        );
        let settings = AttentionConfig { kv_heads, ..self.settings };
        let (in_proj_weight, bias) = settings.input_parameters(&self.in_proj_weight.device());
        Self { in_proj_weight, in_proj_bias: self.in_proj_bias.and(bias), settings, ..self }
    }

    /// Without the biases of its projections.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { in_proj_bias: None, out_proj: self.out_proj.without_bias(), ..self }
    }

    /// Sets the probability of dropping each attention weight in training: 0 by default.
    #[track_caller]
    #[must_use]
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: self.dropout.with_probability(probability), ..self }
    }

    /// Lets no position see a later one.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { settings: AttentionConfig { causal: true, ..self.settings }, ..self }
    }

    /// Takes and gives `[batch, time, width]`.
    #[must_use]
    pub fn batch_first(self) -> Self {
        Self { settings: AttentionConfig { batch_first: true, ..self.settings }, ..self }
    }

    /// Rotates each head's queries and keys by their positions.
    #[must_use]
    pub fn rotary(self, rotary: Rotary) -> Self {
        Self { settings: AttentionConfig { rotary: Some(rotary), ..self.settings }, ..self }
    }

    /// Attention with masks, a cache, or keys and values of their own.
    #[track_caller]
    pub fn forward_with(&self, query: &Tensor, inputs: Attend<'_>) -> Tensor {
        let _scope = self.in_proj_weight.enter_owner("MultiheadAttention");
        let AttentionConfig { heads, kv_heads, causal, batch_first, rotary, .. } = self.settings;
        let [mut queries, mut keys, mut values] = self.project(query, inputs.sources);
        let start = inputs.cache.as_ref().map_or(0, |cache| cache.len());
        if let Some(rotary) = rotary {
            (queries, keys) = (rotary.apply(&queries, start), rotary.apply(&keys, start));
        }

        let [batch, _, time, _] = queries.dims();
        let mut mask = inputs.additive_mask([batch, heads, time, start + keys.size(2)], queries.dtype());
        let mut options = Attention::new()
            .is_causal(causal)
            .dropout_p(self.dropout.active_probability())
            .enable_gqa(kv_heads != heads);
        if let Some(cache) = inputs.cache {
            assert!(inputs.sources.is_none(), "MultiheadAttention: a cache serves self-attention, not key_value");
            (keys, values) = cache.append(&keys, &values);
            mask = mask.map(|additive_mask| additive_mask.pad([0, keys.size(2) - cache.len()]));
            options = options.valid_keys(cache.len());
        }
        if let Some(mask) = &mask {
            options = options.attn_mask(mask);
        }
        let mixed = queries.scaled_dot_product_attention_with(&keys, &values, options);
        self.out_proj.forward(&mixed.permute(if batch_first { [0, 2, 1, 3] } else { [2, 0, 1, 3] }).flatten(2, 3))
    }

    /// Queries, keys and values, each `[batch, heads, time, head width]`.
    #[track_caller]
    fn project(&self, query: &Tensor, sources: Option<(&Tensor, &Tensor)>) -> [Tensor; 3] {
        let (weight, bias, widths) =
            (self.in_proj_weight.value(), value_of(&self.in_proj_bias), self.settings.widths());
        self.check(query, query);
        let parts = match sources {
            // The gradients of equal parts join in one kernel.
            None if widths[0] == widths[1] => query.linear(&weight, bias.as_ref()).chunk(3, -1),
            None => query.linear(&weight, bias.as_ref()).split_with_sizes(widths, -1),
            Some((key, value)) => {
                self.check(query, key);
                assert!(
                    key.shape() == value.shape(),
                    "MultiheadAttention: the key is {key:?}, but the value {value:?}"
                );
                let biases = if let Some(bias) = bias { bias.split_with_sizes(widths, 0) } else { Vec::new() };
                let mut parts = weight.split_with_sizes(widths, 0);
                for (number, source) in [query, key, value].into_iter().enumerate() {
                    parts[number] = source.linear(&parts[number], biases.get(number));
                }
                parts
            }
        };
        [self.by_head(&parts[0]), self.by_head(&parts[1]), self.by_head(&parts[2])]
    }

    #[track_caller]
    fn by_head(&self, projected: &Tensor) -> Tensor {
        let AttentionConfig { head_width, batch_first, .. } = self.settings;
        let heads = projected.unflatten(2, [projected.size(2) / head_width, head_width]);
        heads.permute(if batch_first { [0, 2, 1, 3] } else { [1, 2, 0, 3] })
    }

    #[track_caller]
    fn check(&self, query: &Tensor, input: &Tensor) {
        let width = self.settings.widths()[0];
        let (axes, batch) = if self.settings.batch_first { ("batch, time", 0) } else { ("time, batch", 1) };
        let fits = input.rank() == 3 && input.size(2) == width;
        assert!(fits, "MultiheadAttention: expected [{axes}, {width}], but got {input:?}");
        assert!(
            input.size(batch) == query.size(batch),
            "MultiheadAttention: the query {query:?} and the key {input:?}, both [{axes}, {width}], differ in batch"
        );
    }
}

impl Forward for MultiheadAttention {
    /// Self-attention.
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        self.forward_with(input, Attend::new())
    }
}
