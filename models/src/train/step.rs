//! One step of a [`Training`]: the gradients of its micro-batches, on all ranks, and then the update.

use tefra::prelude::*;
use tefra::ranks::Replica;
use tefra::{RandomState, Result};
use tefra_datasets::internal::Place;

use super::Training;
use super::feed::MicroLoss;

impl<M: Module> Training<M> {
    /// Starts the next step and returns its loss, without waiting for the device; `None` once all have run. One of
    /// several ranks waits for the backward pass.
    ///
    /// Keeping or reading the loss does not change what later steps compute. After an error, the same step comes again.
    pub fn step(&mut self) -> Result<Option<Tensor>> {
        if self.steps_done == self.steps {
            return Ok(None);
        }
        let is_shared = self.world().ranks() > 1;
        if is_shared && self.replica.is_none() {
            let Self { steps_done, steps, precision, .. } = *self;
            let facts = format!("starting to train\n{steps_done} of {steps} steps done\nthe precision {precision}");
            self.world().agree(&facts, 0)?;
            self.replica = Some(self.random.apply(|| self.replicate())?);
        }
        self.world().own_random(self.random).apply(|| {
            self.feed.seek(self.next_place(), self.cut);
            let (loss, gradients) = self.loss_and_gradients()?;
            self.optimizer.step(&mut self.model, gradients)?;
            // Ranks keep what they all share, so that any number of them can go on from it.
            let now = RandomState::current();
            self.random = if is_shared { RandomState::new(self.random.seed(), now.draws()) } else { now };
            (self.steps_done, self.stream_place) = (self.steps_done + 1, self.feed.place());
            if self.steps_done == self.steps {
                self.feed.stop();
            }
            Ok(Some(loss))
        })
    }

    fn next_place(&self) -> Place {
        let of_length = |steps| Place { epoch: self.steps_done / steps, step: self.steps_done % steps, after: None };
        self.epoch_steps().map_or(self.stream_place, of_length)
    }

    fn replicate(&self) -> Result<Replica> {
        Ok(self.world().replicate(&self.model)?.reduce_as(self.reduce_as))
    }

    /// The mean over all micro-batches and ranks.
    fn loss_and_gradients(&mut self) -> Result<(Tensor, Gradients)> {
        let mut micro = self.feed.next_loss(&self.model, self.precision)?;
        if self.world().ranks() == 1 && micro.ends_step && micro.count > 0 {
            let gradients = gradients(&*self.optimizer, &micro.mean, self.precision);
            return Ok((micro.mean, gradients));
        }
        // One rank's replica has the parameters of this step, and costs no message.
        if self.world().ranks() == 1 {
            self.replica = Some(self.replicate()?);
        }
        let replica = self.replica.as_mut().expect("the step has made one");
        replica.discard_accumulated();
        let mut losses = Vec::new();
        while !micro.ends_step {
            if micro.count > 0 {
                replica.accumulate(gradients(&*self.optimizer, &micro.mean, self.precision), micro.count);
                losses.push((micro.mean.detach(), micro.count));
            }
            drop(micro);
            micro = self.feed.next_loss(&self.model, self.precision)?;
        }
        let MicroLoss { mean, count, .. } = micro;
        let gradients = match self.precision {
            DType::F16 => replica.scaled_backward(&*self.optimizer, &mean, count)?,
            _ => replica.backward(&mean, count)?,
        };
        if count > 0 || losses.is_empty() {
            losses.push((mean, count));
        }
        let (loss, count) = weighted_mean(losses);
        Ok((self.world().mean(&loss, count)?, gradients))
    }
}

/// The mean of means, and the number of things that it is over.
fn weighted_mean(mut means: Vec<(Tensor, usize)>) -> (Tensor, usize) {
    if means.len() == 1 {
        return means.remove(0);
    }
    let total: usize = means.iter().map(|(_, count)| count).sum();
    let term = |(mean, count): &(Tensor, usize)| mean.detach().to_dtype(DType::F32) * (*count as f64 / total as f64);
    (means.iter().map(term).reduce(|sum, term| sum + term).expect("a step has a micro-batch"), total)
}

/// The gradients of a loss that was computed in this precision.
#[track_caller]
pub(crate) fn gradients(optimizer: &dyn Optimizer, loss: &Tensor, precision: DType) -> Gradients {
    if precision == DType::F16 { optimizer.scaled_backward(loss) } else { loss.backward() }
}
