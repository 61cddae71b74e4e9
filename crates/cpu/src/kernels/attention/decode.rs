//! The forward pass of a single query, with vectors along the head dim of each key and value.

use tefra_plan::AttentionSizes;

use super::forward::Buffers;
use super::{AttentionLaunch, KEYS, QueryBlock, VECTOR, floats};
use crate::isa::vectorized;
use crate::math::exp;

/// The order of the sum is the same for every instruction set: [`VECTOR`] chains, folded in halves.
#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest), mut lanes) = (a.as_chunks::<VECTOR>(), b.as_chunks::<VECTOR>(), [0.0_f32; VECTOR]);
    for (a, b) in a.iter().zip(b) {
        lanes = std::array::from_fn(|lane| a[lane].mul_add(b[lane], lanes[lane]));
    }
    let eight: [f32; 8] = std::array::from_fn(|lane| lanes[lane] + lanes[lane + 8]);
    let four: [f32; 4] = std::array::from_fn(|lane| eight[lane] + eight[lane + 4]);
    let mut sum = (four[0] + four[2]) + (four[1] + four[3]);
    for (a, b) in a_rest.iter().zip(b_rest) {
        sum = a.mul_add(*b, sum);
    }
    sum
}

impl AttentionLaunch<'_> {
    pub(super) unsafe fn decode(&self, buffers: &Buffers, query: QueryBlock) {
        let (AttentionSizes { group, head_dim, value_dim, .. }, query) = (self.sizes, QueryBlock { pitch: 1, ..query });
        let (kernel, isa, kv_head) = (self.kernel, self.context.isa, query.head / group);
        let (mut row_max, mut row_sum) = (f32::MIN, 0.0);
        // SAFETY: each block is within its operand and no larger than its buffer, which is written before it is read.
        // The elements of a row of keys or values are neighbours.
        unsafe {
            self.read_columns(&kernel.query, query, buffers.queries);
            buffers.sums.write_bytes(0, value_dim);
            for first in (0..query.visible_keys).step_by(KEYS) {
                let count = KEYS.min(query.visible_keys - first);
                let keys = self.rows(&kernel.key, kv_head, [first, count], buffers.staging);
                let (query_row, scores) = (&*floats(buffers.queries, head_dim), buffers.scores);
                vectorized!(isa, {
                    for key in 0..count {
                        *scores.add(key) = dot(query_row, std::slice::from_raw_parts(keys.at(key, 0), head_dim));
                    }
                });
                let scores = floats(scores, count);
                self.finish_scores(query, first, scores, buffers.staging);

                let new_max =
                    scores.iter().fold(row_max, |row_max, &score| if score > row_max { score } else { row_max });
                let (rescale, powers) = (exp(row_max - new_max), &mut *scores);
                vectorized!(isa, powers.iter_mut().for_each(|score| *score = exp(*score - new_max)));
                (row_max, row_sum) = (new_max, scores.iter().fold(row_sum * rescale, |row_sum, power| row_sum + power));
                self.apply_dropout(query, first, scores);

                let values = self.rows(&kernel.value, kv_head, [first, count], buffers.staging);
                let sums = floats(buffers.sums, value_dim);
                vectorized!(isa, {
                    sums.iter_mut().for_each(|sum| *sum *= rescale);
                    for (key, weight) in scores.iter().enumerate() {
                        let value = std::slice::from_raw_parts(values.at::<f32>(key, 0), value_dim);
                        for (sum, element) in sums.iter_mut().zip(value) {
                            *sum = weight.mul_add(*element, *sum);
                        }
                    }
                });
            }
            self.store_forward(query, buffers.sums, &mut [row_max], &mut [row_sum]);
        }
    }
}
