//! Mistral (Jiang et al., 2023).

use serde_json::Value;
use tefra::Result;

use super::decoder::{Architecture, Decoder, DecoderConfig, Sizes, Variant};
use super::llama::LlamaVariant;
use crate::checkpoint::Config;

/// A [`Decoder`] whose layers may all have a sliding window.
pub type Mistral = Decoder<MistralVariant>;
/// The sizes of a [`Mistral`].
pub type MistralConfig = DecoderConfig<MistralVariant>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MistralVariant {
    window: Option<usize>,
}

impl MistralConfig {
    /// Mistral 7B v0.3: 32 layers, 32 heads in 8 groups, a width of 4,096, and no window.
    pub fn mistral_7b() -> Self {
        Self::new(32_768, 32_768, 32, 32, 4096).kv_heads(8).mlp_width(14_336).rope_theta(1e6).untied()
    }

    /// Lets a token see only so many, itself among them.
    pub fn sliding_window(mut self, tokens: usize) -> Self {
        self.variant.window = Some(tokens);
        self
    }
}

impl Variant for MistralVariant {
    const MODEL_TYPES: &[&str] = &["mistral"];
    const CLASS: &str = "MistralForCausalLM";
    const TOKENIZER_CLASS: &str = "LlamaTokenizer";
    const DEFAULTS: Sizes = Sizes {
        max_position_embeddings: 131_072,
        num_key_value_heads: 8,
        intermediate_size: 14_336,
        ..LlamaVariant::DEFAULTS
    };

    fn read(config: &Config, _: &Sizes) -> Result<Self> {
        // With this key, `transformers` takes the folder for a Ministral.
        config.only("layer_types", Value::Null)?;
        Ok(Self { window: config.size_or_null("sliding_window", 4096)? })
    }

    fn write(&self, _: &Sizes, config: &mut Value) {
        config["sliding_window"] = self.window.into();
    }

    fn architecture(&self, sizes: &Sizes) -> Architecture {
        Architecture { windows: vec![self.window; sizes.num_hidden_layers], ..Architecture::default() }
    }
}
