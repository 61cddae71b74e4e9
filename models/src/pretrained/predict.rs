//! Applying a model to images, or to the rows of a table.

use std::path::{Path, PathBuf};

use tefra::Result;
use tefra::prelude::*;
use tefra_datasets::ReadOptions;

use super::{Inputs, Pretrained};
use crate::sampling::check_finite;

/// The images that are decoded and classified at once.
const IMAGES_AT_ONCE: usize = 16;
/// The inputs of the rows that are predicted at once.
const INPUTS_AT_ONCE: usize = 1 << 20;

/// What a model says of one image or one row.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The file.
    pub input: PathBuf,
    /// For a table, the line of the file on which the row starts, from 1.
    pub line: Option<usize>,
    /// The likeliest classes, the likeliest first; none from a model of numbers.
    pub top: Vec<Guess>,
    /// From a model of numbers, its estimate in the target's units.
    pub value: Option<f64>,
    /// What was skipped, filled or inferred in reading a table. Only its first row has them.
    pub notes: Vec<String>,
}

/// A class, and how likely it is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Guess {
    /// Its number.
    pub class: usize,
    /// Its name.
    pub label: String,
    /// The softmax of the logits.
    pub probability: f32,
}

impl Pretrained {
    /// Classifies image files after the model's own preprocessing, or for a model of a table predicts each row of these
    /// CSV files. Each prediction has at most `top` classes.
    pub fn predict(&self, inputs: &[impl AsRef<Path>], top: usize) -> Result<Vec<Prediction>> {
        self.predict_with(inputs, top, ReadOptions::new())
    }

    /// As [`Pretrained::predict`], for tables in another encoding or with a chosen decimal mark.
    pub fn predict_with(
        &self,
        inputs: &[impl AsRef<Path>],
        top: usize,
        reading: ReadOptions,
    ) -> Result<Vec<Prediction>> {
        let paths: Vec<&Path> = inputs.iter().map(AsRef::as_ref).collect();
        let blank = |input: &Path| Prediction {
            input: input.into(),
            line: None,
            top: Vec::new(),
            value: None,
            notes: Vec::new(),
        };
        let mut predictions = Vec::new();
        match &self.inputs {
            Inputs::Images(preprocessing, _) => {
                for paths in paths.chunks(IMAGES_AT_ONCE) {
                    let guesses = self.guesses(&preprocessing.load(paths, &self.device())?, top)?;
                    predictions.extend(paths.iter().zip(guesses).map(|(path, top)| Prediction { top, ..blank(path) }));
                }
            }
            Inputs::Table(encoding) => {
                for path in paths {
                    let table = encoding.read_inputs_with(path, reading)?;
                    let (mut answers, at_once) = (Vec::new(), (INPUTS_AT_ONCE / encoding.features()).clamp(1, 4096));
                    for first in (0..table.len()).step_by(at_once) {
                        let rows = table.inputs_in(first..table.len().min(first + at_once), &self.device());
                        if encoding.class_names().is_some() {
                            answers.extend(self.guesses(&rows, top)?.into_iter().map(|top| (top, None)));
                        } else {
                            let outputs = self.inferring(|| self.forward(&rows)).to_vec()?;
                            check_finite(&outputs)?;
                            answers.extend(
                                outputs.into_iter().map(|output| (Vec::new(), Some(encoding.to_number(output)))),
                            );
                        }
                    }
                    let mut notes = table.notes().to_vec();
                    for (&line, (top, value)) in table.lines().iter().zip(answers) {
                        let notes = std::mem::take(&mut notes);
                        predictions.push(Prediction { line: Some(line), top, value, notes, ..blank(path) });
                    }
                }
            }
            Inputs::Text(..) => return Err(self.unsuited("predicting", "images or of a table")),
        }
        Ok(predictions)
    }

    /// The likeliest classes of each item of a batch.
    fn guesses(&self, batch: &Tensor, top: usize) -> Result<Vec<Vec<Guess>>> {
        let labels = self.class_names();
        let probabilities: Vec<f32> = self.inferring(|| self.forward(batch).softmax(-1)).to_vec()?;
        check_finite(&probabilities)?;
        let likeliest = |probabilities: &[f32]| {
            let mut classes: Vec<_> = (0..labels.len()).collect();
            classes.sort_by(|&a, &b| probabilities[b].total_cmp(&probabilities[a]));
            let guess = |class: usize| Guess { class, label: labels[class].clone(), probability: probabilities[class] };
            classes.into_iter().take(top).map(guess).collect()
        };
        Ok(probabilities.chunks(labels.len()).map(likeliest).collect())
    }
}
