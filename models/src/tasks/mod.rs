//! What models are for. A task has its inputs' preparation, its loss and recipes, its score and its predictions.
//!
//! It reaches a network through [`Model`](crate::Model), so any family that has the right outputs serves it.

pub(crate) mod causal_lm;
mod embeddings;
mod fine_tuning;
pub(crate) mod image_classes;
mod image_processor;
mod labels;
mod results;
mod speech;
mod supervised;
pub(crate) mod table;
mod task;
mod text_classes;
mod text_inputs;

pub use causal_lm::{CausalLm, Generation, Prompt, Sampling, Token};
pub use embeddings::{EmbeddingVector, ImageEmbeddings, TextEmbeddings};
pub use image_classes::ImageClasses;
pub use results::{Baseline, ClassScore, Evaluation, Guess, Part, Prediction, Score};
pub use speech::{Segment, Speech, Transcript};
pub use table::TableColumn;
pub use task::ModelTask;
pub use text_classes::TextClasses;
