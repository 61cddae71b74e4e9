//! What models are for. A task has its inputs' preparation, its loss and recipes, its score and its predictions.
//!
//! It reaches a network through [`Model`](crate::Model), so any family that has the right outputs serves it.

pub(crate) mod causal_lm;
pub(crate) mod image_classes;
mod results;
mod supervised;
pub(crate) mod table;
mod task;

pub use causal_lm::{CausalLm, Generation, Prompt, Sampling, Token};
pub use image_classes::ImageClasses;
pub use results::{Baseline, ClassScore, Evaluation, Guess, Part, Prediction, Score};
pub use table::TableColumn;
pub use task::ModelTask;
