//! Classes or a number from a text, or from a pair of texts.

mod examples;
mod recipe;

use std::path::{Path, PathBuf};

use serde_json::Value;
use tefra::Result;
use tefra::prelude::*;
use tefra_datasets::{ReadOptions, Task, TextEncoder, TextInput, TextTable, TokenBatch, Tokenizer};

use self::examples::LabelledTexts;
pub use self::recipe::FINE_TUNING;
use super::fine_tuning::{Subset, TrainedOn};
use super::labels::{read_labels, write_labels};
use super::supervised::rmse;
use super::task::unsuited;
use super::text_inputs::{self, TextInputs, TextOutput, TextPipeline};
use super::{Evaluation, Guess, ModelTask, Part, Prediction, Score};
use crate::checkpoint::Checkpoint;
use crate::error::invalid;
use crate::families::{Inputs, Model};
use crate::pretrained::Pretrained;
use crate::train::{Preset, RecipeOptions};

/// What the logits stand for: `problem_type` in `transformers`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Problem {
    OneLabel,
    SeveralLabels,
    Number,
}

const PROBLEMS: [(&str, Problem); 3] = [
    ("single_label_classification", Problem::OneLabel),
    ("multi_label_classification", Problem::SeveralLabels),
    ("regression", Problem::Number),
];

/// The task of giving a text, or a pair of texts, a label or a number.
#[derive(Clone, Debug)]
pub struct TextClasses {
    pub(super) inputs: TextInputs,
    problem: Problem,
    /// One for each logit.
    labels: Vec<String>,
    trained_on: Option<TrainedOn>,
}

impl Pretrained {
    /// Classifies texts or pairs of texts, or gives each its number. The predictions are in the inputs' order, each with at most
    /// `top` classes.
    ///
    /// ```no_run
    /// # use tefra::prelude::*;
    /// # use tefra_models::Pretrained;
    /// let model = Pretrained::open("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english", &Device::best()?)?;
    /// assert_eq!(model.predict_texts(["A joy to read."], 1)?[0].top[0].label, "POSITIVE");
    /// # Ok::<(), tefra::Error>(())
    /// ```
    pub fn predict_texts(
        &self,
        texts: impl IntoIterator<Item: Into<TextInput>>,
        top: usize,
    ) -> Result<Vec<Prediction>> {
        let task: &TextClasses = self.task_as().ok_or_else(|| needs_a_classifier(self.task()))?;
        let (texts, mut predictions) = (Vec::from_iter(texts.into_iter().map(Into::into)), Vec::new());
        texts.iter().try_for_each(|input: &TextInput| task.check_arity(1 + usize::from(input.pair.is_some())))?;
        task.run(self.network(), texts.into_iter().map(|text| (text, None)), Vec::new(), &mut |output| {
            predictions.push(task.prediction(output, PathBuf::new(), top));
            Ok(())
        })?;
        Ok(predictions)
    }
}

/// The error for predicting from texts with a model of another task.
pub(super) fn needs_a_classifier(task: &dyn ModelTask) -> tefra::Error {
    match TextInputs::of(task, "predicting from a text") {
        Ok(_) => invalid(
            "the checkpoint has no head that classifies a whole text; train one with `tefra train --from MODEL --data TABLE \
             --target COLUMN`, or use `tefra embed`",
        ),
        Err(error) => error,
    }
}

impl TextClasses {
    /// One that reads texts as another task does.
    pub(crate) fn with_labels(task: &dyn ModelTask, labels: Vec<String>) -> Result<Self> {
        let inputs =
            TextInputs::of(task, "").map_err(|_| unsuited("a new head", "images or whole texts", task))?.clone();
        Ok(Self { inputs, problem: Problem::OneLabel, labels, trained_on: None })
    }

    fn encoder(&self, network: &dyn Model) -> TextEncoder {
        self.inputs.encoder(network, usize::MAX)
    }

    /// Fails unless an input has as many texts as those that the model was trained on.
    fn check_arity(&self, texts: usize) -> Result<()> {
        let noun = |count: usize| if count == 1 { "single texts" } else { "pairs of texts" };
        match self.trained_on.as_ref().map(|table| table.inputs.len()).filter(|&trained| trained != texts) {
            Some(trained) => {
                Err(invalid(format!("the model was trained on {}, but is given {}", noun(trained), noun(texts))))
            }
            None => Ok(()),
        }
    }

    /// The columns of a table to apply the model to, whose target is not read.
    fn unlabelled(&self, source: &Path, reading: ReadOptions) -> ReadOptions {
        let mut reading = TrainedOn::reading(self.trained_on.as_ref(), source, reading);
        reading.target = None;
        reading
    }

