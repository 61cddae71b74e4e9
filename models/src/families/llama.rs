//! Llama (Touvron et al., 2023), the architecture of SmolLM2, with the parameter names of `transformers`.

use serde::Serialize;
use serde_json::{Value, json};
use tefra::Result;
use tefra::nn::{Rotary, Rotation};
use tefra::prelude::*;

use super::decoder::{INIT_STD, Sequence, embedding, linear, lm_head, split_heads};
use super::{Family, Inputs, Model};
use crate::checkpoint::{Checkpoint, Config, MAX_LAYERS, WeightLayout};

/// The sizes of a [`Llama`]. Its fields are the keys of `config.json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "model_type", rename = "llama")]
#[must_use]
pub struct LlamaConfig {
    vocab_size: usize,
    max_position_embeddings: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    hidden_size: usize,
    intermediate_size: usize,
    rope_theta: f64,
    rms_norm_eps: f64,
    attention_dropout: f64,
    attention_bias: bool,
    mlp_bias: bool,
    tie_word_embeddings: bool,
}

impl LlamaConfig {
    /// A model of these sizes, with a key head for each query head, MLPs of 8/3 the width, and a tied head.
    ///
    /// # Panics
    /// If the heads do not divide the width into even parts.
    #[track_caller]
    pub fn new(vocabulary: usize, context: usize, layers: usize, heads: usize, width: usize) -> Self {
        let divides = heads > 0 && width.is_multiple_of(2 * heads);
        assert!(divides, "LlamaConfig: {heads} heads do not divide a width of {width} into even parts");
        Self {
            vocab_size: vocabulary,
            max_position_embeddings: context,
            num_hidden_layers: layers,
            num_attention_heads: heads,
            num_key_value_heads: heads,
            head_dim: width / heads,
            hidden_size: width,
            intermediate_size: 8 * width / 3,
            rope_theta: 10_000.0,
            rms_norm_eps: 1e-5,
            attention_dropout: 0.0,
            attention_bias: false,
            mlp_bias: false,
            tie_word_embeddings: true,
        }
    }

    /// SmolLM2-135M: 49,152 tokens, 30 layers, 9 heads in 3 groups, a width of 576 and a context of 8,192.
    pub fn smollm2_135m() -> Self {
        Self { rope_theta: 100_000.0, ..Self::new(49_152, 8192, 30, 9, 576).kv_heads(3) }
    }

    /// The number of distinct tokens.
    pub fn vocabulary(self, vocabulary: usize) -> Self {
        Self { vocab_size: vocabulary, ..self }
    }

    /// The most tokens that the model sees at once.
    pub fn context(self, context: usize) -> Self {
        Self { max_position_embeddings: context, ..self }
    }

    /// The heads of keys and values, each of which serves a group of query heads.
    ///
    /// # Panics
    /// If they do not divide the query heads.
    #[track_caller]
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        let heads = self.num_attention_heads;
        assert!(heads.is_multiple_of(kv_heads), "kv_heads: {kv_heads} does not divide the {heads} query heads");
        Self { num_key_value_heads: kv_heads, ..self }
    }

    fn norm(&self, device: &Device) -> nn::RmsNorm {
        nn::RmsNorm::new(self.hidden_size, device).eps(self.rms_norm_eps)
    }
}

/// A language model: pre-norm blocks with RMS norms, rotary positions, grouped attention and gated MLPs.
#[derive(Debug, Module)]
pub struct Llama {
    embed_tokens: nn::Embedding,
    layers: Vec<Block>,
    norm: nn::RmsNorm,
    lm_head: nn::Linear,
    #[module(skip)]
    config: LlamaConfig,
}

impl Llama {
    /// A model with random weights.
    pub fn new(config: &LlamaConfig, device: &Device) -> Self {
        let embed_tokens = embedding(config.vocab_size, config.hidden_size, device);
        Self {
            layers: (0..config.num_hidden_layers).map(|_| Block::new(config, device)).collect(),
            norm: config.norm(device),
            lm_head: lm_head(&embed_tokens, config.tie_word_embeddings),
            embed_tokens,
            config: config.clone(),
        }
    }
}

