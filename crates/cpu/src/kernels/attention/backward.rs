//! The backward pass, which recomputes the scores.
//!
//! A task computes all the gradients of one key and value head. Where such heads are too few for the threads, it
//! computes those of one block of queries or of keys instead.

use std::ops::Range;

use tefra_plan::AttentionSizes;

use super::{
    AttentionKernel, AttentionLaunch, KEYS, QUERIES, QueryBlock, ScratchAllocator, VECTOR, dense, floats, reciprocal,
};
use crate::isa::vectorized;
use crate::math::exp;
use crate::tile::Tile;
use crate::transfer::RawMatrix;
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
    d_scores: *mut f32,
    keys: *mut f32,
    /// For a block of the mask or of the values.
    staging: *mut f32,
}

fn padded_dims(sizes: &AttentionSizes) -> [usize; 2] {
    [sizes.head_dim, sizes.value_dim].map(|head_dim| head_dim.next_multiple_of(VECTOR))
}

impl Buffers {
    pub(super) fn new(scratch: &mut ScratchAllocator, kernel: &AttentionKernel) -> Self {
        let sizes = &kernel.attention.sizes;
        let (head_dims, keys) = (padded_dims(sizes), if kernel.whole_heads { sizes.keys } else { KEYS });
        Self {
            columns: head_dims.map(|head_dim| scratch.take(head_dim * QUERIES)),
            rows: head_dims.map(|head_dim| scratch.take(head_dim * QUERIES)),
            query_sums: scratch.take(sizes.head_dim * QUERIES),
            key_sums: head_dims.map(|head_dim| scratch.take(head_dim * keys)),
            weights: scratch.take(KEYS * QUERIES),
            d_scores: scratch.take(KEYS * QUERIES),
            keys: scratch.take(KEYS * sizes.head_dim),
            staging: scratch.take(KEYS * sizes.value_dim.max(QUERIES)),
        }
    }
}

fn key_blocks(sizes: &AttentionSizes) -> usize {
    sizes.kv_heads() * sizes.keys.div_ceil(KEYS)
}

pub fn tasks(kernel: &AttentionKernel) -> usize {
    let sizes = &kernel.attention.sizes;
    if kernel.whole_heads { sizes.kv_heads() } else { key_blocks(sizes) + kernel.query_blocks() }
}

/// The gradients that a task computes.
#[derive(Clone, Copy)]
struct Gradients {
    of_queries: bool,
    of_keys: bool,
}

/// The row statistics of each query of a block, padded with zeros.
struct RowStats {
    row_maxes: [f32; QUERIES],
    reciprocals: [f32; QUERIES],
    deltas: [f32; QUERIES],
}

impl RowStats {
    #[inline(always)]
    fn softmax(&self, scores: &mut [f32], pitch: usize) {
        for row in scores.chunks_exact_mut(pitch) {
            for ((score, row_max), reciprocal) in row.iter_mut().zip(&self.row_maxes).zip(&self.reciprocals) {
                // A single query's scores were added in another order, and so may be a little above their row max.
                let below = *score - row_max;
                *score = exp(if below > 0.0 { 0.0 } else { below }) * reciprocal;
            }
        }
    }

    /// From the gradients of the weights to those of the dot products.
    #[inline(always)]
    fn softmax_backward(&self, d_scores: &mut [f32], weights: &[f32], pitch: usize, [keep_scale, scale]: [f32; 2]) {
        for (d_scores, weights) in d_scores.chunks_exact_mut(pitch).zip(weights.chunks_exact(pitch)) {
            for ((d_score, weight), delta) in d_scores.iter_mut().zip(weights).zip(&self.deltas) {
                // Where one key has all the weight, the difference is only between two roundings of the same sum.
                let weight = if *weight == 1.0 { 0.0 } else { *weight };
                *d_score = (*d_score * keep_scale - delta) * weight * scale;
            }
        }
    }
}

