//! The architectures. A family is one file: its config, its layers, and how its checkpoints differ from them.
//!
//! A family knows nothing of tasks but the name of its usual one, and nothing of training.

mod bert;
mod cnn;
mod decoder;
mod dinov2;
mod distilbert;
mod encoder;
mod gemma3;
mod gpt2;
mod inputs;
mod llama;
mod mistral;
mod mlp;
mod model;
mod qwen2;
mod qwen3;
mod resnet;
mod roberta;
mod vit;
pub(crate) mod whisper;
mod xlm_roberta;

pub use bert::Bert;
pub use cnn::Cnn;
pub use decoder::{Decoder, DecoderConfig};
pub use dinov2::Dinov2;
pub use distilbert::DistilBert;
pub use encoder::{Encoder, VisionEncoder};
pub use gemma3::{Gemma3, Gemma3Config};
pub use gpt2::{Gpt, GptConfig};
pub use inputs::Inputs;
pub use llama::{Llama, LlamaConfig};
pub use mistral::{Mistral, MistralConfig};
pub use mlp::Mlp;
pub use model::{Family, Model, Network};
pub use qwen2::{Qwen2, Qwen2Config};
pub use qwen3::{Qwen3, Qwen3Config};
pub use resnet::{ResNet, ResNetConfig, Stem};
pub use roberta::Roberta;
pub use vit::Vit;
pub use whisper::Whisper;
pub use xlm_roberta::XlmRoberta;
