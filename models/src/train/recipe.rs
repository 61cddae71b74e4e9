//! What to train, on what, and how.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

#[cfg(feature = "clap")]
use clap::builder::TypedValueParser;
use serde::{Deserialize, Serialize};
use tefra::{DType, Error, Result};
use tefra_datasets::{Decimal, Task, TextEncoding};

use super::Precision;
#[cfg(feature = "clap")]
use super::flags::{at_least_one, decimal, dtype, one_of, positive, precision};
use super::options::{Length, NamedDType, OptionField, Rate, Stage, options};
use crate::checkpoint::WeightFormat;
use crate::error::invalid;
use crate::registry;

/// The recipe in which the model and the data choose the task.
pub(crate) const FINE_TUNE: &str = "fine-tune";
const BUILT_IN_DATA: [&str; 3] = ["fashion-mini", "fashion-mnist", "shakespeare"];

/// The name of a [`Preset`](crate::Preset), which pairs a family with a task, and options: what `tefra train` is told.
/// It parses from, and displays as, its name. The book's page on the command has each recipe's defaults.
///
/// An option that does not apply to the data, such as a target for images, is an error in [`Recipe::start`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct Recipe {
    name: String,
    #[serde(flatten)]
    pub(super) options: RecipeOptions,
    /// Whether the data is read, split and checked as in a run of format 1, whose recipe lacks this key.
    #[serde(default = "absent_means_yes")]
    pub(super) data_format_1: bool,
}

fn absent_means_yes() -> bool {
    true
}

