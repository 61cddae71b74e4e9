//! The text model of Gemma 3 (Gemma Team, 2025).

use serde_json::Value;
use tefra::Result;
use tefra::options::Approximate;

use super::decoder::{Architecture, Decoder, DecoderConfig, Rope, Sizes, Variant};
use super::decoder::{read_layer_types, write_layer_types};
use crate::checkpoint::Config;

/// Every so many layers, one sees the whole context.
const GLOBAL_EVERY: usize = 6;
const LOCAL_THETA: f64 = 10_000.0;

/// A [`Decoder`] with norms on both sides of each attention and MLP, and a sliding window in five layers of six.
pub type Gemma3 = Decoder<Gemma3Variant>;
/// The sizes of a [`Gemma3`].
pub type Gemma3Config = DecoderConfig<Gemma3Variant>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gemma3Variant {
    windows: Vec<Option<usize>>,
    local_theta: Option<f64>,
    attention_bias: bool,
    /// Scores are divided by its root. Without it, by that of a head's width.
    query_pre_attn_scalar: Option<usize>,
    logit_cap: Option<f64>,
}

impl Gemma3Config {
    /// Gemma 3 1B: 26 layers, 4 heads of 256 in one group, a width of 1,152, and a window of 512.
    pub fn gemma3_1b() -> Self {
        let config = Self::new(262_144, 32_768, 26, 4, 1152).kv_heads(1).head_dim(256).mlp_width(6912);
        config.rope_theta(1e6).norm_eps(1e-6).sliding_window(512)
    }

    /// In five layers of six, lets a token see only so many, itself among them.
    pub fn sliding_window(mut self, tokens: usize) -> Self {
        let window = |layer: usize| (!(layer + 1).is_multiple_of(GLOBAL_EVERY)).then_some(tokens);
        self.variant.windows = (0..self.sizes.num_hidden_layers).map(window).collect();
        self
    }
}

impl Variant for Gemma3Variant {
    const MODEL_TYPES: &[&str] = &["gemma3_text"];
    const CLASS: &str = "Gemma3ForCausalLM";
    const TOKENIZER_CLASS: &str = "GemmaTokenizer";
    const ACTIVATION: (&str, &str) = ("hidden_activation", "gelu_pytorch_tanh");
    const DEFAULTS: Sizes = Sizes {
        vocab_size: 262_208,
        max_position_embeddings: 131_072,
        num_hidden_layers: 26,
        num_attention_heads: 8,
        num_key_value_heads: 4,
        head_dim: 256,
        hidden_size: 2304,
        intermediate_size: 9216,
        rms_norm_eps: 1e-6,
        attention_dropout: 0.0,
        tie_word_embeddings: true,
    };

    fn read(config: &Config, sizes: &Sizes) -> Result<Self> {
        config.only("attn_logit_softcapping", Value::Null)?;
        config.only("use_bidirectional_attention", false)?;
        let (window, pattern) =
            (config.size_or_null("sliding_window", 4096)?, config.size("sliding_window_pattern", GLOBAL_EVERY)?);
        let section = config.section("rope_parameters")?.section("sliding_attention")?;
        let theta = config.or("rope_local_base_freq", LOCAL_THETA)?;
        let local = Rope::from_section(config, "rope_parameters", &section, theta, sizes.max_position_embeddings)?;
        if local.scaling.is_some() {
            return Err(config.unsupported("rope_parameters", "it scales only the positions of full attention"));
        }
        let cap = "final_logit_softcapping";
        Ok(Self {
            windows: read_layer_types(config, sizes, window, |layer| !(layer + 1).is_multiple_of(pattern))?,
            local_theta: Some(local.theta),
            attention_bias: config.or("attention_bias", false)?,
            query_pre_attn_scalar: Some(config.size("query_pre_attn_scalar", 256)?),
            logit_cap: config.get(cap).map(|_| config.within(cap, 0.0, 1e-6..=1e9)).transpose()?,
        })
    }

    /// Here the older key adds to the newer.
    fn read_rope(config: &Config, sizes: &Sizes) -> Result<Rope> {
        let (mut section, older) =
            (config.section("rope_parameters")?.section("full_attention")?, config.section("rope_scaling")?);
        let key = if older.values.is_empty() { "rope_parameters" } else { "rope_scaling" };
        section.values.extend(older.values);
        Rope::from_section(config, key, &section, config.or("rope_theta", 1e6)?, sizes.max_position_embeddings)
    }

    fn write(&self, sizes: &Sizes, config: &mut Value) {
        write_layer_types(&self.windows, sizes, config);
        config["rope_local_base_freq"] = self.local_theta.unwrap_or(LOCAL_THETA).into();
        config["attention_bias"] = self.attention_bias.into();
        config["query_pre_attn_scalar"] = self.query_pre_attn_scalar.unwrap_or(sizes.head_dim).into();
        config["final_logit_softcapping"] = self.logit_cap.into();
    }

    fn architecture(&self, sizes: &Sizes) -> Architecture {
        Architecture {
            qkv_bias: self.attention_bias,
            output_bias: self.attention_bias,
            mlp_bias: false,
            qk_norm: true,
            sandwich_norms: true,
            zero_centered_norms: true,
            activation: Some(|x| x.gelu_with(Approximate::Tanh)),
            windows: self.windows.clone(),
            local_rope: Some(Rope::new(self.local_theta.unwrap_or(LOCAL_THETA))),
            embedding_scale: Some((sizes.hidden_size as f64).sqrt()),
            score_scale: self.query_pre_attn_scalar.map(|scalar| (scalar as f64).sqrt().recip()),
            logit_cap: self.logit_cap,
        }
    }
}