impl Forward for Llama {
    /// Maps ids `[batch, time]` to the logits of each next token, `[batch, time, vocabulary]`.
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.forward_with(Inputs::new(ids))
    }
}

impl Model for Llama {
    fn backbone(&self, inputs: &mut Inputs<'_>) -> Tensor {
        let mut sequence = Sequence::take(inputs, self.layers.len(), self.config.max_position_embeddings);
        let mut x = self.embed_tokens.forward(sequence.ids);
        let counted = || Tensor::arange(sequence.ids.size(1), &x.device()) + sequence.start;
        let positions = sequence.positions.map_or_else(counted, |positions| positions.unsqueeze(1));
        let rotation = Rotary::new(self.config.rope_theta).at(&positions, self.config.head_dim);
        for (layer, block) in self.layers.iter().enumerate() {
            x = block.forward(&x, &rotation, &mut sequence, layer);
        }
        self.norm.forward(&x)
    }

    fn logits(&self, hidden_states: &Tensor) -> Tensor {
        self.lm_head.forward(hidden_states)
    }

    fn head(&self) -> Option<&nn::Linear> {
        Some(&self.lm_head)
    }

    fn token_embedding(&self) -> Option<&nn::Embedding> {
        Some(&self.embed_tokens)
    }

    fn context(&self) -> Option<usize> {
        Some(self.config.max_position_embeddings)
    }

    fn is_causal(&self) -> bool {
        true
    }

    fn layout(&self) -> WeightLayout {
        WeightLayout::transformers("model.")
    }

    fn config(&self) -> Value {
        let mut config = json!(self.config);
        (config["architectures"], config["hidden_act"]) = (json!(["LlamaForCausalLM"]), json!("silu"));
        config
    }
}

impl Family for Llama {
    const MODEL_TYPES: &[&str] = &["llama"];
    const TOKENIZER_CLASS: &str = "LlamaTokenizer";

    fn default_task(_: &Config) -> &'static str {
        "causal-lm"
    }

    fn open(checkpoint: &mut Checkpoint<'_>) -> Result<Self> {
        let mut config = read_config(checkpoint.config)?;
        config.tie_word_embeddings =
            config.tie_word_embeddings && !checkpoint.has_untied_head("embed_tokens.weight")?;
        Ok(Self::new(&config, &checkpoint.device))
    }
}

fn read_config(config: &Config) -> Result<LlamaConfig> {
    config.only("architectures", ["LlamaForCausalLM"])?;
    config.only("hidden_act", "silu")?;
    config.only("is_causal", true)?;
    config.only("rope_interleaved", false)?;
    config.only("partial_rotary_factor", 1)?;
    config.only("sliding_window", Value::Null)?;
    // The older key replaces the newer whole.
    let key = if config.section("rope_scaling")?.values.is_empty() { "rope_parameters" } else { "rope_scaling" };
    let rotary = config.section(key)?;
    let is_plain = |(name, value): (&String, &Value)| match &name[..] {
        "rope_type" | "type" => value == "default",
        "partial_rotary_factor" => value.as_f64() == Some(1.0),
        _ => name == "rope_theta",
    };
    if !rotary.values.iter().all(is_plain) {
        return Err(config.unsupported(key, "it has only rotary positions that are not scaled"));
    }
    let rope_theta = rotary.within("rope_theta", config.within("rope_theta", 10_000.0, 1.0..=1e30)?, 1.0..=1e30)?;

    let (width, heads) = (config.size("hidden_size", 4096)?, config.size("num_attention_heads", 32)?);
    let (kv_heads, head_dim) = (config.size("num_key_value_heads", heads)?, config.size("head_dim", width / heads)?);
    config.check_size("head_dim", heads * head_dim)?;
    if !heads.is_multiple_of(kv_heads) {
        return Err(
            config.wrong("num_key_value_heads", format_args!("is {kv_heads}, which does not divide the {heads} heads"))
        );
    }
    if !head_dim.is_multiple_of(2) {
        return Err(config.wrong("head_dim", format_args!("is {head_dim}; rotary positions need an even width")));
    }
    Ok(LlamaConfig {
        vocab_size: config.size("vocab_size", 32_000)?,
        max_position_embeddings: config.size("max_position_embeddings", 2048)?,
        num_hidden_layers: config.within("num_hidden_layers", 32, 1..=MAX_LAYERS)?,
        num_attention_heads: heads,
        num_key_value_heads: kv_heads,
        head_dim,
        hidden_size: width,
        intermediate_size: config.size("intermediate_size", 11_008)?,
        rope_theta,
        rms_norm_eps: config.within("rms_norm_eps", 1e-6, 0.0..=1.0)?,
        attention_dropout: config.within("attention_dropout", 0.0, 0.0..=1.0)?,
        attention_bias: config.or("attention_bias", false)?,
        mlp_bias: config.or("mlp_bias", false)?,
        tie_word_embeddings: config.or("tie_word_embeddings", false)?,
    })
}

