//! Classifying images.

mod formats;
mod recipes;

use std::path::Path;

use serde_json::{Value, json};
use tefra::Result;
use tefra::prelude::*;
use tefra_datasets::{DataKind, ImageOptions, Images, Preprocessing, ReadOptions};

pub use self::recipes::{FINE_TUNING, RECIPES};
use super::image_processor::{PREPROCESSOR_CONFIG, read_preprocessor};
use super::labels::{read_labels, write_labels};
use super::supervised::{TestSet, calibration_batches, guesses};
use super::{Evaluation, ImageEmbeddings, ModelTask, Part, Prediction};
use crate::checkpoint::Checkpoint;
use crate::families::{Model, Network};
use crate::pretrained::Pretrained;
use crate::train::{Preset, RecipeOptions};

/// The images that are decoded and classified at once.
pub const IMAGES_AT_ONCE: usize = 16;
/// A config that lacks this key is of format 1, or is not Tefra's.
const HELD_OUT_BY: &str = "held_out_by";

/// The task of giving an image one of several labels.
#[derive(Clone, Debug)]
pub struct ImageClasses {
    preprocessing: Preprocessing,
    labels: Vec<String>,
    /// Whether its run was of format 1, which held images out by their position.
    holds_out_by_position: bool,
    /// If the model came from `transformers`, its `preprocessor_config.json`.
    preprocessor_file: Option<Vec<u8>>,
}

impl Pretrained {
    /// A classifier of images, with a label for each class.
    ///
    /// # Panics
    /// If the network is a language model, or has another number of classes.
    #[track_caller]
    pub fn for_images(network: impl Into<Network>, preprocessing: Preprocessing, labels: Vec<String>) -> Self {
        let network = network.into();
        assert!(!network.is_causal(), "for_images: expected a classifier, but got a language model");
        Self::new(
            network,
            ImageClasses { preprocessing, labels, holds_out_by_position: false, preprocessor_file: None },
        )
    }

    /// For a model of images, what must be done to them.
    pub fn preprocessing(&self) -> Option<&Preprocessing> {
        preprocessing_of(self.task())
    }
}

/// That of either task on images.
pub fn preprocessing_of(task: &dyn ModelTask) -> Option<&Preprocessing> {
    let embedding = || task.downcast_ref::<ImageEmbeddings>().map(|task| &task.preprocessing);
    task.downcast_ref::<ImageClasses>().map(|task| &task.preprocessing).or_else(embedding)
}

impl ImageClasses {
    /// One that reads images as another task does, if that reads images.
    pub(crate) fn with_labels(task: &dyn ModelTask, labels: Vec<String>) -> Option<Self> {
        let file = task.files().into_iter().find(|(name, _)| *name == PREPROCESSOR_CONFIG);
        Some(Self {
            preprocessing: preprocessing_of(task)?.clone(),
            labels,
            holds_out_by_position: task.downcast_ref::<Self>().is_some_and(|task| task.holds_out_by_position),
            preprocessor_file: file.map(|(_, contents)| contents.into()),
        })
    }

    fn options(&self) -> ImageOptions {
        ImageOptions::new().preprocessing(self.preprocessing.clone()).classes(&self.labels)
    }
}

fn test_set(data: Images, labels: &[String]) -> TestSet<Images> {
    TestSet { input_size: data.shape().iter().product(), data, labels: labels.into(), mean: 0.0, scale: 1.0 }
}

impl ModelTask for ImageClasses {
    fn name() -> &'static str {
        "image-classes"
    }

    fn open(checkpoint: &Checkpoint<'_>) -> Result<Self> {
        let (config, mut preprocessor_file) = (checkpoint.config, None);
        let (preprocessing, labels) = match config.model_type()? {
            "timm_wrapper" => formats::read_timm(config)?,
            name if name.starts_with("tefra-") || config.get("preprocessing").is_some() => formats::read_own(config)?,
            _ => {
                preprocessor_file = checkpoint.bytes(PREPROCESSOR_CONFIG)?;
                config.only("problem_type", "single_label_classification")?;
                (read_preprocessor(checkpoint)?, read_labels(config)?)
            }
        };
        let holds_out_by_position = config.choice(HELD_OUT_BY, &[("position", true), ("content", false)])?;
        Ok(Self { preprocessing, labels, holds_out_by_position, preprocessor_file })
    }

    /// Columns of paths are for pairs, and that recipe says why it cannot be used.
    fn fine_tuning(options: &RecipeOptions) -> Option<Preset> {
        let is_table =
            options.data.as_ref().is_some_and(|data| DataKind::of(data).is_ok_and(|kind| kind != DataKind::Text));
        (is_table && options.target.is_none()).then(super::embeddings::pair_fine_tuning::<ImageEmbeddings>)
    }

    fn write_config(&self, network: &dyn Model, config: &mut Value) {
        let Self { preprocessing, labels, .. } = self;
        let published = match self.preprocessor_file {
            Some(_) => {
                let mut published = Value::Object(
                    config
                        .get("architectures")
                        .map(|class| ("architectures".into(), class.clone()))
                        .into_iter()
                        .collect(),
                );
                write_labels(labels, &mut published);
                Some(published)
            }
            None => network.downcast_ref().and_then(|resnet| formats::write_timm(resnet, preprocessing, labels)),
        };
        match published {
            Some(published) => *config = published,
            None => (config["preprocessing"], config["labels"]) = (json!(preprocessing), json!(labels)),
        }
        config[HELD_OUT_BY] = if self.holds_out_by_position { "position" } else { "content" }.into();
    }

    fn subject(&self) -> &'static str {
        "images"
    }

    fn files(&self) -> Vec<(&'static str, &[u8])> {
        self.preprocessor_file.iter().map(|contents| (PREPROCESSOR_CONFIG, &contents[..])).collect()
    }

    fn input_shape(&self) -> Option<[usize; 3]> {
        Some(self.preprocessing.shape())
    }

    fn outputs(&self) -> Option<usize> {
        Some(self.labels.len())
    }

    fn class_names(&self) -> &[String] {
        &self.labels
    }

    fn evaluate(&self, network: &dyn Model, source: &Path, part: Part, _: ReadOptions) -> Result<Evaluation> {
        let options = self.options().for_scoring().format_1(self.holds_out_by_position);
        let (images, notes) = match part {
            Part::All => Images::for_evaluation(source, &options)?,
            Part::HeldOut => Images::open_with(source, &options).map(|data| (data.test, data.notes))?,
        };
        test_set(images, &self.labels).evaluate(network, "image", notes)
    }

    fn predict(
        &self,
        network: &dyn Model,
        inputs: &[&Path],
        top: usize,
        _: ReadOptions,
        take: &mut dyn FnMut(Prediction) -> Result<()>,
    ) -> Result<()> {
        for paths in inputs.chunks(IMAGES_AT_ONCE) {
            let batch = self.preprocessing.load(paths, &network.device())?;
            for (path, top) in paths.iter().zip(guesses(network, &self.labels, &batch, top)?) {
                take(Prediction { input: path.into(), top, ..Prediction::default() })?;
            }
        }
        Ok(())
    }

    fn calibration_inputs(&self, network: &dyn Model, data: Option<&Path>, _: ReadOptions) -> Result<Vec<Tensor>> {
        let Some(source) = data else { return Ok(Vec::new()) };
        let images = Images::open_with(source, &self.options())?.train;
        calibration_batches(images, self.preprocessing.shape().iter().product(), &network.device())
    }
}
