//! Operators that make a tensor from a few numbers.

use std::f64::consts::TAU;

use tefra::{DType, Result, Tensor};

use super::call::sizes;
use super::{Call, Operator, one, shaping};
use crate::error::invalid;
use crate::value::{Host, Number, Value};

/// No random operator takes a `seed`, which belongs to another program's generator.
pub const OPERATORS: &[Operator] = &[
    shaping("ConstantOfShape", "value", constant_of_shape),
    one("Range", "stash_type", range),
    one("EyeLike", "dtype k", eye_like),
    one("HannWindow", "periodic output_datatype", |c| window(c, [0.5, 0.5, 0.0])),
    one("HammingWindow", "periodic output_datatype alpha beta", hamming_window),
    one("BlackmanWindow", "periodic output_datatype", |c| window(c, [0.42, 0.5, 0.08])),
    one("RandomNormal", "dtype mean scale shape", normal),
    one("RandomNormalLike", "dtype mean scale", normal),
    one("RandomUniform", "dtype low high shape", uniform),
    one("RandomUniformLike", "dtype low high", uniform),
    one("Bernoulli", "dtype", |c| in_output_dtype(c, c.tensor(0)?.bernoulli())),
];

fn constant_of_shape(call: &Call<'_>) -> Result<Value> {
    let fill = match call.array("value")? {
        Some(array) => Host::of(array)?.ok_or_else(|| invalid("its value is not one number"))?,
        None => Host::scalar(DType::F32, Number::Float(0.0)),
    };
    let (fill, shape) = (Value::from(fill).reshape(&[])?, sizes(&call.list(0, "shape")?)?);
    // Only a list can be part of a shape. Any other would have to be uploaded.
    Ok(if shape.len() <= 1 { fill.expand(&shape, call.device) } else { fill.tensor(call.device).expand(shape).into() })
}

fn range(call: &Call<'_>) -> Result<Tensor> {
    let ([start, limit, delta], dtype) = ([call.number(0)?, call.number(1)?, call.number(2)?], call.value(0)?.dtype());
    ensure!(delta.float() != 0.0, "its delta is zero");
    let positions =
        Tensor::arange(((limit.float() - start.float()) / delta.float()).ceil().max(0.0) as usize, call.device);
    Ok(if dtype.is_float() { positions * delta.float() + start.float() } else { positions * delta.int() + start.int() }
        .to_dtype(dtype))
}

fn in_output_dtype(call: &Call<'_>, result: Tensor) -> Result<Tensor> {
    Ok(result.to_dtype(call.dtype("dtype")?.or(call.optional(0).map(Value::dtype)).unwrap_or(DType::F32)))
}

fn eye_like(call: &Call<'_>) -> Result<Tensor> {
    let [rows, columns] = call.tensor(0)?.dims().map(|size| Tensor::arange(size, call.device));
    in_output_dtype(call, (columns - rows.unsqueeze(1)).eq(call.int("k", 0)?))
}

fn hamming_window(call: &Call<'_>) -> Result<Tensor> {
    let alpha = call.float("alpha", if call.opset < 29 { 25.0 / 46.0 } else { 0.54 })?;
    window(call, [alpha, call.float("beta", if call.opset < 29 { 21.0 / 46.0 } else { 0.46 })?, 0.0])
}

/// A sum of cosines, with alternating signs.
fn window(call: &Call<'_>, [constant, first, second]: [f64; 3]) -> Result<Tensor> {
    let size = call.number(0)?.int();
    let angles = Tensor::arange(size, call.device) * (TAU / (size - i64::from(call.int("periodic", 1)? == 0)) as f64);
    let window = (&angles * 2.0).cos() * second - angles.cos() * first + constant;
    Ok(window.to_dtype(call.dtype("output_datatype")?.unwrap_or(DType::F32)))
}

fn random_shape(call: &Call<'_>) -> Result<Vec<usize>> {
    call.ints("shape")?.map_or_else(|| Ok(call.value(0)?.shape().into()), sizes)
}

fn normal(call: &Call<'_>) -> Result<Tensor> {
    in_output_dtype(
        call,
        Tensor::randn(random_shape(call)?, call.device) * call.float("scale", 1.0)? + call.float("mean", 0.0)?,
    )
}

fn uniform(call: &Call<'_>) -> Result<Tensor> {
    let (low, high) = (call.float("low", 0.0)?, call.float("high", 1.0)?);
    in_output_dtype(call, Tensor::rand(random_shape(call)?, call.device) * (high - low) + low)
}
