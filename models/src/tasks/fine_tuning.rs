//! What the recipes that fine-tune a published transformer share: dividing a table, adapters, and the optimizer.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tefra::nn::Lora;
use tefra::prelude::*;
use tefra::{Error, Result};
use tefra_datasets::{DataKind, Dataset, ReadOptions, Splits, TextTable};

use super::Part;
use crate::checkpoint::Config;
use crate::error::other_held_out;
use crate::families::Dinov2;
use crate::pretrained::Pretrained;
use crate::train::{RecipeOptions, RecipeSetup};

const TRAINED_ON_KEY: &str = "tefra_table";
/// The fewest steps of a run, by default: a few epochs of a small table are too few to train a new head.
const FEWEST_STEPS: usize = 100;
const MOST_EPOCHS: usize = 20;

/// Some items of a dataset, in some order.
pub struct Subset<D> {
    pub all: Arc<D>,
    pub items: Arc<[usize]>,
}

impl<D> Clone for Subset<D> {
    fn clone(&self) -> Self {
        Self { all: self.all.clone(), items: self.items.clone() }
    }
}

impl<D: Dataset> Subset<D> {
    pub fn new(all: D, items: Vec<usize>) -> Self {
        Self { all: all.into(), items: items.into() }
    }

    fn whole(all: D) -> Self {
        Self { items: (0..all.len()).collect(), all: all.into() }
    }
}

impl<D: Dataset> Dataset for Subset<D> {
    type Batch = D::Batch;

    fn len(&self) -> usize {
        self.items.len()
    }

    fn batch(&self, indices: &[usize], device: &Device) -> Result<D::Batch> {
        self.all.batch(&Vec::from_iter(indices.iter().map(|&index| self.items[index])), device)
    }
}

/// What a model remembers of the table that it was fine-tuned on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrainedOn {
    pub inputs: Vec<String>,
    pub target: Option<String>,
    /// The checksum of the rows that were held out; `None` if it was validated on another file.
    held_out: Option<u32>,
}

impl TrainedOn {
    pub fn read(config: &Config) -> Result<Option<Self>> {
        config.optional(TRAINED_ON_KEY)
    }

    /// The key is written in any case, in place of one from an earlier task.
    pub fn write(this: Option<&Self>, config: &mut Value) {
        config[TRAINED_ON_KEY] = json!(this);
    }

    /// Fills in the columns that are not named. A file of lines has none.
    pub fn reading(this: Option<&Self>, source: &Path, mut reading: ReadOptions) -> ReadOptions {
        let Some(this) = this.filter(|_| DataKind::of(source).is_ok_and(|kind| kind != DataKind::Text)) else {
            return reading;
        };
        if reading.text_columns.is_empty() {
            reading.text_columns.clone_from(&this.inputs);
        }
        reading.target = reading.target.or(this.target.clone());
        reading
    }

    /// The rows of a table to measure on, in order.
    pub fn rows(this: Option<&Self>, source: &Path, table: &TextTable, part: Part) -> Result<Vec<usize>> {
        if part == Part::All {
            return Ok((0..table.len()).collect());
        }
        let [_, rows] = table.split()?;
        if this.is_some_and(|this| this.held_out != Some(checksum_of(table, &rows))) {
            return Err(other_held_out(source));
        }
        Ok(rows)
    }
}

/// Of the first inputs of these rows, in any order.
fn checksum_of(table: &TextTable, rows: &[usize]) -> u32 {
    let chosen = table.texts(0).enumerate().filter(|(row, _)| rows.binary_search(row).is_ok());
    chosen.map(|(_, text)| crc32fast::hash(text.as_bytes())).fold(0, u32::wrapping_add)
}

