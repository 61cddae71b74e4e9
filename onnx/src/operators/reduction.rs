//! Reductions, scans, softmax and the losses.

use tefra::options::{NllLoss, Order, Reduction, Rounding};
use tefra::{DType, KeepDim, Result, Tensor, keepdim};

use super::indexing::positions;
use super::shape::as_matrix;
use super::{Call, Operator, many, one, resolve_axis, shaping};
use crate::value::{Host, Number, Value};

const REDUCE: &str = "axes keepdims noop_with_empty_axes";
const ARG: &str = "axis keepdims select_last_index";

pub const OPERATORS: &[Operator] = &[
    one("ReduceSum", REDUCE, |c| reduce(c, |x, axes| x.sum(axes))),
    shaping("ReduceProd", REDUCE, product),
    one("ReduceMean", REDUCE, |c| reduce(c, mean)),
    one("ReduceMax", REDUCE, |c| reduce(c, |x, axes| extreme(x, axes, true))),
    one("ReduceMin", REDUCE, |c| reduce(c, |x, axes| extreme(x, axes, false))),
    one("ReduceL1", REDUCE, |c| reduce(c, |x, axes| x.abs().sum(axes))),
    one("ReduceL2", REDUCE, |c| reduce(c, |x, axes| x.to_dtype(DType::F32).vector_norm(axes))),
    one("ReduceSumSquare", REDUCE, |c| reduce(c, |x, axes| x.square().sum(axes))),
    one("ReduceLogSum", REDUCE, |c| reduce(c, |x, axes| x.sum(axes).log())),
    one("ReduceLogSumExp", REDUCE, |c| reduce(c, |x, axes| x.logsumexp(axes))),
    one("ArgMax", ARG, |c| position(c, |x, axis| x.argmax(axis))),
    one("ArgMin", ARG, |c| position(c, |x, axis| x.argmin(axis))),
    many("TopK", "axis largest sorted k", top_k),
    one("CumSum", "exclusive reverse", |c| scan(c, 0, |x, axis| x.cumsum(axis))),
    one("CumProd", "exclusive reverse", |c| scan(c, 1, |x, axis| x.cumprod(axis))),
    one("LogCumSumExp", "axis", |c| Ok(c.tensor(0)?.logcumsumexp(c.axis(0)?))),
    one("Softmax", "axis", |c| over_rows(c, |x, axis| x.softmax(axis))),
    one("LogSoftmax", "axis", |c| over_rows(c, log_softmax)),
    one("Hardmax", "axis", hardmax),
    one("NegativeLogLikelihoodLoss", "ignore_index reduction", |c| likelihood_loss(c, &c.tensor(0)?)),
    many("SoftmaxCrossEntropyLoss", "ignore_index reduction", cross_entropy),
];

type Axes<'a> = KeepDim<&'a [usize]>;

fn reduce(call: &Call<'_>, function: fn(&Tensor, Axes<'_>) -> Tensor) -> Result<Tensor> {
    let (x, listed) = (call.tensor(0)?, call.optional_list(1, "axes")?.is_some_and(|axes| !axes.is_empty()));
    if !listed && call.flag("noop_with_empty_axes")? {
        return Ok(function(&x.unsqueeze(0), keepdim(&[0])).squeeze(0).to_dtype(x.dtype()));
    }
    let axes = if listed { call.axes(1)? } else { (0..x.rank()).collect() };
    let kept = function(&x, keepdim(&axes)).to_dtype(x.dtype());
    Ok(if call.int("keepdims", 1)? == 0 { kept.squeeze(axes) } else { kept })
}

/// That of a list of sizes stays on the host.
fn product(call: &Call<'_>) -> Result<Value> {
    let sizes = call.value(0)?.as_host().filter(|host| host.dtype == DType::I64 && host.shape.len() == 1);
    let Some(sizes) = sizes.filter(|_| call.flag("noop_with_empty_axes") == Ok(false)) else {
        return Ok(reduce(call, |x, axes| x.prod(axes))?.into());
    };
    let product = sizes.numbers.iter().fold(1, |product: i64, size| product.wrapping_mul(size.int()));
    Value::from(Host::ints([product])).reshape(if call.int("keepdims", 1)? == 0 { &[] } else { &[1] })
}

fn mean(x: &Tensor, axes: Axes<'_>) -> Tensor {
    if x.dtype().is_float() {
        return x.mean(axes);
    }
    let sum = x.sum(axes);
    sum.div_with((x.numel() / sum.numel().max(1)).max(1), Rounding::Trunc)
}

