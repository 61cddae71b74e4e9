//! Applying a model to images, or to the rows of a table.

use std::path::{Path, PathBuf};

use tefra::Result;
use tefra::prelude::*;
use tefra_datasets::{ReadOptions, Table};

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
        let mut predictions = Vec::new();
        let keep = |prediction| {
            predictions.push(prediction);
            Ok(())
        };
        self.predict_each(inputs, top, reading, keep).map(|()| predictions)
    }

    /// As [`Pretrained::predict_with`], handing over each prediction as it is made: for more than memory holds.
    pub fn predict_each(
        &self,
        inputs: &[impl AsRef<Path>],
        top: usize,
        reading: ReadOptions,
        mut take: impl FnMut(Prediction) -> Result<()>,
    ) -> Result<()> {
        let paths: Vec<&Path> = inputs.iter().map(AsRef::as_ref).collect();
        match &self.inputs {
            Inputs::Images(preprocessing, _) => {
                for paths in paths.chunks(IMAGES_AT_ONCE) {
                    let guesses = self.guesses(&preprocessing.load(paths, &self.device())?, top)?;
                    for (path, top) in paths.iter().zip(guesses) {
                        take(Prediction { input: path.into(), line: None, top, value: None, notes: Vec::new() })?;
                    }
                }
                Ok(())
            }
            Inputs::Table(encoding) => paths.into_iter().try_for_each(|path| {
                self.predict_rows(path, &encoding.read_inputs_with(path, reading)?, top, &mut take)
            }),
            Inputs::Text(..) => Err(self.unsuited("predicting", "images or of a table")),
        }
    }

    fn predict_rows(
        &self,
        path: &Path,
        table: &Table,
        top: usize,
        take: &mut dyn FnMut(Prediction) -> Result<()>,
    ) -> Result<()> {
        let (encoding, mut notes) = (table.encoding(), table.notes().to_vec());
        let at_once = (INPUTS_AT_ONCE / encoding.features()).clamp(1, 4096);
        for first in (0..table.len()).step_by(at_once) {
            let rows = table.inputs_in(first..table.len().min(first + at_once), &self.device());
            let answers: Vec<_> = if encoding.class_names().is_some() {
                self.guesses(&rows, top)?.into_iter().map(|top| (top, None)).collect()
            } else {
                let outputs = self.inferring(|| self.forward(&rows)).to_vec()?;
                check_finite(&outputs)?;
                outputs.into_iter().map(|output| (Vec::new(), Some(encoding.to_number(output)))).collect()
            };
            for (&line, (top, value)) in table.lines()[first..].iter().zip(answers) {
                take(Prediction {
                    input: path.into(),
                    line: Some(line),
                    top,
                    value,
                    notes: std::mem::take(&mut notes),
                })?;
            }
        }
        Ok(())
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
