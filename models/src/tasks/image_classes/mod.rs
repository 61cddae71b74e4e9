//! Classifying images.

mod formats;
mod recipes;

use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use tefra::Result;
use tefra::prelude::*;
use tefra_datasets::{ImageOptions, Images, Preprocessing, ReadOptions};

use self::formats::PREPROCESSOR_CONFIG;
pub use self::recipes::RECIPES;
use super::supervised::{TestSet, calibration_batches, guesses};
use super::task::unsuited;
use super::{Evaluation, ModelTask, Part, Prediction};
use crate::checkpoint::Checkpoint;
use crate::error::invalid;
use crate::families::{Model, Network};
use crate::pretrained::Pretrained;

/// The images that are decoded and classified at once.
const IMAGES_AT_ONCE: usize = 16;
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
        self.task_as::<ImageClasses>().map(|task| &task.preprocessing)
    }

    /// Makes a model of images tell these classes apart. Unless they are its own, in the same order, it gets a new head
    /// with random weights.
    pub fn set_classes(&mut self, labels: Vec<String>) -> Result<()> {
        let task = self.task_as::<ImageClasses>().ok_or_else(|| unsuited("a new head", "images", self.task()))?.clone();
        if labels.is_empty() {
            return Err(invalid("a classifier needs at least one class"));
        }
        if task.labels != labels {
            let (_, head) = self.network.head_mut().ok_or_else(|| invalid("the model has no head to replace"))?;
            *head = nn::Linear::new(head.weight().shape()[1], labels.len(), &head.weight().device());
            self.task = Arc::new(ImageClasses { labels, ..task });
        }
        Ok(())
    }
}

impl ImageClasses {
    fn options(&self) -> ImageOptions {
        ImageOptions::new().preprocessing(self.preprocessing.clone()).classes(&self.labels)
    }
}

fn test_set(data: Images, labels: &[String]) -> TestSet<Images> {
    TestSet { input_size: data.shape().iter().product(), data, labels: labels.into(), scale: 1.0 }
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
                formats::read_transformers(checkpoint)?
            }
        };
        let holds_out_by_position = config.choice(HELD_OUT_BY, &[("position", true), ("content", false)])?;
        Ok(Self { preprocessing, labels, holds_out_by_position, preprocessor_file })
    }

    fn write_config(&self, network: &dyn Model, config: &mut Value) {
        let Self { preprocessing, labels, .. } = self;
        let published = match self.preprocessor_file {
            Some(_) => Some(formats::write_transformers(labels)),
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
