//! The flags that change a recipe.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use tefra::DType;
use tefra_datasets::Task;
use tefra_models::Recipe;

use crate::options::{Precision, ReadingOptions, at_least_one, positive};

#[derive(Clone, Copy, ValueEnum)]
enum Sent {
    F32,
    Bf16,
}

impl Sent {
    fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
        }
    }
}

#[derive(Args)]
pub struct Settings {
    /// fashion-mini (built in), fashion-mnist, shakespeare, a folder of images, a text file or a CSV file
    /// [default: fashion-mini, or shakespeare for text]
    #[arg(long, value_name = "D")]
    data: Option<PathBuf>,

    /// Fine-tune this model: a folder, or hf:owner/name
    #[arg(long, value_name = "MODEL")]
    from: Option<PathBuf>,

    /// Passes over the training data [default: the recipe's]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    epochs: Option<usize>,

    /// Run exactly this many steps, whatever --epochs says
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    steps: Option<usize>,

    /// Images, rows or windows of text in a step [default: the recipe's]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    batch_size: Option<usize>,

    /// The peak of the learning rate's schedule [default: the recipe's]
    #[arg(long, value_name = "X", value_parser = positive)]
    learning_rate: Option<f64>,

    /// The dtype of products and convolutions; the weights stay in f32 [default: f32]
    #[arg(long, value_name = "P")]
    precision: Option<Precision>,

    /// Under mpirun, the dtype in which the ranks send their gradients [default: f32]
    #[arg(long, value_name = "DTYPE")]
    reduce_as: Option<Sent>,

    /// The seed of the first weights, the order of the data, dropout and augmentation [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Measure the model on the held-out data every N steps, as well as at the end
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    validate_every: Option<usize>,

    /// Make every image a square of N pixels a side
    #[arg(long, value_name = "N", value_parser = at_least_one, help_heading = "Images")]
    image_size: Option<usize>,

    /// Turn off resnet18's crops, flips and cutout
    #[arg(long, help_heading = "Images")]
    no_augment: bool,

    /// The column to predict
    #[arg(long, value_name = "COLUMN", help_heading = "Tables")]
    target: Option<String>,

    /// What the target is [default: inferred]
    #[arg(long, help_heading = "Tables")]
    task: Option<TaskName>,

    /// Leave out these columns
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = "Tables")]
    ignore: Vec<String>,

    /// Read these columns as categories, though they look like numbers
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = "Tables")]
    categorical: Vec<String>,

    /// Keep these columns as numbers, though they look like row numbers
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = "Tables")]
    numeric: Vec<String>,

    #[command(flatten)]
    reading: ReadingOptions,

    /// The tokenizer.json for a new model [default: a token for each character]
    #[arg(long, value_name = "FILE", help_heading = "Text")]
    tokenizer: Option<PathBuf>,

    /// Tokens in a window [default: the recipe's]
    #[arg(long, value_name = "N", value_parser = at_least_one, help_heading = "Text")]
    context: Option<usize>,

    /// With --from, freeze the model and train adapters of this rank
    #[arg(long, value_name = "RANK", value_parser = at_least_one, help_heading = "Text")]
    lora: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum TaskName {
    Classes,
    Numbers,
}

impl Settings {
    /// Takes out `--reduce-as`, for a command to which it means something without a recipe.
    pub fn take_reduce_as(&mut self) -> Option<DType> {
        self.reduce_as.take().map(Sent::dtype)
    }

    /// Changes what the flags name, and leaves the rest.
    pub fn apply(self, mut recipe: Recipe) -> Recipe {
        fn set<T>(recipe: Recipe, value: Option<T>, setter: fn(Recipe, T) -> Recipe) -> Recipe {
            value.into_iter().fold(recipe, setter)
        }
        let columns = |names: Vec<String>| (!names.is_empty()).then_some(names);
        let task = self.task.map(|name| match name {
            TaskName::Classes => Task::Classes,
            TaskName::Numbers => Task::Numbers,
        });
        let sent = self.reduce_as.map(Sent::dtype);
        recipe = set(recipe, self.data, Recipe::data);
        recipe = set(recipe, self.from, Recipe::fine_tune);
        recipe = set(recipe, self.epochs, Recipe::epochs);
        recipe = set(recipe, self.steps, Recipe::steps);
        recipe = set(recipe, self.batch_size, Recipe::batch_size);
        recipe = set(recipe, self.learning_rate, Recipe::learning_rate);
        recipe = set(recipe, self.precision.map(Precision::dtype), Recipe::precision);
        recipe = set(recipe, sent, Recipe::reduce_as);
        recipe = set(recipe, self.seed, Recipe::seed);
        recipe = set(recipe, self.validate_every, Recipe::validate_every);
        recipe = set(recipe, self.image_size, Recipe::image_size);
        recipe = set(recipe, self.target, Recipe::target);
        recipe = set(recipe, task, Recipe::task);
        recipe = set(recipe, columns(self.ignore), Recipe::ignore);
        recipe = set(recipe, columns(self.categorical), Recipe::categorical);
        recipe = set(recipe, columns(self.numeric), Recipe::numeric);
        recipe = set(recipe, self.reading.options().decimal, Recipe::decimal);
        recipe = set(recipe, self.reading.encoding, Recipe::encoding);
        recipe = set(recipe, self.tokenizer, Recipe::tokenizer);
        recipe = set(recipe, self.context, Recipe::context);
        recipe = set(recipe, self.lora, Recipe::lora);
        if self.no_augment { recipe.no_augment() } else { recipe }
    }
}
