//! The gradients, from scores that are computed again.
//!
//! A task makes those of a whole shared head. Where such heads are too few for the threads, it makes those of one block
//! of queries or of keys instead.

use std::ops::Range;

use tefra_plan::AttentionSizes;

use super::{AttentionKernel, KEYS, LANES, QUERIES, Queries, Room, Run, dense, floats, reciprocal};
use crate::isa::vectorized;
use crate::math::exp;
use crate::tile::Tile;
use crate::transfer::Strided;
use crate::view::View;

pub struct Buffers {
    /// The queries and the gradients of their outputs, as columns.
    columns: [*mut f32; 2],
    /// The same as rows, each padded to whole vectors.
    rows: [*mut f32; 2],
    /// The gradients of the queries, as columns.
    query_sums: *mut f32,
    /// Those of the task's keys and values, as padded rows.
    key_sums: [*mut f32; 2],
    weights: *mut f32,
    /// The gradients of the weights, and then of the scores.
    slopes: *mut f32,
    keys: *mut f32,
    /// For a block of the mask or of the values.
    staging: *mut f32,
}

fn padded_widths(sizes: &AttentionSizes) -> [usize; 2] {
    [sizes.width, sizes.value_width].map(|width| width.next_multiple_of(LANES))
}

impl Buffers {
    pub(super) fn new(room: &mut Room, kernel: &AttentionKernel) -> Self {
        let sizes = &kernel.core.sizes;
        let (widths, keys) = (padded_widths(sizes), if kernel.whole_heads { sizes.keys } else { KEYS });
        Self {
            columns: widths.map(|width| room.take(width * QUERIES)),
            rows: widths.map(|width| room.take(width * QUERIES)),
            query_sums: room.take(sizes.width * QUERIES),
            key_sums: widths.map(|width| room.take(width * keys)),
            weights: room.take(KEYS * QUERIES),
            slopes: room.take(KEYS * QUERIES),
            keys: room.take(KEYS * sizes.width),
            staging: room.take(KEYS * sizes.value_width.max(QUERIES)),
        }
    }
}

fn key_blocks(sizes: &AttentionSizes) -> usize {
    sizes.shared_heads() * sizes.keys.div_ceil(KEYS)
}

pub fn tasks(kernel: &AttentionKernel) -> usize {
    let sizes = &kernel.core.sizes;
    if kernel.whole_heads { sizes.shared_heads() } else { key_blocks(sizes) + kernel.query_blocks() }
}

/// The gradients that a task makes.
#[derive(Clone, Copy)]
struct Wanted {
    of_queries: bool,
    of_keys: bool,
}

/// What the forward pass found for each query of a block. Zeros stand for the padding.
struct Found {
    peaks: [f32; QUERIES],
    reciprocals: [f32; QUERIES],
    deltas: [f32; QUERIES],
}

impl Found {
    #[inline(always)]
    fn weigh(&self, scores: &mut [f32], pitch: usize) {
        for row in scores.chunks_exact_mut(pitch) {
            for ((score, peak), reciprocal) in row.iter_mut().zip(&self.peaks).zip(&self.reciprocals) {
                // A single query's scores were added in another order, and so may be a little above their peak.
                let below = *score - peak;
                *score = exp(if below > 0.0 { 0.0 } else { below }) * reciprocal;
            }
        }
    }

    /// From the gradients of the weights to those of the dot products.
    #[inline(always)]
    fn through_softmax(&self, slopes: &mut [f32], weights: &[f32], pitch: usize, [boost, scale]: [f32; 2]) {
        for (slopes, weights) in slopes.chunks_exact_mut(pitch).zip(weights.chunks_exact(pitch)) {
            for ((slope, weight), delta) in slopes.iter_mut().zip(weights).zip(&self.deltas) {
                // A key that has all the weight gave the output, so the difference is of two roundings of one sum.
                let weight = if *weight == 1.0 { 0.0 } else { *weight };
                *slope = (*slope * boost - delta) * weight * scale;
            }
        }
    }
}

