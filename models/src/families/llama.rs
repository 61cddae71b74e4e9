//! Llama (Touvron et al., 2023), the architecture of SmolLM2, with the parameter names of `transformers`.

use serde_json::{Value, json};
use tefra::Result;
use tefra::nn::Rotary;
use tefra::prelude::*;

use super::decoder::{INIT_STD, Sequence, embedding, linear, lm_head, split_heads};
use super::{Family, Inputs, Model};
use crate::checkpoint::{Checkpoint, Config, MAX_LAYERS, WeightLayout};

/// The sizes of a [`Llama`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct LlamaConfig {
    vocabulary: usize,
    context: usize,
    layers: usize,
    heads: usize,
    kv_heads: usize,
    head_width: usize,
    width: usize,
    hidden: usize,
    rotary_base: f64,
    eps: f64,
    attention_dropout: f64,
    attention_bias: bool,
    mlp_bias: bool,
    tied: bool,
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
            vocabulary,
            context,
            layers,
            heads,
            kv_heads: heads,
            head_width: width / heads,
            width,
            hidden: 8 * width / 3,
            rotary_base: 10_000.0,
            eps: 1e-5,
            attention_dropout: 0.0,
            attention_bias: false,
            mlp_bias: false,
            tied: true,
        }
    }

    /// SmolLM2-135M: 49,152 tokens, 30 layers, 9 heads in 3 groups, a width of 576 and a context of 8,192.
    pub fn smollm2_135m() -> Self {
        Self { rotary_base: 100_000.0, ..Self::new(49_152, 8192, 30, 9, 576).kv_heads(3) }
    }

    /// The number of distinct tokens.
    pub fn vocabulary(self, vocabulary: usize) -> Self {
        Self { vocabulary, ..self }
    }

    /// The most tokens that the model sees at once.
    pub fn context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    /// The heads of keys and values, each of which serves a group of query heads.
    ///
    /// # Panics
    /// If they do not divide the query heads.
    #[track_caller]
    pub fn kv_heads(self, kv_heads: usize) -> Self {
        let heads = self.heads;
        assert!(heads.is_multiple_of(kv_heads), "kv_heads: {kv_heads} does not divide the {heads} query heads");
        Self { kv_heads, ..self }
    }

    fn norm(&self, device: &Device) -> nn::RmsNorm {
        nn::RmsNorm::new(self.width, device).eps(self.eps)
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
        let embed_tokens = embedding(config.vocabulary, config.width, device);
        Self {
            layers: (0..config.layers).map(|_| Block::new(config, device)).collect(),
            norm: config.norm(device),
            lm_head: lm_head(&embed_tokens, config.tied),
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
        let mut sequence = Sequence::take(inputs, self.layers.len(), self.config.context);
        let mut x = self.embed_tokens.forward(sequence.ids);
        for (layer, block) in self.layers.iter().enumerate() {
            x = block.forward(&x, &mut sequence, layer);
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
        Some(self.config.context)
    }

    fn is_causal(&self) -> bool {
        true
    }

    fn layout(&self) -> WeightLayout {
        WeightLayout::transformers("model.")
    }

    fn config(&self) -> Value {
        let sizes = &self.config;
        json!({
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": sizes.vocabulary,
            "max_position_embeddings": sizes.context,
            "num_hidden_layers": sizes.layers,
            "num_attention_heads": sizes.heads,
            "num_key_value_heads": sizes.kv_heads,
            "head_dim": sizes.head_width,
            "hidden_size": sizes.width,
            "intermediate_size": sizes.hidden,
            "hidden_act": "silu",
            "rope_theta": sizes.rotary_base,
            "rms_norm_eps": sizes.eps,
            "attention_dropout": sizes.attention_dropout,
            "attention_bias": sizes.attention_bias,
            "mlp_bias": sizes.mlp_bias,
            "tie_word_embeddings": sizes.tied,
        })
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
        config.tied = config.tied && !checkpoint.has_untied_head("embed_tokens.weight")?;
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
    let rotary_base = rotary.within("rope_theta", config.within("rope_theta", 10_000.0, 1.0..=1e30)?, 1.0..=1e30)?;

    let (width, heads) = (config.size("hidden_size", 4096)?, config.size("num_attention_heads", 32)?);
    let (kv_heads, head_width) = (config.size("num_key_value_heads", heads)?, config.size("head_dim", width / heads)?);
    config.check_size("head_dim", heads * head_width)?;
    if !heads.is_multiple_of(kv_heads) {
        return Err(
            config.wrong("num_key_value_heads", format_args!("is {kv_heads}, which does not divide the {heads} heads"))
        );
    }
    if !head_width.is_multiple_of(2) {
        return Err(config.wrong("head_dim", format_args!("is {head_width}; rotary positions need an even width")));
    }
    Ok(LlamaConfig {
        vocabulary: config.size("vocab_size", 32_000)?,
        context: config.size("max_position_embeddings", 2048)?,
        layers: config.within("num_hidden_layers", 32, 1..=MAX_LAYERS)?,
        heads,
        kv_heads,
        head_width,
        width,
        hidden: config.size("intermediate_size", 11_008)?,
        rotary_base,
        eps: config.within("rms_norm_eps", 1e-6, 0.0..=1.0)?,
        attention_dropout: config.within("attention_dropout", 0.0, 0.0..=1.0)?,
        attention_bias: config.or("attention_bias", false)?,
        mlp_bias: config.or("mlp_bias", false)?,
        tied: config.or("tie_word_embeddings", false)?,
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
        let &LlamaConfig { width, hidden, heads, kv_heads, head_width, .. } = config;
        let attention_linear = |inputs, outputs| linear(inputs, outputs, INIT_STD, config.attention_bias, device);
        let mlp_linear = |inputs, outputs| linear(inputs, outputs, INIT_STD, config.mlp_bias, device);
        Self {
            input_layernorm: config.norm(device),
            self_attn: SelfAttention {
                q_proj: attention_linear(width, heads * head_width),
                k_proj: attention_linear(width, kv_heads * head_width),
                v_proj: attention_linear(width, kv_heads * head_width),
                o_proj: attention_linear(heads * head_width, width),
                dropout: nn::Dropout::new(config.attention_dropout),
                rotary: Rotary::new(config.rotary_base),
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
    fn forward(&self, x: &Tensor, sequence: &mut Sequence<'_>, layer: usize) -> Tensor {
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x), sequence, layer);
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
    rotary: Rotary,
    #[module(skip)]
    heads: usize,
    #[module(skip)]
    kv_heads: usize,
}

impl SelfAttention {
    #[tefra::scoped]
    fn forward(&self, x: &Tensor, sequence: &mut Sequence<'_>, layer: usize) -> Tensor {
        let rotate = |x: Tensor| match sequence.positions {
            Some(positions) => self.rotary.apply_at(&x, &positions.unsqueeze(1)),
            None => self.rotary.apply(&x, sequence.start),
        };
        let q = rotate(split_heads(&self.q_proj.forward(x), self.heads));
        let k = rotate(split_heads(&self.k_proj.forward(x), self.kv_heads));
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
