//! Functions of each element, and of the elements of operands that broadcast.

use tefra::options::{Approximate, Rounding};
use tefra::{DType, Result, Tensor};

use super::{Call, Operator, binary, many, one, shaping, unary};
use crate::error::{invalid, unsupported};
use crate::value::Number;

pub const OPERATORS: &[Operator] = &[
    unary("Abs", Tensor::abs),
    unary("Neg", |x| -x),
    unary("Sign", Tensor::sign),
    unary("Floor", Tensor::floor),
    unary("Ceil", Tensor::ceil),
    unary("Round", Tensor::round),
    unary("Reciprocal", Tensor::reciprocal),
    unary("Sqrt", Tensor::sqrt),
    unary("Exp", Tensor::exp),
    unary("Expm1", Tensor::expm1),
    unary("Log", Tensor::log),
    unary("Log1p", Tensor::log1p),
    unary("Erf", Tensor::erf),
    unary("Sin", Tensor::sin),
    unary("Cos", Tensor::cos),
    unary("Tan", Tensor::tan),
    unary("Asin", Tensor::asin),
    unary("Acos", Tensor::acos),
    unary("Atan", Tensor::atan),
    unary("Sinh", Tensor::sinh),
    unary("Cosh", Tensor::cosh),
    unary("Tanh", Tensor::tanh),
    unary("Asinh", Tensor::asinh),
    unary("Acosh", Tensor::acosh),
    unary("Atanh", Tensor::atanh),
    unary("IsNaN", Tensor::isnan),
    one("IsInf", "detect_negative detect_positive", is_infinite),
    // Activations.
    unary("Relu", Tensor::relu),
    unary("Sigmoid", Tensor::sigmoid),
    unary("Softplus", Tensor::softplus),
    unary("Softsign", |x| x / (x.abs() + 1)),
    unary("Mish", Tensor::mish),
    unary("HardSwish", Tensor::hardswish),
    binary("PRelu", |x, slope| x.lt(0).where_cond(x * slope, x)),
    one("HardSigmoid", "alpha beta", |c| {
        Ok((c.tensor(0)? * c.float("alpha", 0.2)? + c.float("beta", 0.5)?).hardtanh(0.0, 1.0))
    }),
    one("LeakyRelu", "alpha", |c| Ok(c.tensor(0)?.leaky_relu(c.float("alpha", 0.01)?))),
    one("Elu", "alpha", |c| Ok(c.tensor(0)?.elu_with(c.float("alpha", 1.0)?))),
    one("Selu", "alpha gamma", |c| {
        Ok(c.tensor(0)?.elu_with(c.float("alpha", 1.673_263_2)?) * c.float("gamma", 1.050_701)?)
    }),
    one("Celu", "alpha", celu),
    one("ThresholdedRelu", "alpha", |c| Ok(c.tensor(0)?.gt(c.float("alpha", 1.0)?).where_cond(c.tensor(0)?, false))),
    one("Shrink", "bias lambd", shrink),
    one("Gelu", "approximate", gelu),
    one("GeGLU", "approximate", |c| Ok(gelu(c)? * c.tensor(1)?)),
    one("Swish", "alpha", swish),
    one("SwiGLU", "alpha", |c| Ok(swish(c)? * c.tensor(1)?)),
    one("Clip", "min max", clip),
    many("Dropout", "ratio seed", dropout),
    // Arithmetic.
    binary("Add", |a, b| a + b),
    binary("Sub", |a, b| a - b),
    binary("Mul", |a, b| a * b),
    one("Div", "", |c| {
        division(c).map(|[a, b]| if a.dtype().is_float() { a / b } else { a.div_with(b, Rounding::Trunc) })
    }),
    one("Mod", "fmod", modulo),
    one("Pow", "", power),
    one("Min", "", |c| combine(c, |a, b| a.minimum(b))),
    one("Max", "", |c| combine(c, |a, b| a.maximum(b))),
    one("Sum", "", |c| combine(c, |a, b| a + b)),
    one("Mean", "", |c| Ok(combine(c, |a, b| a + b)? / c.inputs.len())),
    // Logic and bits.
    binary("Equal", |a, b| a.eq(b)),
    binary("Less", |a, b| a.lt(b)),
    binary("LessOrEqual", |a, b| a.le(b)),
    binary("Greater", |a, b| a.gt(b)),
    binary("GreaterOrEqual", |a, b| a.ge(b)),
    unary("Not", Tensor::logical_not),
    binary("And", |a, b| a.logical_and(b)),
    binary("Or", |a, b| a.logical_or(b)),
    binary("Xor", |a, b| a.logical_xor(b)),
    one("Where", "", |c| Ok(c.tensor(0)?.where_cond(c.tensor(1)?, c.tensor(2)?))),
    unary("BitwiseNot", Tensor::bitwise_not),
    binary("BitwiseAnd", |a, b| a.bitwise_and(b)),
    binary("BitwiseOr", |a, b| a.bitwise_or(b)),
    binary("BitwiseXor", |a, b| a.bitwise_xor(b)),
    one("BitShift", "direction", shift),
    // The last two attributes of a cast concern only floats of 8 bits.
    shaping("Cast", "to saturate round_mode", |c| Ok(c.value(0)?.cast(target(c)?, c.device))),
    shaping("CastLike", "saturate round_mode", |c| Ok(c.value(0)?.cast(c.value(1)?.dtype(), c.device))),
    one("BitCast", "to", bit_cast),
];

fn target(call: &Call<'_>) -> Result<DType> {
    call.dtype("to")?.ok_or_else(|| invalid("it lacks the attribute to"))
}

