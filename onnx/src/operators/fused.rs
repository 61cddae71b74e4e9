//! The operators that stand for patterns of a file's nodes. Shapes are not known when a pattern is found, so each also takes
//! those that its kernel does not.

use tefra::options::Attention;
use tefra::{Result, Tensor, keepdim};
use tefra_graph::broadcasts_to;

use super::normalization::normalize_last_axes;
use super::reduction::along_axis;
use super::{Call, Operator, one, unary};

pub static GELU: Operator = unary("Gelu", Tensor::gelu);
pub static SILU: Operator = unary("Swish", Tensor::silu);

/// `(x, weight, bias)`, along one axis.
pub static NORM: Operator = one("fused Normalization", "axis epsilon centers", norm);

/// `(query, transposed keys, values, bias, mask, where the weights are zero)`. With a mask, the bias is what the hidden
/// scores become.
pub static ATTENTION: Operator = one("fused Attention", "scale axis flattens mask_hides", attention);

fn norm(call: &Call<'_>) -> Result<Tensor> {
    let (x, axis, [weight, bias]) = (call.tensor(0)?, call.axis(-1)?, [1, 2].map(|at| call.optional_tensor(at)));
    let (last, centers, epsilon) = (x.rank() - 1, call.flag("centers")?, call.float("epsilon", 0.0)?);
    if axis == last {
        return Ok(normalize_last_axes(&x, last, [weight, bias], centers, epsilon));
    }
    let y = normalize_last_axes(&x.movedim(axis, last), last, [None, None], centers, epsilon).movedim(last, axis);
    Ok(bias.into_iter().fold(weight.into_iter().fold(y, |y, weight| y * weight), |y, bias| y + bias))
}

fn attention(call: &Call<'_>) -> Result<Tensor> {
    let ([query, keys, values], scale, axis) = (call.tensors()?, call.float("scale", 1.0)?, call.int("axis", -1)?);
    let bias = match (call.optional_tensor(3), call.optional_tensor(4)) {
        (Some(fill), Some(mask)) if call.flag("mask_hides")? => Some(mask.where_cond(fill, 0)),
        (Some(fill), Some(mask)) => Some(mask.where_cond(0, fill)),
        (bias, _) => bias,
    };
    let (rank, is_zero) = (query.rank(), call.optional_tensor(5));
    let zeroed = |x: Tensor| is_zero.iter().fold(x, |x, is_zero| is_zero.where_cond(0, x));
    let is_alike = |x: &Tensor| x.rank() == rank && x.shape()[..rank - 2] == query.shape()[..rank - 2];
    let fits = |x: &Tensor, keys| broadcasts_to(x.shape(), &[&query.shape()[..rank - 1], &[keys]].concat());
    let takes_kernel = rank >= 2
        && [-1, rank as i64 - 1].contains(&axis)
        && [&keys, &values].into_iter().all(is_alike)
        && bias.iter().all(|bias| fits(bias, keys.size(-1)))
        && is_zero.iter().all(|is_zero| fits(is_zero, 1));
    let [query, keys] = [&query, &keys].map(|x| x.to_dtype(values.dtype()));
    if takes_kernel {
        let options = bias.iter().fold(Attention::new().scale(scale), Attention::attn_mask);
        return Ok(zeroed(query.scaled_dot_product_attention_with(&keys.transpose(-1, -2), &values, options)));
    }
    let scores = bias.into_iter().fold(query.matmul(&keys) * scale, |scores, bias| scores + bias);
    let softmax =
        |scores: &Tensor, axis| scores.eq(f32::NEG_INFINITY).all(keepdim(axis)).where_cond(0, scores.softmax(axis));
    Ok(zeroed(along_axis(&scores, axis, call.flag("flattens")?, softmax)?).to_dtype(values.dtype()).matmul(&values))
}
