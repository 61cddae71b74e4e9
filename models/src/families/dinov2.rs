//! DINOv2 (Oquab et al., 2023): a ViT with LayerScale and stochastic depth, and in its largest size SwiGLU.

use tefra::Result;

use super::encoder::vision::Variant;
use super::encoder::{LayerNames, SizeKeys, Sizes, VisionEncoder, probability};
use super::vit;
use crate::checkpoint::Config;

/// A [`VisionEncoder`] that was trained without labels.
pub type Dinov2 = VisionEncoder<Dinov2Variant>;

#[derive(Debug)]
pub struct Dinov2Variant;

impl Variant for Dinov2Variant {
    const MODEL_TYPES: &[&str] = &["dinov2"];
    const CLASS: &str = "Dinov2";
    const PREFIX: &str = "dinov2.";
    const PATCH_SIZE: usize = 14;
    const POOLS_PATCHES: bool = true;

    fn read(config: &Config) -> Result<(Sizes, LayerNames)> {
        let sizes = SizeKeys::bert(0.0).read(config, config.within("layer_norm_eps", 1e-6, 0.0..=1.0)?)?;
        let plain = (sizes.width as f64 * config.within("mlp_ratio", 4.0, 0.0..=1024.0)?) as usize;
        let is_gated = config.or("use_swiglu_ffn", false)?;
        let mlp_width = if is_gated { (2 * plain / 3).next_multiple_of(8) } else { plain };
        config.check_size("mlp_ratio", mlp_width)?;
        let names = LayerNames {
            mlp: if is_gated { ["mlp.weights_in", "mlp.weights_out"] } else { ["mlp.fc1", "mlp.fc2"] },
            norms: ["norm1", "norm2"],
            scales: Some(["layer_scale1.lambda1", "layer_scale2.lambda1"]),
            ..vit::NAMES
        };
        let (drop_path, branch_dropout) = (probability(config, "drop_path_rate", 0.0)?, [sizes.dropout, 0.0]);
        Ok((Sizes { mlp_width, is_gated, drop_path, branch_dropout, ..sizes }, names))
    }

    /// `transformers` cuts SwiGLU's first layer in two.
    fn module_name(stored: &str) -> Option<String> {
        (!stored.ends_with("weights_in"))
            .then(|| vit::attention_module_name(stored).replace("weights_out", "down_proj"))
    }
}
