//! Normalizations. Their statistics are always `f32`, whatever `stash_type` asks for.

use tefra::options::{BatchNormOptions, Normalize, PadMode};
use tefra::{DType, Result, Tensor, keepdim};

use super::call::resolve_axes;
use super::shape::pad_axes;
use super::{Call, Operator, many, one};
use crate::error::unsupported;

pub const OPERATORS: &[Operator] = &[
    many("LayerNormalization", "axis epsilon stash_type", layer_norm),
    one("RMSNormalization", "axis epsilon stash_type", |c| norm(c, c.axis(-1)?, false)),
    many("BatchNormalization", "epsilon momentum spatial training_mode", batch_norm),
    one("InstanceNormalization", "epsilon", |c| group_norm(c, c.tensor(0)?.size(1))),
    one("GroupNormalization", "epsilon num_groups stash_type", |c| group_norm(c, c.count("num_groups", None)?)),
    one("MeanVarianceNormalization", "axes epsilon", mean_variance_norm),
    one("LpNormalization", "axis p", lp_norm),
    one("LRN", "alpha beta bias size", local_response_norm),
];

fn epsilon(call: &Call<'_>) -> Result<f64> {
    call.float("epsilon", 1e-5)
}

fn norm(call: &Call<'_>, first: usize, centers: bool) -> Result<Tensor> {
    Ok(normalize_last_axes(&call.tensor(0)?, first, [1, 2].map(|at| call.optional_tensor(at)), centers, epsilon(call)?))
}

/// A layer norm, or if it does not center an RMS norm. The weight and the bias need only broadcast.
pub fn normalize_last_axes(
    x: &Tensor,
    first: usize,
    [weight, bias]: [Option<Tensor>; 2],
    centers: bool,
    epsilon: f64,
) -> Tensor {
    let sizes = &x.shape()[first..];
    let own_weight = weight.as_ref().filter(|weight| weight.shape() == sizes);
    let own_bias = bias.as_ref().filter(|bias| bias.shape() == sizes && centers && own_weight.is_some());
    let y = if centers {
        x.layer_norm(sizes, own_weight, own_bias, epsilon)
    } else {
        x.rms_norm(sizes, own_weight, epsilon)
    };
    let y = weight.iter().filter(|_| own_weight.is_none()).fold(y, |y, weight| y * weight);
    bias.iter().filter(|_| own_bias.is_none()).fold(y, |y, bias| y + bias)
}

fn layer_norm(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let first = call.axis(-1)?;
    let mut outputs = vec![norm(call, first, true)?];
    if call.wants(1) || call.wants(2) {
        let x = call.tensor(0)?.to_dtype(DType::F32);
        let axes = Vec::from_iter(first..x.rank());
        outputs.extend([x.mean(keepdim(&axes)), (x.var_with(keepdim(&axes), 0.0) + epsilon(call)?).rsqrt()]);
    }
    Ok(outputs)
}

fn batch_norm(call: &Call<'_>) -> Result<Vec<Tensor>> {
    if call.int("spatial", 1)? == 0 || call.opset < 14 && call.outputs.len() > 1 {
        return Err(unsupported("BatchNormalization in the training mode of old opsets, or not spatial,"));
    }
    let [x, weight, bias, mut mean, mut variance] = call.tensors()?;
    let options = BatchNormOptions::new().eps(epsilon(call)?);
    if !call.flag("training_mode")? {
        return Ok(vec![x.batch_norm(Some((&mut mean, &mut variance)), Some(&weight), Some(&bias), options)]);
    }
    // Unlike PyTorch's, the running variance follows the biased one.
    let (momentum, axes) = (call.float("momentum", 0.9)?, Vec::from_iter((0..x.rank()).filter(|&axis| axis != 1)));
    let follow = |running: Tensor, batch: Tensor| running * momentum + batch * (1.0 - momentum);
    let y = x.batch_norm(None, Some(&weight), Some(&bias), options.training(true));
    Ok(vec![y, follow(mean, x.mean(&axes)), follow(variance, x.var_with(&axes, 0.0))])
}

fn group_norm(call: &Call<'_>, groups: usize) -> Result<Tensor> {
    let [x, weight, bias] = call.tensors()?;
    // Before opset 21, these have a number for each group.
    let [weight, bias] = [weight, bias].map(|each| each.repeat_interleave(x.size(1) / each.numel().max(1), 0));
    Ok(x.group_norm(groups, Some(&weight), Some(&bias), epsilon(call)?))
}

fn mean_variance_norm(call: &Call<'_>) -> Result<Tensor> {
    let (x, listed) = (call.tensor(0)?.to_dtype(DType::F32), call.ints("axes")?.unwrap_or(&[0, 2, 3]));
    let axes = if listed.is_empty() { (0..x.rank()).collect() } else { resolve_axes(listed, x.rank())? };
    let deviation = x.std_with(keepdim(&axes), 0.0) + call.float("epsilon", 1e-9)?;
    Ok(((&x - x.mean(keepdim(&axes))) / deviation).to_dtype(call.value(0)?.dtype()))
}

fn lp_norm(call: &Call<'_>) -> Result<Tensor> {
    let options = Normalize::new().p(call.int("p", 2)? as f64).eps(f32::MIN_POSITIVE.into());
    Ok(call.tensor(0)?.normalize_with(call.axis(-1)?, options))
}

fn local_response_norm(call: &Call<'_>) -> Result<Tensor> {
    let (x, size) = (call.tensor(0)?.to_dtype(DType::F32), call.count("size", None)?);
    let squares = pad_axes(&x.square(), [(1, [(size as i64 - 1) / 2, size as i64 / 2])], PadMode::Constant(0.into()));
    let energy = squares.unfold(1, size, 1).mean(-1) * call.float("alpha", 1e-4)? + call.float("bias", 1.0)?;
    Ok((x / energy.pow(call.float("beta", 0.75)?)).to_dtype(call.value(0)?.dtype()))
}
