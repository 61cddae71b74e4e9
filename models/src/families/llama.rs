//! Llama 1 to 3 (Touvron et al., 2023; Dubey et al., 2024), which is the architecture of SmolLM2 too.

use serde_json::Value;
use tefra::Result;
use tefra::nn::RotaryScaling;

use super::decoder::{Architecture, Decoder, DecoderConfig, Sizes, Variant};
use crate::checkpoint::Config;

/// The [`Decoder`] that the others descend from.
pub type Llama = Decoder<LlamaVariant>;
/// The sizes of a [`Llama`].
pub type LlamaConfig = DecoderConfig<LlamaVariant>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LlamaVariant {
    attention_bias: bool,
    mlp_bias: bool,
}

impl LlamaConfig {
    /// SmolLM2-135M: 49,152 tokens, 30 layers, 9 heads in 3 groups, a width of 576 and a context of 8,192.
    pub fn smollm2_135m() -> Self {
        Self::new(49_152, 8192, 30, 9, 576).kv_heads(3).rope_theta(1e5)
    }

    /// Llama 3.2 3B: 28 layers, 24 heads in 8 groups, and a width of 3,072.
    pub fn llama3_2_3b() -> Self {
        Self::llama3(28, 24, 3072, 32.0)
    }

    /// Llama 3.1 8B: 32 layers, 32 heads in 8 groups, a width of 4,096, and an untied head.
    pub fn llama3_1_8b() -> Self {
        Self::llama3(32, 32, 4096, 8.0).mlp_width(14_336).untied()
    }

    fn llama3(layers: usize, heads: usize, width: usize, factor: f64) -> Self {
        let scaling = RotaryScaling::Llama3 { factor, original: 8192, low: 1.0, high: 4.0 };
        Self::new(128_256, 131_072, layers, heads, width).kv_heads(8).rope_theta(5e5).rope_scaling(scaling)
    }
}

impl Variant for LlamaVariant {
    const MODEL_TYPES: &[&str] = &["llama"];
    const CLASS: &str = "LlamaForCausalLM";
    const TOKENIZER_CLASS: &str = "LlamaTokenizer";
    const DEFAULTS: Sizes = Sizes {
        vocab_size: 32_000,
        max_position_embeddings: 2048,
        num_hidden_layers: 32,
        num_attention_heads: 32,
        num_key_value_heads: 0,
        head_dim: 0,
        hidden_size: 4096,
        intermediate_size: 11_008,
        rms_norm_eps: 1e-6,
        attention_dropout: 0.0,
        tie_word_embeddings: false,
    };

    fn read(config: &Config, _: &Sizes) -> Result<Self> {
        config.only("sliding_window", Value::Null)?;
        Ok(Self { attention_bias: config.or("attention_bias", false)?, mlp_bias: config.or("mlp_bias", false)? })
    }

    fn write(&self, _: &Sizes, config: &mut Value) {
        (config["attention_bias"], config["mlp_bias"]) = (self.attention_bias.into(), self.mlp_bias.into());
    }

    fn architecture(&self, _: &Sizes) -> Architecture {
        let Self { attention_bias, mlp_bias } = *self;
        Architecture { qkv_bias: attention_bias, output_bias: attention_bias, mlp_bias, ..Architecture::default() }
    }
}
