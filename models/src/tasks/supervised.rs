//! What the tasks that map a tensor to a class or a number share.

use tefra::Result;
use tefra::prelude::*;
use tefra::ranks::World;
use tefra_datasets::{Dataset, Loader, TokenBatch};

use super::{Baseline, ClassScore, Evaluation, Guess, Score};
use crate::error::{check_finite, invalid, read_finite};
use crate::families::{Inputs, Model};
use crate::pretrained::Pretrained;
use crate::train::ValidationPass;

/// The most numbers in a batch of images or rows, unless one item has more.
pub const MAX_BATCH_ELEMENTS: usize = 1 << 20;
/// The most images or rows in a validation before the end of a run.
const SAMPLED_ITEMS: usize = 1 << 14;
/// The images or rows that quantization observes.
const CALIBRATION_ITEMS: usize = 512;

/// Inputs with their targets.
pub trait Examples: Dataset<Batch = (Self::Inputs, Tensor)> + Clone {
    type Inputs: BatchInputs;
}

impl<I: BatchInputs, D: Dataset<Batch = (I, Tensor)> + Clone> Examples for D {
    type Inputs = I;
}

/// What a batch gives a model.
pub trait BatchInputs: Send + 'static {
    fn inputs(&self) -> Inputs<'_>;
}

impl BatchInputs for Tensor {
    fn inputs(&self) -> Inputs<'_> {
        Inputs::new(self)
    }
}

impl BatchInputs for TokenBatch {
    fn inputs(&self) -> Inputs<'_> {
        Inputs::tokens(self)
    }
}

/// Held-out examples, and how to score a model on them.
pub struct TestSet<D> {
    pub data: D,
    /// The numbers in one input.
    pub input_size: usize,
    /// None if the targets are numbers.
    pub labels: Vec<String>,
    /// For numbers, the targets' mean in training, and the size of their unit.
    pub mean: f64,
    pub scale: f64,
}

impl<D: Examples> TestSet<D> {
    pub fn evaluate(&self, network: &dyn Model, unit: &'static str, notes: Vec<String>) -> Result<Evaluation> {
        let measured = self.measure(network, &World::alone(), &mut ValidationPass::whole())?;
        let (metric, baseline) = measured.expect("nothing stops the pass");
        let score =
            if self.labels.is_empty() { rmse(metric, self.scale) } else { Score { name: "accuracy", value: metric } };
        Ok(Evaluation { score, items: self.data.len(), unit, baseline: Some(baseline), notes })
    }

    /// What validates a run.
    pub fn validation(
        self,
        world: &World,
    ) -> impl Fn(&Pretrained, &mut ValidationPass) -> Result<Option<f64>> + use<D> {
        let world = world.clone();
        move |model, pass| {
            let (metric, baseline) = self.measure(model.network(), &world, pass)?.unzip();
            pass.baseline = baseline;
            Ok(metric)
        }
    }

