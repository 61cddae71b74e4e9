//! What both kinds of loader are told, and what both do with the items of a step.

use std::iter::once_with;
use std::ops::Range;

use tefra::internal::{SiteGuard, current_site};
use tefra::ranks::World;
use tefra::{Device, RandomState, Result};

use super::prefetch::Prefetch;
use super::{Cut, Epoch, MicroBatch, Place, SourceFacts};
use crate::shuffle::split_mix;

pub struct Settings {
    pub batch_size: usize,
    pub seed: Option<u64>,
    /// Stands in for that, as the source of the batches' random numbers, if the items come in their own order.
    thread_seed: u64,
    pub drop_last: bool,
    pub device: Option<Device>,
    pub world: World,
}

/// Gives a loader the methods that change its `settings`.
macro_rules! settings {
    () => {
        /// Leaves out a short last batch, so that every step has the same shapes.
        #[must_use]
        pub fn drop_last(mut self) -> Self {
            self.settings.drop_last = true;
            self
        }

        /// Puts the batches on this device, rather than on [`Device::best`].
        #[must_use]
        pub fn on(mut self, device: &Device) -> Self {
            self.settings.device = Some(*device);
            self
        }

        /// Gives this rank its [share](World::share_of) of each batch, in the order that rank 0's seed sets. The batch size
        /// stays that of all ranks together. A share is empty if a last batch has fewer items than there are ranks.
        ///
        /// Starting an epoch is then a collective, which fails unless the ranks' loaders are alike.
        #[must_use]
        pub fn shared_among(mut self, world: &World) -> Self {
            self.settings.world = world.clone();
            self
        }

        /// The ranks that share its batches.
        pub fn world(&self) -> &World {
            &self.settings.world
        }

        /// The data.
        pub fn dataset(&self) -> &D {
            &self.dataset
        }

        /// The number of items in a full batch.
        pub fn batch_size(&self) -> usize {
            self.settings.batch_size
        }

        /// The seed of the order; `None` if it is not random.
        pub fn seed(&self) -> Option<u64> {
            self.settings.seed
        }

        /// Starts making the batches of an epoch.
        #[track_caller]
        pub fn epoch(&self, epoch: usize) -> Epoch<D::Batch> {
            self.epoch_from(epoch, 0)
        }

        /// As [`Self::epoch`], without making the batches before `first_batch`: for a run that resumes.
        #[track_caller]
        pub fn epoch_from(&self, epoch: usize, first_batch: usize) -> Epoch<D::Batch> {
            self.steps_from(Place { epoch, step: first_batch, after: None }, Cut::whole(self.batch_size()))
        }
    };
}
pub(super) use settings;

/// The items of a step, on all ranks together.
pub struct StepItems<T> {
    pub items: Vec<T>,
    pub checksum: Option<u64>,
}

impl Settings {
    #[track_caller]
    pub fn new(loader: &str, batch_size: usize) -> Self {
        assert!(batch_size > 0, "{loader}::new: the batch size is 0; expected at least 1");
        let thread_seed = RandomState::current().seed();
        Self { batch_size, seed: None, thread_seed, drop_last: false, device: None, world: World::alone() }
    }

    pub fn facts(&self, items: Option<usize>, sampling: Vec<String>) -> SourceFacts {
        let Self { batch_size, seed, drop_last, .. } = *self;
        SourceFacts { batch_size, items, drop_last, seed, sampling, world: self.world.clone() }
    }

    /// Starts an epoch. On the loader's thread, `steps` gives the items of each step from the order's seed, and `upload`
    /// makes a batch of some.
    #[track_caller]
    pub fn start<T: Send + 'static, B: Send + 'static, I>(
        &self,
        facts: &SourceFacts,
        start: Place,
        cut: Cut,
        steps: impl FnOnce(Option<u64>) -> I + Send + 'static,
        upload: impl Fn(Vec<T>, &Device) -> Result<B> + Send + 'static,
    ) -> Epoch<B>
    where
        I: Iterator<Item = Result<StepItems<T>>> + Send + 'static,
    {
        let agreed = match self.device.map_or_else(Device::best, Ok) {
            Ok(device) => common_seed(facts, start, cut).map(|seed| (device, seed)),
            Err(error) => Err(error),
        };
        let (site, rank, share_of) = (current_site(), self.world.rank() as u64, self.world.sharing());
        let worker = agreed.and_then(|(device, seed)| {
            let of_epoch = split_mix(!seed.unwrap_or(self.thread_seed), start.epoch as u64);
            let shares = once_with(move || steps(seed)).flatten().zip(start.step..).flat_map(move |(items, step)| {
                let seed = split_mix(split_mix(of_epoch, step as u64), rank);
                match items {
                    Ok(items) => Vec::from_iter(divide(items, cut.batch_size, &share_of, seed).map(Ok)),
                    Err(error) => vec![Err(error)],
                }
            });
            let make = move |share: Result<Share<T>>| {
                let (_site, Share { items, random, ends_step, checksum }) = (SiteGuard::at(site), share?);
                let count = items.len();
                Ok(MicroBatch { batch: random.apply(|| upload(items, &device))?, items: count, ends_step, checksum })
            };
            Prefetch::start(shares.map(make), device)
        });
        Epoch { worker: Some(worker) }
    }
}

/// This rank's items of a micro-batch.
struct Share<T> {
    items: Vec<T>,
    /// What making their batch draws from.
    random: RandomState,
    ends_step: bool,
    checksum: Option<u64>,
}

/// Cuts a step into micro-batches, and keeps this rank's share of each.
fn divide<T>(
    StepItems { items, checksum }: StepItems<T>,
    batch_size: usize,
    share_of: impl Fn(usize) -> Range<usize>,
    seed: u64,
) -> impl Iterator<Item = Share<T>> {
    let (count, mut rest) = (items.len().div_ceil(batch_size), items.into_iter());
    (0..count).map(move |index| {
        let mut items = Vec::from_iter(rest.by_ref().take(batch_size));
        let share = share_of(items.len());
        let seed = if index == 0 { seed } else { split_mix(seed, index as u64) };
        Share {
            items: items.drain(share).collect(),
            random: RandomState::new(seed, 0),
            ends_step: index + 1 == count,
            checksum,
        }
    })
}

/// Rank 0's seed, if all ranks are about to cut the same batches.
#[track_caller]
fn common_seed(facts: &SourceFacts, Place { epoch, step, .. }: Place, cut: Cut) -> Result<Option<u64>> {
    let Cut { step_size, batch_size } = cut;
    let length = match facts.items.zip(facts.steps(step_size)) {
        Some((items, steps)) => format!("{items} items\n{steps} batches of {step_size}"),
        None => format!("a stream\nbatches of {step_size}, with drop_last {}", facts.drop_last),
    };
    let order = if facts.seed.is_some() { "a shuffled order" } else { "the items' own order" };
    let purpose = format!(
        "starting an epoch\n{length}\n{order}\nthe sampling {:?}\nmicro-batches of {batch_size}\nbatch {step} of epoch {epoch}",
        facts.sampling
    );
    let first = facts.world.agree(&purpose, facts.seed.unwrap_or(0))?;
    Ok(facts.seed.map(|_| first))
}
