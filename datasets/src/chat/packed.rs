//! Examples packed into rows of one length.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use tefra::{Device, Result, Tensor};
use xxhash_rust::xxh3::Xxh3;

use super::encode::Tokens;
use crate::Dataset;
use crate::dataset::check_indices;

/// The label that `cross_entropy` ignores.
const IGNORED: i64 = -100;

/// Rows of whole examples, one after another, with padding at the end. Clones share them.
#[derive(Clone)]
pub struct PackedRows {
    rows: Arc<[Vec<Tokens>]>,
    length: usize,
}

/// Some [`PackedRows`] on a device. Each tensor is `i64` `[rows, length]`.
#[derive(Debug)]
#[non_exhaustive]
pub struct PackedBatch {
    /// The tokens.
    pub ids: Tensor,
    /// The next token where that is to be learned, and elsewhere -100, which `cross_entropy` ignores.
    pub targets: Tensor,
    /// Each token's place in its own example.
    pub positions: Tensor,
    /// The number of each token's example in its row, from 1. Padding has 0.
    pub segments: Tensor,
    /// The targets that are not ignored.
    pub count: usize,
}

impl PackedRows {
    /// Best-fit decreasing: each example, from the longest down, goes to the fullest row that has room.
    pub(super) fn pack(mut examples: Vec<Tokens>, length: usize) -> Self {
        examples.sort_by_key(|example| Reverse(example.ids.len()));
        let (mut rows, mut rooms) = (Vec::<Vec<Tokens>>::new(), BTreeSet::new());
        for example in examples {
            let (room, row) = rooms.range((example.ids.len(), 0)..).next().copied().unwrap_or((length, rows.len()));
            rows.resize_with(rows.len().max(row + 1), Vec::new);
            rooms.remove(&(room, row));
            rooms.insert((room - example.ids.len(), row));
            rows[row].push(example);
        }
        Self { rows: rows.into(), length }
    }

    fn each_example(&self) -> impl Iterator<Item = &Tokens> {
        self.rows.iter().flatten()
    }

    /// The number of examples.
    pub fn examples(&self) -> usize {
        self.each_example().count()
    }

    /// The number of tokens, without padding.
    pub fn tokens(&self) -> usize {
        self.each_example().map(|example| example.ids.len()).sum()
    }

    /// The tokens that the loss is on.
    pub fn targets(&self) -> impl Iterator<Item = u32> {
        self.each_example().flat_map(|example| {
            example.ids.iter().enumerate().filter(|&(place, _)| example.is_target(place)).map(|(_, &id)| id)
        })
    }

    /// The largest id of a token.
    pub fn largest_id(&self) -> Option<u32> {
        self.each_example().flat_map(|example| &example.ids).copied().max()
    }

    /// Tells these rows from any others.
    pub fn checksum(&self) -> u64 {
        let mut hasher = Xxh3::with_seed(self.length as u64);
        for Tokens { ids, learned } in self.each_example() {
            let bounds = learned.iter().flat_map(|span| [span.start, span.end]).chain([ids.len()]).map(|at| at as u32);
            ids.iter().copied().chain(bounds).for_each(|word| hasher.update(&word.to_le_bytes()));
        }
        hasher.digest()
    }
}

impl Dataset for PackedRows {
    type Batch = PackedBatch;

    fn len(&self) -> usize {
        self.rows.len()
    }

    fn batch(&self, indices: &[usize], device: &Device) -> Result<PackedBatch> {
        check_indices("row", indices, self.len());
        let mut cells = Vec::with_capacity(indices.len() * self.length);
        for (number, &row) in (1..).zip(indices) {
            for (segment, example) in (1..).zip(&self.rows[row]) {
                cells.extend(example.ids.iter().enumerate().map(|(place, &id)| {
                    let target = if example.is_target(place + 1) { example.ids[place + 1].into() } else { IGNORED };
                    [id.into(), target, place as i64, segment]
                }));
            }
            cells.resize(number * self.length, [0, IGNORED, 0, 0]);
        }
        let [ids, targets, positions, segments] = std::array::from_fn(|part| {
            Tensor::from_slice(
                &Vec::from_iter(cells.iter().map(|cell| cell[part])),
                [indices.len(), self.length],
                device,
            )
        });
        Ok(PackedBatch {
            ids,
            targets,
            positions,
            segments,
            count: cells.iter().filter(|cell| cell[1] != IGNORED).count(),
        })
    }
}

impl fmt::Debug for PackedRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PackedRows").field("rows", &self.len()).field("length", &self.length).finish_non_exhaustive()
    }
}
