//! From a text's hidden states to one vector, as a sentence-transformers folder declares.

use serde::Deserialize;
use tefra::prelude::*;
use tefra::{Error, ErrorKind, Result};

use crate::checkpoint::{Checkpoint, Config};

pub const MODULES: &str = "modules.json";
pub const POOLING_CONFIG: &str = "1_Pooling/config.json";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    First,
    Max,
    Mean,
    /// The sum, over the square root of the length.
    MeanSqrtLength,
    /// Each token counts as much as its place, from 1.
    WeightedMean,
    Last,
}

/// Each one's name, and the key that older folders turn it on with, in the order in which they join several.
const MODES: [(&str, &str, Mode); 6] = [
    ("cls", "pooling_mode_cls_token", Mode::First),
    ("max", "pooling_mode_max_tokens", Mode::Max),
    ("mean", "pooling_mode_mean_tokens", Mode::Mean),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Mode::MeanSqrtLength),
    ("weightedmean", "pooling_mode_weightedmean_tokens", Mode::WeightedMean),
    ("lasttoken", "pooling_mode_lasttoken", Mode::Last),
];

#[derive(Clone, Debug)]
pub struct Pooling {
    modes: Vec<Mode>,
    is_normalized: bool,
}

impl Default for Pooling {
    fn default() -> Self {
        Self { modes: vec![Mode::Mean], is_normalized: false }
    }
}

impl Pooling {
    pub fn read(checkpoint: &Checkpoint<'_>, has_prompt: bool) -> Result<Self> {
        #[derive(Deserialize)]
        struct Stage {
            path: String,
            r#type: String,
        }
        let Some((path, bytes)) = checkpoint.find(MODULES)?.zip(checkpoint.bytes(MODULES)?) else {
            return Ok(Self::default());
        };
        let stages: Vec<Stage> = serde_json::from_slice(&bytes).map_err(|cause| Error::invalid_file(&path, cause))?;
        let stages = Vec::from_iter(
            stages.iter().map(|stage| (stage.r#type.rsplit('.').next().unwrap_or_default(), &stage.path[..])),
        );
        let [("Transformer", ""), ("Pooling", "1_Pooling"), ref rest @ ..] = stages[..] else {
            return Err(unsupported(&path, &stages));
        };
        let ([] | [("Normalize", _)]) = rest else { return Err(unsupported(&path, &stages)) };

        let config = Config::read(&checkpoint.require(POOLING_CONFIG)?)?;
        has_prompt.then(|| config.only("include_prompt", true)).transpose()?;
        let modes = read_modes(&config)?;
        Ok(Self { modes: if modes.is_empty() { vec![Mode::Mean] } else { modes }, is_normalized: !rest.is_empty() })
    }

    /// `states` are `[batch, time, width]`, and `mask` is false at the padding on their right.
    pub fn apply(&self, states: &Tensor, mask: &Tensor) -> Tensor {
        let (states, mask) = (states.to_dtype(DType::F32), mask.unsqueeze(2));
        let real = mask.to_dtype(DType::F32);
        let (length, places) = (real.sum(1).clamp_min(1e-9), real.cumsum(1) * &real);
        let sum = |weights: &Tensor| (&states * weights).sum(1);
        let pooled = self.modes.iter().map(|mode| match mode {
            Mode::First => states.select(1, 0),
            Mode::Max => mask.where_cond(&states, f32::MIN).amax(1),
            Mode::Mean => sum(&real) / &length,
            Mode::MeanSqrtLength => sum(&real) / length.sqrt(),
            Mode::WeightedMean => sum(&places) / places.sum(1).clamp_min(1e-9),
            Mode::Last => sum(&places.eq(length.unsqueeze(1)).to_dtype(DType::F32)),
        });
        let joined = Tensor::cat(Vec::from_iter(pooled), 1);
        if self.is_normalized { joined.normalize(1) } else { joined }
    }
}

fn read_modes(config: &Config) -> Result<Vec<Mode>> {
    let names: Vec<String> = match config.get("pooling_mode") {
        Some(serde_json::Value::String(name)) => vec![name.clone()],
        Some(_) => config.required("pooling_mode")?,
        None => {
            let chosen = MODES.iter().map(|&(_, key, mode)| Ok(config.or(key, false)?.then_some(mode)));
            return chosen.filter_map(Result::transpose).collect();
        }
    };
    let unknown = || config.unsupported("pooling_mode", format_args!("it has {:?}", MODES.map(|(name, ..)| name)));
    names
        .iter()
        .map(|name| MODES.iter().find(|known| known.0 == name).map(|known| known.2).ok_or_else(unknown))
        .collect()
}

fn unsupported(path: &std::path::Path, stages: &[(&str, &str)]) -> Error {
    let (path, stages) = (path.display(), Vec::from_iter(stages.iter().map(|(kind, _)| kind)));
    let instead = "it has a Transformer in the folder itself, then Pooling in `1_Pooling`, and perhaps Normalize";
    Error::new(
        ErrorKind::Unsupported,
        format!("{path}: the modules are {stages:?}, which Tefra does not implement; {instead}"),
    )
}
