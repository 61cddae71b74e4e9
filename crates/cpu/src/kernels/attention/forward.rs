//! The forward pass. A task takes one block of queries through all the keys that it sees.

use tefra_plan::AttentionSizes;

use super::{KEYS, QUERIES, Queries, Room, Run, floats, reciprocal};
use crate::isa::vectorized;
use crate::math::exp;
use crate::tile::Tile;
use crate::transfer::Strided;

pub struct Buffers {
    /// The queries, as columns.
    pub queries: *mut f32,
    /// The outputs so far, as columns.
    pub sums: *mut f32,
    pub scores: *mut f32,
    /// For a block of the mask, the keys or the values.
    pub staging: *mut f32,
}

impl Buffers {
    pub(super) fn new(room: &mut Room, sizes: &AttentionSizes) -> Self {
        Self {
            queries: room.take(sizes.width * QUERIES),
            sums: room.take(sizes.value_width * QUERIES),
            scores: room.take(KEYS * QUERIES),
            staging: room.take(KEYS * sizes.widest().max(QUERIES)),
        }
    }
}

/// Turns a block of scores into powers below the new peaks, adds them to the totals, and shrinks earlier sums to match.
#[inline(always)]
fn take_in(scores: &mut [f32], peaks: &mut [f32], totals: &mut [f32], sums: &mut [f32]) {
    let (pitch, mut shrinks) = (peaks.len(), [0.0; QUERIES]);
    shrinks[..pitch].copy_from_slice(peaks);
    for row in scores.chunks_exact(pitch) {
        for (peak, &score) in peaks.iter_mut().zip(row) {
            *peak = if score > *peak { score } else { *peak };
        }
    }
    for ((shrink, total), peak) in shrinks.iter_mut().zip(&mut *totals).zip(&*peaks) {
        *shrink = exp(*shrink - peak);
        *total *= *shrink;
    }
    for row in scores.chunks_exact_mut(pitch) {
        for ((score, total), peak) in row.iter_mut().zip(&mut *totals).zip(&*peaks) {
            *score = exp(*score - peak);
            *total += *score;
        }
    }
    scale_columns(sums, &shrinks[..pitch]);
}

#[inline(always)]
fn scale_columns(matrix: &mut [f32], factors: &[f32]) {
    for row in matrix.chunks_exact_mut(factors.len()) {
        row.iter_mut().zip(factors).for_each(|(element, factor)| *element *= factor);
    }
}

impl Run<'_> {
    pub(super) unsafe fn forward(&self, buffers: &Buffers, queries: Queries) {
        let (AttentionSizes { group, width, value_width, .. }, pitch) = (self.sizes, queries.pitch);
        let (kernel, isa, shared) = (self.kernel, self.frame.isa, queries.head / group);
        let (mut peaks, mut totals) = ([f32::MIN; QUERIES], [0.0; QUERIES]);
        // SAFETY: each block is within its operand and no larger than its buffer, which is written before it is read.
        unsafe {
            self.read_columns(&kernel.query, queries, buffers.queries);
            if queries.sees == 0 {
                buffers.sums.write_bytes(0, value_width * pitch);
            }
            for first in (0..queries.sees).step_by(KEYS) {
                let count = KEYS.min(queries.sees - first);
                let keys = self.rows(&kernel.key, shared, [first, count], buffers.staging);
                self.multiply(keys, buffers.queries, buffers.scores, [count, pitch, width], false);
                let scores = floats(buffers.scores, count * pitch);
                self.finish_scores(queries, first, scores, buffers.staging);
                let sums = floats(buffers.sums, if first == 0 { 0 } else { value_width * pitch });
                let (block, peaks, totals) = (&mut *scores, &mut peaks[..pitch], &mut totals[..pitch]);
                vectorized!(isa, take_in(block, peaks, totals, sums));
                self.drop_out(queries, first, scores);
                let values = self.rows(&kernel.value, shared, [first, count], buffers.staging).transposed();
                self.multiply(values, buffers.scores, buffers.sums, [value_width, pitch, count], first > 0);
            }
            self.store_forward(queries, buffers.sums, &mut peaks[..pitch], &mut totals[..pitch]);
        }
    }

    /// Divides the sums, which lie as columns, by their totals, and stores all three results.
    pub(super) unsafe fn store_forward(&self, queries: Queries, sums: *mut f32, peaks: &mut [f32], totals: &mut [f32]) {
        let (width, pitch, mut factors) = (self.sizes.value_width, queries.pitch, [0.0; QUERIES]);
        factors.iter_mut().zip(&*totals).for_each(|(factor, &total)| *factor = reciprocal(total) * self.boost);
        let each_query = Tile { start: [0, queries.row], size: [1, queries.count] };
        // SAFETY: the sums have been made, and the rows belong to this task.
        unsafe {
            let outputs = floats(sums, width * pitch);
            vectorized!(self.frame.isa, scale_columns(outputs, &factors[..pitch]));
            let tile = Tile { start: [queries.row, 0], size: [queries.count, width] };
            self.write(0, tile, Strided::rows(sums, pitch).transposed());
            self.write(1, each_query, Strided::rows(peaks.as_mut_ptr(), pitch));
            self.write(2, each_query, Strided::rows(totals.as_mut_ptr(), pitch));
        }
    }
}
