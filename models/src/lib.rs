//! Models for Tefra, the recipes that train them, and the benchmark workloads.
//!
//! This crate uses only Tefra's public interface, as a script does, so profiles name its lines.
//!
//! ```
//! use tefra::prelude::*;
//! use tefra_models::{Recipe, Trainer};
//!
//! let training = Recipe::mlp().data("fashion-mini").epochs(1).start(&Device::cpu()?)?;
//! let summary = Trainer::new(training).run()?;
//! assert!(summary.metric > Some(0.7));
//! # Ok::<(), tefra::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Build a network | [`Mlp`], [`Cnn`], [`ResNet`], [`Gpt`], [`Llama`] |
//! | Open, use, adapt, quantize and save a checkpoint | [`Pretrained`] |
//! | Train as `tefra train` does, or with your own model and loss | [`Recipe`] or [`Training`], and then [`Trainer`] |
//! | Time a step | [`Bench`] |
//!
//! The Cargo feature `hub` fetches `hf:owner/name`. A published tokenizer needs the feature `tokenizers` of
//! `tefra-datasets`, and image files its `codecs`.

mod bench;
mod cnn;
mod decoder;
mod gpt;
mod hub;
mod llama;
mod lora;
mod mlp;
mod output_folder;
mod pretrained;
mod projection;
mod recipe;
mod resnet;
mod sampling;
mod trainer;
mod training;

pub use bench::{Bench, Measurement, Workload};
pub use cnn::Cnn;
pub use gpt::{Gpt, GptConfig};
pub use hub::Hub;
pub use llama::{Llama, LlamaConfig};
pub use lora::Lora;
pub use mlp::Mlp;
pub use output_folder::OutputFolder;
pub use pretrained::{
    Baseline, ClassScore, Evaluation, Generation, Guess, Network, Part, Prediction, Pretrained, QuantizeOptions,
    QuantizeReport, QuantizedLayer, Score, Token,
};
pub use recipe::Recipe;
pub use recipe::fit::{LargestBatch, RecipeFit};
pub use resnet::{ResNet, ResNetConfig, Stem};
pub use sampling::Sampling;
pub use trainer::{SavedRun, Summary, Trainer};
pub use training::{Metric, Training};
