//! The Vision Transformer (Dosovitskiy et al., 2021).

use tefra::Result;

use super::encoder::vision::Variant;
use super::encoder::{LayerNames, SizeKeys, Sizes, VisionEncoder};
use crate::checkpoint::Config;

/// The [`VisionEncoder`] that the others descend from.
pub type Vit = VisionEncoder<VitVariant>;

#[derive(Debug)]
pub struct VitVariant;

pub const NAMES: LayerNames = LayerNames {
    attention: [
        "attention.attention.query",
        "attention.attention.key",
        "attention.attention.value",
        "attention.output.dense",
    ],
    mlp: ["intermediate.dense", "output.dense"],
    norms: ["layernorm_before", "layernorm_after"],
    scales: None,
};

impl Variant for VitVariant {
    const MODEL_TYPES: &[&str] = &["vit"];
    const CLASS: &str = "ViT";
    const PREFIX: &str = "vit.";
    const PATCH_SIZE: usize = 16;
    const POOLS_PATCHES: bool = false;

    fn read(config: &Config) -> Result<(Sizes, LayerNames)> {
        Ok((SizeKeys::bert(0.0).read(config, config.within("layer_norm_eps", 1e-12, 0.0..=1.0)?)?, NAMES))
    }

    fn module_name(stored: &str) -> Option<String> {
        let name = attention_module_name(stored).replace("encoder.layer.", "layers.");
        Some(name.replace(NAMES.mlp[0], "mlp.fc1").replace(NAMES.mlp[1], "mlp.fc2"))
    }
}

/// `transformers` renames these layers as it loads them.
pub fn attention_module_name(stored: &str) -> String {
    let renamed = NAMES.attention.into_iter().zip(["q_proj", "k_proj", "v_proj", "o_proj"]);
    renamed.fold(stored.into(), |name, (old, new)| name.replace(old, &format!("attention.{new}")))
}
