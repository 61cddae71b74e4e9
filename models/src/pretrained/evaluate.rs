//! Measuring a model on data.

use std::path::Path;

use tefra::Result;
use tefra::options::{CrossEntropy, Reduction};
use tefra::prelude::*;
use tefra::ranks::World;
use tefra_datasets::{Dataset, ImageOptions, Images, Loader, ReadOptions, Table, TableEncoding, TableOptions, Text};

use super::baseline::{Baseline, Tally};
use super::{Inputs, Pretrained};
use crate::decoder::upload_ids;
use crate::sampling::check_finite;
use crate::training::{Pass, invalid};

const LONGEST_WINDOW: usize = 1024;
/// The most tokens in a batch of windows.
const TOKENS_AT_ONCE: usize = 2048;
/// The most logits in a batch of windows, unless one window has more.
const LOGITS_AT_ONCE: usize = 1 << 25;
/// The most numbers in a batch of images or rows, unless one has more.
const INPUTS_AT_ONCE: usize = 1 << 20;
/// The most tokens, and the most images or rows, in a validation before the end of a run.
const SAMPLED_TOKENS: usize = 1 << 17;
const SAMPLED_ITEMS: usize = 1 << 14;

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
#[non_exhaustive]
pub enum Score {
    /// The fraction of the items that it classified rightly.
    Accuracy(f64),
    /// See [`Pretrained::perplexity`].
    Perplexity(f64),
    /// The root of the mean squared error, in the target's units.
    Rmse(f64),
}

/// What [`Pretrained::evaluate`] found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The measure that suits the model.
    pub score: Score,
    /// The images, rows or tokens that were predicted.
    pub items: usize,
    /// What the score is to be held against.
    pub baseline: Baseline,
    /// What was skipped, filled or inferred in reading the data.
    pub notes: Vec<String>,
}

impl Pretrained {
    /// Measures the model on a built-in dataset, a folder of images, a text file or a CSV file, each read with the
    /// model's own preprocessing, tokenizer or encoding. Classes are matched by name.
    pub fn evaluate(&self, source: impl AsRef<Path>, part: Part) -> Result<Evaluation> {
        self.evaluate_with(source, part, ReadOptions::new())
    }

    /// As [`Pretrained::evaluate`], for a text or a table in another encoding or with a chosen decimal mark.
    pub fn evaluate_with(&self, source: impl AsRef<Path>, part: Part, reading: ReadOptions) -> Result<Evaluation> {
        let source = source.as_ref();
        let ((score, baseline), items, notes) = match &self.inputs {
            Inputs::Images(preprocessing, labels) => {
                let options = ImageOptions::new().preprocessing(preprocessing.clone()).classes(labels);
                let options = options.for_scoring().format_1(self.holds_out_by_position);
                let (images, notes) = match part {
                    Part::All => Images::for_evaluation(source, &options)?,
                    Part::HeldOut => Images::open_with(source, &options).map(|data| (data.test, data.notes))?,
                };
                let (count, size) = (images.len(), images.shape().iter().product());
                (self.scores(&to_the_end(|world, pass| self.tally(images, size, world, pass))?), count, notes)
            }
            Inputs::Text(tokenizer, _) => {
                let (text, notes) = match part {
                    Part::All => Text::whole_as(source, tokenizer, reading.encoding)?,
                    Part::HeldOut => {
                        Text::open_as(source, Some(tokenizer), reading.encoding).map(|data| (data.test, data.notes))?
                    }
                };
                (
                    (Score::Perplexity(self.perplexity(text.ids())?), Baseline::of_text(text.ids())),
                    text.len() - 1,
                    notes,
                )
            }
            Inputs::Table(encoding) => {
                let (table, notes) = read_table(source, encoding, part, reading)?;
                let (count, size) = (table.len(), encoding.features());
                (self.scores(&to_the_end(|world, pass| self.tally(table, size, world, pass))?), count, notes)
            }
        };
        Ok(Evaluation { score, items, baseline, notes })
    }

    /// The exponential of the mean cross-entropy of every token but the first. The model reads the text in windows that
    /// do not overlap, each of 1,024 tokens or its context if that is less; the last may be shorter.
    pub fn perplexity(&self, ids: &[u32]) -> Result<f64> {
        to_the_end(|world, pass| self.perplexity_among(ids, world, pass))
    }

