//! Rotary positions as `config.json` has them.

use serde_json::{Value, json};
use tefra::Result;
use tefra::nn::{Rotary, RotaryScaling};

use crate::checkpoint::Config;

const ORIGINAL: &str = "original_max_position_embeddings";
const KNOWN: &str = "it has rotary positions of the types default, linear, llama3 and yarn, on whole heads";

/// The settings of a [`Rotary`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub theta: f64,
    pub scaling: Option<RotaryScaling>,
}

impl Rope {
    pub const fn new(theta: f64) -> Self {
        Self { theta, scaling: None }
    }

    pub fn rotary(self) -> Rotary {
        self.scaling.into_iter().fold(Rotary::new(self.theta), Rotary::scaled)
    }

    /// Reads `rope_scaling`, or `rope_parameters` if that is empty.
    pub fn read(config: &Config, context: usize) -> Result<Self> {
        let key = if config.section("rope_scaling")?.values.is_empty() { "rope_parameters" } else { "rope_scaling" };
        Self::from_section(config, key, &config.section(key)?, config.or("rope_theta", 10_000.0)?, context)
    }

    /// Reads settings that came from a key of the config. They may overrule `theta`.
    pub fn from_section(config: &Config, key: &str, section: &Config, theta: f64, context: usize) -> Result<Self> {
        let number = |key, default| section.within(key, default, 1e-6..=1e9);
        let given = |key| number(key, section.required(key)?);
        let original = config.size(ORIGINAL, section.size(ORIGINAL, context)?)?;
        let kind: String = section.or("rope_type", section.or("type", "default".into())?)?;
        let (scaling, keys): (_, &[&str]) = match &kind[..] {
            "default" => (None, &[]),
            "linear" => (Some(RotaryScaling::Linear { factor: given("factor")? }), &["factor"]),
            "llama3" => {
                let (factor, low, high) = (given("factor")?, given("low_freq_factor")?, given("high_freq_factor")?);
                if high <= low {
                    return Err(section.wrong("high_freq_factor", format_args!("is {high}; expected more than {low}")));
                }
                let keys = &["factor", "low_freq_factor", "high_freq_factor", ORIGINAL];
                (Some(RotaryScaling::Llama3 { factor, original, low, high }), keys)
            }
            "yarn" => {
                let factor = number("factor", context as f64 / original as f64)?;
                let attention_factor = number("attention_factor", 1.0 + 0.1 * factor.max(1.0).ln())?;
                let (low, high) = (number("beta_slow", 1.0)?, number("beta_fast", 32.0)?);
                let keys = &["factor", "attention_factor", "beta_slow", "beta_fast", ORIGINAL];
                (Some(RotaryScaling::Yarn { factor, original, low, high, attention_factor }), keys)
            }
            _ => return Err(config.unsupported(key, KNOWN)),
        };
        let is_understood = |(name, value): (&String, &Value)| match &name[..] {
            "rope_type" | "type" | "rope_theta" => true,
            "partial_rotary_factor" => value.as_f64() == Some(1.0),
            name => keys.contains(&name) || value.is_null(),
        };
        if !section.values.iter().all(is_understood) {
            return Err(config.unsupported(key, KNOWN));
        }
        Ok(Self { theta: section.within("rope_theta", theta, 1.0..=1e30)?, scaling })
    }

    /// Writes the older keys, which every version of `transformers` reads.
    pub fn write(self, config: &mut Value) {
        config["rope_theta"] = self.theta.into();
        config["rope_scaling"] = match self.scaling {
            None => return,
            Some(RotaryScaling::Linear { factor }) => json!({ "rope_type": "linear", "factor": factor }),
            Some(RotaryScaling::Llama3 { factor, original, low, high }) => json!({
                "rope_type": "llama3", "factor": factor, ORIGINAL: original, "low_freq_factor": low, "high_freq_factor": high,
            }),
            Some(RotaryScaling::Yarn { factor, original, low, high, attention_factor }) => json!({
                "rope_type": "yarn", "factor": factor, ORIGINAL: original, "beta_slow": low, "beta_fast": high,
                "attention_factor": attention_factor,
            }),
        };
    }
}
