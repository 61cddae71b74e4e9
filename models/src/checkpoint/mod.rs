//! A model's folder: finding its files, opening it by its `model_type`, and saving it.

mod adapter;
mod config;
mod files;
mod folder;
mod format;
mod hub;
mod layout;
pub(crate) mod output_folder;
mod quantized;
mod source;
pub(crate) mod tokenizer;
mod vocabulary;
mod weights;

pub(crate) use adapter::ADAPTER_FILES;
pub use config::Config;
pub(crate) use config::{FORMAT_VERSION, MAX_LAYERS, read_bounded};
pub use format::WeightFormat;
pub use hub::Hub;
pub use layout::WeightLayout;
pub use output_folder::OutputFolder;
pub use source::Checkpoint;
pub(crate) use source::Companions;