fn bit_cast(call: &Call<'_>) -> Result<Tensor> {
    let (x, dtype) = (call.tensor(0)?, target(call)?);
    ensure!(x.dtype().size() == dtype.size(), "{} and {dtype} differ in size", x.dtype());
    Ok(Tensor::from_bytes(&x.to_bytes()?, dtype, x.shape(), call.device))
}

fn is_infinite(call: &Call<'_>) -> Result<Tensor> {
    let (x, [negative, positive]) =
        (call.tensor(0)?, [call.int("detect_negative", 1)?, call.int("detect_positive", 1)?]);
    Ok(x.isinf() & x.lt(0).where_cond(negative != 0, positive != 0))
}

fn celu(call: &Call<'_>) -> Result<Tensor> {
    let (x, alpha) = (call.tensor(0)?, call.float("alpha", 1.0)?);
    Ok(x.gt(0).where_cond(&x, (x.clamp_max(0) / alpha).expm1() * alpha))
}

fn shrink(call: &Call<'_>) -> Result<Tensor> {
    let (x, bias, bound) = (call.tensor(0)?, call.float("bias", 0.0)?, call.float("lambd", 0.5)?);
    Ok(x.lt(-bound).where_cond(&x + bias, x.gt(bound).where_cond(&x - bias, 0)).to_dtype(x.dtype()))
}

fn gelu(call: &Call<'_>) -> Result<Tensor> {
    Ok(call
        .tensor(0)?
        .gelu_with(call.choice("approximate", &[("none", Approximate::None), ("tanh", Approximate::Tanh)])?))
}

fn swish(call: &Call<'_>) -> Result<Tensor> {
    let (x, alpha) = (call.tensor(0)?, call.float("alpha", 1.0)?);
    Ok(if alpha == 1.0 { x.silu() } else { (&x * alpha).sigmoid() * x })
}

fn clip(call: &Call<'_>) -> Result<Tensor> {
    let bound = |position, name| {
        let attribute = call.optional_float(name)?.map(|bound| Tensor::full((), bound, call.device));
        Result::<_>::Ok(call.optional_tensor(position).or(attribute))
    };
    let above = bound(1, "min")?.into_iter().fold(call.tensor(0)?, |x, min| x.clamp_min(min));
    Ok(bound(2, "max")?.into_iter().fold(above, |x, max| x.clamp_max(max)))
}

fn dropout(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let (x, ratio) = (call.tensor(0)?, call.optional_number(1)?.map_or(0.5, Number::float));
    if ratio == 0.0 || call.optional_number(2)?.is_none_or(|is_training| is_training.int() == 0) {
        let mask = Tensor::full(x.shape(), true, call.device);
        return Ok(vec![x, mask]);
    }
    if call.has("seed") {
        return Err(unsupported("dropping by the seed of another program's generator"));
    }
    let scales = x.ones_like().dropout(ratio);
    Ok(vec![x * &scales, scales.ne(0)])
}

fn division(call: &Call<'_>) -> Result<[Tensor; 2]> {
    if call.value(0)?.dtype() == DType::U64 { Err(unsupported("division in UINT64")) } else { call.tensors() }
}

fn modulo(call: &Call<'_>) -> Result<Tensor> {
    let [a, b] = division(call)?;
    Ok(if call.flag("fmod")? { a.fmod(b) } else { a.remainder(b) })
}

fn power(call: &Call<'_>) -> Result<Tensor> {
    let (x, exponent) = (call.tensor(0)?, call.value(1)?);
    let number = exponent.as_host().filter(|host| host.numbers.len() == 1 && host.shape.len() <= x.rank());
    Ok(match number.map(|host| host.numbers[0].float()) {
        Some(2.0) => x.square(),
        Some(3.0) => x.square() * x,
        _ if x.dtype().is_float() => x.pow(call.tensor(1)?).to_dtype(x.dtype()),
        // A float's power of an integer may fall just short of the integer that it is.
        _ if exponent.dtype().is_float() => {
            let (exponent, inexact) = (call.tensor(1)?, x.pow(call.tensor(1)?).to_dtype(x.dtype()));
            exponent.eq(exponent.trunc()).where_cond(x.pow(exponent.to_dtype(DType::I64)), inexact).to_dtype(x.dtype())
        }
        _ => x.pow(call.tensor(1)?.to_dtype(DType::I64)).to_dtype(x.dtype()),
    })
}

fn combine(call: &Call<'_>, function: fn(&Tensor, &Tensor) -> Tensor) -> Result<Tensor> {
    (1..call.inputs.len()).try_fold(call.tensor(0)?, |result, position| Ok(function(&result, &call.tensor(position)?)))
}

/// In `i64`, by powers of two. A distance beyond the dtype's bits leaves only the sign.
fn shift(call: &Call<'_>) -> Result<Tensor> {
    let (dtype, is_left) = (call.value(0)?.dtype(), call.choice("direction", &[("LEFT", true), ("RIGHT", false)])?);
    let [x, distance] = call.tensors()?.map(|tensor| tensor.to_dtype(DType::I64));
    let distance = (distance.ge(0) & distance.lt(8 * dtype.size())).where_cond(&distance, 64);
    if is_left {
        return Ok((x * distance.rpow(2)).to_dtype(dtype));
    }
    // Halving first keeps the divisor positive, and frees the top bit of a `u64`.
    let half = x.div_with(2, Rounding::Floor).bitwise_and(if dtype.is_unsigned() { i64::MAX } else { -1 });
    let shifted = half.div_with((&distance - 1).clamp(0, 62).rpow(2), Rounding::Floor);
    let sign = -half.lt(0).to_dtype(DType::I64);
    Ok(distance.eq(0).where_cond(x, distance.eq(64).where_cond(sign, shifted)).to_dtype(dtype))
}