/// The examples to train on, and those to validate on: a tenth of the data, or all of the test data. `read` makes one of each
/// row of a table, and gets the training data first.
pub fn divide<D: Dataset>(
    setup: &RecipeSetup<'_>,
    target: Option<&String>,
    mut read: impl FnMut(&Path, &ReadOptions) -> Result<(TextTable, D)>,
) -> Result<(Splits<Subset<D>>, TrainedOn)> {
    let (source, options) = (setup.source, setup.options);
    let mut reading =
        ReadOptions::new().encoding(options.encoding.unwrap_or_default()).text_columns(&options.text_column);
    (reading.decimal, reading.target) = (options.decimal, target.cloned());
    let (table, all) = read(source, &reading)?;
    let (mut notes, target) = (table.notes().to_vec(), table.target_name().map(String::from));
    let mut trained_on = TrainedOn { inputs: table.column_names(), target, held_out: None };
    let mut splits = match &options.test_data {
        Some(path) => {
            (reading.text_columns, reading.target) = (trained_on.inputs.clone(), trained_on.target.clone());
            let (table, test) = read(path, &reading)?;
            notes.extend(table.notes().iter().map(|note| format!("{}: {note}", path.display())));
            Splits::new(Subset::whole(all), Subset::whole(test))
        }
        None => {
            let ([train, test], all) = (table.split()?, Arc::new(all));
            if train.is_empty() || test.is_empty() {
                let cause = "its rows are too few to hold some out; add more, or name other data with --test-data";
                return Err(Error::invalid_file(source, cause));
            }
            trained_on.held_out = Some(checksum_of(&table, &test));
            Splits::new(Subset { all: all.clone(), items: train.into() }, Subset { all, items: test.into() })
        }
    };
    splits.notes = notes;
    Ok((splits, trained_on))
}

/// Adds the adapters that the options ask for.
pub fn add_adapters(model: &mut Pretrained, options: &RecipeOptions) -> Result<()> {
    let Some(rank) = options.lora else { return Ok(()) };
    let lora = options.lora_alpha.iter().fold(Lora::new(rank), |lora, alpha| lora.alpha(alpha.0));
    model.add_lora(&lora.targets(&options.lora_targets))
}

/// Says that a model is about to get a head with so many outputs.
pub fn new_head_note(model: &Pretrained, outputs: usize) -> String {
    let why = if model.head().is_some() {
        "the checkpoint's head is for another target"
    } else {
        "the checkpoint has no classifier"
    };
    format!(
        "{why}, so it gets a new head with random weights and {outputs} output{}",
        if outputs == 1 { "" } else { "s" }
    )
}

/// The default peak rate for an encoder, which falls as it gets wider; `None` for a model that has no layer norm to tell that by.
pub fn transformer_rate(model: &Pretrained, options: &RecipeOptions) -> Option<f64> {
    let is_norm = |path: &str| path.to_lowercase().contains("layernorm");
    let width = model.named_parameters().iter().find(|(path, _)| is_norm(path))?.1.numel();
    Some(match width {
        _ if options.lora.is_some() => 1e-3,
        // At the others' rates it forgets its features within a few steps.
        _ if model.downcast_ref::<Dinov2>().is_some() => 1e-5,
        ..=512 if model.tokenizer().is_some() => 2e-4,
        ..=768 => 5e-5,
        _ => 2e-5,
    })
}

/// The steps of so many epochs, or of more if they are short.
pub fn default_steps(epochs: usize, steps_per_epoch: usize) -> usize {
    FEWEST_STEPS.div_ceil(steps_per_epoch).clamp(epochs, MOST_EPOCHS) * steps_per_epoch
}

/// A linear rise over a tenth of the steps, and a linear fall to zero.
pub fn linear_schedule(rate: f64, steps: usize) -> impl Schedule + use<> {
    let (steps, rising) = (steps as f64, (steps / 10) as f64);
    move |step: u64| rate * ((step + 1) as f64 / (rising + 1.0)).min((steps - step as f64) / (steps - rising)).max(0.0)
}

/// BERT's optimizer.
pub fn linear_adamw(rate: f64, steps: usize) -> optim::AdamW {
    optim::AdamW::new(linear_schedule(rate, steps))
        .weight_decay(0.01)
        .decay_only(|_, param| param.rank() >= 2)
        .clip_norm(1.0)
}
