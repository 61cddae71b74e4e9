//! Attention, its linear relatives, and rotary positions.

use tefra::options::{Attention, PadMode};
use tefra::{DType, Result, Tensor, keepdim};

use super::indexing::{along, positions};
use super::shape::pad_axes;
use super::{Call, Operator, many, one};

const ATTENTION: &str = "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale \
                         softcap softmax_precision";

pub const OPERATORS: &[Operator] = &[
    many("Attention", ATTENTION, attention),
    one("RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotary_embedding),
    many("LinearAttention", "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads", linear_attention),
];

/// `[batch, time, heads * width]` as `[batch, heads, time, width]`.
fn split_heads(x: &Tensor, heads: usize) -> Tensor {
    x.unflatten(2, [heads, x.size(2) / heads]).transpose(1, 2)
}

fn join_heads(x: &Tensor) -> Tensor {
    x.transpose(1, 2).flatten(2, 3)
}

/// An input with its heads on an axis of their own.
fn in_heads(call: &Call<'_>, position: usize, attribute: &str) -> Result<Tensor> {
    let x = call.tensor(position)?;
    Ok(if x.rank() == 3 { split_heads(&x, call.count(attribute, None)?) } else { x })
}

/// The kernel, in the operands' dtype if they have one. Tensor cores round the weights to a half type, which ONNX does not
/// allow for, so with too few keys to fill one of their matrices it is `f32` too.
pub fn attend(operands: [&Tensor; 3], options: Attention) -> Tensor {
    const MIN_KEYS_IN_HALF: usize = 16;
    let dtype = operands[0].dtype();
    let keeps_dtype = operands.iter().all(|x| x.dtype() == dtype) && operands[1].size(-2) >= MIN_KEYS_IN_HALF;
    let [query, key, value] = operands.map(|x| x.to_dtype(if keeps_dtype { dtype } else { DType::F32 }));
    query.scaled_dot_product_attention_with(&key, &value, options)
}

fn attention(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let query = in_heads(call, 0, "q_num_heads")?;
    let with_past = |position, past| {
        let new = in_heads(call, position, "kv_num_heads")?;
        Result::<_>::Ok(call.optional_tensor(past).into_iter().fold(new, |new, past| Tensor::cat([past, new], 2)))
    };
    let (key, value) = (with_past(1, 4)?, with_past(2, 5)?);
    let scale = call.float("scale", (query.dims::<4>()[3] as f64).sqrt().recip())?;
    let (needs_scores, cap) = (call.wants(3), call.float("softcap", 0.0)?);
    // The kernel's own causal mask starts at the first key, and lets it skip whole blocks.
    let is_causal =
        call.flag("is_causal")? && call.optional(4).or(call.optional(6)).is_none() && !needs_scores && cap == 0.0;
    let mask = attention_mask(call, query.size(2), key.size(2), is_causal)?;
    let (output, scores) = if needs_scores || cap != 0.0 {
        attend_by_scores(call, [&query, &key, &value], scale, mask)?
    } else {
        let options = Attention::new().scale(scale).is_causal(is_causal).enable_gqa(query.size(1) != key.size(1));
        let options = mask.iter().fold(options, Attention::attn_mask);
        (attend([&query, &key, &value], options).to_dtype(query.dtype()), None)
    };
    let output = if call.value(0)?.rank() == 3 { join_heads(&output) } else { output };
    Ok([output, key, value].into_iter().chain(scores).collect())
}

/// The mask that is given, with the keys hidden that padding, windows and causality hide.
fn attention_mask(call: &Call<'_>, queries: usize, keys: usize, kernel_is_causal: bool) -> Result<Option<Tensor>> {
    let (key, lengths) = (|| positions(keys, 3, 4, call), call.optional_tensor(6).map(|lengths| along(&lengths, 0, 4)));
    let own_key = || match (call.optional(4), &lengths) {
        (Some(past), _) => positions(queries, 2, 4, call) + past.shape()[2],
        (None, Some(lengths)) => positions(queries, 2, 4, call) + lengths - queries,
        (None, None) => positions(queries, 2, 4, call),
    };
    let (left, right) = (call.int("left_window_size", -1)?, call.int("right_window_size", -1)?);
    let conditions = [
        lengths.as_ref().map(|lengths| key().lt(lengths)),
        (call.flag("is_causal")? && !kernel_is_causal).then(|| key().le(own_key())),
        (left >= 0).then(|| (own_key() - key()).le(left)),
        (right >= 0).then(|| (key() - own_key()).le(right)),
    ];
    let visible = conditions.into_iter().flatten().reduce(|a, b| a & b);
    let Some(mask) = call.optional_tensor(3) else { return Ok(visible) };
    let (mask, hidden) = match mask.dtype() {
        DType::Bool => (mask, false.into()),
        dtype => (if dtype.is_float() { mask } else { mask.to_dtype(DType::F32) }, f32::NEG_INFINITY.into()),
    };
    let mask =
        pad_axes(&mask, [(mask.rank() - 1, [0, keys.saturating_sub(mask.size(-1)) as i64])], PadMode::Constant(hidden));
    Ok(Some(visible.into_iter().fold(mask, |mask, visible| visible.where_cond(mask, hidden))))
}

/// The output, and the stage of the scores that `qk_matmul_output_mode` names.
fn attend_by_scores(
    call: &Call<'_>,
    operands: [&Tensor; 3],
    scale: f64,
    mask: Option<Tensor>,
) -> Result<(Tensor, Option<Tensor>)> {
    let (dtype, heads, cap) = (operands[0].dtype(), operands[0].size(1), call.float("softcap", 0.0)?);
    let [query, key, value] = operands.map(|x| x.to_dtype(DType::F32).repeat_interleave(heads / x.size(1).max(1), 1));
    let raw = query.matmul(&key.transpose(2, 3)) * scale;
    let capped = if cap == 0.0 { raw.clone() } else { (&raw / cap).tanh() * cap };
    let masked = match mask {
        Some(mask) if mask.dtype() == DType::Bool => mask.where_cond(&capped, f32::NEG_INFINITY),
        Some(mask) => &capped + mask,
        None => capped.clone(),
    };
    let is_blind = masked.eq(f32::NEG_INFINITY).all(keepdim(3));
    let weights = is_blind.where_cond(0, is_blind.where_cond(0, &masked).softmax(3));
    let output = weights.matmul(&value).to_dtype(dtype);
    let stage = [raw, capped, masked, weights].into_iter().nth(call.int("qk_matmul_output_mode", 0)? as usize);
    Ok((output, stage.map(|scores| scores.to_dtype(dtype))))
}

fn rotary_embedding(call: &Call<'_>) -> Result<Tensor> {
    let x = in_heads(call, 0, "num_heads")?;
    let width = Some(call.int("rotary_embedding_dim", 0)? as usize).filter(|&width| width > 0).unwrap_or(x.size(3));
    let at_positions =
        |cache: Tensor| call.optional_tensor(3).into_iter().fold(cache, |cache, ids| ids.embedding(&cache));
    let [cos, sin] =
        [call.tensor(1)?, call.tensor(2)?].map(|cache| at_positions(cache).narrow(2, 0, width / 2).unsqueeze(1));
    let (sizes, axis) = if call.flag("interleaved")? { ([width / 2, 2], 4) } else { ([2, width / 2], 3) };
    let pairs = x.narrow(3, 0, width).unflatten(3, sizes);
    let [real, imaginary] = [0, 1].map(|part| pairs.select(axis, part));
    let turned = Tensor::stack([&real * &cos - &imaginary * &sin, real * sin + imaginary * cos], axis).flatten(3, 4);
    let y = Tensor::cat([turned, x.narrow(3, width, x.size(3) - width)], 3);
    Ok(if call.value(0)?.rank() == 3 { join_heads(&y) } else { y })
}

/// The recurrence, one token at a time. Each head's state is `[key width, value width]`.
fn linear_attention(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let ([query, key, value], past) = (call.tensors()?.map(|x| x.to_dtype(DType::F32)), call.optional_tensor(3));
    let rules =
        [("gated_delta", [true, true]), ("linear", [false, false]), ("gated", [true, false]), ("delta", [false, true])];
    let [is_gated, is_delta] = call.choice("update_rule", &rules)?;
    let (query_heads, key_heads) = (call.count("q_num_heads", None)?, call.count("kv_num_heads", None)?);
    let heads = if call.flag("v_num_heads")? { call.count("v_num_heads", None)? } else { key_heads };
    // As `[batch, heads, time, width]`, with at least a head for each state.
    let spread = |x: &Tensor, own: usize| split_heads(x, own).repeat_interleave((heads / own).max(1), 1);
    let (query, key, value) = (spread(&query, query_heads), spread(&key, key_heads), spread(&value, heads));
    let rates = |position| call.tensor(position).map(|x| spread(&x.to_dtype(DType::F32), heads.min(x.size(2))));
    let (decay, beta) = (is_gated.then(|| rates(4)).transpose()?, is_delta.then(|| rates(5)).transpose()?);
    let ([batch, _, times, key_width], width) = (key.dims(), value.size(3));
    call.budget.take(times.saturating_mul(8))?;

    let (dtype, shape) = (call.value(0)?.dtype(), [batch, heads, key_width, width]);
    let state_dtype = past.as_ref().map_or(dtype, Tensor::dtype);
    let mut state = past.map_or_else(|| Tensor::zeros(shape, call.device), |past| past.to_dtype(DType::F32));
    let mut states = vec![state.unsqueeze(1).narrow(1, 0, 0)];
    let mut outputs = vec![Tensor::zeros([batch, 0, query.size(1) * width], call.device)];
    for time in 0..times {
        let row = |x: &Tensor| x.narrow(2, time, 1);
        state = decay.iter().fold(state, |state, decay| state * row(decay).exp().transpose(2, 3));
        let update = beta.iter().fold(row(&value), |value, beta| (value - row(&key).matmul(&state)) * row(beta));
        state += row(&key).transpose(2, 3) * update;
        outputs.push(query.select(2, time).unflatten(1, (heads, -1)).matmul(&state).flatten(1, 3).unsqueeze(1));
        states.extend(call.wants(2).then(|| state.unsqueeze(1)));
    }
    let scale =
        Some(call.float("scale", 0.0)?).filter(|&scale| scale != 0.0).unwrap_or((key_width as f64).sqrt().recip());
    Ok(vec![
        (Tensor::cat(outputs, 1) * scale).to_dtype(dtype),
        state.to_dtype(state_dtype),
        Tensor::cat(states, 1).to_dtype(state_dtype),
    ])
}
