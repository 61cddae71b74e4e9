//! The layers of Llama and its descendants, with the parameter names of `transformers`.

use serde_json::Value;
use tefra::Result;
use tefra::nn::Rotation;
use tefra::prelude::*;

use super::{Architecture, DecoderConfig, INIT_STD, Rope, Sequence, Sizes, Variant};
use super::{embedding, linear, lm_head, split_heads};
use crate::checkpoint::{Checkpoint, Config, WeightLayout};
use crate::families::{Family, Inputs, Model};

/// A language model of pre-norm blocks with RMS norms, rotary positions, grouped attention and gated MLPs. Each family has
/// its name for it, such as [`Llama`](crate::Llama).
#[derive(Debug, Module)]
pub struct Decoder<V: Variant> {
    embed_tokens: nn::Embedding,
    layers: Vec<Block>,
    norm: nn::RmsNorm,
    lm_head: nn::Linear,
    #[module(skip)]
    config: DecoderConfig<V>,
    #[module(skip)]
    architecture: Architecture,
}

impl<V: Variant> Decoder<V> {
    /// A model with random weights.
    pub fn new(config: &DecoderConfig<V>, device: &Device) -> Self {
        let (sizes, architecture) = (&config.sizes, config.variant.architecture(&config.sizes));
        let embed_tokens = embedding(sizes.vocab_size, sizes.hidden_size, device);
        let embed_tokens = config.padding_token.into_iter().fold(embed_tokens, nn::Embedding::padding_idx);
        Self {
            layers: (0..sizes.num_hidden_layers).map(|layer| Block::new(sizes, &architecture, layer, device)).collect(),
            norm: norm(sizes.hidden_size, sizes, &architecture, device),
            lm_head: lm_head(&embed_tokens, sizes.tie_word_embeddings),
            embed_tokens,
            config: config.clone(),
            architecture,
        }
    }
}

impl<V: Variant> Forward for Decoder<V> {
    /// Maps ids `[batch, time]` to the logits of each next token, `[batch, time, vocabulary]`.
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.forward_with(Inputs::new(ids))
    }
}

impl<V: Variant> Model for Decoder<V> {
    fn backbone(&self, inputs: &mut Inputs<'_>) -> Tensor {
        let DecoderConfig { sizes, rope, .. } = &self.config;
        let mut sequence = Sequence::take(inputs, self.layers.len(), sizes.max_position_embeddings);
        let tokens = self.embed_tokens.forward(sequence.ids);
        let mut x = self.architecture.embedding_scale.into_iter().fold(tokens, |tokens, scale| tokens * scale);
        let counted = || Tensor::arange(sequence.ids.size(1), &x.device()) + sequence.start;
        let positions = sequence.positions.map_or_else(counted, |positions| positions.unsqueeze(1));
        let rotation = |rope: Rope| rope.rotary().at(&positions, sizes.head_dim);
        let (global, local) = (rotation(*rope), self.architecture.local_rope.map(rotation));
        for block in &self.layers {
            let rotation = local.as_ref().filter(|_| block.self_attn.window.is_some()).unwrap_or(&global);
            x = block.forward(&x, rotation, &mut sequence);
        }
        self.norm.forward(&x)
    }

    fn logits(&self, hidden_states: &Tensor) -> Tensor {
        let logits = self.lm_head.forward(hidden_states);
        self.architecture.logit_cap.into_iter().fold(logits, |logits, cap| (logits / cap).tanh() * cap)
    }

    fn head(&self) -> Option<&nn::Linear> {
        Some(&self.lm_head)
    }

    fn token_embedding(&self) -> Option<&nn::Embedding> {
        Some(&self.embed_tokens)
    }

    fn context(&self) -> Option<usize> {
        Some(self.config.sizes.max_position_embeddings)
    }

    fn is_causal(&self) -> bool {
        true
    }

    fn layout(&self) -> WeightLayout {
        WeightLayout::transformers("model.")
    }

    fn config(&self) -> Value {
        self.config.to_json()
    }
}

impl<V: Variant> Family for Decoder<V> {
    const MODEL_TYPES: &[&str] = V::MODEL_TYPES;
    const TOKENIZER_CLASS: &str = V::TOKENIZER_CLASS;

    fn default_task(_: &Config) -> &'static str {
        "causal-lm"
    }

    fn open(checkpoint: &mut Checkpoint<'_>) -> Result<Self> {
        let mut config = DecoderConfig::read(checkpoint.config)?;
        let is_tied = &mut config.sizes.tie_word_embeddings;
        *is_tied = *is_tied && !checkpoint.has_untied_head("lm_head.weight", "embed_tokens.weight")?;
        Ok(Self::new(&config, &checkpoint.device))
    }
}

fn norm(width: usize, sizes: &Sizes, architecture: &Architecture, device: &Device) -> nn::RmsNorm {
    let norm = nn::RmsNorm::new(width, device).eps(sizes.rms_norm_eps);
    if architecture.zero_centered_norms { norm.zero_centered() } else { norm }
}

