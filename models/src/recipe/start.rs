//! From a recipe to a run: what all kinds of data share.

use std::path::Path;

use indicatif::HumanCount;
use serde::Serialize;
use serde_json::json;
use tefra::Result;
use tefra::prelude::*;
use tefra::ranks::World;
use tefra_datasets::{DataKind, Dataset};

use super::{Kind, Length, Precision, Rate, Recipe};
use crate::training::{Pass, check_precision, invalid};
use crate::{Pretrained, Training};

/// A run, and what its data and its schedule turned out to be.
pub struct Started {
    pub training: Training<Pretrained>,
    pub rate: f64,
    /// What speed is counted in, and how many of them a step has.
    pub unit: (&'static str, usize),
    /// A line on the data.
    pub data: String,
    pub notes: Vec<String>,
    /// Tells this data from other data of the same size.
    pub fingerprint: u32,
}

impl Recipe {
    /// Reads the data, seeds this thread's generator, and makes a model that is sized to the data, or opens the one to
    /// fine-tune. No step runs yet.
    ///
    /// It fails if the settings leave no step to run, or the data, the model and the settings do not suit each other.
    /// If the device has a declared machine that a step would not fit, it fails before anything is allocated.
    pub fn start(&self, device: &Device) -> Result<Training<Pretrained>> {
        self.start_among(&World::alone(), device)
    }

    /// As [`Recipe::start`], for one of several ranks. They divide each batch, and the held-out data.
    pub fn start_among(&self, world: &World, device: &Device) -> Result<Training<Pretrained>> {
        let is_language = !matches!(self.name, Kind::Mlp | Kind::Cnn | Kind::Resnet18);
        let source =
            self.data.as_deref().unwrap_or(Path::new(if is_language { "shakespeare" } else { "fashion-mini" }));
        let kind = match DataKind::of(source)? {
            // Only the ending of its name says that such a file is text.
            DataKind::Text if self.target.is_some() && !is_language => DataKind::Table,
            kind => kind,
        };
        self.check(kind)?;
        self.admit(world.ranks(), device)?;
        let base = self.from.as_ref().map(|model| Pretrained::open(model, device)).transpose()?;
        tefra::seed(self.seed);
        let started = match kind {
            DataKind::Images if !is_language => self.start_on_images(source, base, world, device),
            DataKind::Table if self.name == Kind::Mlp => self.start_on_table(source, base, world, device),
            DataKind::Text if is_language => self.start_on_text(source, base, world, device),
            _ => Err(invalid(format!(
                "{self} does not train on {kind}, which is what {} holds; mlp takes images or a table, cnn and \
                 resnet18 take images, and the others take text",
                source.display()
            ))),
        };
        let training = self.complete(source, started?);
        let (batch_size, ranks) = (training.batch_size(), world.ranks());
        if batch_size < ranks {
            return Err(invalid(format!(
                "the batch size is {batch_size}; expected at least {ranks}, one for each rank"
            )));
        }
        let facts: String = training.facts.iter().map(|(name, value)| format!("\n{name} = {value}")).collect();
        world.agree(&format!("comparing their settings and data{facts}"), 0).map(|_| training)
    }

    fn check(&self, kind: DataKind) -> Result<()> {
        let (is_new, is_tuned) = (self.from.is_none(), self.from.is_some());
        let (is_table, is_text) = (kind == DataKind::Table, kind == DataKind::Text);
        let new_table = (is_table && is_new, "a new model of a table");
        let settings = [
            ("--image-size", self.image_size.is_some(), (kind == DataKind::Images && is_new, "a new model of images")),
            ("--no-augment", self.no_augment, (self.name == Kind::Resnet18, "resnet18")),
            ("--target", self.target.is_some(), (is_table, "a table")),
            ("--decimal", self.decimal.is_some(), (is_table, "a table")),
            ("--encoding", self.encoding.is_some(), (is_table || is_text, "a table or text")),
            ("--task", self.task.is_some(), new_table),
            ("--ignore", !self.ignore.is_empty(), new_table),
            ("--categorical", !self.categorical.is_empty(), new_table),
            ("--numeric", !self.numeric.is_empty(), new_table),
            ("--context", self.context.is_some(), (is_text, "text")),
            ("--tokenizer", self.tokenizer.is_some(), (is_text && is_new, "a new model of text")),
            ("--lora", self.lora.is_some(), (is_text && is_tuned, "a model of text that --from names")),
        ];
        if let Some((flag, _, (_, subject))) = settings.iter().find(|&&(_, is_set, (applies, _))| is_set && !applies) {
            return Err(invalid(format!("{flag} applies only to {subject}")));
        }
        let length = self.length.map(|(Length::Epochs(count) | Length::Steps(count))| count);
        let counts = [
            ("length of the run", length),
            ("batch size", self.batch_size),
            ("interval of validation", self.validate_every),
            ("size of the images", self.image_size),
            ("context", self.context),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            return Err(invalid(format!("the {name} is 0; expected at least 1")));
        }
        self.precision.map_or(Ok(()), |Precision(precision)| check_precision(precision))?;
        if let Some(Precision(dtype)) = self.reduce_as.filter(|dtype| !matches!(dtype.0, DType::F32 | DType::BF16)) {
            return Err(invalid(format!("gradients are to be sent as {dtype}; expected f32 or bf16")));
        }
        match self.learning_rate {
            Some(Rate(rate)) if !(rate.is_finite() && rate > 0.0) => {
                Err(invalid(format!("the learning rate is {rate}; expected a positive number")))
            }
            _ => Ok(()),
        }
    }

