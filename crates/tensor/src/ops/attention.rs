//! Attention.

use tefra_graph::{Shape, broadcast};

use super::flash::FlashAttention;
use super::options::Attention;
use crate::Tensor;
use crate::autocast::AutocastGuard;
use crate::capture::Composite;

const NAME: &str = "scaled_dot_product_attention";
/// Under a sliding window, queries are taken in blocks that are a multiple of this, so that each fills a GPU's tiles.
const MIN_BLOCK: usize = 256;
/// Their slices of keys are a multiple of this, so that the rows of a mask are aligned.
const KEY_ALIGNMENT: usize = 64;

impl Tensor {
    /// `softmax(self @ key^T / sqrt(width)) @ value`, for queries `[.., queries, width]`, keys `[.., keys, width]` and
    /// values `[.., keys, any]`. The leading axes broadcast.
    #[track_caller]
    pub fn scaled_dot_product_attention(&self, key: &Self, value: &Self) -> Self {
        self.scaled_dot_product_attention_with(key, value, Attention::new())
    }

    /// As [`Tensor::scaled_dot_product_attention`], with a mask, dropout, a scale or grouped heads. A query that sees no
    /// key gives zeros. Scores are `f32`, whatever the dtype, and never lie in memory: except where the mask requires a
    /// gradient, or the gradients are to be differentiated again.
    ///
    /// ```
    /// # use tefra_tensor::*;
    /// let device = Device::cpu()?;
    /// let (same, values) = (Tensor::zeros([2, 8], &device), Tensor::new([[2.0], [4.0]], &device));
    /// let mixed = same.scaled_dot_product_attention_with(&same, &values, options::Attention::new().is_causal(true));
    /// assert_eq!(mixed.to_vec::<f32>()?, [2.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn scaled_dot_product_attention_with(&self, key: &Self, value: &Self, options: Attention) -> Self {
        let (query, key, value) = (self.autocasted(), key.autocasted(), value.autocasted());
        let _own_dtypes = AutocastGuard::off();
        query.attend(&key, &value, options)
    }

    #[track_caller]
    fn attend(&self, key: &Self, value: &Self, options: Attention) -> Self {
        let (q, k, v) = (self.shape(), key.shape(), value.shape());
        let fits =
            [q, k, v].iter().all(|shape| shape.len() >= 2) && q.last() == k.last() && key.size(-2) == value.size(-2);
        assert!(fits, "{NAME}: expected shapes [.., l, e], [.., s, e] and [.., s, v], but got {q:?}, {k:?} and {v:?}");
        self.expect_float(NAME);
        let Attention { attn_mask, dropout_p, is_causal, valid_keys, sliding_window, scale, enable_gqa } =
            options.clone();
        assert!((0.0..=1.0).contains(&dropout_p), "{NAME}: dropout_p must be from 0 to 1, but is {dropout_p}");
        let operands = self.with_common_batch([key, value], enable_gqa);
        let scores = operands[0].shape_with(operands[0].rank() - 1, key.size(-2));
        if let Some(mask) = &attn_mask {
            mask.expect_broadcasts_to(NAME, "a mask", &scores);
            assert!(!mask.dtype().is_integer(), "{NAME}: the mask must be bools or floats, but it is {mask:?}");
        }
        if let Some(valid) = valid_keys {
            assert!(valid <= key.size(-2), "{NAME}: valid_keys is {valid}, but the keys have shape {k:?}");
        }
        if let Some(window) = sliding_window {
            let fits = is_causal && window > 0 && self.size(-2) <= valid_keys.unwrap_or(key.size(-2));
            assert!(fits, "{NAME}: a sliding window needs is_causal, a size above 0, and a key for each query");
        }
        let scale = scale.unwrap_or(1.0 / (self.size(-1).max(1) as f64).sqrt());
        let output = match sliding_window.filter(|&window| window < key.size(-2) && self.size(-2) > 0) {
            Some(window) => self.attend_in_window(key, value, window, options),
            None => {
                let mut attention = FlashAttention::new(operands.clone(), scale, is_causal, attn_mask.clone());
                if let Some(valid) = valid_keys {
                    attention.set_valid_keys(valid);
                }
                if dropout_p > 0.0 {
                    attention.set_dropout(dropout_p);
                }
                attention.output()
            }
        };
        if valid_keys.is_some() || dropout_p > 0.0 {
            return output;
        }
        let [query, key, value] = operands.each_ref().map(Some);
        let composite = || Composite::Attention { scale, is_causal, window: sliding_window };
        output.captured_as(composite, &[query, key, value, attn_mask.as_ref()])
    }

    /// Each block of queries attends to the slice of keys that its windows cover. A slice's length does not depend on the
    /// count of valid keys, so the steps of decoding share a plan.
    #[track_caller]
    fn attend_in_window(&self, key: &Self, value: &Self, window: usize, options: Attention) -> Self {
        let (queries, keys) = (self.size(-2), key.size(-2));
        let (offset, block) =
            (options.valid_keys.map_or(0, |valid| valid - queries), window.next_multiple_of(MIN_BLOCK));
        let mask = options.attn_mask.as_ref().map(|mask| mask.in_matrices_of([queries, keys]));
        let mut outputs = Vec::new();
        for first in (0..queries).step_by(block) {
            let count = block.min(queries - first);
            let (end, length) =
                (offset + first + count, keys.min((window + count - 1).next_multiple_of(KEY_ALIGNMENT)));
            let start = end.saturating_sub(length);
            let own_keys = Self::arange(count, &self.device()).unsqueeze(1) + (offset + first - start);
            let near = (Self::arange(length, &self.device()) + window).gt(own_keys);
            let visible = match mask.as_ref().map(|mask| mask.narrow(-2, first, count).narrow(-1, start, length)) {
                Some(mask) if mask.dtype().is_float() => near.where_cond(mask, f32::NEG_INFINITY),
                Some(mask) => near & mask,
                None => near,
            };
            let options =
                Attention { sliding_window: None, ..options.clone() }.attn_mask(&visible).valid_keys(end - start);
            let (key, value) = (key.narrow(-2, start, length), value.narrow(-2, start, length));
            outputs.push(self.narrow(-2, first, count).attend(&key, &value, options));
        }
        Self::cat(outputs, -2)
    }

    /// This mask with whole matrices of these sizes.
    #[track_caller]
    fn in_matrices_of(&self, sizes: [usize; 2]) -> Self {
        self.expanded(&[&self.shape()[..self.rank().saturating_sub(2)], &sizes].concat())
    }

    /// These queries, the keys and the values, broadcast along all their leading axes but for heads that are shared.
    #[track_caller]
    fn with_common_batch(&self, [key, value]: [&Self; 2], enable_gqa: bool) -> [Self; 3] {
        let leading = |x: &Self| Shape::from(&x.shape()[..x.rank() - 2]);
        let (q, k, v, mut common) = (self.shape(), key.shape(), value.shape(), leading(self));
        for operand in [key, value] {
            self.expect_same_dtype(NAME, operand);
            let mut own = leading(operand);
            if enable_gqa {
                let divides = q.len() > 2 && operand.rank() > 2 && self.size(-3).is_multiple_of(operand.size(-3));
                assert!(divides, "{NAME}: the heads (axis -3) of {:?} do not divide those of {q:?}", operand.shape());
                own[operand.rank() - 3] = self.size(-3);
            }
            let Some(both) = broadcast(&common, &own) else {
                panic!("{NAME}: the leading axes of {q:?}, {k:?} and {v:?} do not broadcast; see enable_gqa")
            };
            common = both;
        }
        let heads = |x: &Self| if x.rank() > 2 { x.size(-3) } else { 1 };
        let (mut shared, mut operands) = (common.clone(), [key.alias(), value.alias()]);
        if heads(key) == heads(value) {
            shared.last_mut().into_iter().for_each(|count| *count = heads(key));
        } else if enable_gqa {
            for operand in &mut operands {
                *operand = operand.repeat_interleave(self.size(-3) / heads(operand).max(1), -3);
            }
        }
        [self.in_batch(common), operands[0].in_batch(shared.clone()), operands[1].in_batch(shared)]
    }

    /// These matrices, broadcast to other leading axes.
    #[track_caller]
    fn in_batch(&self, mut leading: Shape) -> Self {
        leading.extend_from_slice(&self.shape()[self.rank() - 2..]);
        self.expanded(&leading)
    }
}