#[derive(Debug, Module)]
struct Block {
    input_layernorm: nn::RmsNorm,
    self_attn: SelfAttention,
    post_attention_layernorm: nn::RmsNorm,
    mlp: GatedMlp,
}

impl Block {
    fn new(config: &LlamaConfig, device: &Device) -> Self {
        let (width, hidden) = (config.hidden_size, config.intermediate_size);
        let (heads, kv_heads, head_dim) = (config.num_attention_heads, config.num_key_value_heads, config.head_dim);
        let attention_linear = |inputs, outputs| linear(inputs, outputs, INIT_STD, config.attention_bias, device);
        let mlp_linear = |inputs, outputs| linear(inputs, outputs, INIT_STD, config.mlp_bias, device);
        Self {
            input_layernorm: config.norm(device),
            self_attn: SelfAttention {
                q_proj: attention_linear(width, heads * head_dim),
                k_proj: attention_linear(width, kv_heads * head_dim),
                v_proj: attention_linear(width, kv_heads * head_dim),
                o_proj: attention_linear(heads * head_dim, width),
                dropout: nn::Dropout::new(config.attention_dropout),
                heads,
                kv_heads,
            },
            post_attention_layernorm: config.norm(device),
            mlp: GatedMlp {
                gate_proj: mlp_linear(width, hidden),
                up_proj: mlp_linear(width, hidden),
                down_proj: mlp_linear(hidden, width),
            },
        }
    }

    #[tefra::scoped]
    fn forward(&self, x: &Tensor, rotation: &Rotation, sequence: &mut Sequence<'_>, layer: usize) -> Tensor {
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x), rotation, sequence, layer);
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x))
    }
}

#[derive(Debug, Module)]
struct SelfAttention {
    q_proj: nn::Linear,
    k_proj: nn::Linear,
    v_proj: nn::Linear,
    o_proj: nn::Linear,
    dropout: nn::Dropout,
    #[module(skip)]
    heads: usize,
    #[module(skip)]
    kv_heads: usize,
}

impl SelfAttention {
    #[tefra::scoped]
    fn forward(&self, x: &Tensor, rotation: &Rotation, sequence: &mut Sequence<'_>, layer: usize) -> Tensor {
        let q = rotation.apply(&split_heads(&self.q_proj.forward(x), self.heads));
        let k = rotation.apply(&split_heads(&self.k_proj.forward(x), self.kv_heads));
        let v = split_heads(&self.v_proj.forward(x), self.kv_heads);
        self.o_proj.forward(&sequence.attend(layer, [q, k, v], &self.dropout))
    }
}

#[derive(Debug, Module)]
struct GatedMlp {
    gate_proj: nn::Linear,
    up_proj: nn::Linear,
    down_proj: nn::Linear,
}

impl GatedMlp {
    #[tefra::scoped]
    fn forward(&self, x: &Tensor) -> Tensor {
        self.down_proj.forward(&(self.gate_proj.forward(x).silu() * self.up_proj.forward(x)))
    }
}
