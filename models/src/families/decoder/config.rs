//! The settings that Llama and its descendants share, and the ways in which they may differ.

use std::fmt::Debug;

use serde::Serialize;
use serde_json::{Value, json};
use tefra::nn::RotaryScaling;
use tefra::{Result, Tensor};

use super::Rope;
use crate::checkpoint::{Config, MAX_LAYERS};

const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];

/// What sets one family of [`Decoder`](super::Decoder) apart. A value holds the family's own settings.
pub trait Variant: Clone + Debug + Default + PartialEq + Send + Sync + 'static {
    /// As [`Family::MODEL_TYPES`](crate::Family::MODEL_TYPES). The first is written.
    const MODEL_TYPES: &[&str];
    /// Its class in `transformers`.
    const CLASS: &str;
    /// As [`Family::TOKENIZER_CLASS`](crate::Family::TOKENIZER_CLASS).
    const TOKENIZER_CLASS: &str;
    /// The key that names the MLP's activation, and its one value.
    const ACTIVATION: (&str, &str) = ("hidden_act", "silu");
    /// What `transformers` assumes for a key that is absent. A `head_dim` or `num_key_value_heads` of 0 follows from the rest.
    const DEFAULTS: Sizes;

    /// Reads its own keys.
    fn read(config: &Config, sizes: &Sizes) -> Result<Self>;

    /// Reads the rotary positions of the layers that see the whole context.
    fn read_rope(config: &Config, sizes: &Sizes) -> Result<Rope> {
        Rope::read(config, sizes.max_position_embeddings)
    }

    /// Writes its own keys.
    fn write(&self, sizes: &Sizes, config: &mut Value);

    /// How its layers are built.
    fn architecture(&self, sizes: &Sizes) -> Architecture;
}

/// The keys of `config.json` that every variant has.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Sizes {
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub rms_norm_eps: f64,
    pub attention_dropout: f64,
    pub tie_word_embeddings: bool,
}

/// The choices in building a decoder. The default is Llama's.
#[derive(Clone, Debug, Default)]
pub struct Architecture {
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// Whether each head's queries and keys are normalized before they are rotated.
    pub qk_norm: bool,
    /// Whether the outputs of the attention and the MLP are normalized, as well as their inputs.
    pub sandwich_norms: bool,
    pub zero_centered_norms: bool,
    /// In place of SiLU.
    pub activation: Option<fn(&Tensor) -> Tensor>,
    /// For each of the first layers, the keys that a query sees, if not all.
    pub windows: Vec<Option<usize>>,
    /// The rotary positions of the layers with a window, if they have their own.
    pub local_rope: Option<Rope>,
    pub embedding_scale: Option<f64>,
    /// In place of one over the root of a head's width.
    pub score_scale: Option<f64>,
    /// Logits are brought within this bound by a `tanh`.
    pub logit_cap: Option<f64>,
}

/// The sizes of a [`Decoder`](super::Decoder). Each family has its name for it, such as [`LlamaConfig`](crate::LlamaConfig),
/// with published sizes and settings of its own.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct DecoderConfig<V> {
    pub(crate) sizes: Sizes,
    pub(crate) rope: Rope,
    pub(crate) padding_token: Option<usize>,
    pub(crate) variant: V,
}

impl<V: Variant> DecoderConfig<V> {
    /// A model of these sizes, with a key head for each query head, MLPs of 8/3 the width, and a tied head.
    ///
    /// # Panics
    /// If the heads do not divide the width into even parts.
    #[track_caller]
    pub fn new(vocabulary: usize, context: usize, layers: usize, heads: usize, width: usize) -> Self {
        let divides = heads > 0 && width.is_multiple_of(2 * heads);
        assert!(divides, "{}: {heads} heads do not divide a width of {width} into even parts", V::CLASS);
        let sizes = Sizes {
            vocab_size: vocabulary,
            max_position_embeddings: context,
            num_hidden_layers: layers,
            num_attention_heads: heads,
            num_key_value_heads: heads,
            head_dim: width / heads,
            hidden_size: width,
            intermediate_size: 8 * width / 3,
            rms_norm_eps: 1e-5,
            attention_dropout: 0.0,
            tie_word_embeddings: true,
        };
        Self { sizes, rope: Rope::new(10_000.0), padding_token: None, variant: V::default() }
    }

    /// The number of distinct tokens.
    pub fn vocabulary(mut self, vocabulary: usize) -> Self {
        self.sizes.vocab_size = vocabulary;
        self
    }

    /// The most tokens that the model sees at once.
    pub fn context(mut self, context: usize) -> Self {
        self.sizes.max_position_embeddings = context;
        self
    }

    /// The heads of keys and values, each of which serves a group of query heads.
    ///
    /// # Panics
    /// If they do not divide the query heads.
    #[track_caller]
    pub fn kv_heads(mut self, kv_heads: usize) -> Self {
        let heads = self.sizes.num_attention_heads;
        assert!(heads.is_multiple_of(kv_heads), "kv_heads: {kv_heads} does not divide the {heads} query heads");
        self.sizes.num_key_value_heads = kv_heads;
        self
    }

    /// The width of a head, where that is not the model's width over the heads.
    ///
    /// # Panics
    /// If it is odd or 0.
    #[track_caller]
    pub fn head_dim(mut self, width: usize) -> Self {
        assert!(width > 0 && width.is_multiple_of(2), "head_dim: rotary positions need an even width, but got {width}");
        self.sizes.head_dim = width;
        self
    }

