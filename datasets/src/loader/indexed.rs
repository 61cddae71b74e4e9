//! The loader of numbered items.

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use tefra::ranks::World;
use tefra::{Device, RandomState};
use xxhash_rust::xxh3::xxh3_64;

use super::sampling::{POOL_BATCHES, Weights, group_by_length, sort_by_length};
use super::settings::{Settings, StepItems, settings};
use super::{BatchSource, Cut, Epoch, Place, SourceFacts};
use crate::Dataset;
use crate::shuffle::{shuffle, split_mix};

/// Cuts a [`Dataset`] into batches, and uploads them while earlier ones are being used.
///
/// The batches of an epoch depend only on the loader's seed and the epoch's number, never on what ran before. That
/// holds for what [`Dataset::batch`] draws too.
pub struct Loader<D> {
    dataset: Arc<D>,
    settings: Settings,
    sampler: Sampler,
}

#[derive(Clone, Default)]
struct Sampler {
    weights: Option<Weights>,
    lengths: Option<Arc<[usize]>>,
}

impl<D: Dataset> Loader<D> {
    /// A loader that gives the items in their order, with a short last batch if some are left over.
    ///
    /// # Panics
    /// If `batch_size` is 0.
    #[track_caller]
    pub fn new(dataset: D, batch_size: usize) -> Self {
        Self { dataset: Arc::new(dataset), settings: Settings::new("Loader", batch_size), sampler: Sampler::default() }
    }

    /// Gives each epoch an order of its own. The seed is drawn now from the generator that [`tefra::seed`] sets.
    #[must_use]
    pub fn shuffled(self) -> Self {
        self.shuffled_with(RandomState::fork().seed())
    }

