//! The forward pass of a single query, with vectors along the width of each key and value.

use tefra_plan::AttentionSizes;

use super::forward::Buffers;
use super::{KEYS, LANES, Queries, Run, floats};
use crate::isa::vectorized;
use crate::math::exp;

/// The order of the sum is the same for every instruction set: [`LANES`] chains, folded in halves.
#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest), mut lanes) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>(), [0.0_f32; LANES]);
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

impl Run<'_> {
    pub(super) unsafe fn decode(&self, buffers: &Buffers, query: Queries) {
        let (AttentionSizes { group, width, value_width, .. }, query) = (self.sizes, Queries { pitch: 1, ..query });
        let (kernel, isa, shared) = (self.kernel, self.frame.isa, query.head / group);
        let (mut peak, mut total) = (f32::MIN, 0.0);
        // SAFETY: each block is within its operand and no larger than its buffer, which is written before it is read.
        // The elements of a row of keys or values are neighbours.
        unsafe {
            self.read_columns(&kernel.query, query, buffers.queries);
            buffers.sums.write_bytes(0, value_width);
            for first in (0..query.sees).step_by(KEYS) {
                let count = KEYS.min(query.sees - first);
                let keys = self.rows(&kernel.key, shared, [first, count], buffers.staging);
                let (asked, scores) = (&*floats(buffers.queries, width), buffers.scores);
                vectorized!(isa, {
                    for key in 0..count {
                        *scores.add(key) = dot(asked, std::slice::from_raw_parts(keys.at(key, 0), width));
                    }
                });
                let scores = floats(scores, count);
                self.finish_scores(query, first, scores, buffers.staging);

                let higher = scores.iter().fold(peak, |peak, &score| if score > peak { score } else { peak });
                let (shrink, powers) = (exp(peak - higher), &mut *scores);
                vectorized!(isa, powers.iter_mut().for_each(|score| *score = exp(*score - higher)));
                (peak, total) = (higher, scores.iter().fold(total * shrink, |total, power| total + power));
                self.drop_out(query, first, scores);

                let values = self.rows(&kernel.value, shared, [first, count], buffers.staging);
                let sums = floats(buffers.sums, value_width);
                vectorized!(isa, {
                    sums.iter_mut().for_each(|sum| *sum *= shrink);
                    for (key, weight) in scores.iter().enumerate() {
                        let value = std::slice::from_raw_parts(values.at::<f32>(key, 0), value_width);
                        for (sum, element) in sums.iter_mut().zip(value) {
                            *sum = weight.mul_add(*element, *sum);
                        }
                    }
                });
            }
            self.store_forward(query, buffers.sums, &mut [peak], &mut [total]);
        }
    }
}
