//! What the model is for.

// ANCHOR: task
use std::path::Path;

use tefra::prelude::*;
use tefra::{Error, Result};
use tefra_datasets::ReadOptions;
use tefra_models::serde_json::{Value, json};
use tefra_models::{Checkpoint, Guess, Inputs, Model, ModelTask, Prediction};

/// Gives each line of a file one of several labels.
#[derive(Debug)]
pub struct LineClasses {
    /// The name of each class.
    pub labels: Vec<String>,
}

/// The bytes of some texts, padded to the longest, and the mask that is 0 at the padding.
pub fn encode(texts: &[&str], device: &Device) -> [Tensor; 2] {
    let length = texts.iter().map(|text| text.len()).fold(1, usize::max);
    let padded = |text: &&str| Vec::from_iter((0..length).map(|at| text.as_bytes().get(at).copied()));
    let bytes = texts.iter().flat_map(padded);
    let (ids, mask): (Vec<_>, Vec<_>) =
        bytes.map(|byte| (byte.map_or(0, i64::from), i64::from(byte.is_some()))).unzip();
    [ids, mask].map(|values| Tensor::from_slice(&values, [texts.len(), length], device))
}

impl ModelTask for LineClasses {
    fn name() -> &'static str {
        "line-classes"
    }

    fn subject(&self) -> &'static str {
        "lines of text"
    }

    fn open(checkpoint: &Checkpoint<'_>) -> Result<Self> {
        let labels: Vec<String> = checkpoint.config.required("labels")?;
        checkpoint.config.check_size("labels", labels.len())?;
        Ok(Self { labels })
    }

    fn write_config(&self, _: &dyn Model, config: &mut Value) {
        config["labels"] = json!(self.labels);
    }

    fn outputs(&self) -> Option<usize> {
        Some(self.labels.len())
    }

    fn class_names(&self) -> &[String] {
        &self.labels
    }

    fn predict(
        &self,
        network: &dyn Model,
        files: &[&Path],
        top: usize,
        _: ReadOptions,
        take: &mut dyn FnMut(Prediction) -> Result<()>,
    ) -> Result<()> {
        for &file in files {
            let text = std::fs::read_to_string(file).map_err(|cause| Error::io(file, cause))?;
            for (index, line) in text.lines().enumerate() {
                let [ids, mask] = encode(&[line], &network.device());
                let logits = network.infer(|| network.forward_with(Inputs::new(&ids).mask(&mask)));
                let guesses = Guess::likeliest(&self.labels, &logits.softmax(-1).to_vec()?, top);
                let mut prediction = Prediction::default();
                (prediction.input, prediction.line, prediction.top) = (file.into(), Some(index + 1), guesses);
                take(prediction)?;
            }
        }
        Ok(())
    }
}
// ANCHOR_END: task
