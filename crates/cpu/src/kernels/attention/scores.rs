//! What both passes do to a block of scores: scaling, masks and dropout.

use tefra_graph::DType;

use super::{AttentionLaunch, QUERIES, QueryBlock, floats};
use crate::isa::vectorized;
use crate::tile::Tile;
use crate::transfer::RawMatrix;

impl AttentionLaunch<'_> {
    /// Turns the dot products of keys from `first_key` on, one row for each, into scores. `staging` is as large.
    pub(super) unsafe fn finish_scores(
        &self,
        queries: QueryBlock,
        first_key: usize,
        block: &mut [f32],
        staging: *mut f32,
    ) {
        let (isa, scale, pitch) = (self.context.isa, self.scale, queries.pitch);
        let scores = &mut *block;
        vectorized!(isa, scores.iter_mut().for_each(|score| *score *= scale));
        if let Some(mask) = &self.kernel.mask {
            let tile = Tile { start: [queries.row, first_key], size: [queries.count, block.len() / pitch] };
            let scores = &mut *block;
            // SAFETY: the tile is within the mask, and the staging area is filled before it is read.
            unsafe {
                staging.write_bytes(0, scores.len());
                mask.bind(self.context).read(tile, RawMatrix::rows(staging, pitch).transposed());
                if mask.dtype == DType::Bool {
                    let visible = std::slice::from_raw_parts(staging.cast::<u8>(), scores.len());
                    vectorized!(isa, {
                        for (score, &visible) in scores.iter_mut().zip(visible) {
                            *score = if visible == 0 { f32::NEG_INFINITY } else { *score };
                        }
                    });
                } else {
                    let addends = floats(staging, scores.len());
                    vectorized!(isa, scores.iter_mut().zip(addends).for_each(|(score, addend)| *score += *addend));
                }
            }
        }
        if let Some(visible_keys) = self.diagonal {
            for (key, row) in (first_key..).zip(block.chunks_exact_mut(pitch)) {
                let too_early = key as isize + 1 - visible_keys - queries.first as isize;
                row[..too_early.clamp(0, pitch as isize) as usize].fill(f32::NEG_INFINITY);
            }
        }
    }

    /// Zeros the weights that dropout drops.
    pub(super) fn apply_dropout(&self, queries: QueryBlock, first_key: usize, block: &mut [f32]) {
        let Some((seeds, threshold)) = self.dropout else { return };
        let mut of_queries = [0; QUERIES];
        of_queries[..queries.count].copy_from_slice(&seeds[queries.row..][..queries.count]);
        let of_keys = &seeds[self.sizes.heads * self.sizes.queries + first_key..];
        vectorized!(self.context.isa, {
            for (row, &of_key) in block.chunks_exact_mut(queries.pitch).zip(of_keys) {
                for (weight, &of_query) in row.iter_mut().zip(&of_queries) {
                    *weight = if of_query.wrapping_mul(of_key) >= threshold { *weight } else { 0.0 };
                }
            }
        });
    }
}
