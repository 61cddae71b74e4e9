//! What evaluating and predicting give.

use std::path::PathBuf;

/// Which of a source's items to measure on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// All of them; but of images that come divided, the test part.
    All,
    /// Those that training with the default split and seed holds out: of a text, the last tenth.
    HeldOut,
}

/// How well a model did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    /// The measure, as a key of JSON: `accuracy`, `perplexity`, `wer`, or `rmse` in the target's units.
    pub name: &'static str,
    /// Its value.
    pub value: f64,
}

/// What [`Pretrained::evaluate`](crate::Pretrained::evaluate) found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The measure that suits the task.
    pub score: Score,
    /// The number of items that were predicted.
    pub items: usize,
    /// What one item is: `image`, `row`, `text`, `pair`, `recording` or `token`.
    pub unit: &'static str,
    /// What to compare the score with.
    pub baseline: Option<Baseline>,
    /// What was skipped, filled or inferred in reading the data.
    pub notes: Vec<String>,
}

impl Evaluation {
    /// One with no baseline and no notes.
    pub fn new(score: Score, items: usize, unit: &'static str) -> Self {
        Self { score, items, unit, baseline: None, notes: Vec::new() }
    }
}

/// What to compare a score with.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Baseline {
    /// The same measure of a guess that ignores the inputs: the commonest class among the measured items, the mean of the
    /// training targets, or each token's frequency in the measured text.
    pub guessing: f64,
    /// How that guess is made, in words.
    pub method: &'static str,
    /// For a classifier, each of its classes.
    pub classes: Vec<ClassScore>,
}

/// How a classifier did on the items of one class.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ClassScore {
    /// The class's name.
    pub label: String,
    /// The measured items that belong to it.
    pub items: usize,
    /// The fraction of those that were classified correctly, if there were any.
    pub recall: Option<f64>,
}

/// What a model says of one image, row or text.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The file; empty for a text that was given as it is.
    pub input: PathBuf,
    /// For a table, the line of the file on which the row starts, from 1.
    pub line: Option<usize>,
    /// The likeliest classes, the likeliest first; none from a model of numbers.
    pub top: Vec<Guess>,
    /// From a model of numbers, its estimate in the target's units.
    pub value: Option<f64>,
    /// What was skipped, filled, inferred or cut in reading any of the inputs. Each note comes once.
    pub notes: Vec<String>,
}

/// A class, and how likely it is.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Guess {
    /// Its number.
    pub class: usize,
    /// Its name.
    pub label: String,
    /// The softmax of the logits; from a model that gives several labels at once, its own logit's sigmoid.
    pub probability: f32,
}

impl Guess {
    /// The `top` likeliest classes, the likeliest first, from a probability for each label.
    pub fn likeliest(labels: &[String], probabilities: &[f32], top: usize) -> Vec<Self> {
        let mut classes: Vec<_> = (0..labels.len()).collect();
        classes.sort_by(|&a, &b| probabilities[b].total_cmp(&probabilities[a]));
        let guess = |class: usize| Self { class, label: labels[class].clone(), probability: probabilities[class] };
        classes.into_iter().take(top).map(guess).collect()
    }
}