    fn run(
        &self,
        network: &dyn Model,
        inputs: impl Iterator<Item = (TextInput, Option<usize>)>,
        notes: Vec<String>,
        take: &mut dyn FnMut(TextOutput) -> Result<()>,
    ) -> Result<()> {
        let compute = &|batch: &TokenBatch| {
            let logits = network.forward_with(Inputs::tokens(batch)).to_dtype(DType::F32);
            match self.problem {
                Problem::OneLabel => logits.softmax(-1),
                Problem::SeveralLabels => logits.sigmoid(),
                Problem::Number => logits,
            }
        };
        TextPipeline { network, encoder: self.encoder(network), compute }.run(inputs, notes, take)
    }

    fn prediction(&self, TextOutput { values, line, notes }: TextOutput, input: PathBuf, top: usize) -> Prediction {
        let (top, value) = match self.problem {
            Problem::Number => (Vec::new(), Some(values[0].into())),
            _ => (Guess::likeliest(&self.labels, &values, top), None),
        };
        Prediction { input, line, top, value, notes }
    }
}

impl ModelTask for TextClasses {
    fn name() -> &'static str {
        "text-classes"
    }

    fn open(checkpoint: &Checkpoint<'_>) -> Result<Self> {
        let (config, labels) = (checkpoint.config, read_labels(checkpoint.config)?);
        let problem = match config.get("problem_type") {
            None if labels.len() == 1 => Problem::Number,
            _ => config.choice("problem_type", &PROBLEMS)?,
        };
        if problem == Problem::Number && labels.len() > 1 {
            return Err(config.unsupported("problem_type", "it predicts only one number for a text"));
        }
        Ok(Self { inputs: TextInputs::open(checkpoint)?, problem, labels, trained_on: TrainedOn::read(config)? })
    }

    fn fine_tuning(_: &RecipeOptions) -> Option<Preset> {
        Some(FINE_TUNING)
    }

    fn write_config(&self, _: &dyn Model, config: &mut Value) {
        write_labels(&self.labels, config);
        config["problem_type"] = PROBLEMS[self.problem as usize].0.into();
        TrainedOn::write(self.trained_on.as_ref(), config);
    }

    fn subject(&self) -> &'static str {
        "classes of texts"
    }

    fn files(&self) -> Vec<(&'static str, &[u8])> {
        self.inputs.files()
    }

    fn optional_files(&self) -> &'static [&'static str] {
        &super::embeddings::OPTIONAL_FILES
    }

    fn outputs(&self) -> Option<usize> {
        Some(self.labels.len())
    }

    fn class_names(&self) -> &[String] {
        if self.problem == Problem::Number { &[] } else { &self.labels }
    }

    fn tokenizer(&self) -> Option<&Tokenizer> {
        Some(&self.inputs.tokenizer)
    }

    fn score(&self, metric: f64) -> Option<Score> {
        (self.problem == Problem::Number).then(|| rmse(metric, 1.0))
    }

    fn evaluate(&self, network: &dyn Model, source: &Path, part: Part, reading: ReadOptions) -> Result<Evaluation> {
        let mut table = TextTable::open(source, &TrainedOn::reading(self.trained_on.as_ref(), source, reading))?;
        self.check_arity(table.column_names().len())?;
        let targets = match self.problem {
            Problem::OneLabel => table.targets_among(&self.labels)?,
            Problem::Number => table.targets(Some(Task::Numbers))?,
            Problem::SeveralLabels => {
                return Err(invalid("a model that gives a text several labels at once has no score"));
            }
        };
        let examples = LabelledTexts::new(&mut table, targets, &self.encoder(network), network)?;
        let examples = Subset::new(examples, TrainedOn::rows(self.trained_on.as_ref(), source, &table, part)?);
        let mean = examples.mean_and_deviation().0;
        examples.test_set(mean).evaluate(network, "text", table.notes().into())
    }

    fn predict(
        &self,
        network: &dyn Model,
        inputs: &[&Path],
        top: usize,
        reading: ReadOptions,
        take: &mut dyn FnMut(Prediction) -> Result<()>,
    ) -> Result<()> {
        inputs.iter().try_for_each(|&path| {
            let table = TextTable::open(path, &self.unlabelled(path, reading.clone()))?;
            self.check_arity(table.column_names().len())?;
            let rows = table.inputs().zip(table.lines().map(Some));
            self.run(network, rows, table.notes().into(), &mut |output| take(self.prediction(output, path.into(), top)))
        })
    }

    fn calibration_inputs(
        &self,
        network: &dyn Model,
        data: Option<&Path>,
        reading: ReadOptions,
    ) -> Result<Vec<Tensor>> {
        let Some(source) = data else { return Ok(Vec::new()) };
        text_inputs::calibration_inputs(&self.encoder(network), network, source, &self.unlabelled(source, reading))
    }
}
