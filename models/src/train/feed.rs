//! A loader and a loss as one thing, which gives the losses of a step's micro-batches and hides the type of a batch.

use tefra::{DType, Result, Tensor, autocast};
use tefra_datasets::internal::{Cut, MicroBatch, Place};
use tefra_datasets::{BatchSource, Epoch};

use crate::error::invalid;

/// What the loss of a [`Training`](super::Training) returns: a tensor that is a mean over the items of its batch, or a pair of
/// a mean and the number of things that it is over, such as the tokens that are not padding.
///
/// Micro-batches and ranks are weighted by those numbers, so that a step has the mean over all of its things.
#[derive(Debug)]
pub struct MeanLoss {
    mean: Tensor,
    count: Option<usize>,
}

impl From<Tensor> for MeanLoss {
    fn from(mean: Tensor) -> Self {
        Self { mean, count: None }
    }
}

impl From<(Tensor, usize)> for MeanLoss {
    fn from((mean, count): (Tensor, usize)) -> Self {
        Self { mean, count: Some(count) }
    }
}

/// The loss of one micro-batch on this rank.
pub struct MicroLoss {
    pub mean: Tensor,
    /// What it is a mean over. If that is 0, it means nothing.
    pub count: usize,
    pub ends_step: bool,
}

pub trait Feed<M>: Send {
    /// Goes to the start of a step. That is free if the step follows the last one, and that was taken whole.
    fn seek(&mut self, place: Place, cut: Cut);

    /// Records the loss of the next micro-batch.
    fn next_loss(&mut self, model: &M, precision: DType) -> Result<MicroLoss>;

    /// Where the next micro-batch is.
    fn place(&self) -> Place;

    /// Stops making batches ahead.
    fn stop(&mut self);
}

pub struct LoaderFeed<S: BatchSource, F> {
    loader: S,
    loss: F,
    cut: Cut,
    place: Place,
    /// The rest of the epoch.
    ahead: Option<Epoch<S::Batch>>,
    is_within_step: bool,
}

impl<S: BatchSource, F> LoaderFeed<S, F> {
    pub fn new(loader: S, loss: F, cut: Cut) -> Self {
        Self { loader, loss, cut, place: Place::default(), ahead: None, is_within_step: false }
    }

    /// The next micro-batch of this epoch, or the first of the next.
    fn next_batch(&mut self) -> Result<MicroBatch<S::Batch>> {
        loop {
            let Place { epoch, step, .. } = self.place;
            let mut ahead = self.ahead.take().unwrap_or_else(|| self.loader.steps_from(self.place, self.cut));
            match ahead.next_micro_batch().transpose()? {
                Some(micro_batch) => {
                    self.ahead = Some(ahead);
                    return Ok(micro_batch);
                }
                None if step > 0 => self.place = Place { epoch: epoch + 1, ..Place::default() },
                None => return Err(invalid(format!("epoch {epoch} has no batch: {:?}", self.loader))),
            }
        }
    }
}

impl<M, S: BatchSource, L: Into<MeanLoss>, F: FnMut(&M, S::Batch) -> L + Send> Feed<M> for LoaderFeed<S, F> {
    fn seek(&mut self, place: Place, cut: Cut) {
        if (place, cut) != (self.place, self.cut) || self.is_within_step {
            (self.place, self.cut, self.ahead, self.is_within_step) = (place, cut, None, false);
        }
    }

    fn next_loss(&mut self, model: &M, precision: DType) -> Result<MicroLoss> {
        let MicroBatch { batch, items, ends_step, checksum } = self.next_batch()?;
        if ends_step {
            (self.place.step, self.place.after) = (self.place.step + 1, checksum);
        }
        self.is_within_step = !ends_step;
        let MeanLoss { mean, count } = autocast(precision, || (self.loss)(model, batch)).into();
        Ok(MicroLoss { mean, count: count.unwrap_or(items), ends_step })
    }

    fn place(&self) -> Place {
        self.place
    }

    fn stop(&mut self) {
        self.ahead = None;
    }
}
