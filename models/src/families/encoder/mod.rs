//! What the models in which every position sees every other have in common.
//!
//! BERT and its descendants are one [`Encoder`], and ViT and its descendants one [`VisionEncoder`]. Each family's file reads
//! its `config.json`, and names its layers as its checkpoints do.

mod layer;
mod named;
mod sizes;
pub mod text;
pub mod vision;

pub use layer::{FeedForward, Layer, LayerNames, MultiHead};
pub use named::Named;
use serde_json::{Map, Value, json};
pub use sizes::{SizeKeys, Sizes, probability};
pub use text::Encoder;
pub use vision::VisionEncoder;

use crate::checkpoint::WeightLayout;

/// Whether a tensor belongs to a classifier's head, whose names have no prefix.
fn is_classifier(name: &str) -> bool {
    name.starts_with("classifier.") || name.starts_with("pre_classifier.")
}

fn layout(prefix: &'static str) -> WeightLayout {
    let rename = |path: &str, prefix: &str| if is_classifier(path) { path.into() } else { format!("{prefix}{path}") };
    WeightLayout { rename, ..WeightLayout::transformers(prefix) }
}

/// The config that a model was opened with, for the class of `transformers` that it now is.
fn config_of_class(config: &Map<String, Value>, class: &str) -> Value {
    let mut config = Value::Object(config.clone());
    config["architectures"] = json!([class]);
    config
}