    /// As [`Loader::shuffled`], with this seed.
    #[must_use]
    pub fn shuffled_with(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// Draws the items with replacement, each in proportion to its weight. An epoch has as many draws as there are
    /// items. The seed is that of [`Loader::shuffled`].
    ///
    /// # Panics
    /// Unless each item has a weight that is finite and not negative, and some are positive.
    #[doc(alias = "WeightedRandomSampler")]
    #[track_caller]
    #[must_use]
    pub fn weighted(mut self, weights: impl IntoIterator<Item: Into<f64>>) -> Self {
        let weights = self.one_each("weighted", "weight", weights.into_iter().map(Into::into));
        self.sampler.weights = Some(Weights::new(&weights));
        if self.seed().is_some() { self } else { self.shuffled() }
    }

    /// As [`Loader::weighted`], so that all classes are equally likely.
    ///
    /// # Panics
    /// Unless each item has a label.
    #[track_caller]
    #[must_use]
    pub fn balanced(self, labels: impl IntoIterator<Item: Eq + Hash>) -> Self {
        let (labels, mut counts) = (self.one_each("balanced", "label", labels), HashMap::new());
        labels.iter().for_each(|label| *counts.entry(label).or_insert(0.0) += 1.0);
        self.weighted(labels.iter().map(|label| 1.0_f64 / counts[label]))
    }

    /// Puts items of similar length in a batch, so that it needs little padding. In a random order, the items of up to 50
    /// batches at a time are sorted, and then the batches are shuffled. Otherwise all are sorted, the longest first.
    ///
    /// # Panics
    /// Unless each item has a length.
    #[doc(alias = "LengthGroupedSampler", alias = "bucket")]
    #[track_caller]
    #[must_use]
    pub fn grouped_by_length(mut self, lengths: impl IntoIterator<Item = usize>) -> Self {
        self.sampler.lengths = Some(self.one_each("grouped_by_length", "length", lengths).into());
        self
    }

    settings!();

    /// The number of items that this rank gets of a batch.
    pub fn items_in(&self, batch: usize) -> usize {
        let left = self.dataset.len().saturating_sub(batch.saturating_mul(self.batch_size()));
        self.world().share_of(left.min(self.batch_size())).len()
    }

    /// The number of batches in an epoch.
    pub fn batches(&self) -> usize {
        let (items, batch_size) = (self.dataset.len(), self.batch_size());
        if self.settings.drop_last { items / batch_size } else { items.div_ceil(batch_size) }
    }

    /// The items of an epoch, batch after batch: to put results back in the data's order. Among ranks it is that of all
    /// together, and if it is random, only rank 0 knows it.
    pub fn order(&self, epoch: usize) -> Vec<usize> {
        let items = self.dataset.len();
        let order = self.sampler.order(items, self.batch_size(), self.seed(), epoch);
        let mut order = order.unwrap_or_else(|| (0..items).collect());
        order.truncate(self.batches().saturating_mul(self.batch_size()));
        order
    }

    #[track_caller]
    fn one_each<T>(&self, method: &str, noun: &str, values: impl IntoIterator<Item = T>) -> Vec<T> {
        let (values, items) = (Vec::from_iter(values), self.dataset.len());
        assert!(
            values.len() == items,
            "{method}: expected a {noun} for each of {items} items, but got {}",
            values.len()
        );
        values
    }
}

impl Sampler {
    /// Items in their own order need no list, and random windows of a text may be too many for one.
    fn order(&self, items: usize, batch_size: usize, seed: Option<u64>, epoch: usize) -> Option<Vec<usize>> {
        let Some(seed) = seed else {
            let (lengths, mut order) = (self.lengths.as_ref()?, Vec::from_iter(0..items));
            sort_by_length(&mut order, lengths);
            return Some(order);
        };
        let mut order = match &self.weights {
            Some(weights) => weights.draw(seed, epoch),
            None => {
                let mut order = Vec::from_iter(0..items);
                shuffle(&mut order, seed, epoch);
                order
            }
        };
        if let Some(lengths) = &self.lengths {
            // With one pool, a batch would have the same items in every epoch.
            let pool_batches = (items / batch_size).div_ceil(2).clamp(1, POOL_BATCHES);
            group_by_length(&mut order, lengths, batch_size, pool_batches, split_mix(seed, epoch as u64));
        }
        Some(order)
    }
}

impl<D: Dataset> BatchSource for Loader<D> {
    type Batch = D::Batch;

    fn facts(&self) -> SourceFacts {
        let Sampler { weights, lengths } = &self.sampler;
        let weights = weights.iter().map(|weights| format!("weights with the checksum {:x}", weights.checksum()));
        let lengths = lengths
            .iter()
            .map(|lengths| format!("lengths with the checksum {:x}", xxh3_64(bytemuck::cast_slice(lengths))));
        self.settings.facts(Some(self.dataset.len()), weights.chain(lengths).collect())
    }

    fn steps_from(&self, start: Place, cut: Cut) -> Epoch<D::Batch> {
        let (dataset, sampler, facts) = (self.dataset.clone(), self.sampler.clone(), self.facts());
        let (items, count) = (dataset.len(), facts.steps(cut.step_size).expect("a dataset has a length"));
        let steps = move |seed| {
            let order = sampler.order(items, cut.step_size, seed, start.epoch);
            (start.step..count).map(move |step| {
                let places = (step * cut.step_size..items).take(cut.step_size);
                let items = places.map(|place| order.as_ref().map_or(place, |order| order[place])).collect();
                Ok(StepItems { items, checksum: None })
            })
        };
        let upload = move |indices: Vec<usize>, device: &Device| dataset.batch(&indices, device);
        self.settings.start(&facts, start, cut, steps, upload)
    }
}

impl<D: Dataset> fmt::Debug for Loader<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { batch_size, seed, drop_last, device, .. } = &self.settings;
        f.debug_struct("Loader")
            .field("items", &self.dataset.len())
            .field("batch_size", batch_size)
            .field("seed", seed)
            .field("drop_last", drop_last)
            .field("device", device)
            .finish()
    }
}