impl Run<'_> {
    pub(super) unsafe fn backward(&self, buffers: &Buffers, task: usize) {
        let (sizes, all) = (self.sizes, self.sizes.keys);
        // SAFETY: the caller vouches for the buffers, and the tasks partition the results.
        unsafe {
            if self.kernel.whole_heads {
                self.sweep_queries(buffers, task, 0..all, true);
            } else if let Some(block) = task.checked_sub(key_blocks(&sizes)) {
                self.sweep_keys(buffers, self.queries(block), 0..all, Wanted { of_queries: true, of_keys: false });
            } else {
                let (shared, first) = (task / all.div_ceil(KEYS), task % all.div_ceil(KEYS) * KEYS);
                self.sweep_queries(buffers, shared, first..all.min(first + KEYS), false);
            }
        }
    }

    /// Makes the gradients of some keys and values of a shared head, from all the queries that it serves.
    unsafe fn sweep_queries(&self, buffers: &Buffers, shared: usize, keys: Range<usize>, of_queries: bool) {
        let (sizes, pitches) = (self.sizes, padded_widths(&self.sizes));
        let blocks = sizes.group * sizes.queries.div_ceil(self.kernel.block);
        // SAFETY: the sums have room for the task's keys, whose results belong to it.
        unsafe {
            (0..2).for_each(|kind| buffers.key_sums[kind].write_bytes(0, keys.len() * pitches[kind]));
            for queries in (shared * blocks..(shared + 1) * blocks).map(|block| self.queries(block)) {
                if of_queries || queries.sees > keys.start {
                    self.sweep_keys(buffers, queries, keys.clone(), Wanted { of_queries, of_keys: true });
                }
            }
            if self.dropout.is_some() {
                floats(buffers.key_sums[1], keys.len() * pitches[1]).iter_mut().for_each(|sum| *sum *= self.boost);
            }
            for (kind, width) in [sizes.width, sizes.value_width].into_iter().enumerate() {
                let tile = Tile { start: [shared * sizes.keys + keys.start, 0], size: [keys.len(), width] };
                self.write(1 + kind, tile, Strided::rows(buffers.key_sums[kind], pitches[kind]));
            }
        }
    }

    /// Reads all that belongs to a block of queries.
    unsafe fn read_queries(&self, buffers: &Buffers, queries: Queries, as_rows: bool) -> Found {
        let (Some(back), Some(gradient)) = (&self.kernel.core.backward, &self.kernel.gradient) else {
            unreachable!("a backward pass has its operands")
        };
        let views: [&View; 2] = [&self.kernel.query, gradient];
        // SAFETY: the rows exist, and each buffer holds a block of them.
        unsafe {
            for (kind, pitch) in padded_widths(&self.sizes).into_iter().enumerate() {
                self.read_columns(views[kind], queries, buffers.columns[kind]);
                let tile = Tile { start: [queries.row, 0], size: [queries.count, views[kind].grid.columns()] };
                if as_rows {
                    buffers.rows[kind].write_bytes(0, if tile.size[1] < pitch { queries.count * pitch } else { 0 });
                    views[kind].bind(self.frame).read(tile, Strided::rows(buffers.rows[kind], pitch));
                }
            }
            let [peaks, totals, deltas] = [&back.peaks, &back.totals, &back.deltas].map(|access| {
                let mut padded = [0.0; QUERIES];
                padded[..queries.count].copy_from_slice(&dense(self.frame, access)[queries.row..][..queries.count]);
                padded
            });
            Found { peaks, reciprocals: totals.map(reciprocal), deltas }
        }
    }

    /// Takes a block of queries through those of these keys that it sees.
    unsafe fn sweep_keys(&self, buffers: &Buffers, queries: Queries, keys: Range<usize>, wanted: Wanted) {
        let (AttentionSizes { group, width, value_width, .. }, pitch) = (self.sizes, queries.pitch);
        let (kernel, isa, shared, factors) =
            (self.kernel, self.frame.isa, queries.head / group, [self.boost, self.scale]);
        let end = keys.end.min(queries.sees);
        // SAFETY: each block is within its operand and no larger than its buffer, which is written before it is read.
        unsafe {
            let found = &self.read_queries(buffers, queries, wanted.of_keys);
            if end == 0 {
                buffers.query_sums.write_bytes(0, width * pitch);
            }
            for first in (keys.start..end).step_by(KEYS) {
                let count = KEYS.min(end - first);
                let values = self.rows(&kernel.value, shared, [first, count], buffers.staging);
                self.multiply(values, buffers.columns[1], buffers.slopes, [count, pitch, value_width], false);
                let block = self.rows(&kernel.key, shared, [first, count], buffers.keys);
                self.multiply(block, buffers.columns[0], buffers.weights, [count, pitch, width], false);

                let [weights, slopes] = [buffers.weights, buffers.slopes].map(|start| floats(start, count * pitch));
                self.finish_scores(queries, first, weights, buffers.staging);
                self.drop_out(queries, first, slopes);
                let scores = &mut *weights;
                vectorized!(isa, {
                    found.weigh(scores, pitch);
                    found.through_softmax(slopes, scores, pitch, factors);
                });

                if wanted.of_keys {
                    self.drop_out(queries, first, weights);
                    for (kind, columns) in padded_widths(&self.sizes).into_iter().enumerate() {
                        let left = Strided::rows([buffers.slopes, buffers.weights][kind], pitch);
                        let sums = buffers.key_sums[kind].add((first - keys.start) * columns);
                        self.multiply(left, buffers.rows[kind], sums, [count, columns, queries.count], true);
                    }
                }
                if wanted.of_queries {
                    let size = [width, pitch, count];
                    self.multiply(block.transposed(), buffers.slopes, buffers.query_sums, size, first > 0);
                }
            }
            if wanted.of_queries {
                let tile = Tile { start: [queries.row, 0], size: [queries.count, width] };
                self.write(0, tile, Strided::rows(buffers.query_sums, pitch).transposed());
            }
        }
    }
}
