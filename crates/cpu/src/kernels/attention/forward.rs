//! The forward pass. A task runs one block of queries against all its visible keys.

use tefra_plan::AttentionSizes;

use super::{AttentionLaunch, KEYS, QUERIES, QueryBlock, ScratchAllocator, floats, reciprocal};
use crate::isa::vectorized;
use crate::math::exp;
use crate::tile::Tile;
use crate::transfer::RawMatrix;

pub struct Buffers {
    /// The queries, as columns.
    pub queries: *mut f32,
    /// The output accumulators, as columns.
    pub sums: *mut f32,
    pub scores: *mut f32,
    /// For a block of the mask, the keys or the values.
    pub staging: *mut f32,
}

impl Buffers {
    pub(super) fn new(scratch: &mut ScratchAllocator, sizes: &AttentionSizes) -> Self {
        Self {
            queries: scratch.take(sizes.head_dim * QUERIES),
            sums: scratch.take(sizes.value_dim * QUERIES),
            scores: scratch.take(KEYS * QUERIES),
            staging: scratch.take(KEYS * sizes.max_head_dim().max(QUERIES)),
        }
    }
}

/// One step of the online softmax: updates the row maxes, exponentiates the scores, adds them to the row sums, and
/// rescales the accumulators.
#[inline(always)]
fn online_softmax(scores: &mut [f32], row_maxes: &mut [f32], row_sums: &mut [f32], sums: &mut [f32]) {
    let (pitch, mut rescales) = (row_maxes.len(), [0.0; QUERIES]);
    rescales[..pitch].copy_from_slice(row_maxes);
    for row in scores.chunks_exact(pitch) {
        for (row_max, &score) in row_maxes.iter_mut().zip(row) {
            *row_max = if score > *row_max { score } else { *row_max };
        }
    }
    for ((rescale, row_sum), row_max) in rescales.iter_mut().zip(&mut *row_sums).zip(&*row_maxes) {
        *rescale = exp(*rescale - row_max);
        *row_sum *= *rescale;
    }
    for row in scores.chunks_exact_mut(pitch) {
        for ((score, row_sum), row_max) in row.iter_mut().zip(&mut *row_sums).zip(&*row_maxes) {
            *score = exp(*score - row_max);
            *row_sum += *score;
        }
    }
    scale_columns(sums, &rescales[..pitch]);
}

#[inline(always)]
fn scale_columns(matrix: &mut [f32], factors: &[f32]) {
    for row in matrix.chunks_exact_mut(factors.len()) {
        row.iter_mut().zip(factors).for_each(|(element, factor)| *element *= factor);
    }
}

impl AttentionLaunch<'_> {
    pub(super) unsafe fn forward(&self, buffers: &Buffers, queries: QueryBlock) {
        let (AttentionSizes { group, head_dim, value_dim, .. }, pitch) = (self.sizes, queries.pitch);
        let (kernel, isa, kv_head) = (self.kernel, self.context.isa, queries.head / group);
        let (mut row_maxes, mut row_sums) = ([f32::MIN; QUERIES], [0.0; QUERIES]);
        // SAFETY: each block is within its operand and no larger than its buffer, which is written before it is read.
        unsafe {
            self.read_columns(&kernel.query, queries, buffers.queries);
            if queries.visible_keys == 0 {
                buffers.sums.write_bytes(0, value_dim * pitch);
            }
            for first in (0..queries.visible_keys).step_by(KEYS) {
                let count = KEYS.min(queries.visible_keys - first);
                let keys = self.rows(&kernel.key, kv_head, [first, count], buffers.staging);
                self.multiply(keys, buffers.queries, buffers.scores, [count, pitch, head_dim], false);
                let scores = floats(buffers.scores, count * pitch);
                self.finish_scores(queries, first, scores, buffers.staging);
                let sums = floats(buffers.sums, if first == 0 { 0 } else { value_dim * pitch });
                let (block, row_maxes, row_sums) = (&mut *scores, &mut row_maxes[..pitch], &mut row_sums[..pitch]);
                vectorized!(isa, online_softmax(block, row_maxes, row_sums, sums));
                self.apply_dropout(queries, first, scores);
                let values = self.rows(&kernel.value, kv_head, [first, count], buffers.staging).transposed();
                self.multiply(values, buffers.scores, buffers.sums, [value_dim, pitch, count], first > 0);
            }
            self.store_forward(queries, buffers.sums, &mut row_maxes[..pitch], &mut row_sums[..pitch]);
        }
    }

    /// Normalizes the accumulators, which are stored as columns, and stores all three results.
    pub(super) unsafe fn store_forward(
        &self,
        queries: QueryBlock,
        sums: *mut f32,
        row_maxes: &mut [f32],
        row_sums: &mut [f32],
    ) {
        let (head_dim, pitch, mut factors) = (self.sizes.value_dim, queries.pitch, [0.0; QUERIES]);
        for (factor, &row_sum) in factors.iter_mut().zip(&*row_sums) {
            *factor = reciprocal(row_sum) * self.keep_scale;
        }
        let each_query = Tile { start: [0, queries.row], size: [1, queries.count] };
        // SAFETY: the sums have been made, and the rows belong to this task.
        unsafe {
            let outputs = floats(sums, head_dim * pitch);
            vectorized!(self.context.isa, scale_columns(outputs, &factors[..pitch]));
            let tile = Tile { start: [queries.row, 0], size: [queries.count, head_dim] };
            self.write(0, tile, RawMatrix::rows(sums, pitch).transposed());
            self.write(1, each_query, RawMatrix::rows(row_maxes.as_mut_ptr(), pitch));
            self.write(2, each_query, RawMatrix::rows(row_sums.as_mut_ptr(), pitch));
        }
    }
}