impl AttentionLaunch<'_> {
    pub(super) unsafe fn backward(&self, buffers: &Buffers, task: usize) {
        let (sizes, all) = (self.sizes, self.sizes.keys);
        // SAFETY: the caller guarantees the buffers, and the tasks partition the results.
        unsafe {
            if self.kernel.whole_heads {
                self.key_value_grads(buffers, task, 0..all, true);
            } else if let Some(block) = task.checked_sub(key_blocks(&sizes)) {
                self.visit_keys(buffers, self.queries(block), 0..all, Gradients { of_queries: true, of_keys: false });
            } else {
                let (kv_head, first) = (task / all.div_ceil(KEYS), task % all.div_ceil(KEYS) * KEYS);
                self.key_value_grads(buffers, kv_head, first..all.min(first + KEYS), false);
            }
        }
    }

    /// Computes the gradients of some keys and values of one head, from all the queries that attend to it.
    unsafe fn key_value_grads(&self, buffers: &Buffers, kv_head: usize, keys: Range<usize>, of_queries: bool) {
        let (sizes, pitches) = (self.sizes, padded_dims(&self.sizes));
        let blocks = sizes.group * sizes.queries.div_ceil(self.kernel.block);
        // SAFETY: the sums have room for the task's keys, whose results belong to it.
        unsafe {
            (0..2).for_each(|kind| buffers.key_sums[kind].write_bytes(0, keys.len() * pitches[kind]));
            for queries in (kv_head * blocks..(kv_head + 1) * blocks).map(|block| self.queries(block)) {
                if of_queries || queries.visible_keys > keys.start {
                    self.visit_keys(buffers, queries, keys.clone(), Gradients { of_queries, of_keys: true });
                }
            }
            if self.dropout.is_some() {
                floats(buffers.key_sums[1], keys.len() * pitches[1]).iter_mut().for_each(|sum| *sum *= self.keep_scale);
            }
            for (kind, head_dim) in [sizes.head_dim, sizes.value_dim].into_iter().enumerate() {
                let tile = Tile { start: [kv_head * sizes.keys + keys.start, 0], size: [keys.len(), head_dim] };
                self.write(1 + kind, tile, RawMatrix::rows(buffers.key_sums[kind], pitches[kind]));
            }
        }
    }

    /// Reads all that belongs to a block of queries.
    unsafe fn read_queries(&self, buffers: &Buffers, queries: QueryBlock, as_rows: bool) -> RowStats {
        let (Some(back), Some(gradient)) = (&self.kernel.attention.backward, &self.kernel.gradient) else {
            unreachable!("a backward pass has its operands")
        };
        let views: [&View; 2] = [&self.kernel.query, gradient];
        // SAFETY: the rows exist, and each buffer holds a block of them.
        unsafe {
            for (kind, pitch) in padded_dims(&self.sizes).into_iter().enumerate() {
                self.read_columns(views[kind], queries, buffers.columns[kind]);
                let tile = Tile { start: [queries.row, 0], size: [queries.count, views[kind].grid.columns()] };
                if as_rows {
                    buffers.rows[kind].write_bytes(0, if tile.size[1] < pitch { queries.count * pitch } else { 0 });
                    views[kind].bind(self.context).read(tile, RawMatrix::rows(buffers.rows[kind], pitch));
                }
            }
            let [row_maxes, row_sums, deltas] = [&back.row_maxes, &back.row_sums, &back.deltas].map(|access| {
                let mut padded = [0.0; QUERIES];
                padded[..queries.count].copy_from_slice(&dense(self.context, access)[queries.row..][..queries.count]);
                padded
            });
            RowStats { row_maxes, reciprocals: row_sums.map(reciprocal), deltas }
        }
    }

    /// Runs a block of queries against those of these keys that are visible to it.
    unsafe fn visit_keys(&self, buffers: &Buffers, queries: QueryBlock, keys: Range<usize>, wanted: Gradients) {
        let (AttentionSizes { group, head_dim, value_dim, .. }, pitch) = (self.sizes, queries.pitch);
        let (kernel, isa, kv_head, factors) =
            (self.kernel, self.context.isa, queries.head / group, [self.keep_scale, self.scale]);
        let end = keys.end.min(queries.visible_keys);
        // SAFETY: each block is within its operand and no larger than its buffer, which is written before it is read.
        unsafe {
            let stats = &self.read_queries(buffers, queries, wanted.of_keys);
            if end == 0 {
                buffers.query_sums.write_bytes(0, head_dim * pitch);
            }
            for first in (keys.start..end).step_by(KEYS) {
                let count = KEYS.min(end - first);
                let values = self.rows(&kernel.value, kv_head, [first, count], buffers.staging);
                self.multiply(values, buffers.columns[1], buffers.d_scores, [count, pitch, value_dim], false);
                let block = self.rows(&kernel.key, kv_head, [first, count], buffers.keys);
                self.multiply(block, buffers.columns[0], buffers.weights, [count, pitch, head_dim], false);

                let [weights, d_scores] = [buffers.weights, buffers.d_scores].map(|start| floats(start, count * pitch));
                self.finish_scores(queries, first, weights, buffers.staging);
                self.apply_dropout(queries, first, d_scores);
                let scores = &mut *weights;
                vectorized!(isa, {
                    stats.softmax(scores, pitch);
                    stats.softmax_backward(d_scores, scores, pitch, factors);
                });

                if wanted.of_keys {
                    self.apply_dropout(queries, first, weights);
                    for (kind, columns) in padded_dims(&self.sizes).into_iter().enumerate() {
                        let left = RawMatrix::rows([buffers.d_scores, buffers.weights][kind], pitch);
                        let sums = buffers.key_sums[kind].add((first - keys.start) * columns);
                        self.multiply(left, buffers.rows[kind], sums, [count, columns, queries.count], true);
                    }
                }
                if wanted.of_queries {
                    let size = [head_dim, pitch, count];
                    self.multiply(block.transposed(), buffers.d_scores, buffers.query_sums, size, first > 0);
                }
            }
            if wanted.of_queries {
                let tile = Tile { start: [queries.row, 0], size: [queries.count, head_dim] };
                self.write(0, tile, RawMatrix::rows(buffers.query_sums, pitch).transposed());
            }
        }
    }
}
