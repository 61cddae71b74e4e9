//! Orders beyond a plain shuffle: weighted draws, and batches of similar length. Saved runs resume by them, so they must
//! never change.

use std::cmp::Reverse;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use crate::shuffle::{shuffle, split_mix};

/// The most batches that are sorted by length together, by default. More would pad less, and be less random.
pub const POOL_BATCHES: usize = 50;

/// How likely each item is to be drawn.
#[derive(Clone)]
pub struct Weights {
    /// Running sums, in units of the largest weight, so that they cannot overflow.
    sums: Arc<[f64]>,
}

impl Weights {
    #[track_caller]
    pub fn new(weights: &[f64]) -> Self {
        if let Some(index) = weights.iter().position(|weight| !(weight.is_finite() && *weight >= 0.0)) {
            panic!("weighted: item {index} has the weight {}; expected a finite number of at least 0", weights[index]);
        }
        let largest = weights.iter().copied().fold(0.0, f64::max);
        assert!(largest > 0.0, "weighted: no item has a weight above 0");
        let add = |sum: &mut f64, weight: &f64| {
            *sum += weight / largest;
            Some(*sum)
        };
        Self { sums: weights.iter().scan(0.0, add).collect() }
    }

    /// As many items as there are, with replacement.
    pub fn draw(&self, seed: u64, epoch: usize) -> Vec<usize> {
        let (key, total) = (split_mix(seed, epoch as u64), self.sums[self.sums.len() - 1]);
        let draw = |position| {
            let point = (split_mix(key, position) >> 11) as f64 / (1_u64 << 53) as f64 * total;
            self.sums.partition_point(|&sum| sum <= point && sum < total)
        };
        (0..self.sums.len() as u64).map(draw).collect()
    }

    pub fn checksum(&self) -> u64 {
        xxh3_64(bytemuck::cast_slice(&self.sums))
    }
}

/// Puts the longest items first.
pub fn sort_by_length(order: &mut [usize], lengths: &[usize]) {
    order.sort_by_key(|&item| Reverse(lengths[item]));
}

/// Sorts each pool of a random order by length, and then shuffles the batches. Items that fill no batch stay last and
/// unsorted, so that dropping them favours no length.
pub fn group_by_length(order: &mut [usize], lengths: &[usize], batch_size: usize, pool_batches: usize, seed: u64) {
    let mut batches = Vec::from_iter(0..order.len() / batch_size);
    let mut sorted = order[..batches.len() * batch_size].to_vec();
    sorted.chunks_mut(batch_size.saturating_mul(pool_batches)).for_each(|pool| sort_by_length(pool, lengths));
    shuffle(&mut batches, !seed, 0);
    for (place, batch) in order.chunks_exact_mut(batch_size).zip(batches) {
        place.copy_from_slice(&sorted[batch * batch_size..][..batch_size]);
    }
}