options! {
    /// fashion-mini (built in), fashion-mnist, shakespeare, a folder of images, a text file, or a table
    /// or chats in CSV, JSON Lines or Parquet (default: fashion-mini, or shakespeare for text)
    #[arg(value_name = "D")]
    data: Option<PathBuf> = data(source: impl Into<PathBuf>) => Some(source.into());

    /// Validate on these examples, and train on all of --data
    #[arg(value_name = "D")]
    #[only(Any, "chats, and tables of texts or recordings")]
    test_data: Option<PathBuf> = test_data(source: impl Into<PathBuf>) => Some(source.into());

    /// Fine-tune this model, with its own preprocessing, tokenizer or encoding: a folder, or hf:owner/name
    #[arg(value_name = "MODEL")]
    from: Option<PathBuf> = fine_tune(model: impl Into<PathBuf>) => Some(model.into());

    /// Images, rows, or windows or packed rows of text in a batch (default: the recipe's)
    #[arg(value_name = "N", value_parser = at_least_one)]
    batch_size: Option<usize> = batch_size(items: usize) => Some(items);

    /// Add up the gradients of this many batches for each step, as if they were one (default: 1)
    #[arg(value_name = "N", value_parser = at_least_one)]
    accumulate: Option<usize> = accumulate(batches: usize) => Some(batches);

    /// The peak of the learning rate's schedule (default: the recipe's)
    #[arg(value_name = "X", value_parser = positive.map(Rate))]
    learning_rate: Option<Rate> = learning_rate(rate: f64) => Some(Rate(rate));

    /// The dtype of matmuls and convolutions; the weights stay in f32. `half` is bf16, unless the device has tensor cores
    /// only for f16 (default: f32)
    #[arg(value_name = "P", value_parser = precision())]
    precision: Option<Precision> = precision(precision: impl Into<Precision>) => Some(precision.into());

    /// Among several ranks, the dtype in which gradients are all-reduced (default: f32)
    #[arg(value_name = "DTYPE", value_parser = dtype([DType::F32, DType::BF16]).map(NamedDType))]
    reduce_as: Option<NamedDType> = reduce_as(dtype: DType) => Some(NamedDType(dtype));

    /// The seed of the initial weights, the order of the data, dropout and augmentation (default: 0)
    #[arg(value_name = "N")]
    seed: Option<u64> = seed(seed: u64) => Some(seed);

    /// Measure the model on the held-out data at this interval of steps, as well as at the end
    #[arg(value_name = "N", value_parser = at_least_one)]
    validate_every: Option<usize> = validate_every(steps: usize) => Some(steps);

    /// Stop early, once this many validations in a row have not improved on the best
    #[arg(value_name = "N", value_parser = at_least_one)]
    patience: Option<usize> = stop_early(patience: usize) => Some(patience);

    /// Make every image a square with this many pixels a side
    #[arg(value_name = "N", value_parser = at_least_one, help_heading = "Images")]
    #[only(FromScratch, "a new model of images")]
    image_size: Option<usize> = image_size(side: usize) => Some(side);

    /// Turn off resnet18's crops, flips and cutout
    #[arg(help_heading = "Images")]
    #[only(Any, "resnet18")]
    no_augment: bool = no_augment() => true;

    /// The column to predict: classes, numbers or transcripts
    #[arg(value_name = "COLUMN", help_heading = "Tables")]
    #[only(Any, "a table")]
    target: Option<String> = target(column: impl Into<String>) => Some(column.into());

    /// What the target is (default: inferred)
    #[arg(value_parser = one_of([("classes", Task::Classes), ("numbers", Task::Numbers)]), help_heading = "Tables")]
    #[only(Any, "a new model of a table, or a classifier of texts")]
    task: Option<Task> = task(task: Task) => Some(task);

    /// The column of texts or of files' paths, or the columns of a pair (default: found)
    #[arg(value_name = "A,B", value_delimiter = ',', help_heading = "Tables")]
    #[only(FineTuning, "a model of texts, embeddings or speech that --from names")]
    text_column: Vec<String> = text_columns(columns: impl IntoIterator<Item: Into<String>>) => strings(columns);

    /// The language of the recordings, such as de or german (default: found)
    #[arg(value_name = "L", help_heading = "Tables")]
    #[only(FineTuning, "a model of speech that --from names")]
    language: Option<String> = language(language: impl Into<String>) => Some(language.into());

    /// Leave out these columns, besides any named before
    #[arg(value_name = "A,B", value_delimiter = ',', help_heading = "Tables")]
    #[only(FromScratch, "a new model of a table")]
    ignore: Vec<String> = ignore(columns: impl IntoIterator<Item: Into<String>>) => strings(columns);

    /// Read these columns as categories, though they look like numbers
    #[arg(value_name = "A,B", value_delimiter = ',', help_heading = "Tables")]
    #[only(FromScratch, "a new model of a table")]
    categorical: Vec<String> = categorical(columns: impl IntoIterator<Item: Into<String>>) => strings(columns);

    /// Keep these columns as numbers, though they look like row numbers
    #[arg(value_name = "A,B", value_delimiter = ',', help_heading = "Tables")]
    #[only(FromScratch, "a new model of a table")]
    numeric: Vec<String> = numeric(columns: impl IntoIterator<Item: Into<String>>) => strings(columns);

    /// The encoding of a text or a table with no byte order mark, such as windows-1252 (default: utf-8)
    #[arg(value_name = "NAME", help_heading = "Reading data")]
    #[only(Any, "a table or text")]
    encoding: Option<TextEncoding> = encoding(encoding: TextEncoding) => Some(encoding);

    /// The decimal mark of a table (default: inferred)
    #[arg(value_name = "MARK", value_parser = decimal(), help_heading = "Reading data")]
    #[only(Any, "a table")]
    decimal: Option<Decimal> = decimal(mark: Decimal) => Some(mark);

    /// The tokenizer.json for a new model (default: a token for each character)
    #[arg(value_name = "FILE", help_heading = "Text")]
    #[only(FromScratch, "a new model of text")]
    tokenizer: Option<PathBuf> = tokenizer(path: impl Into<PathBuf>) => Some(path.into());

    /// Tokens in a window, a packed row or a text to classify, and so the context of a new model (default: the recipe's)
    #[arg(value_name = "N", value_parser = at_least_one, help_heading = "Text")]
    #[only(Any, "text that is generated or classified")]
    context: Option<usize> = context(tokens: usize) => Some(tokens);

    /// Freeze the model that is fine-tuned, and train adapters of this rank
    #[arg(value_name = "RANK", value_parser = at_least_one, help_heading = "Adapters")]
    #[only(FineTuning, "a transformer that --from names")]
    lora: Option<usize> = lora(rank: usize) => Some(rank);

    /// Scale the adapters by this over their rank (default: twice the rank)
    #[arg(value_name = "X", value_parser = positive.map(Rate), help_heading = "Adapters")]
    #[only(FineTuning, "a transformer that --from names")]
    lora_alpha: Option<Rate> = lora_alpha(alpha: f64) => Some(Rate(alpha));

    /// Adapt only the layers with these names, such as q_proj,v_proj (default: every linear layer but the head)
    #[arg(value_name = "A,B", value_delimiter = ',', help_heading = "Adapters")]
    #[only(FineTuning, "a transformer that --from names")]
    lora_targets: Vec<String> = lora_targets(names: impl IntoIterator<Item: Into<String>>) => strings(names);

    /// How the frozen weights under the adapters are held; all but f32 compute in bf16 (default: f32)
    #[arg(value_name = "B", help_heading = "Adapters")]
    #[only(FineTuning, "a language model that --from names")]
    base: Option<WeightFormat> = base(format: WeightFormat) => Some(format);

    /// Save only the adapters, and no model with them merged in
    #[arg(help_heading = "Adapters")]
    #[only(FineTuning, "a language model that --from names")]
    adapter_only: bool = adapter_only() => true;
}

