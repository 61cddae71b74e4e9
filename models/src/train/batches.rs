//! From a step's number to its batch.

use tefra::Result;
use tefra_datasets::{Dataset, Epoch, Loader};

/// A loader's batches by the number of the step.
pub struct Batches<D: Dataset> {
    pub loader: Loader<D>,
    steps: usize,
    /// The rest of the epoch, and the step that it starts with.
    ahead: Option<(usize, Epoch<D::Batch>)>,
}

impl<D: Dataset> Batches<D> {
    pub fn new(loader: Loader<D>, steps: usize) -> Self {
        Self { loader, steps, ahead: None }
    }

    pub fn of_step(&mut self, step: usize) -> Result<D::Batch> {
        let per_epoch = self.loader.batches();
        let mut epoch = match self.ahead.take() {
            Some((first, epoch)) if first == step => epoch,
            _ => self.loader.epoch_from(step / per_epoch, step % per_epoch),
        };
        let batch = epoch.next().expect("the epoch has a batch for each of its steps")?;
        let next = step + 1;
        self.ahead = (!next.is_multiple_of(per_epoch) && next < self.steps).then_some((next, epoch));
        Ok(batch)
    }
}
