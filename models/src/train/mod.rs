//! The one training loop, in three layers.
//!
//! A [`Training`] takes steps with any module, optimizer, data and loss. A [`Trainer`] runs one to its end, with progress,
//! validation and checkpoints. A [`Recipe`] builds one from a [`Preset`], which pairs a family with a task, and options.

mod events;
pub(crate) mod fit;
#[cfg(feature = "clap")]
pub mod flags;
mod history;
mod interrupt;
mod options;
mod plot;
mod preset;
mod progress;
mod recipe;
mod run_folder;
mod start;
mod trainer;
pub(crate) mod training;
mod validation;

pub use fit::{LargestBatch, RecipeFit};
pub(crate) use preset::split_sizes;
pub use preset::{Preset, RecipeRun, RecipeSetup};
pub use recipe::{Recipe, RecipeOptions};
pub use run_folder::SavedRun;
pub use trainer::{Summary, Trainer};
pub use training::Training;
pub use validation::Metric;
pub(crate) use validation::ValidationPass;