#[derive(Debug, Module)]
struct Block {
    input_layernorm: nn::RmsNorm,
    self_attn: SelfAttention,
    /// Before the MLP; or among sandwich norms, on the attention's output.
    post_attention_layernorm: nn::RmsNorm,
    mlp: GatedMlp,
    #[module(flatten)]
    sandwich: Option<SandwichNorms>,
}

#[derive(Debug, Module)]
struct SandwichNorms {
    pre_feedforward_layernorm: nn::RmsNorm,
    post_feedforward_layernorm: nn::RmsNorm,
}

impl Block {
    fn new(sizes: &Sizes, architecture: &Architecture, layer: usize, device: &Device) -> Self {
        let (width, hidden) = (sizes.hidden_size, sizes.intermediate_size);
        let (heads, kv_heads, head_dim) = (sizes.num_attention_heads, sizes.num_key_value_heads, sizes.head_dim);
        let linear = |inputs, outputs, has_bias| linear(inputs, outputs, INIT_STD, has_bias, device);
        let norm = |width| norm(width, sizes, architecture, device);
        Self {
            input_layernorm: norm(width),
            self_attn: SelfAttention {
                q_proj: linear(width, heads * head_dim, architecture.qkv_bias),
                k_proj: linear(width, kv_heads * head_dim, architecture.qkv_bias),
                v_proj: linear(width, kv_heads * head_dim, architecture.qkv_bias),
                o_proj: linear(heads * head_dim, width, architecture.output_bias),
                q_norm: architecture.qk_norm.then(|| norm(head_dim)),
                k_norm: architecture.qk_norm.then(|| norm(head_dim)),
                dropout: nn::Dropout::new(sizes.attention_dropout),
                heads: [heads, kv_heads],
                layer,
                window: architecture.windows.get(layer).copied().flatten(),
                scale: architecture.score_scale,
            },
            post_attention_layernorm: norm(width),
            mlp: GatedMlp {
                gate_proj: linear(width, hidden, architecture.mlp_bias),
                up_proj: linear(width, hidden, architecture.mlp_bias),
                down_proj: linear(hidden, width, architecture.mlp_bias),
                activation: architecture.activation,
            },
            sandwich: architecture.sandwich_norms.then(|| SandwichNorms {
                pre_feedforward_layernorm: norm(width),
                post_feedforward_layernorm: norm(width),
            }),
        }
    }

    #[tefra::scoped]
    fn forward(&self, x: &Tensor, rotation: &Rotation, sequence: &mut Sequence<'_>) -> Tensor {
        let attended = self.self_attn.forward(&self.input_layernorm.forward(x), rotation, sequence);
        let Some(norms) = &self.sandwich else {
            let x = x + attended;
            return &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x));
        };
        let x = x + self.post_attention_layernorm.forward(&attended);
        &x + norms.post_feedforward_layernorm.forward(&self.mlp.forward(&norms.pre_feedforward_layernorm.forward(&x)))
    }
}

#[derive(Debug, Module)]
struct SelfAttention {
    q_proj: nn::Linear,
    k_proj: nn::Linear,
    v_proj: nn::Linear,
    o_proj: nn::Linear,
    q_norm: Option<nn::RmsNorm>,
    k_norm: Option<nn::RmsNorm>,
    dropout: nn::Dropout,
    /// Of the queries, and of the keys and values.
    #[module(skip)]
    heads: [usize; 2],
    #[module(skip)]
    layer: usize,
    #[module(skip)]
    window: Option<usize>,
    #[module(skip)]
    scale: Option<f64>,
}

impl SelfAttention {
    #[tefra::scoped]
    fn forward(&self, x: &Tensor, rotation: &Rotation, sequence: &mut Sequence<'_>) -> Tensor {
        let [heads, kv_heads] = self.heads;
        let normalized = |x: Tensor, norm: &Option<nn::RmsNorm>| norm.iter().fold(x, |x, norm| norm.forward(&x));
        let q = rotation.apply(&normalized(split_heads(&self.q_proj.forward(x), heads), &self.q_norm));
        let k = rotation.apply(&normalized(split_heads(&self.k_proj.forward(x), kv_heads), &self.k_norm));
        let v = split_heads(&self.v_proj.forward(x), kv_heads);
        let options = Attention::new().dropout_p(self.dropout.active_probability());
        let options = self.window.into_iter().fold(options, Attention::sliding_window);
        let options = self.scale.into_iter().fold(options, Attention::scale);
        self.o_proj.forward(&sequence.attend(self.layer, [q, k, v], options))
    }
}

#[derive(Debug, Module)]
struct GatedMlp {
    gate_proj: nn::Linear,
    up_proj: nn::Linear,
    down_proj: nn::Linear,
    #[module(skip)]
    activation: Option<fn(&Tensor) -> Tensor>,
}

impl GatedMlp {
    #[tefra::scoped]
    fn forward(&self, x: &Tensor) -> Tensor {
        let gate = self.gate_proj.forward(x);
        let gate = self.activation.map_or_else(|| gate.silu(), |activation| activation(&gate));
        self.down_proj.forward(&(gate * self.up_proj.forward(x)))
    }
}
