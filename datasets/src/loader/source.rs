//! What a training run needs of either kind of loader.

use std::fmt::Debug;

use tefra::ranks::World;

use super::Epoch;

/// A [`Loader`](super::Loader) or a [`StreamLoader`](super::StreamLoader): what a `Training` takes its batches from.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a loader",
    label = "wrap a `Dataset` in `Loader::new`, or an `IterableDataset` in `StreamLoader::new`"
)]
pub trait BatchSource: Debug + Send + 'static {
    /// What a training loop gets.
    type Batch: Send + 'static;

    #[doc(hidden)]
    fn facts(&self) -> SourceFacts;

    /// The micro-batches of the rest of an epoch.
    #[doc(hidden)]
    #[track_caller]
    fn steps_from(&self, place: Place, cut: Cut) -> Epoch<Self::Batch>;
}

/// What decides a loader's batches.
#[derive(Clone, Debug)]
pub struct SourceFacts {
    /// The items in a full batch.
    pub batch_size: usize,
    /// The items in an epoch; `None` for a stream.
    pub items: Option<usize>,
    /// Whether a short last step is left out.
    pub drop_last: bool,
    /// The seed of the order.
    pub seed: Option<u64>,
    /// Whatever else sets the order, in words.
    pub sampling: Vec<String>,
    /// The ranks that share each batch.
    pub world: World,
}

impl SourceFacts {
    /// The steps in an epoch, if each has this many items.
    pub fn steps(&self, step_size: usize) -> Option<usize> {
        self.items.map(|items| if self.drop_last { items / step_size } else { items.div_ceil(step_size) })
    }
}

/// Where a step's items are in the data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The pass over the data.
    pub epoch: usize,
    /// The step within it.
    pub step: usize,
    /// In a stream, the [checksum](MicroBatch::checksum) that the step before must have.
    pub after: Option<u64>,
}

/// How an epoch is divided. A step has the items that a batch of its size would, so accumulating changes no order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// The items in a full step.
    pub step_size: usize,
    /// The items in a full micro-batch, on all ranks together.
    pub batch_size: usize,
}

impl Cut {
    /// One batch to a step.
    pub fn whole(batch_size: usize) -> Self {
        Self { step_size: batch_size, batch_size }
    }
}

/// One rank's share of a part of a step. All ranks get equally many.
#[derive(Debug)]
pub struct MicroBatch<B> {
    /// What the dataset made of its items.
    pub batch: B,
    /// Their number, which may be 0 among several ranks.
    pub items: usize,
    /// Whether it is the last of its step.
    pub ends_step: bool,
    /// In a stream, that of the keys of its whole step.
    pub checksum: Option<u64>,
}