fn strings(names: impl IntoIterator<Item: Into<String>>) -> Vec<String> {
    names.into_iter().map(Into::into).collect()
}

impl RecipeOptions {
    /// Whether none is set.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Recipe {
    /// One of the [`Recipe::names`], such as `mlp`, `resnet18` or `gpt-tiny`; or `fine-tune`, in which the model and the
    /// data choose the task. Any other is an error in [`Recipe::start`].
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), options: RecipeOptions::default(), data_format_1: false }.seed(0)
    }

    /// The name of every recipe, built in or [registered](crate::register_recipe).
    pub fn names() -> Vec<&'static str> {
        let mut names = Vec::from_iter(registry::recipes().iter().map(|preset| preset.name));
        let mut seen = std::collections::BTreeSet::new();
        names.retain(|&name| seen.insert(name));
        names
    }

    /// What the command line calls it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs for this many passes over the data, in place of any earlier length.
    pub fn epochs(mut self, epochs: usize) -> Self {
        self.options.length = Some(Length { epochs: Some(epochs), steps: None });
        self
    }

    /// Runs exactly this many steps, in place of any earlier length. The schedule spans them.
    pub fn steps(mut self, steps: usize) -> Self {
        self.options.length = Some(Length { epochs: None, steps: Some(steps) });
        self
    }

    /// The seed that the run will have. What is held out does not depend on it.
    pub fn chosen_seed(&self) -> u64 {
        self.options.seed.unwrap_or(0)
    }

    /// The files that it reads, and the folder of its model. A folder of images may have a run beside them.
    pub(super) fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        let RecipeOptions { data, test_data, from, tokenizer, .. } = &self.options;
        data.iter().filter(|data| !data.is_dir()).chain(test_data).chain(from).chain(tokenizer)
    }

    /// The same, with paths that mean the same from any folder.
    pub(super) fn anchored(&self) -> Self {
        let mut recipe = self.clone();
        let RecipeOptions { data, test_data, from, tokenizer, .. } = &mut recipe.options;
        for (path, names) in [(data, &BUILT_IN_DATA[..]), (test_data, &[]), (from, &[]), (tokenizer, &[])] {
            let is_name =
                |path: &Path| path.to_str().is_some_and(|text| names.contains(&text) || text.starts_with("hf:"));
            path.update(path.as_deref().filter(|path| !is_name(path)).and_then(|path| std::path::absolute(path).ok()));
        }
        recipe
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let names = Self::names();
        let unknown = || invalid(format!("there is no recipe `{name}`; expected one of {}", names.join(", ")));
        names.contains(&name).then(|| Self::new(name)).ok_or_else(unknown)
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