    /// The width within an MLP.
    pub fn mlp_width(mut self, width: usize) -> Self {
        self.sizes.intermediate_size = width;
        self
    }

    /// Gives the head a weight of its own, apart from the token embedding's.
    pub fn untied(mut self) -> Self {
        self.sizes.tie_word_embeddings = false;
        self
    }

    /// What the norms add under the square root.
    pub fn norm_eps(mut self, eps: f64) -> Self {
        self.sizes.rms_norm_eps = eps;
        self
    }

    /// The base of the rotary positions.
    pub fn rope_theta(mut self, theta: f64) -> Self {
        self.rope.theta = theta;
        self
    }

    /// Stretches the rotary positions to a longer context.
    pub fn rope_scaling(mut self, scaling: RotaryScaling) -> Self {
        self.rope.scaling = Some(scaling);
        self
    }

    pub(super) fn read(config: &Config) -> Result<Self> {
        config.only("architectures", [V::CLASS])?;
        config.only(V::ACTIVATION.0, V::ACTIVATION.1)?;
        config.only("is_causal", true)?;
        config.only("rope_interleaved", false)?;
        config.only("partial_rotary_factor", 1)?;
        let sizes = Sizes::read(config, &V::DEFAULTS)?;
        let padding_token = config.optional::<i64>("pad_token_id")?.and_then(|id| usize::try_from(id).ok());
        Ok(Self {
            rope: V::read_rope(config, &sizes)?,
            padding_token: padding_token.filter(|&id| id < sizes.vocab_size),
            variant: V::read(config, &sizes)?,
            sizes,
        })
    }

    pub(super) fn to_json(&self) -> Value {
        let mut config = json!(self.sizes);
        (config["model_type"], config["architectures"]) = (json!(V::MODEL_TYPES[0]), json!([V::CLASS]));
        config[V::ACTIVATION.0] = V::ACTIVATION.1.into();
        self.rope.write(&mut config);
        self.variant.write(&self.sizes, &mut config);
        config
    }
}

impl Sizes {
    fn read(config: &Config, defaults: &Self) -> Result<Self> {
        let width = config.size("hidden_size", defaults.hidden_size)?;
        let heads = config.size("num_attention_heads", defaults.num_attention_heads)?;
        let derived = |key, default, implied| {
            config.size_or_null(key, if default == 0 { implied } else { default }).map(|size| size.unwrap_or(implied))
        };
        let kv_heads = derived("num_key_value_heads", defaults.num_key_value_heads, heads)?;
        let head_dim = derived("head_dim", defaults.head_dim, width / heads)?;
        config.check_size("head_dim", heads * head_dim)?;
        if !heads.is_multiple_of(kv_heads) {
            let problem = format_args!("is {kv_heads}, which does not divide the {heads} heads");
            return Err(config.wrong("num_key_value_heads", problem));
        }
        if !head_dim.is_multiple_of(2) {
            return Err(config.wrong("head_dim", format_args!("is {head_dim}; rotary positions need an even width")));
        }
        Ok(Self {
            vocab_size: config.size("vocab_size", defaults.vocab_size)?,
            max_position_embeddings: config.size("max_position_embeddings", defaults.max_position_embeddings)?,
            num_hidden_layers: config.within("num_hidden_layers", defaults.num_hidden_layers, 1..=MAX_LAYERS)?,
            num_attention_heads: heads,
            num_key_value_heads: kv_heads,
            head_dim,
            hidden_size: width,
            intermediate_size: config.size("intermediate_size", defaults.intermediate_size)?,
            rms_norm_eps: config.within("rms_norm_eps", defaults.rms_norm_eps, 0.0..=1.0)?,
            attention_dropout: config.within("attention_dropout", defaults.attention_dropout, 0.0..=1.0)?,
            tie_word_embeddings: config.or("tie_word_embeddings", defaults.tie_word_embeddings)?,
        })
    }
}

/// Each layer's window, by `layer_types`, or without that by a rule that says which layers slide.
pub fn read_layer_types(
    config: &Config,
    sizes: &Sizes,
    window: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>> {
    let layers = sizes.num_hidden_layers;
    let Some(types) = config.optional::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| slides(layer))).collect());
    };
    if types.len() != layers {
        return Err(config.wrong("layer_types", format_args!("has {} entries; expected {layers}", types.len())));
    }
    let window_of = |name: &String| match (LAYER_TYPES.iter().position(|known| known == name), window) {
        (Some(0), _) => Ok(None),
        (Some(_), Some(_)) => Ok(window),
        (Some(_), None) => Err(config.wrong("layer_types", "has sliding attention, but there is no window")),
        (None, _) => Err(config.unsupported("layer_types", format_args!("it has {LAYER_TYPES:?}"))),
    };
    types.iter().map(window_of).collect()
}

/// Writes `layer_types`, and `sliding_window` if any layer has one.
pub fn write_layer_types(windows: &[Option<usize>], sizes: &Sizes, config: &mut Value) {
    let slides = |layer: usize| windows.get(layer).is_some_and(Option::is_some);
    config["layer_types"] = (0..sizes.num_hidden_layers).map(|layer| LAYER_TYPES[usize::from(slides(layer))]).collect();
    windows.iter().flatten().take(1).for_each(|&window| config["sliding_window"] = window.into());
}
