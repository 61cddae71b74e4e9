//! The dense models of Qwen3 (Yang et al., 2025).

use serde_json::Value;
use tefra::Result;

use super::decoder::{Architecture, Decoder, DecoderConfig, Sizes, Variant};
use super::qwen2::Qwen2Variant;
use crate::checkpoint::Config;

/// A [`Decoder`] that normalizes its queries and keys.
pub type Qwen3 = Decoder<Qwen3Variant>;
/// The sizes of a [`Qwen3`].
pub type Qwen3Config = DecoderConfig<Qwen3Variant>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Qwen3Variant {
    qwen2: Qwen2Variant,
    attention_bias: bool,
}

impl Qwen3Config {
    /// Qwen3-0.6B: 28 layers, 16 heads of 128 in 8 groups, and a width of 1,024.
    pub fn qwen3_600m() -> Self {
        let config = Self::new(151_936, 40_960, 28, 16, 1024).kv_heads(8).head_dim(128);
        config.mlp_width(3072).rope_theta(1e6).norm_eps(1e-6)
    }
}

impl Variant for Qwen3Variant {
    const MODEL_TYPES: &[&str] = &["qwen3"];
    const CLASS: &str = "Qwen3ForCausalLM";
    const TOKENIZER_CLASS: &str = Qwen2Variant::TOKENIZER_CLASS;
    const DEFAULTS: Sizes = Sizes { head_dim: 128, ..Qwen2Variant::DEFAULTS };

    fn read(config: &Config, sizes: &Sizes) -> Result<Self> {
        Ok(Self { qwen2: Qwen2Variant::read(config, sizes)?, attention_bias: config.or("attention_bias", false)? })
    }

    fn write(&self, sizes: &Sizes, config: &mut Value) {
        self.qwen2.write(sizes, config);
        config["attention_bias"] = self.attention_bias.into();
    }

    fn architecture(&self, sizes: &Sizes) -> Architecture {
        let has_bias = self.attention_bias;
        Architecture { qkv_bias: has_bias, output_bias: has_bias, qk_norm: true, ..self.qwen2.architecture(sizes) }
    }
}
