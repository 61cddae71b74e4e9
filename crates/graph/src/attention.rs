//! The attention primitive: its results, its operands and their invariants.

use crate::encoding::{named_enum, struct_fields};
use crate::invariants::{Checked, require};
use crate::{DType, Node, broadcasts_to};

named_enum! {
    /// Which result of an attention a node is. Nodes that differ in nothing else share their kernels.
    AttentionResult {
        /// `[.., queries, value dim]`: the attention weights, after dropout, times the values.
        Output = "attention",
        /// `[.., queries]` in `f32`: the row max, which is each query's largest score, and at least `f32::MIN`.
        Peak = "attention_peak",
        /// `[.., queries]` in `f32`: the row sum of `exp(score - row max)`, which is zero if every key is masked.
        Total = "attention_total",
        QueryGrad = "attention_query_grad",
        KeyGrad = "attention_key_grad",
        ValueGrad = "attention_value_grad",
    }
}

impl AttentionResult {
    /// Whether it belongs to the backward pass.
    pub fn is_gradient(self) -> bool {
        matches!(self, Self::QueryGrad | Self::KeyGrad | Self::ValueGrad)
    }
}

/// Attention, or one of its gradients, computed in `f32` with no score in memory.
///
/// A score is `scale` times the dot product of a query and a key, and negative infinity where the key is masked. Its
/// weight is `exp(score - row max) / row sum`, or zero if the row sum is. The flags say which of the optional
/// [`AttentionOperands`] there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// What is computed.
    pub result: AttentionResult,
    /// Whether the mask is causal: aligned to the first key, or with a count of valid keys to the last valid one.
    pub causal: bool,
    /// Whether there is a count of valid keys.
    pub counted: bool,
    /// Whether weights are dropped.
    pub dropout: bool,
    /// Whether there is a mask.
    pub masked: bool,
}

struct_fields!(Attention { result, causal, counted, dropout, masked });

/// The operands of an [`Attention`], in their order. None is empty.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOperands<T> {
    /// `[.., heads, queries, head dim]`, in a float dtype. It may have no leading axes.
    pub query: T,
    /// `[.., kv heads, keys, head dim]`. As in grouped-query attention, each head serves consecutive query heads.
    pub key: T,
    /// `[.., kv heads, keys, value dim]`.
    pub value: T,
    /// One `f32`.
    pub scale: T,
    /// One `i32`: the number of leading keys that are valid, clamped to between none and all. The rest are never read.
    pub valid: Option<T>,
    /// Seeds, a threshold and the scale of kept weights. The seeds are one `i32` for each query of each head, and then
    /// one for each key. A weight is multiplied by that `f32` scale if the wrapping product of its two seeds is at
    /// least the `i32` threshold, and is otherwise zero.
    pub dropout: Option<[T; 3]>,
    /// Bools that say which keys are visible, or floats that are added to the scores, to whose shape it broadcasts.
    pub mask: Option<T>,
    /// For a gradient: that of the output; the row maxes; the row sums; and delta, each query's dot product of its
    /// output with that output's gradient, in `f32`.
    pub backward: Option<[T; 4]>,
}

impl Attention {
    /// Names the operands, if there are as many as there should be.
    pub fn operands<T: Clone>(&self, all: &[T]) -> Option<AttentionOperands<T>> {
        fn take<T: Clone, const N: usize>(rest: &mut &[T], present: bool) -> Option<Option<[T; N]>> {
            if !present {
                return Some(None);
            }
            let (taken, later) = rest.split_first_chunk()?;
            *rest = later;
            Some(Some(taken.clone()))
        }
        let mut rest = all;
        let [query, key, value, scale] = take(&mut rest, true)??;
        let valid = take(&mut rest, self.counted)?.map(|[valid]| valid);
        let dropout = take(&mut rest, self.dropout)?;
        let mask = take(&mut rest, self.masked)?.map(|[mask]| mask);
        let backward = take(&mut rest, self.result.is_gradient())?;
        rest.is_empty().then_some(AttentionOperands { query, key, value, scale, valid, dropout, mask, backward })
    }

    pub(crate) fn check(&self, node: &Node, all: &[&Node]) -> Checked {
        let AttentionOperands { query, key, value, scale, valid, dropout, mask, backward } =
            self.operands(all).ok_or("another number of operands")?;
        let ([heads @ .., queries, head_dim], [kv_heads @ .., keys, key_dim], [value_heads @ .., values, value_dim]) =
            (&query.shape[..], &key.shape[..], &value.shape[..])
        else {
            return Err("queries, keys and values with two axes or more");
        };
        require(all.iter().all(|operand| operand.count() > 0), "operands that are not empty")?;
        let grouped = match (heads, kv_heads) {
            ([batch @ .., heads], [other @ .., kv_heads]) => batch == other && heads.is_multiple_of(*kv_heads),
            _ => heads == kv_heads,
        };
        require(grouped && kv_heads == value_heads, "the same batch, and key heads that divide the queries'")?;
        require(head_dim == key_dim && keys == values, "keys as wide as the queries, and as many as the values")?;
        let rows = query.count() / head_dim;
        require(rows.saturating_add(*keys) < 1 << 31, "fewer than 2^31 queries and keys")?;
        let dtype = query.dtype;
        require(dtype.is_float() && key.dtype == dtype && value.dtype == dtype, "floats of one dtype")?;

        let is = |node: &Node, dtype: DType, shape: &[usize]| node.dtype == dtype && node.shape[..] == *shape;
        let (each_query, output) = ([heads, &[*queries]].concat(), [heads, &[*queries, *value_dim]].concat());
        require(is(scale, DType::F32, &[]), "one f32 as the scale")?;
        require(valid.is_none_or(|valid| is(valid, DType::I32, &[])), "one i32 as the count of valid keys")?;
        let drops = |[seeds, threshold, keep_scale]: [&Node; 3]| {
            is(seeds, DType::I32, &[rows + keys]) && is(threshold, DType::I32, &[]) && is(keep_scale, DType::F32, &[])
        };
        require(dropout.is_none_or(drops), "an i32 seed for each query and key, an i32 threshold and an f32 boost")?;
        let scores = [heads, &[*queries, *keys]].concat();
        let masks = |mask: &Node| {
            broadcasts_to(&mask.shape, &scores) && !mask.dtype.is_integer() && crate::element_count(&scores).is_some()
        };
        require(mask.is_none_or(masks), "a mask of bools or floats that broadcasts to the scores")?;
        let follows = |[gradient, sums @ ..]: [&Node; 4]| {
            is(gradient, dtype, &output) && sums.iter().all(|sum| is(sum, DType::F32, &each_query))
        };
        require(backward.is_none_or(follows), "a gradient like the output, and three f32 for each query")?;
        let fits = match self.result {
            AttentionResult::Output => is(node, dtype, &output),
            AttentionResult::Peak | AttentionResult::Total => is(node, DType::F32, &each_query),
            AttentionResult::QueryGrad => is(node, dtype, &query.shape),
            AttentionResult::KeyGrad => is(node, dtype, &key.shape),
            AttentionResult::ValueGrad => is(node, dtype, &value.shape),
        };
        require(fits, "the dtype and the shape of its result")
    }
}
