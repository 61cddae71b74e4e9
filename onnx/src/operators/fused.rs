//! The operators that stand for patterns of a file's nodes. Shapes are not known when a pattern is found, so each also takes
//! those that its kernel does not.

use std::f64::consts::PI;

use tefra::options::Attention;
use tefra::{Result, Tensor, keepdim};
use tefra_graph::broadcasts_to;

use super::attention::attend;
use super::normalization::normalize_last_axes;
use super::reduction::along_axis;
use super::{Call, Operator, binary, one, resolve_axis, shaping, unary};
use crate::value::{Host, Value};

pub static GELU: Operator = unary("Gelu", Tensor::gelu);
pub static SILU: Operator = unary("Swish", Tensor::silu);
pub static ATAN2: Operator = binary("fused Atan2", atan2);

/// `(x, weight, bias)`, along one axis.
pub static NORM: Operator = one("fused Normalization", "axis epsilon centers", norm);

/// `(query, transposed keys, values, bias, mask, where the weights are zero)`. With a mask, the bias is what the hidden
/// scores become.
pub static ATTENTION: Operator = one("fused Attention", "scale axis flattens mask_hides", attention);

/// A list of sizes. Each of its `numbers` is an axis of the input at that position, or where there is none the size itself.
pub static SIZES: Operator = shaping("fused Sizes", "numbers", sizes);

fn sizes(call: &Call<'_>) -> Result<Value> {
    let size = |(position, &number)| match call.optional(position) {
        Some(x) => Ok(x.shape()[resolve_axis(number, x.rank())?] as i64),
        None => Ok(number),
    };
    let numbers = call.ints("numbers")?.unwrap_or_default();
    Ok(Host::ints(numbers.iter().enumerate().map(size).collect::<Result<Vec<_>>>()?).into())
}

/// As the file has it, but 0 at the origin, as in the model that was exported. A spectrum's exact zeros would make NaN.
fn atan2(y: &Tensor, x: &Tensor) -> Tensor {
    let angle = (y / (y.eq(0) & x.eq(0)).where_cond(1, x)).atan();
    x.lt(0).where_cond(y.gt(0).where_cond(&angle + PI, &angle - PI), angle)
}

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
    let (bias, is_zero, dtype) = (call.optional_tensor(3), call.optional_tensor(5), values.dtype());
    let mask_hides = call.flag("mask_hides")?;
    let visible = call.optional_tensor(4).map(|mask| if mask_hides { mask.logical_not() } else { mask });

    let rank = query.rank();
    let zeroed = |x: Tensor| is_zero.iter().fold(x, |x, is_zero| is_zero.where_cond(0, x));
    let is_alike = |x: &Tensor| x.rank() == rank && x.shape()[..rank - 2] == query.shape()[..rank - 2];
    let fits = |x: &Tensor, keys| broadcasts_to(x.shape(), &[&query.shape()[..rank - 1], &[keys]].concat());
    let mask = visible.as_ref().or(bias.as_ref());
    let takes_kernel = rank >= 2
        && [-1, rank as i64 - 1].contains(&axis)
        && [&keys, &values].into_iter().all(is_alike)
        && mask.is_none_or(|mask| fits(mask, keys.size(-1)))
        && is_zero.iter().all(|is_zero| fits(is_zero, 1));
    if takes_kernel {
        let options = mask.into_iter().fold(Attention::new().scale(scale), Attention::attn_mask);
        let mut output = attend([&query, &keys.transpose(-1, -2), &values], options).to_dtype(dtype);
        if let Some((visible, fill)) = visible.zip(bias) {
            // Where all scores become one finite number, all keys weigh the same.
            let is_even = visible.any(keepdim(-1)).logical_not() & fill.isfinite();
            output = is_even.where_cond(values.mean(keepdim(-2)), output);
        }
        return Ok(zeroed(output));
    }
    let scores = query.matmul(&keys) * scale;
    let scores = match (visible, bias) {
        (Some(visible), Some(fill)) => visible.where_cond(scores, fill),
        (_, bias) => bias.into_iter().fold(scores, |scores, bias| scores + bias),
    };
    let softmax =
        |scores: &Tensor, axis| scores.eq(f32::NEG_INFINITY).all(keepdim(axis)).where_cond(0, scores.softmax(axis));
    let weights = zeroed(along_axis(&scores, axis, call.flag("flattens")?, softmax)?);
    Ok(weights.to_dtype(dtype).matmul(&values))
}