/// That of no elements is the dtype's bound on the other side.
fn extreme(x: &Tensor, axes: Axes<'_>, is_largest: bool) -> Tensor {
    match (x.numel(), x.dtype()) {
        (_, DType::Bool) if is_largest => x.any(axes),
        (_, DType::Bool) => x.all(axes),
        (0, dtype) if dtype.is_float() => {
            x.sum(axes).full_like(if is_largest { f32::NEG_INFINITY } else { f32::INFINITY })
        }
        (0, dtype) => {
            let least = if dtype.is_unsigned() { 0 } else { -1_i64 << (8 * dtype.size() - 1) };
            Tensor::full(x.sum(axes).shape(), if is_largest { least } else { !least }, &x.device())
        }
        _ if is_largest => x.amax(axes),
        _ => x.amin(axes),
    }
}

fn position(call: &Call<'_>, first: fn(&Tensor, usize) -> Tensor) -> Result<Tensor> {
    let (x, axis) = (call.tensor(0)?, call.axis(0)?);
    let found = if call.flag("select_last_index")? {
        -first(&x.flip(axis), axis) + (x.size(axis) - 1)
    } else {
        first(&x, axis)
    };
    Ok(if call.int("keepdims", 1)? == 0 { found } else { found.unsqueeze(axis) })
}

fn top_k(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let count = call.optional_number(1)?.map_or(call.int("k", -1)?, Number::int);
    let order = if call.int("largest", 1)? == 0 { Order::Ascending } else { Order::Descending };
    ensure!(count >= 0, "its k is {count}");
    Ok(<[_; 2]>::from(call.tensor(0)?.topk_with(count as usize, call.axis(-1)?, order)).into())
}

fn scan(call: &Call<'_>, identity: i64, inclusive: fn(&Tensor, usize) -> Tensor) -> Result<Tensor> {
    let (x, is_reversed) = (call.tensor(0)?, call.flag("reverse")?);
    let axis = resolve_axis(call.number(1)?.int(), x.rank())?;
    let oriented = |x: Tensor| if is_reversed { x.flip(axis) } else { x };
    let mut terms = oriented(x.clone());
    if call.flag("exclusive")? && x.size(axis) > 0 {
        terms =
            Tensor::cat([terms.narrow(axis, 0, 1).full_like(identity), terms.narrow(axis, 0, x.size(axis) - 1)], axis);
    }
    Ok(oriented(inclusive(&terms, axis)).to_dtype(x.dtype()))
}

/// Before opset 13, a row is all the axes from `axis` on.
pub fn along_axis(
    x: &Tensor,
    axis: i64,
    flattens: bool,
    function: impl Fn(&Tensor, usize) -> Tensor,
) -> Result<Tensor> {
    let axis = resolve_axis(axis, x.rank())?;
    Ok(if flattens {
        function(&x.reshape(as_matrix(x.shape(), axis)), 1).reshape(x.shape())
    } else {
        function(x, axis)
    })
}

fn over_rows(call: &Call<'_>, function: impl Fn(&Tensor, usize) -> Tensor) -> Result<Tensor> {
    along_axis(&call.tensor(0)?, call.int("axis", if call.opset < 13 { 1 } else { -1 })?, call.opset < 13, function)
}

/// ONNX asks for the digits of a logarithm near zero, which are lost once the largest term's 1 is in the sum.
fn log_softmax(x: &Tensor, axis: usize) -> Tensor {
    if x.numel() == 0 {
        return x.clone();
    }
    let shifted = x.to_dtype(DType::F32) - x.detach().amax(keepdim(axis));
    let is_largest = shifted.eq(0);
    let others = is_largest.where_cond(&shifted, shifted.exp()).sum(keepdim(axis));
    let ties = is_largest.to_dtype(DType::F32).sum(keepdim(axis)) - 1;
    (shifted - (others + ties).log1p()).to_dtype(x.dtype())
}

fn hardmax(call: &Call<'_>) -> Result<Tensor> {
    over_rows(call, |x, axis| {
        x.argmax(keepdim(axis)).eq(positions(x.size(axis), axis, x.rank(), call)).to_dtype(x.dtype())
    })
}

fn likelihood_loss(call: &Call<'_>, logs: &Tensor) -> Result<Tensor> {
    let reduction =
        call.choice("reduction", &[("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)])?;
    let options = NllLoss::new().reduction(reduction).ignore_index(call.int("ignore_index", i64::MIN)?);
    let options = call.optional_tensor(2).iter().fold(options, NllLoss::weight);
    Ok(logs.nll_loss_with(&call.tensor(1)?.to_dtype(DType::I64), options).to_dtype(logs.dtype()))
}

fn cross_entropy(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let logs = log_softmax(&call.tensor(0)?, 1);
    Ok(vec![likelihood_loss(call, &logs)?, logs])
}