    /// The accuracy, or the mean squared error in standardized units. The ranks share the items, and all get the result.
    fn measure(
        &self,
        network: &dyn Model,
        world: &World,
        pass: &mut ValidationPass,
    ) -> Result<Option<(f64, Baseline)>> {
        let data = EveryNth { stride: pass.stride(self.data.len(), SAMPLED_ITEMS), data: self.data.clone() };
        let count = data.len();
        if count == 0 {
            return Err(invalid("the data has nothing to measure on"));
        }
        // For each class, its items and the correct guesses among them. For numbers, one pair: the squared errors of the
        // model and those of the mean.
        let mut sums = vec![[0.0; 2]; self.labels.len().max(1)];
        let batch_size = (MAX_BATCH_ELEMENTS / self.input_size).clamp(1, 256) * world.ranks();
        let loader = Loader::new(data, batch_size).shared_among(world).on(&network.device());
        for (number, batch) in loader.epoch(0).enumerate() {
            if pass.stops_at(number * batch_size, count)? {
                return Ok(None);
            }
            let (inputs, targets) = batch?;
            if targets.size(0) == 0 {
                continue;
            }
            let outputs = network.infer(|| network.forward_with(inputs.inputs()).to_dtype(DType::F32));
            // A NaN among the logits would otherwise count as one more guess.
            let largest = outputs.abs().amax(..);
            if self.labels.is_empty() {
                let errors = [&outputs - &targets, targets - self.mean].map(|errors| errors.square().sum(..));
                read_finite(&largest)?;
                sums[0] = [sums[0][0] + read_finite(&errors[0])?, sums[0][1] + read_finite(&errors[1])?];
            } else {
                let guesses = outputs.argmax(-1);
                read_finite(&largest)?;
                for (guess, label) in guesses.to_vec::<i64>()?.into_iter().zip(targets.to_vec::<i64>()?) {
                    let [items, correct] = &mut sums[label as usize];
                    (*items, *correct) = (*items + 1.0, *correct + f64::from(guess == label));
                }
            }
        }
        world.sum_each(sums.as_flattened_mut())?;
        Ok(Some(self.summarize(&sums, count as f64)))
    }

    fn summarize(&self, sums: &[[f64; 2]], count: f64) -> (f64, Baseline) {
        if self.labels.is_empty() {
            let guessing = rmse(sums[0][1] / count, self.scale).value;
            return (sums[0][0] / count, Baseline { guessing, method: "always giving the mean", classes: Vec::new() });
        }
        let class = |(label, &[items, correct]): (&String, &[f64; 2])| ClassScore {
            label: label.clone(),
            items: items as usize,
            recall: (items > 0.0).then_some(correct / items),
        };
        let baseline = Baseline {
            guessing: sums.iter().map(|&[items, _]| items).fold(0.0, f64::max) / count,
            method: "always naming the commonest class",
            classes: self.labels.iter().zip(sums).map(class).collect(),
        };
        (sums.iter().map(|[_, correct]| correct).sum::<f64>() / count, baseline)
    }
}

/// The score of a mean squared error in standardized units of this size.
pub fn rmse(mean_squared_error: f64, scale: f64) -> Score {
    Score { name: "rmse", value: scale * mean_squared_error.sqrt() }
}

/// Evenly spaced items.
struct EveryNth<D> {
    data: D,
    stride: usize,
}

impl<D: Dataset> Dataset for EveryNth<D> {
    type Batch = D::Batch;

    fn len(&self) -> usize {
        self.data.len().div_ceil(self.stride)
    }

    fn batch(&self, indices: &[usize], device: &Device) -> Result<D::Batch> {
        self.data.batch(&Vec::from_iter(indices.iter().map(|index| index * self.stride)), device)
    }
}

/// The likeliest classes of each item of a batch.
pub fn guesses(network: &dyn Model, labels: &[String], batch: &Tensor, top: usize) -> Result<Vec<Vec<Guess>>> {
    let probabilities: Vec<f32> = network.infer(|| network.forward(batch).softmax(-1)).to_vec()?;
    check_finite(&probabilities)?;
    Ok(probabilities.chunks(labels.len()).map(|row| Guess::likeliest(labels, row, top)).collect())
}

/// Batches of inputs of `size` numbers each. They are small, because every layer keeps its first.
pub fn calibration_batches(data: impl Examples<Inputs = Tensor>, size: usize, device: &Device) -> Result<Vec<Tensor>> {
    let at_once = ((1 << 15) / size).clamp(1, 64);
    let batches =
        Loader::new(data, at_once).shuffled_with(0).on(device).epoch(0).take((CALIBRATION_ITEMS / at_once).min(64));
    batches.map(|batch| Ok(batch?.0)).collect()
}

/// AdamW with a weight decay of 0.01, under one cycle that rises for 15% of the steps.
pub fn one_cycle_adamw(rate: f64, steps: usize) -> optim::AdamW {
    optim::AdamW::new(optim::OneCycle::new(rate, steps as u64).rising(0.15)).weight_decay(0.01)
}