    fn complete(&self, source: &Path, started: Started) -> Training<Pretrained> {
        let Started { training, rate, unit, data, notes, fingerprint } = started;
        let precision = self.precision.map_or(DType::F32, |Precision(precision)| precision);
        let training = self.reduce_as.iter().fold(training, |training, dtype| training.reduce_as(dtype.0));
        let mut training = training.in_precision(precision).saved_by(|model, folder| model.save(folder));
        let facts = [
            ("recipe", json!(self.name())),
            ("seed", json!(self.seed)),
            ("learning_rate", json!(Rate(rate))),
            ("fine_tuning", json!(self.from.is_some())),
            ("no_augment", json!(self.no_augment)),
            ("lora", json!(self.lora)),
            ("step_size", json!(unit.1)),
            ("data_checksum", json!(format!("{fingerprint:08x}"))),
        ];
        training.facts.extend(facts.map(|(name, value)| (name.into(), value)));
        training.validate_every = self.validate_every.or(training.validate_every);
        training.unit = unit;
        training.model_files = training.model().reserved_files();
        training.recipe = Some(self.anchored());
        training.notes = [format!("{}: {data}", source.display())].into_iter().chain(notes).collect();
        training
    }

    pub(super) fn rate_or(&self, default: f64) -> f64 {
        self.learning_rate.map_or(default, |Rate(rate)| rate)
    }

    /// The batch size for a training set of this many items; the default shrinks to a small one.
    pub(super) fn batch_size_or(&self, default: usize, items: usize, noun: &str) -> Result<usize> {
        let batch_size = self.batch_size.unwrap_or(default.min(items));
        match (1..=items).contains(&batch_size) {
            true => Ok(batch_size),
            false => {
                Err(invalid(format!("the batch size is {batch_size}; expected 1 to {items}, the training {noun}")))
            }
        }
    }

    pub(super) fn steps_or(&self, default: Length, steps_per_epoch: usize) -> usize {
        match self.length.unwrap_or(default) {
            Length::Epochs(epochs) => epochs.saturating_mul(steps_per_epoch),
            Length::Steps(steps) => steps,
        }
    }

    /// The error for a model to fine-tune that takes another kind of data.
    pub(super) fn unsuited_base(&self, kind: DataKind) -> tefra::Error {
        let model = self.from.as_deref().unwrap_or(Path::new("the model"));
        invalid(format!("{} is not a model of {kind}, which is what the data is", model.display()))
    }
}

/// AdamW with a weight decay of 0.01, under one cycle that rises for 15% of the steps.
pub fn one_cycle_adamw(rate: f64, steps: usize) -> optim::AdamW {
    optim::AdamW::new(optim::OneCycle::new(rate, steps as u64).rising(0.15)).weight_decay(0.01)
}

/// What validates a model on held-out images or rows, of `size` numbers each.
pub fn measure<D>(
    test: D,
    size: usize,
    world: &World,
) -> impl Fn(&Pretrained, &mut Pass) -> Result<Option<f64>> + use<D>
where
    D: Dataset<Batch = (Tensor, Tensor)> + Clone,
{
    let world = world.clone();
    move |model, pass| {
        let Some(tally) = model.tally(test.clone(), size, &world, pass)? else { return Ok(None) };
        pass.baseline = Some(model.scores(&tally).1);
        Ok(Some(tally.metric()))
    }
}

/// The first classes' names, quoted.
pub fn class_list(names: &[String]) -> String {
    const SHOWN: usize = 20;
    let shown = Vec::from_iter(names.iter().take(SHOWN).map(|name| format!("{name:?}"))).join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

/// The sizes of both parts of some data, in words.
pub fn sizes(train: usize, test: usize, noun: &str) -> String {
    format!("{} {noun} to train on and {} held out", HumanCount(train as u64), HumanCount(test as u64))
}

/// A checksum of how data is read, and of some of its bytes.
pub fn fingerprint(reading: &impl Serialize, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(json!(reading).to_string().as_bytes());
    hasher.update(bytes);
    hasher.finalize()
}
