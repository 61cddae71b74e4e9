//! Attention, as a script writes it and in the interpreter's arithmetic.

use tefra::Tensor;
use tefra::options::Attention;

use super::array::{Array, for_each_index, resized, with};
use super::draw::{Draw, Precision, upload};

/// The most multiply-adds of the scores, which the interpreter does slowly.
const MAX_WORK: usize = 200_000;

/// Attention by its definition. `addend` takes the index of a score, and is negative infinity where the key is hidden.
fn attend([query, key, value]: [&Array; 3], group: usize, addend: impl Fn(&[usize]) -> f64) -> Array {
    let last = query.shape.len() - 1;
    let (width, keys, value_width) = (query.shape[last], key.shape[last - 1], value.shape[last]);
    let mut data = Vec::new();
    for_each_index(&resized(&query.shape, last, 1), |row| {
        let shared = if last > 1 { with(row, last - 2, row[last - 2] / group) } else { row.into() };
        let line = |array: &Array, key| array.line(&with(&shared, last - 1, key), last);
        let (asked, values) = (query.line(row, last), Vec::from_iter((0..keys).map(|at| line(value, at))));
        let score = |at: usize| {
            let dot: f64 = asked.iter().zip(line(key, at)).map(|(query, key)| query * key).sum();
            dot / (width as f64).sqrt() + addend(&with(row, last, at))
        };
        let scores: Vec<_> = (0..keys).map(score).collect();
        let highest = scores.iter().copied().fold(f64::MIN, f64::max);
        let powers: Vec<_> = scores.iter().map(|score| (score - highest).exp()).collect();
        let total = powers.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        data.extend(
            (0..value_width).map(|column| (0..keys).map(|at| powers[at] / total * values[at][column]).sum::<f64>()),
        );
    });
    Array { shape: resized(&query.shape, last, value_width), data }
}

impl Draw<'_> {
    pub fn attention(&mut self, x: usize, shape: Vec<usize>) {
        let (last, count) = (shape.len() - 1, shape.iter().product::<usize>());
        let keys = self.rng.size((MAX_WORK / count).clamp(1, 130));
        let (mut key_shape, mut group) = (resized(&shape, last - 1, keys), 1);
        if last > 1 {
            let heads = shape[last - 2];
            group = Some(self.rng.pick(&[1, 2, heads])).filter(|&group| heads.is_multiple_of(group)).unwrap_or(1);
            key_shape[last - 2] /= group;
        }
        let value_width = self.rng.size((MAX_WORK * shape[last] / (count * keys)).clamp(1, 40));
        let value = self.partner(resized(&key_shape, last, value_width));
        let key = self.scaled_input(key_shape, 1.0);

        let (causal, queries) = (self.rng.below(2) == 0, shape[last - 1]);
        let valid = (self.rng.below(3) == 0).then(|| self.rng.below(keys + 1));
        let mask_shape: Vec<_> =
            resized(&shape, last, keys).iter().map(|&size| self.rng.pick(&[1, size, size])).collect();
        let (kind, hidden) = (self.rng.pick(&["no", "no", "a bool", "a float"]), f64::NEG_INFINITY);
        let addends = match kind {
            "no" => [0.0; 3],
            "a bool" => [0.0, 0.0, hidden],
            _ => [0.5, -1.25, hidden],
        };
        let mask = Array::from_fn(&mask_shape, |_| self.rng.pick(&addends));
        let copy = mask.clone();
        let tensor = move |x: &[Tensor]| {
            let mut options = Attention::new().is_causal(causal).enable_gqa(group > 1);
            options = valid.into_iter().fold(options, Attention::valid_keys);
            options = match kind {
                "no" => options,
                "a bool" => options.attn_mask(&upload(&copy, &x[0].device()).eq(0.0)),
                _ => options.attn_mask(&upload(&copy, &x[0].device())),
            };
            x[0].scaled_dot_product_attention_with(&x[1], &x[2], options)
        };
        let addend = move |at: &[usize]| {
            let is_ahead = at[last] + queries > at[last - 1] + valid.unwrap_or(queries);
            if at[last] >= valid.unwrap_or(keys) || (causal && is_ahead) { hidden } else { mask.at(at) }
        };
        let name = format!("attention, causal {causal}, valid {valid:?}, with {kind} mask {mask_shape:?}");
        self.add(name, &[x, key, value], Precision::Staged, tensor, move |x| {
            attend([&x[0], &x[1], &x[2]], group, &addend)
        });
    }
}
