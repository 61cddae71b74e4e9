//! Models as families times tasks, their folders, the loop that trains them, and the benchmark workloads.
//!
//! This crate uses only Tefra's public interface, as a script does, so profiles name its lines.
//!
//! ```
//! use tefra::prelude::*;
//! use tefra_models::{Recipe, Trainer};
//!
//! let training = Recipe::new("mlp").data("fashion-mini").epochs(1).start(&Device::cpu()?)?;
//! let summary = Trainer::new(training).run()?;
//! assert!(summary.metric > Some(0.7));
//! # Ok::<(), tefra::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Build a network | [`Mlp`], [`Cnn`], [`ResNet`], [`Gpt`], [`Llama`], [`Mistral`], [`Qwen2`], [`Qwen3`], [`Gemma3`] |
//! | Open, use, adapt, quantize and save a checkpoint | [`Pretrained`] |
//! | Train as `tefra train` does, or with your own model and loss | [`Recipe`] or [`Training`], and then [`Trainer`] |
//! | Log a loop of your own, for TensorBoard too | [`Logger`] |
//! | Add an architecture, or a use for one | [`Model`] and [`Family`]; [`ModelTask`] and [`Preset`] |
//! | Time a step | [`Bench`] |
//!
//! The Cargo feature `hub` fetches `hf:owner/name`, `onnx` exports, and `clap` makes flags of [`RecipeOptions`]. A published
//! tokenizer needs the feature `tokenizers` of `tefra-datasets`, image files its `codecs`, and recordings its `audio`.

mod bench;
mod checkpoint;
mod error;
#[cfg(feature = "onnx")]
mod export;
mod families;
mod pretrained;
mod quantize;
mod registry;
mod tasks;
mod train;

pub use bench::{Bench, Measurement, Scale, Workload};
pub use checkpoint::{Checkpoint, Config, Hub, OutputFolder, WeightFormat, WeightLayout};
pub use families::{
    Bert, Cnn, Decoder, DecoderConfig, Dinov2, DistilBert, Encoder, Family, Gemma3, Gemma3Config, Gpt, GptConfig,
    Inputs, Llama, LlamaConfig, Mistral, MistralConfig, Mlp, Model, Network, Qwen2, Qwen2Config, Qwen3, Qwen3Config,
    ResNet, ResNetConfig, Roberta, Stem, VisionEncoder, Vit, Whisper, XlmRoberta,
};
pub use pretrained::Pretrained;
pub use quantize::{QuantizeOptions, QuantizeReport, QuantizedLayer};
pub use registry::{register_family, register_recipe, register_task};
/// Its `Value` is how a family and a task write their config.
pub use serde_json;
pub use tasks::{
    Baseline, CausalLm, ClassScore, EmbeddingVector, Evaluation, Generation, Guess, ImageClasses, ImageEmbeddings,
    ModelTask, Part, Prediction, Prompt, Sampling, Score, Segment, Speech, TableColumn, TextClasses, TextEmbeddings,
    Token, Transcript,
};
pub use tefra::nn::Lora;
#[cfg(feature = "clap")]
#[doc(hidden)]
pub use train::flags;
pub use train::{
    LargestBatch, LogValue, Logger, MeanLoss, Metric, Precision, Preset, Recipe, RecipeFit, RecipeOptions, RecipeRun,
    RecipeSetup, SavedRun, Summary, Trainer, Training,
};
