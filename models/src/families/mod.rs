//! The architectures. A family is one file: its config, its layers, and how its checkpoints differ from them.
//!
//! A family knows nothing of tasks but the name of its usual one, and nothing of training.

mod cnn;
mod decoder;
mod gpt2;
mod inputs;
mod llama;
mod mlp;
mod model;
mod resnet;

pub use cnn::Cnn;
pub use gpt2::{Gpt, GptConfig};
pub use inputs::Inputs;
pub use llama::{Llama, LlamaConfig};
pub use mlp::Mlp;
pub use model::{Family, Model, Network};
pub use resnet::{ResNet, ResNetConfig, Stem};
