//! What a loader needs of data.

use tefra::{Device, Result};

/// Numbered items that can be put on a device in batches.
///
/// ```
/// use tefra::prelude::*;
/// use tefra_datasets::{Dataset, Loader};
///
/// struct Readings(Vec<f32>);
///
/// impl Dataset for Readings {
///     type Batch = Tensor;
///
///     fn len(&self) -> usize {
///         self.0.len()
///     }
///
///     fn batch(&self, indices: &[usize], device: &Device) -> tefra::Result<Tensor> {
///         let readings: Vec<f32> = indices.iter().map(|&index| self.0[index]).collect();
///         Ok(Tensor::from_slice(&readings, indices.len(), device))
///     }
/// }
///
/// let loader = Loader::new(Readings(vec![0.5, 1.5, 2.5]), 2).on(&Device::cpu()?);
/// assert_eq!(loader.epoch(0).last().unwrap()?.to_vec::<f32>()?, [2.5]);
/// # Ok::<(), tefra::Error>(())
/// ```
pub trait Dataset: Send + Sync + 'static {
    /// What a training loop gets, such as a pair of inputs and labels.
    type Batch: Send + 'static;

    /// The number of items.
    fn len(&self) -> usize;

    /// Whether there is no item.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Uploads these items, in this order. Each index is below [`Dataset::len`].
    ///
    /// A loader calls this on a thread of its own. Fill buffers here and upload them with `Tensor::from_slice`; leave
    /// operations on tensors to the training loop, where they join the step's plan.
    ///
    /// Random tensors made here follow from the loader's seed, the epoch, the batch and the rank, so a resumed run draws
    /// the same. To seed a generator on the host likewise, take `tefra::RandomState::current().seed()`.
    fn batch(&self, indices: &[usize], device: &Device) -> Result<Self::Batch>;
}

/// A dataset in two parts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Splits<D> {
    /// The items to learn from.
    pub train: D,
    /// The items that are held out, to measure with.
    pub test: D,
    /// What the reader passed over, filled in or inferred, a sentence each. Show them to whoever owns the data.
    pub notes: Vec<String>,
}

impl<D> Splits<D> {
    /// Pairs two parts.
    pub fn new(train: D, test: D) -> Self {
        Self { train, test, notes: Vec::new() }
    }
}

/// Panics if an index of an `item` is not below `len`.
#[track_caller]
pub fn check_indices(item: &str, indices: &[usize], len: usize) {
    if let Some(index) = indices.iter().find(|&&index| index >= len) {
        panic!("batch: {item} {index} was asked for, but there are {len}");
    }
}
