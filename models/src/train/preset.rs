//! How a family and a task make a recipe: what they are given, and what they give back.

use std::path::Path;

use indicatif::HumanCount;
use serde::Serialize;
use serde_json::json;
use tefra::ranks::World;
use tefra::{Device, Error, Result};
use tefra_datasets::DataKind;

use super::options::Length;
use super::{RecipeOptions, Training};
use crate::error::invalid;
use crate::pretrained::Pretrained;
use crate::tasks::ModelTask;

/// A recipe's row in the registry: how the recipe of a name trains on one kind of data.
#[derive(Clone, Copy, Debug)]
pub struct Preset {
    /// What the command line calls it.
    pub name: &'static str,
    /// The data that it trains on.
    pub data: DataKind,
    /// Of the [options](RecipeOptions) that only some recipes have, the fields that `start` reads. The others are refused.
    pub options: &'static [&'static str],
    /// Reads the data, and builds the model, the optimizer, the loss and the validation.
    pub start: fn(RecipeSetup<'_>) -> Result<RecipeRun>,
}

/// What a [`Preset`] starts from. The options have been checked, and the generator seeded.
#[derive(Debug)]
#[non_exhaustive]
pub struct RecipeSetup<'a> {
    /// The data.
    pub source: &'a Path,
    /// What the user has set.
    pub options: &'a RecipeOptions,
    /// The model to fine-tune, in place of a new one.
    pub base: Option<Pretrained>,
    /// The ranks, among which the loader is to be shared.
    pub world: &'a World,
    /// Where to train.
    pub device: &'a Device,
    pub(crate) kind: DataKind,
    pub(crate) data_format_1: bool,
}

/// What a [`Preset`] builds.
#[derive(Debug)]
pub struct RecipeRun {
    /// The run. The recipe then sets its precision, its interval of validation, and how it is saved.
    pub training: Training<Pretrained>,
    /// The peak learning rate.
    pub rate: f64,
    /// What speed is counted in, and how many of them a step has.
    pub unit: (&'static str, usize),
    /// A line that describes the data.
    pub data: String,
    /// What was skipped, filled or inferred in reading it.
    pub notes: Vec<String>,
    /// Tells this data from other data of the same size, so that a run resumes only on its own.
    pub checksum: u32,
}

impl RecipeRun {
    /// A checksum of how data is read, and of some of its bytes.
    pub fn checksum(reading: &impl Serialize, bytes: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(json!(reading).to_string().as_bytes());
        hasher.update(bytes);
        hasher.finalize()
    }
}

impl RecipeSetup<'_> {
    /// The learning rate that was set, or a default.
    pub fn rate_or(&self, default: f64) -> f64 {
        self.options.learning_rate.map_or(default, |rate| rate.0)
    }

    /// The items in a step, for a training set of this many; the default shrinks to a small one. Give it to the loader as
    /// its batch size. Under `accumulate` it is that of all the step's batches, into which the recipe cuts the loader's.
    pub fn batch_size_or(&self, default: usize, items: usize, noun: &str) -> Result<usize> {
        let batches = self.options.accumulate.unwrap_or(1);
        let batch_size = self.options.batch_size.unwrap_or(default.min(items / batches).max(1));
        match batch_size.checked_mul(batches).filter(|step_size| (1..=items).contains(step_size)) {
            Some(step_size) => Ok(step_size),
            None if batches == 1 => {
                Err(invalid(format!("the batch size is {batch_size}; expected 1 to {items}, the training {noun}")))
            }
            None => Err(invalid(format!(
                "a step is {batches} batches of {batch_size}; expected at most {items} in all, the training {noun}"
            ))),
        }
    }

    /// The length that was set, in steps, or a default.
    pub fn steps_or(&self, default: usize, steps_per_epoch: usize) -> usize {
        let Some(Length { epochs, steps }) = self.options.length else { return default };
        steps.or(epochs.map(|epochs| epochs.saturating_mul(steps_per_epoch))).unwrap_or(default)
    }

    /// The task of the model to fine-tune, if there is one. It is an error if that is another task.
    pub fn base_task<T: ModelTask>(&self) -> Result<Option<&T>> {
        self.base.as_ref().map(|base| base.task_as().ok_or_else(|| self.unsuited_base())).transpose()
    }

    pub(crate) fn unsuited_base(&self) -> Error {
        let path = self.options.from.as_deref().unwrap_or(Path::new("the model")).display();
        invalid(format!("{path} is not a model of {}, which is what the data is", self.kind))
    }
}

/// The sizes of both parts of some data, in words.
pub fn split_sizes(train: usize, test: usize, noun: &str) -> String {
    format!("{} {noun} to train on and {} held out", HumanCount(train as u64), HumanCount(test as u64))
}