    /// The ranks take the batches of windows in turn.
    pub(crate) fn perplexity_among(&self, ids: &[u32], world: &World, pass: &mut Pass) -> Result<Option<f64>> {
        let (decoder, ..) = self.language("perplexity")?;
        if ids.len() < 2 {
            let message = format!("perplexity needs at least two tokens, but the text has {}", ids.len());
            return Err(invalid(message));
        }
        let (predicted, device) = (ids.len() - 1, self.device());
        let window = decoder.context().min(LONGEST_WINDOW);
        let most_rows = (TOKENS_AT_ONCE.min(LOGITS_AT_ONCE / decoder.vocabulary()) / window).max(1);
        let (mut start, mut total, mut measured, mut turns) = (0, 0.0, 0, (0..world.ranks()).cycle());
        let gap = (pass.stride(predicted, SAMPLED_TOKENS) - 1) * most_rows * window;
        while start < predicted {
            let length = window.min(predicted - start);
            let rows = most_rows.min((predicted - start) / length);
            let end = start + rows * length;
            let turn = turns.next();
            if turn == Some(0) && pass.stops_at(start, predicted)? {
                return Ok(None);
            }
            measured += end - start;
            if turn != Some(world.rank()) {
                start = end + gap;
                continue;
            }
            let inputs = upload_ids(&ids[start..end], rows, decoder, &device)?;
            let targets = upload_ids(&ids[start + 1..=end], rows, decoder, &device)?.flatten(0, 1);
            let summed = CrossEntropy::new().reduction(Reduction::Sum);
            let loss = self.inferring(|| self.forward(&inputs).flatten(0, 1).cross_entropy_with(&targets, summed));
            total += read_sum(&loss)?;
            start = end + gap;
        }
        Ok(Some((world.sum(total)? / measured as f64).exp()))
    }

    /// The score of a tally, and what to hold it against.
    pub(crate) fn scores(&self, tally: &Tally) -> (Score, Baseline) {
        tally.scores(self.class_names(), self.encoding().map_or(1.0, TableEncoding::scale))
    }

    /// Runs the model on each item. The ranks share them, and all get the whole tally.
    pub(crate) fn tally(
        &self,
        data: impl Dataset<Batch = (Tensor, Tensor)>,
        size: usize,
        world: &World,
        pass: &mut Pass,
    ) -> Result<Option<Tally>> {
        let data = Sample { stride: pass.stride(data.len(), SAMPLED_ITEMS), data };
        let count = data.len();
        if count == 0 {
            return Err(invalid("the data has nothing to measure on"));
        }
        let mut tally = Tally::new(count, self.class_names().len());
        let batch_size = (INPUTS_AT_ONCE / size).clamp(1, 256) * world.ranks();
        for (number, batch) in Loader::new(data, batch_size).shared_among(world).on(&self.device()).epoch(0).enumerate()
        {
            if pass.stops_at(number * batch_size, count)? {
                return Ok(None);
            }
            let (inputs, targets) = batch?;
            if inputs.size(0) == 0 {
                continue;
            }
            let outputs = self.inferring(|| self.forward(&inputs));
            // A NaN among the logits would otherwise count as one more guess.
            let largest = outputs.abs().amax(..);
            if self.class_names().is_empty() {
                let errors = [&outputs - &targets, targets].map(|errors| errors.square().sum(..));
                read_sum(&largest)?;
                tally.add_squared_errors(read_sum(&errors[0])?, read_sum(&errors[1])?);
            } else {
                let guesses = outputs.argmax(-1);
                read_sum(&largest)?;
                tally.add_guesses(&guesses.to_vec()?, &targets.to_vec()?);
            }
        }
        tally.summed_over(world).map(Some)
    }
}

/// Runs a measure alone, over all its data.
fn to_the_end<T>(measure: impl FnOnce(&World, &mut Pass) -> Result<Option<T>>) -> Result<T> {
    measure(&World::alone(), &mut Pass::whole()).map(|result| result.expect("nothing stops the pass"))
}

/// Evenly spaced items.
struct Sample<D> {
    data: D,
    stride: usize,
}

impl<D: Dataset> Dataset for Sample<D> {
    type Batch = D::Batch;

    fn len(&self) -> usize {
        self.data.len().div_ceil(self.stride)
    }

    fn batch(&self, indices: &[usize], device: &Device) -> Result<D::Batch> {
        self.data.batch(&Vec::from_iter(indices.iter().map(|index| index * self.stride)), device)
    }
}

fn read_table(
    source: &Path,
    encoding: &TableEncoding,
    part: Part,
    reading: ReadOptions,
) -> Result<(Table, Vec<String>)> {
    match part {
        Part::All => {
            let table = encoding.read_with(source, reading)?;
            let notes = table.notes().to_vec();
            Ok((table, notes))
        }
        Part::HeldOut => Table::open(source, &TableOptions::encoded_as(encoding).reading(reading).for_scoring())
            .map(|data| (data.test, data.notes)),
    }
}

fn read_sum(sum: &Tensor) -> Result<f64> {
    let sum = sum.to_dtype(DType::F32).item()?;
    check_finite(&[sum]).map(|()| sum.into())
}
