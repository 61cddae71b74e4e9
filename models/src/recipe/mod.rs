//! What to train, on what, and how.

pub(crate) mod fit;
mod images;
mod start;
mod table;
mod text;

use std::fmt;
use std::num::ParseFloatError;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tefra::{DType, Error, Result};
use tefra_datasets::{Decimal, Task, TextEncoding};

use crate::training::invalid;

const BUILT_IN_DATA: [&str; 3] = ["fashion-mini", "fashion-mnist", "shakespeare"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    #[default]
    Mlp,
    Cnn,
    Resnet18,
    GptTiny,
    GptChar,
    Gpt2,
    Llama,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Length {
    Epochs(usize),
    Steps(usize),
}

/// A learning rate. It is saved as text, since readers of JSON may round the last bit of a number.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct Rate(f64);

impl From<Rate> for String {
    fn from(rate: Rate) -> Self {
        format!("{:e}", rate.0)
    }
}

impl TryFrom<String> for Rate {
    type Error = ParseFloatError;

    fn try_from(text: String) -> Result<Self, ParseFloatError> {
        text.parse().map(Self)
    }
}

/// A dtype, saved by its name.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&'static str")]
struct Precision(DType);

impl From<Precision> for &'static str {
    fn from(precision: Precision) -> Self {
        precision.0.name()
    }
}

impl TryFrom<String> for Precision {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let known = DType::ALL.iter().find(|dtype| dtype.name() == name);
        known.map(|&dtype| Self(dtype)).ok_or_else(|| format!("there is no precision {name:?}"))
    }
}

/// A model, its data and the settings that train it: what `tefra train` is told. It parses from, and displays as, its
/// name. The book's page on the command has each recipe's settings.
///
/// A setting that does not apply to the data, such as a target for images, is an error in [`Recipe::start`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[must_use]
pub struct Recipe {
    name: Kind,
    data: Option<PathBuf>,
    from: Option<PathBuf>,
    length: Option<Length>,
    batch_size: Option<usize>,
    learning_rate: Option<Rate>,
    precision: Option<Precision>,
    reduce_as: Option<Precision>,
    seed: u64,
    validate_every: Option<usize>,
    image_size: Option<usize>,
    no_augment: bool,
    target: Option<String>,
    task: Option<Task>,
    ignore: Vec<String>,
    categorical: Vec<String>,
    numeric: Vec<String>,
    decimal: Option<Decimal>,
    encoding: Option<TextEncoding>,
    tokenizer: Option<PathBuf>,
    context: Option<usize>,
    lora: Option<usize>,
    /// Whether the data is read, split and checked as in a run of format 1, whose recipe lacks this key.
    #[serde(default = "absent_means_yes")]
    data_format_1: bool,
}

fn absent_means_yes() -> bool {
    true
}

impl Recipe {
    /// Trains an [`Mlp`](crate::Mlp) on images or a table.
    pub fn mlp() -> Self {
        Self::of(Kind::Mlp)
    }

    /// Trains a [`Cnn`](crate::Cnn) on images.
    pub fn cnn() -> Self {
        Self::of(Kind::Cnn)
    }

    /// Trains a ResNet-18 on augmented images.
    pub fn resnet18() -> Self {
        Self::of(Kind::Resnet18)
    }

    /// Trains a GPT of [`GptConfig::tiny`](crate::GptConfig::tiny) on text, as nanoGPT does on a CPU.
    pub fn gpt_tiny() -> Self {
        Self::of(Kind::GptTiny)
    }

    /// Trains a GPT of [`GptConfig::char`](crate::GptConfig::char) on text, as nanoGPT does on a GPU.
    pub fn gpt_char() -> Self {
        Self::of(Kind::GptChar)
    }

    /// Trains a GPT of the smallest GPT-2's sizes on text. It suits [`Recipe::fine_tune`].
    pub fn gpt2() -> Self {
        Self::of(Kind::Gpt2)
    }

    /// Trains a Llama of SmolLM2-135M's sizes on text. It suits [`Recipe::fine_tune`].
    pub fn llama() -> Self {
        Self::of(Kind::Llama)
    }

    /// Every recipe.
    pub fn all() -> Vec<Self> {
        [Kind::Mlp, Kind::Cnn, Kind::Resnet18, Kind::GptTiny, Kind::GptChar, Kind::Gpt2, Kind::Llama]
            .map(Self::of)
            .into()
    }

    fn of(name: Kind) -> Self {
        Self { name, ..Self::default() }
    }

