//! What a model's `generation_config.json` says about choosing tokens.
//!
//! The keys that are not read here concern the length, which the caller sets, caches, what `transformers` returns, or
//! only matter beside one that is refused.

use serde_json::{Value, json};
use tefra::Result;

use super::Sampling;
use crate::checkpoint::Config;

const DEFAULT_TEMPERATURE: f64 = 0.8;

/// Settings that Tefra lacks, with the value at which each does nothing.
fn unimplemented() -> [(&'static str, Value); 25] {
    [
        ("num_beams", json!(1)),
        ("num_beam_groups", json!(1)),
        ("num_return_sequences", json!(1)),
        ("penalty_alpha", json!(0)),
        ("min_length", json!(0)),
        ("min_new_tokens", json!(0)),
        ("min_p", json!(0)),
        ("typical_p", json!(1)),
        ("epsilon_cutoff", json!(0)),
        ("eta_cutoff", json!(0)),
        ("no_repeat_ngram_size", json!(0)),
        ("encoder_no_repeat_ngram_size", json!(0)),
        ("encoder_repetition_penalty", json!(1)),
        ("guidance_scale", json!(1)),
        ("token_healing", json!(false)),
        ("begin_suppress_tokens", json!([])),
        ("bad_words_ids", json!([])),
        ("top_h", Value::Null),
        ("dola_layers", Value::Null),
        ("sequence_bias", Value::Null),
        ("force_words_ids", Value::Null),
        ("forced_bos_token_id", Value::Null),
        ("forced_eos_token_id", Value::Null),
        ("exponential_decay_length_penalty", Value::Null),
        ("watermarking_config", Value::Null),
    ]
}

/// Whether a key is one of those read here. A folder without the file has them in `config.json`.
pub fn is_key(key: &str) -> bool {
    ["do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "suppress_tokens", "stop_strings"]
        .contains(&key)
        || unimplemented().iter().any(|(other, _)| *other == key)
}

#[derive(Clone, Debug)]
pub struct GenerationConfig {
    pub sampling: Sampling,
    pub repetition_penalty: f64,
    pub suppressed: Vec<u32>,
    pub stops: Vec<String>,
}

impl Default for GenerationConfig {
    fn default() -> Self {
        Self {
            sampling: Sampling::new(DEFAULT_TEMPERATURE),
            repetition_penalty: 1.0,
            suppressed: Vec::new(),
            stops: Vec::new(),
        }
    }
}

impl GenerationConfig {
    pub fn read(settings: &Config) -> Result<Self> {
        unimplemented().into_iter().try_for_each(|(key, idle)| settings.only(key, idle))?;
        let temperature = match settings.or("do_sample", true)? {
            true => settings.within("temperature", DEFAULT_TEMPERATURE, 0.0..=1e6)?,
            false => 0.0,
        };
        let top_k = settings.optional("top_k")?.filter(|&top_k| top_k > 0).unwrap_or(usize::MAX);
        Ok(Self {
            sampling: Sampling::new(temperature).top_k(top_k).top_p(settings.within("top_p", 1.0, 1e-9..=1.0)?),
            repetition_penalty: settings.within("repetition_penalty", 1.0, 1e-6..=1e6)?,
            suppressed: settings.or("suppress_tokens", Vec::new())?,
            stops: match settings.get("stop_strings") {
                Some(Value::String(stop)) => vec![stop.clone()],
                _ => settings.or("stop_strings", Vec::new())?,
            },
        })
    }
}
