//! The one training loop, in three layers.
//!
//! A [`Training`] takes steps with any module, optimizer, data and loss. A [`Trainer`] runs one to its end, with progress,
//! validation and checkpoints. A [`Recipe`] builds one from a [`Preset`], which pairs a family with a task, and options.

mod events;
mod feed;
pub(crate) mod fit;
#[cfg(feature = "clap")]
pub mod flags;
mod history;
mod interrupt;
mod log_files;
mod logger;
mod options;
mod plot;
mod precision;
mod preset;
mod progress;
mod recipe;
mod run_folder;
mod start;
mod state;
pub(crate) mod step;
mod summary;
mod trainer;
pub(crate) mod training;
mod validation;

pub use feed::MeanLoss;
pub use fit::{LargestBatch, RecipeFit};
pub use logger::{LogValue, Logger};
pub use precision::Precision;
pub(crate) use preset::split_sizes;
pub use preset::{Preset, RecipeRun, RecipeSetup};
pub(crate) use recipe::FINE_TUNE;
pub use recipe::{Recipe, RecipeOptions};
pub use run_folder::SavedRun;
pub use summary::Summary;
pub use trainer::Trainer;
pub use training::Training;
pub use validation::Metric;
pub(crate) use validation::ValidationPass;
