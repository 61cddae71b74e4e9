//! The trait of a task.

use std::any::Any;
use std::fmt::Debug;
use std::path::Path;

use serde_json::Value;
use tefra::{DType, Device, Error, RandomState, Result, Tensor};
use tefra_datasets::{ReadOptions, Tokenizer};

use super::{Evaluation, Part, Prediction, Score};
use crate::checkpoint::Checkpoint;
use crate::error::invalid;
use crate::families::{Inputs, Model};
use crate::train::{Preset, RecipeOptions};

/// What a model's inputs are and what its outputs mean: all that a folder holds beside the network. Folders of a task
/// open once it is [registered](crate::register_task). What a task does not implement is an error that says so.
pub trait ModelTask: Any + Debug + Send + Sync {
    /// What `config.json` calls it.
    fn name() -> &'static str
    where
        Self: Sized;

    /// Reads back what [`ModelTask::write_config`] and [`ModelTask::files`] gave.
    fn open(checkpoint: &Checkpoint<'_>) -> Result<Self>
    where
        Self: Sized;

    /// The preset that fine-tunes a model of this task on a file, if the kind of file does not choose it.
    fn fine_tuning(_options: &RecipeOptions) -> Option<Preset>
    where
        Self: Sized,
    {
        None
    }

    /// Adds its keys to the network's `config.json`.
    fn write_config(&self, network: &dyn Model, config: &mut Value);

    /// What completes "a model of" in messages: `images`, `text`, `a table`.
    fn subject(&self) -> &'static str;

    /// Its other files, by name.
    fn files(&self) -> Vec<(&'static str, &[u8])> {
        Vec::new()
    }

    /// The files that opening reads if they are there. Saving over another model must not leave them behind.
    fn optional_files(&self) -> &'static [&'static str] {
        &[]
    }

    /// The channels, height and width of one input, if all have the same; `[features, 1, 1]` for a vector.
    fn input_shape(&self) -> Option<[usize; 3]> {
        None
    }

    /// The number of outputs that the head must have, if the task fixes it.
    fn outputs(&self) -> Option<usize> {
        None
    }

    /// The name of each class, if it has classes.
    fn class_names(&self) -> &[String] {
        &[]
    }

    /// The tokenizer, if it reads text.
    fn tokenizer(&self) -> Option<&Tokenizer> {
        None
    }

    /// The score that a value of its recipes' validation metric stands for, if that is not the metric itself.
    fn score(&self, _metric: f64) -> Option<Score> {
        None
    }

    /// Does the work of [`Pretrained::evaluate`](crate::Pretrained::evaluate).
    fn evaluate(&self, _network: &dyn Model, _source: &Path, _part: Part, _reading: ReadOptions) -> Result<Evaluation> {
        Err(unsuited("evaluating", "a task that has a score", self))
    }

    /// Does the work of [`Pretrained::predict`](crate::Pretrained::predict), and hands each prediction to `take`.
    fn predict(
        &self,
        _network: &dyn Model,
        _inputs: &[&Path],
        _top: usize,
        _reading: ReadOptions,
        _take: &mut dyn FnMut(Prediction) -> Result<()>,
    ) -> Result<()> {
        Err(unsuited("predicting", "images, of a table or of classes of texts", self))
    }

    /// A small batch of each input of an export, under its name in the file. The network's main input comes first.
    fn example_inputs(&self, network: &dyn Model) -> Result<Vec<(&'static str, Tensor)>> {
        let device = network.device();
        if let Some([channels, height, width]) = self.input_shape() {
            return Ok(vec![("pixel_values", example_floats(&[2, channels, height, width], &device))]);
        }
        let ids = example_ids(network).ok_or_else(|| unsuited("exporting", "a task that has example inputs", self))?;
        let positions = Tensor::arange(ids.size(1), &device);
        let mask = Tensor::stack([positions.ones_like(), positions.lt(5).to_dtype(DType::I64)], 0);
        let has_types = network.config()["type_vocab_size"].as_u64().is_some_and(|count| count > 1);
        let types = has_types.then(|| ("token_type_ids", ids.remainder(2)));
        Ok([("input_ids", ids), ("attention_mask", mask)].into_iter().chain(types).collect())
    }

    /// The outputs of an export, under their names in the file.
    fn named_outputs(&self, network: &dyn Model, inputs: Inputs<'_>) -> Vec<(&'static str, Tensor)> {
        vec![("logits", network.forward_with(inputs))]
    }

    /// The batches of inputs that quantization observes the network on: a sample of the data's training part.
    fn calibration_inputs(
        &self,
        _network: &dyn Model,
        data: Option<&Path>,
        _reading: ReadOptions,
    ) -> Result<Vec<Tensor>> {
        data.map_or(Ok(Vec::new()), |_| Err(unsuited("calibrating on data", "a task that samples it", self)))
    }
}

impl dyn ModelTask {
    /// The task, if it has this type.
    pub fn downcast_ref<T: ModelTask>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}

/// Numbers that look random, but leave the thread's generator as it is.
pub(super) fn example_floats(shape: &[usize], device: &Device) -> Tensor {
    RandomState::new(0, 0).apply(|| Tensor::randn(shape, device))
}

/// Two rows of tokens, for a network that takes any.
pub(super) fn example_ids(network: &dyn Model) -> Option<Tensor> {
    let (tokens, length) = (network.token_embedding()?.weight().shape()[0], network.context()?.min(16));
    Some(RandomState::new(0, 0).apply(|| Tensor::randint(0, tokens as i64, [2, length], &network.device())))
}

/// The error for an action that needs a model of another task.
pub(super) fn unsuited(action: &str, needed: &str, task: &(impl ModelTask + ?Sized)) -> Error {
    invalid(format_args!("{action} needs a model of {needed}, but this is a model of {}", task.subject()))
}
