//! Handing batches to the training loop.

use std::fmt;

use tefra::Result;
use tefra::internal::{FlushReason, flush_because};

use super::MicroBatch;
use super::prefetch::Prefetch;

/// The batches of one epoch. Dropping it stops the thread that makes them.
///
/// Asking for a batch first starts the calling thread's pending operations, so that each turn of a loop is one plan; if
/// that fails, its error comes before the batch. A batch that the dataset cannot make is an error in its place, and a
/// panic in the dataset is raised here.
#[must_use = "an epoch does nothing unless it is iterated"]
pub struct Epoch<B> {
    pub(super) worker: Option<Result<Prefetch<MicroBatch<B>>>>,
}

impl<B> Epoch<B> {
    /// The next batch, with its place in a step.
    #[doc(hidden)]
    #[track_caller]
    pub fn next_micro_batch(&mut self) -> Option<Result<MicroBatch<B>>> {
        let Ok(worker) = self.worker.as_mut()? else {
            return self.worker.take()?.err().map(Err);
        };
        if let Err(error) = flush_because(FlushReason::NextBatch) {
            return Some(Err(error));
        }
        let batch = worker.take();
        if batch.is_none()
            && let Some(Ok(worker)) = self.worker.take()
            && let Err(panic) = worker.stop()
        {
            std::panic::resume_unwind(panic);
        }
        batch
    }
}

impl<B> Iterator for Epoch<B> {
    type Item = Result<B>;

    #[track_caller]
    fn next(&mut self) -> Option<Result<B>> {
        Some(self.next_micro_batch()?.map(|micro_batch| micro_batch.batch))
    }
}

impl<B> std::iter::FusedIterator for Epoch<B> {}

impl<B> Drop for Epoch<B> {
    fn drop(&mut self) {
        // A panic over a batch that nobody asked for has been printed, and spoils no result.
        if let Some(Ok(worker)) = self.worker.take() {
            drop(worker.stop());
        }
    }
}

impl<B> fmt::Debug for Epoch<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epoch").finish_non_exhaustive()
    }
}