    /// What the command line calls it.
    pub fn name(&self) -> &'static str {
        match self.name {
            Kind::Mlp => "mlp",
            Kind::Cnn => "cnn",
            Kind::Resnet18 => "resnet18",
            Kind::GptTiny => "gpt-tiny",
            Kind::GptChar => "gpt-char",
            Kind::Gpt2 => "gpt2",
            Kind::Llama => "llama",
        }
    }

    /// A built-in name or a path. The default is `fashion-mini` for images, and `shakespeare` for text.
    pub fn data(self, source: impl Into<PathBuf>) -> Self {
        Self { data: Some(source.into()), ..self }
    }

    /// Fine-tunes this model, a folder or `hf:owner/name`, in place of the recipe's own. It keeps its preprocessing,
    /// tokenizer or encoding, and a model of images gets a new head if the classes are not its own.
    pub fn fine_tune(self, model: impl Into<PathBuf>) -> Self {
        Self { from: Some(model.into()), ..self }
    }

    /// Runs for this many passes over the data, in place of any earlier length.
    pub fn epochs(self, epochs: usize) -> Self {
        Self { length: Some(Length::Epochs(epochs)), ..self }
    }

    /// Runs exactly this many steps, in place of any earlier length. The schedule spans them.
    pub fn steps(self, steps: usize) -> Self {
        Self { length: Some(Length::Steps(steps)), ..self }
    }

    /// The images, rows or windows of text in a step.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size: Some(batch_size), ..self }
    }

    /// The peak of the schedule.
    pub fn learning_rate(self, learning_rate: f64) -> Self {
        Self { learning_rate: Some(Rate(learning_rate)), ..self }
    }

    /// Trains in mixed precision, `bf16` or `f16`; see [`Training::in_precision`](crate::Training::in_precision). The
    /// default is `f32`.
    pub fn precision(self, precision: DType) -> Self {
        Self { precision: Some(Precision(precision)), ..self }
    }

    /// The dtype in which several ranks send their gradients: `f32`, the default, or `bf16`.
    pub fn reduce_as(self, dtype: DType) -> Self {
        Self { reduce_as: Some(Precision(dtype)), ..self }
    }

    /// The seed of the first weights, the order of the data, dropout and augmentation. The default is 0. What is held out
    /// does not depend on it.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The seed that the run will have.
    pub fn chosen_seed(&self) -> u64 {
        self.seed
    }

    /// The steps between validations.
    pub fn validate_every(self, steps: usize) -> Self {
        Self { validate_every: Some(steps), ..self }
    }

    /// Makes every image a square with this side.
    pub fn image_size(self, side: usize) -> Self {
        Self { image_size: Some(side), ..self }
    }

    /// Turns off `resnet18`'s crops, flips and cutout: for images, such as digits, whose class they would change.
    pub fn no_augment(self) -> Self {
        Self { no_augment: true, ..self }
    }

    /// The column of a table to predict.
    pub fn target(self, column: impl Into<String>) -> Self {
        Self { target: Some(column.into()), ..self }
    }

    /// Whether the target is classes or numbers, where that should not be inferred.
    pub fn task(self, task: Task) -> Self {
        Self { task: Some(task), ..self }
    }

    /// Leaves out these columns of a table, besides any named before.
    pub fn ignore(mut self, columns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.ignore.extend(columns.into_iter().map(Into::into));
        self
    }

    /// Reads these columns of a table as categories, though they look like numbers; besides any named before.
    pub fn categorical(mut self, columns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.categorical.extend(columns.into_iter().map(Into::into));
        self
    }

    /// Keeps these columns of a table as numbers, though they look like row numbers; besides any named before.
    pub fn numeric(mut self, columns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.numeric.extend(columns.into_iter().map(Into::into));
        self
    }

    /// How a table's numbers are written, where they do not settle it themselves.
    pub fn decimal(self, decimal: Decimal) -> Self {
        Self { decimal: Some(decimal), ..self }
    }

    /// The encoding of a text or a table that has no byte order mark. The default is UTF-8.
    pub fn encoding(self, encoding: TextEncoding) -> Self {
        Self { encoding: Some(encoding), ..self }
    }

    /// The `tokenizer.json` of a new language model. The default is a token for each character.
    pub fn tokenizer(self, path: impl Into<PathBuf>) -> Self {
        Self { tokenizer: Some(path.into()), ..self }
    }

    /// The tokens in a window of text, and so the context of a new language model.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// Freezes the language model of [`Recipe::fine_tune`], and trains adapters of this rank.
    pub fn lora(self, rank: usize) -> Self {
        Self { lora: Some(rank), ..self }
    }

    /// The files that it reads, and the folder of its model. A folder of images may have a run beside them.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        self.data.iter().filter(|data| !data.is_dir()).chain(&self.from).chain(&self.tokenizer)
    }

    /// The same, with paths that mean the same from any folder.
    fn anchored(&self) -> Self {
        let anchor = |path: &Option<PathBuf>, names: &[&str]| {
            let path: &Path = path.as_ref()?;
            let is_name = path.to_str().is_some_and(|text| names.contains(&text) || text.starts_with("hf:"));
            Some(std::path::absolute(path).ok().filter(|_| !is_name).unwrap_or_else(|| path.into()))
        };
        let (data, from) = (anchor(&self.data, &BUILT_IN_DATA), anchor(&self.from, &[]));
        Self { data, from, tokenizer: anchor(&self.tokenizer, &[]), ..self.clone() }
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::all().into_iter().find(|recipe| recipe.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::all().iter().map(Self::name).collect();
            invalid(format!("there is no recipe `{name}`; expected one of {}", names.join(", ")))
        })
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
