//! Batches in a seeded order, made ahead of the training loop on another thread.

use std::fmt;
use std::sync::Arc;

use tefra::internal::{FlushReason, SiteGuard, current_site, flush_because};
use tefra::ranks::World;
use tefra::{Device, RandomState, Result};

use crate::Dataset;
use crate::prefetch::Prefetch;
use crate::shuffle::{shuffle, split_mix};

/// Cuts a [`Dataset`] into batches, and uploads them while earlier ones are being used.
///
/// The batches of an epoch depend only on the loader's seed and the epoch's number, never on what ran before. That
/// holds for what [`Dataset::batch`] draws too.
pub struct Loader<D> {
    dataset: Arc<D>,
    batch_size: usize,
    seed: Option<u64>,
    /// Stands in for that, as the source of the batches' random numbers, if the items come in their own order.
    thread_seed: u64,
    drop_last: bool,
    device: Option<Device>,
    world: World,
}

impl<D: Dataset> Loader<D> {
    /// A loader that gives the items in their order, with a short last batch if some are left over.
    ///
    /// # Panics
    /// If `batch_size` is 0.
    #[track_caller]
    pub fn new(dataset: D, batch_size: usize) -> Self {
        assert!(batch_size > 0, "Loader::new: the batch size is 0; expected at least 1");
        Self {
            dataset: Arc::new(dataset),
            batch_size,
            seed: None,
            thread_seed: RandomState::current().seed(),
            drop_last: false,
            device: None,
            world: World::alone(),
        }
    }

    /// Gives each epoch an order of its own. The seed is drawn now from the generator that [`tefra::seed`] sets.
    #[must_use]
    pub fn shuffled(self) -> Self {
        self.shuffled_with(RandomState::fork().seed())
    }

    /// As [`Loader::shuffled`], with this seed.
    #[must_use]
    pub fn shuffled_with(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Leaves out a short last batch, so that every step has the same shapes.
    #[must_use]
    pub fn drop_last(self) -> Self {
        Self { drop_last: true, ..self }
    }

    /// Puts the batches on this device, rather than on [`Device::best`].
    #[must_use]
    pub fn on(self, device: &Device) -> Self {
        Self { device: Some(*device), ..self }
    }

    /// Gives this rank its [share](World::share_of) of each batch, in the order that rank 0's seed sets. The batch size
    /// stays that of all ranks together. A share is empty if a last batch has fewer items than there are ranks.
    ///
    /// Starting an epoch is then a collective, which fails unless the ranks' loaders are alike.
    #[must_use]
    pub fn shared_among(self, world: &World) -> Self {
        Self { world: world.clone(), ..self }
    }

    /// The ranks that share its batches.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// The number of items that this rank gets of a batch.
    pub fn items_in(&self, batch: usize) -> usize {
        let left = self.dataset.len().saturating_sub(batch.saturating_mul(self.batch_size));
        self.world.share_of(left.min(self.batch_size)).len()
    }

    /// The data.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    /// The number of items in a full batch.
    pub fn batch_size(&self) -> usize {
        self.batch_size
    }

    /// The seed of the order; `None` if the items come in their own.
    pub fn seed(&self) -> Option<u64> {
        self.seed
    }

    /// The number of batches in an epoch.
    pub fn batches(&self) -> usize {
        let items = self.dataset.len();
        if self.drop_last { items / self.batch_size } else { items.div_ceil(self.batch_size) }
    }

    /// Starts making the batches of an epoch.
    #[track_caller]
    pub fn epoch(&self, epoch: usize) -> Epoch<D::Batch> {
        self.epoch_from(epoch, 0)
    }

    /// As [`Loader::epoch`], without making the batches before `first_batch`: for a run that resumes.
    #[track_caller]
    pub fn epoch_from(&self, epoch: usize, first_batch: usize) -> Epoch<D::Batch> {
        Epoch { worker: Some(self.start(epoch, first_batch)) }
    }

    /// Rank 0's seed, if all ranks are about to cut the same batches.
    #[track_caller]
    fn common_seed(&self, epoch: usize, first_batch: usize) -> Result<Option<u64>> {
        let (items, size, batches) = (self.dataset.len(), self.batch_size, self.batches());
        let order = if self.seed.is_some() { "a shuffled order" } else { "the items' own order" };
        let facts = format!(
            "starting an epoch\n{items} items\n{batches} batches of {size}\n{order}\nbatch {first_batch} of epoch {epoch}"
        );
        let first = self.world.agree(&facts, self.seed.unwrap_or(0))?;
        Ok(self.seed.map(|_| first))
    }

    #[track_caller]
    fn start(&self, epoch: usize, first_batch: usize) -> Result<Prefetch<D::Batch>> {
        let device = self.device.map_or_else(Device::best, Ok)?;
        let (dataset, batch_size, seed) =
            (self.dataset.clone(), self.batch_size, self.common_seed(epoch, first_batch)?);
        // The thread must not hold the world: the rank leaves its job when the script drops that.
        let share_of = {
            let (full, last) = (self.world.share_of(batch_size), self.world.share_of(dataset.len() % batch_size));
            move |items| if items == batch_size { full.clone() } else { last.clone() }
        };
        let (count, site) = (self.batches(), current_site());
        let (of_epoch, rank) = (split_mix(!seed.unwrap_or(self.thread_seed), epoch as u64), self.world.rank());
        // Items in their own order need no list, and random windows of a text may be too many for one.
        let mut order = None;
        let make = move |batch: usize| {
            let _site = SiteGuard::at(site);
            let order = seed.map(|seed| {
                &*order.get_or_insert_with(|| {
                    let mut order: Vec<usize> = (0..dataset.len()).collect();
                    shuffle(&mut order, seed, epoch);
                    order
                })
            });
            let places = (batch * batch_size..dataset.len()).take(batch_size);
            let share = share_of(places.len());
            let places = places.skip(share.start).take(share.len());
            let indices: Vec<_> = places.map(|place| order.map_or(place, |order| order[place])).collect();
            let random = RandomState::new(split_mix(split_mix(of_epoch, batch as u64), rank as u64), 0);
            random.apply(|| dataset.batch(&indices, &device))
        };
        Prefetch::start((first_batch..count).map(make), device)
    }
}

impl<D: Dataset> fmt::Debug for Loader<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader")
            .field("items", &self.dataset.len())
            .field("batch_size", &self.batch_size)
            .field("seed", &self.seed)
            .field("drop_last", &self.drop_last)
            .field("device", &self.device)
            .finish()
    }
}

/// The batches of one epoch. Dropping it stops the thread that makes them.
///
/// Asking for a batch first starts the calling thread's pending operations, so that each turn of a loop is one plan; if
/// that fails, its error comes before the batch. A batch that the dataset cannot make is an error in its place, and a
/// panic in the dataset is raised here.
#[must_use = "an epoch does nothing unless it is iterated"]
pub struct Epoch<B> {
    worker: Option<Result<Prefetch<B>>>,
}

impl<B> Iterator for Epoch<B> {
    type Item = Result<B>;

    #[track_caller]
    fn next(&mut self) -> Option<Result<B>> {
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
