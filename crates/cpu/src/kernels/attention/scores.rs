//! What both passes do to a block of scores: scaling, masks and dropout.

use tefra_graph::DType;

use super::{QUERIES, Queries, Run, floats};
use crate::isa::vectorized;
use crate::tile::Tile;
use crate::transfer::Strided;

impl Run<'_> {
    /// Turns the dot products of keys from `first_key` on, one row for each, into scores. `staging` is as large.
    pub(super) unsafe fn finish_scores(
        &self,
        queries: Queries,
        first_key: usize,
        block: &mut [f32],
        staging: *mut f32,
    ) {
        let (isa, scale, pitch) = (self.frame.isa, self.scale, queries.pitch);
        let scores = &mut *block;
        vectorized!(isa, scores.iter_mut().for_each(|score| *score *= scale));
        if let Some(mask) = &self.kernel.mask {
            let tile = Tile { start: [queries.row, first_key], size: [queries.count, block.len() / pitch] };
            let scores = &mut *block;
            // SAFETY: the tile is within the mask, and the staging area is filled before it is read.
            unsafe {
                staging.write_bytes(0, scores.len());
                mask.bind(self.frame).read(tile, Strided::rows(staging, pitch).transposed());
                if mask.dtype == DType::Bool {
                    let seen = std::slice::from_raw_parts(staging.cast::<u8>(), scores.len());
                    vectorized!(isa, {
                        for (score, &seen) in scores.iter_mut().zip(seen) {
                            *score = if seen == 0 { f32::NEG_INFINITY } else { *score };
                        }
                    });
                } else {
                    let addends = floats(staging, scores.len());
                    vectorized!(isa, scores.iter_mut().zip(addends).for_each(|(score, addend)| *score += *addend));
                }
            }
        }
        if let Some(sees) = self.first_sees {
            for (key, row) in (first_key..).zip(block.chunks_exact_mut(pitch)) {
                let too_early = key as isize + 1 - sees - queries.first as isize;
                row[..too_early.clamp(0, pitch as isize) as usize].fill(f32::NEG_INFINITY);
            }
        }
    }

    /// Zeros what dropout takes from a block.
    pub(super) fn drop_out(&self, queries: Queries, first_key: usize, block: &mut [f32]) {
        let Some((seeds, threshold)) = self.dropout else { return };
        let mut of_queries = [0; QUERIES];
        of_queries[..queries.count].copy_from_slice(&seeds[queries.row..][..queries.count]);
        let of_keys = &seeds[self.sizes.heads * self.sizes.queries + first_key..];
        vectorized!(self.frame.isa, {
            for (row, &of_key) in block.chunks_exact_mut(queries.pitch).zip(of_keys) {
                for (weight, &of_query) in row.iter_mut().zip(&of_queries) {
                    *weight = if of_query.wrapping_mul(of_key) >= threshold { *weight } else { 0.0 };
                }
            }
        });
    }
}
