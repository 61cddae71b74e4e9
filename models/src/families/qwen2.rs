//! Qwen2 and Qwen2.5 (Yang et al., 2024).

use serde_json::Value;
use tefra::Result;

use super::decoder::{Architecture, Decoder, DecoderConfig, Sizes, Variant, read_layer_types, write_layer_types};
use super::llama::LlamaVariant;
use crate::checkpoint::Config;

/// A [`Decoder`] with biases on its queries, keys and values.
pub type Qwen2 = Decoder<Qwen2Variant>;
/// The sizes of a [`Qwen2`].
pub type Qwen2Config = DecoderConfig<Qwen2Variant>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Qwen2Variant {
    windows: Vec<Option<usize>>,
}

impl Qwen2Config {
    /// Qwen2.5-0.5B: 24 layers, 14 heads in 2 groups, and a width of 896.
    pub fn qwen2_5_500m() -> Self {
        Self::new(151_936, 32_768, 24, 14, 896).kv_heads(2).mlp_width(4864).rope_theta(1e6).norm_eps(1e-6)
    }
}

impl Variant for Qwen2Variant {
    const MODEL_TYPES: &[&str] = &["qwen2"];
    const CLASS: &str = "Qwen2ForCausalLM";
    const TOKENIZER_CLASS: &str = "Qwen2Tokenizer";
    const DEFAULTS: Sizes = Sizes {
        vocab_size: 151_936,
        max_position_embeddings: 32_768,
        num_key_value_heads: 32,
        intermediate_size: 22_016,
        ..LlamaVariant::DEFAULTS
    };

    fn read(config: &Config, sizes: &Sizes) -> Result<Self> {
        let slides = config.or("use_sliding_window", false)?;
        let window = if slides { config.size_or_null("sliding_window", 4096)? } else { None };
        let first = config.or("max_window_layers", 28)?;
        Ok(Self { windows: read_layer_types(config, sizes, window, |layer| layer >= first)? })
    }

    fn write(&self, sizes: &Sizes, config: &mut Value) {
        config["use_sliding_window"] = self.windows.iter().any(Option::is_some).into();
        write_layer_types(&self.windows, sizes, config);
    }

    fn architecture(&self, _: &Sizes) -> Architecture {
        Architecture { qkv_bias: true, windows: self.windows.clone(), ..Architecture::default() }
    }
}
