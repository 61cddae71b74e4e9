//! The loader of items that come one after another, with no known end.

use std::fmt;
use std::sync::Arc;

use tefra::ranks::World;
use tefra::{Device, RandomState, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::sampling::{POOL_BATCHES, group_by_length, sort_by_length};
use super::settings::{Settings, StepItems, settings};
use super::{BatchSource, Cut, Epoch, Place, SourceFacts};
use crate::messages::invalid;
use crate::shuffle::{shuffle, split_mix};

/// Items that can only be read in order, such as the lines of a large file. There may be no end to them.
///
/// ```
/// use tefra::prelude::*;
/// use tefra_datasets::{IterableDataset, StreamLoader};
///
/// struct Squares;
///
/// impl IterableDataset for Squares {
///     type Item = i64;
///     type Batch = Tensor;
///
///     fn items(&self, _epoch: usize) -> tefra::Result<impl Iterator<Item = tefra::Result<i64>> + Send + 'static> {
///         Ok((0..).map(|number| Ok(number * number)))
///     }
///
///     fn key(item: &i64) -> impl AsRef<[u8]> {
///         item.to_le_bytes()
///     }
///
///     fn batch(&self, items: Vec<i64>, device: &Device) -> tefra::Result<Tensor> {
///         Ok(Tensor::from_slice(&items, items.len(), device))
///     }
/// }
///
/// let loader = StreamLoader::new(Squares, 2).on(&Device::cpu()?);
/// assert_eq!(loader.epoch_from(0, 5).next().unwrap()?.to_vec::<i64>()?, [100, 121]);
/// # Ok::<(), tefra::Error>(())
/// ```
pub trait IterableDataset: Send + Sync + 'static {
    /// One item, on the host.
    type Item: Send + 'static;
    /// What a training loop gets.
    type Batch: Send + 'static;

    /// Starts an epoch's items. They must be the same each time, and on every rank.
    ///
    /// A run that resumes passes over the earlier ones with [`Iterator::nth`], so one that can seek need not read them.
    /// Each rank reads all items, and makes a batch only of its own: leave costly decoding to [`IterableDataset::batch`].
    fn items(&self, epoch: usize) -> Result<impl Iterator<Item = Result<Self::Item>> + Send + 'static>;

    /// What tells an item from the others, such as its text, its path or its bytes. A checkpoint has a checksum of the keys
    /// of its last step, and a run does not resume in a stream that has other items there.
    fn key(item: &Self::Item) -> impl AsRef<[u8]>;

    /// Uploads some items, as [`Dataset::batch`](crate::Dataset::batch) does.
    fn batch(&self, items: Vec<Self::Item>, device: &Device) -> Result<Self::Batch>;
}

type Length<T> = Arc<dyn Fn(&T) -> usize + Send + Sync>;

/// A [`Loader`](super::Loader) for an [`IterableDataset`]. An epoch lasts until the items end, or one of them is an error.
///
/// The batches depend only on the items, the seed and the epoch's number, so `epoch_from` resumes exactly. It is an error
/// if the items end before the batch that it starts from.
pub struct StreamLoader<D: IterableDataset> {
    dataset: Arc<D>,
    settings: Settings,
    /// The items that are shuffled together.
    buffer: Option<usize>,
    length: Option<Length<D::Item>>,
}

impl<D: IterableDataset> StreamLoader<D> {
    /// A loader that gives the items in their order, with a short last batch if some are left over.
    ///
    /// # Panics
    /// If `batch_size` is 0.
    #[track_caller]
    pub fn new(dataset: D, batch_size: usize) -> Self {
        let settings = Settings::new("StreamLoader", batch_size);
        Self { dataset: Arc::new(dataset), settings, buffer: None, length: None }
    }

    /// Reads `buffer` items at a time, rounded up to whole batches, and shuffles those among themselves, anew in each
    /// epoch. The seed is drawn now from the generator that [`tefra::seed`] sets.
    ///
    /// # Panics
    /// If `buffer` is 0.
    #[track_caller]
    #[must_use]
    pub fn shuffled(self, buffer: usize) -> Self {
        self.shuffled_with(buffer, RandomState::fork().seed())
    }

    /// As [`StreamLoader::shuffled`], with this seed.
    #[track_caller]
    #[must_use]
    pub fn shuffled_with(mut self, buffer: usize, seed: u64) -> Self {
        assert!(buffer > 0, "shuffled: the buffer is 0 items; expected at least 1");
        (self.buffer, self.settings.seed) = (Some(buffer), Some(seed));
        self
    }

    /// Puts items of similar length in a batch, from among those of the shuffle's buffer, or else of 50 batches.
    #[must_use]
    pub fn grouped_by_length(self, length: impl Fn(&D::Item) -> usize + Send + Sync + 'static) -> Self {
        Self { length: Some(Arc::new(length)), ..self }
    }

    settings!();
}

/// Cuts an epoch's items into steps, one buffer at a time. A buffer's order depends on no other, so a run resumes by
/// passing over whole buffers.
struct Buffers<T> {
    step_size: usize,
    steps_per_buffer: usize,
    drop_last: bool,
    /// The epoch's.
    seed: Option<u64>,
    length: Option<Length<T>>,
    checksum: fn(&[T]) -> u64,
}

impl<T> Buffers<T> {
    /// The steps of the buffer with this index.
    fn arrange(&self, items: Vec<T>, index: usize) -> Vec<Vec<T>> {
        let mut order = Vec::from_iter(0..items.len());
        self.seed.into_iter().for_each(|seed| shuffle(&mut order, seed, index));
        if let Some(length) = &self.length {
            let lengths = Vec::from_iter(items.iter().map(|item| length(item)));
            match self.seed.map(|seed| split_mix(seed, index as u64)) {
                Some(seed) => group_by_length(&mut order, &lengths, self.step_size, self.steps_per_buffer, seed),
                None => sort_by_length(&mut order, &lengths),
            }
        }
        let mut items = Vec::from_iter(items.into_iter().map(Some));
        let steps = order.chunks(self.step_size).filter(|step| step.len() == self.step_size || !self.drop_last);
        steps.map(|step| step.iter().filter_map(|&place| items[place].take()).collect()).collect()
    }

    /// The steps from this one on. An error is the last.
    fn steps_from(
        self,
        items: impl Iterator<Item = Result<T>>,
        first: usize,
    ) -> impl Iterator<Item = Result<StepItems<T>>> {
        let size = self.steps_per_buffer.saturating_mul(self.step_size);
        let (mut index, mut to_skip) = (first / self.steps_per_buffer, first % self.steps_per_buffer);
        let (mut items, mut ready) = (Some(items.skip(index.saturating_mul(size))), Vec::new().into_iter());
        std::iter::from_fn(move || {
            while ready.len() == 0 {
                let mut rest = items.take()?;
                let buffer: Vec<T> = match rest.by_ref().take(size).collect() {
                    Ok(buffer) => buffer,
                    Err(error) => return Some(Err(error)),
                };
                items = (buffer.len() == size).then_some(rest);
                ready = self.arrange(buffer, index).into_iter();
                to_skip -= ready.by_ref().take(to_skip).count();
                index += 1;
            }
            ready.next().map(|items| Ok(StepItems { checksum: Some((self.checksum)(&items)), items }))
        })
    }

    /// As [`Self::steps_from`], if the step before is still what it was.
    fn resume(
        self,
        items: impl Iterator<Item = Result<T>>,
        Place { epoch, step, after }: Place,
    ) -> Result<impl Iterator<Item = Result<StepItems<T>>>> {
        let mut steps = self.steps_from(items, step.saturating_sub(1));
        if step == 0 {
            return Ok(steps);
        }
        let change = match steps.next().transpose()? {
            None => "ends",
            Some(last) if after.is_some() && after != last.checksum => "has other items",
            Some(_) => return Ok(steps),
        };
        Err(invalid(format!(
            "the stream {change} before batch {step} of epoch {epoch}, so it has changed; restore its items, or start a new run"
        )))
    }
}

impl<D: IterableDataset> BatchSource for StreamLoader<D> {
    type Batch = D::Batch;

    fn facts(&self) -> SourceFacts {
        let buffer = self.buffer.map(|items| format!("a buffer of {items} items"));
        let grouping = self.length.as_ref().map(|_| "groups by length".into());
        self.settings.facts(None, buffer.into_iter().chain(grouping).collect())
    }

    fn steps_from(&self, start: Place, cut: Cut) -> Epoch<D::Batch> {
        let (step_size, drop_last, length) = (cut.step_size, self.settings.drop_last, self.length.clone());
        let unshuffled = if length.is_some() { POOL_BATCHES } else { 1 };
        let steps_per_buffer = self.buffer.map_or(unshuffled, |items| items.div_ceil(step_size));
        let (reader, uploader) = (self.dataset.clone(), self.dataset.clone());
        let steps = move |seed: Option<u64>| -> Box<dyn Iterator<Item = Result<StepItems<D::Item>>> + Send> {
            let seed = seed.map(|seed| split_mix(seed, start.epoch as u64));
            let checksum =
                |items: &[_]| items.iter().fold(0, |sum, item| xxh3_64_with_seed(D::key(item).as_ref(), sum));
            let buffers = Buffers { step_size, steps_per_buffer, drop_last, seed, length, checksum };
            match reader.items(start.epoch).and_then(|items| buffers.resume(items, start)) {
                Ok(steps) => Box::new(steps),
                Err(error) => Box::new(std::iter::once(Err(error))),
            }
        };
        let upload = move |items, device: &Device| uploader.batch(items, device);
        self.settings.start(&self.facts(), start, cut, steps, upload)
    }
}

impl<D: IterableDataset> fmt::Debug for StreamLoader<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { batch_size, seed, drop_last, device, .. } = &self.settings;
        f.debug_struct("StreamLoader")
            .field("batch_size", batch_size)
            .field("buffer", &self.buffer)
            .field("seed", seed)
            .field("drop_last", drop_last)
            .field("device", device)
            .finish()
    }
}
