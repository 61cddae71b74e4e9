//! Integers with a scale and a zero point.

use tefra::{DType, Result, Tensor, keepdim};

use super::convolution::{CONV, kernel_of, options};
use super::indexing::along;
use super::window::Window;
use super::{Call, Operator, many, one};
use crate::error::unsupported;

pub const OPERATORS: &[Operator] = &[
    one("QuantizeLinear", "axis block_size output_dtype saturate", quantize),
    one("DequantizeLinear", "axis block_size output_dtype", dequantize),
    many("DynamicQuantizeLinear", "", quantize_dynamically),
    one("MatMulInteger", "", |c| integer_matmul(c, [0, 2, 1, 3])),
    one("ConvInteger", CONV, |c| integer_convolution(c, [0, 2, 1, 3])),
    one("QLinearMatMul", "", quantized_matmul),
    one("QLinearConv", CONV, quantized_convolution),
];

/// A scale or a zero point, for the whole tensor, each index of an axis, or each block of one.
fn spread(call: &Call<'_>, numbers: Tensor) -> Result<Tensor> {
    let x = call.value(0)?;
    Ok(match call.int("block_size", 0)? {
        _ if numbers.numel() == 1 => numbers.reshape(()),
        0 => along(&numbers, call.axis(1)?, x.rank()),
        size => {
            numbers.repeat_interleave(size as usize, call.axis(1)?).narrow(call.axis(1)?, 0, x.shape()[call.axis(1)?])
        }
    })
}

fn zero_point(call: &Call<'_>, position: usize) -> Tensor {
    call.optional_tensor(position).unwrap_or_else(|| Tensor::full((), 0, call.device)).to_dtype(DType::I32)
}

/// Rounds, adds a zero point, and saturates.
pub fn to_integers(x: Tensor, zero_point: &Tensor, dtype: DType) -> Result<Tensor> {
    if !dtype.is_integer() || dtype.size() > 2 {
        return Err(unsupported(format_args!("quantizing to {dtype}")));
    }
    let levels = 1 << (8 * dtype.size());
    let least = if dtype.is_unsigned() { 0 } else { -levels / 2 };
    Ok((x.to_dtype(DType::F32).round() + zero_point.to_dtype(DType::F32))
        .clamp(least, least + levels - 1)
        .to_dtype(dtype))
}

fn quantize(call: &Call<'_>) -> Result<Tensor> {
    let dtype = call.optional(2).map(|zero| zero.dtype()).or(call.dtype("output_dtype")?).unwrap_or(DType::U8);
    to_integers(call.tensor(0)? / spread(call, call.tensor(1)?)?, &spread(call, zero_point(call, 2))?, dtype)
}

fn dequantize(call: &Call<'_>) -> Result<Tensor> {
    let [x, scale] = call.tensors()?;
    let dtype = call.dtype("output_dtype")?.unwrap_or(scale.dtype());
    let centered = x.to_dtype(DType::I32) - spread(call, zero_point(call, 2))?;
    Ok((centered.to_dtype(DType::F32) * spread(call, scale)?).to_dtype(dtype))
}

fn quantize_dynamically(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let x = call.tensor(0)?;
    let least = x.amin(..).clamp_max(0);
    let scale = (x.amax(..).clamp_min(0) - &least) / 255;
    let scale = scale.eq(0).where_cond(1, &scale);
    let zero_point = to_integers(-least / &scale, &scale.zeros_like(), DType::U8)?;
    Ok(vec![to_integers(x / &scale, &zero_point, DType::U8)?, scale, zero_point])
}

/// A vector of numbers for the rows of a left operand, as a column.
fn per_row(numbers: Tensor) -> Tensor {
    if numbers.rank() == 1 { numbers.unsqueeze(1) } else { numbers }
}

/// `(a - its zero point) @ (b - its zero point)` from the inputs at these positions, multiplied out so that bytes are multiplied.
fn integer_matmul(call: &Call<'_>, [a, a_zero, b, b_zero]: [usize; 4]) -> Result<Tensor> {
    let (a, a_zero, b, b_zero) =
        (call.tensor(a)?, per_row(zero_point(call, a_zero)), call.tensor(b)?, zero_point(call, b_zero));
    let sums = |x: &Tensor, axis: isize| x.to_dtype(DType::I32).sum(keepdim(axis)).to_dtype(DType::I32);
    Ok(a.matmul_int8(&b) - sums(&a, -1) * &b_zero - a_zero * (sums(&b, -2) - b_zero * b.size(-2)))
}

fn quantized_matmul(call: &Call<'_>) -> Result<Tensor> {
    let [_, a_scale, _, _, b_scale, _, scale, zero] =
        call.tensors()?.map(|x| if x.dtype().is_float() { x.to_dtype(DType::F32) } else { x });
    to_integers(integer_matmul(call, [0, 2, 3, 5])? * (per_row(a_scale) * b_scale / scale), &zero, zero.dtype())
}

/// Likewise. The padding is the input's zero point.
fn integer_convolution(call: &Call<'_>, [x, x_zero, weight, weight_zero]: [usize; 4]) -> Result<Tensor> {
    let (x, x_zero, weight) = (call.tensor(x)?, zero_point(call, x_zero).reshape(()), call.tensor(weight)?);
    let window = Window::new(call, kernel_of(&weight))?;
    let mut padded = (window.padded(&(x.to_dtype(DType::I32) - &x_zero), 0) + &x_zero).to_dtype(x.dtype());
    let mut options = options(call, &window)?;
    match (&window.strides[..], &window.dilations[..]) {
        (&[stride], &[dilation]) => {
            (padded, options) = (padded.unsqueeze(2), options.stride([1, stride]).dilation([1, dilation]))
        }
        ([_, _], _) => {}
        _ => return Err(unsupported("an integer convolution in three dimensions")),
    }
    let centered = |weight: Tensor| {
        let sums = weight.to_dtype(DType::I32).flatten(1, -1).sum(1).to_dtype(DType::I32);
        let weight = if weight.rank() == 3 { weight.unsqueeze(2) } else { weight };
        padded.conv2d_int8(&weight, options.clone()) - along(&sums, 1, 4) * &x_zero
    };
    let sums = centered(weight.clone()) - centered(weight.ones_like()) * along(&zero_point(call, weight_zero), 1, 4);
    Ok(if x.rank() == 3 { sums.squeeze(2) } else { sums })
}

fn quantized_convolution(call: &Call<'_>) -> Result<Tensor> {
    let [x, x_scale, _, _, weight_scale, _, scale, zero] = call.tensors()?;
    let sums = call
        .optional_tensor(8)
        .into_iter()
        .fold(integer_convolution(call, [0, 2, 3, 5])?, |sums, bias| sums + along(&bias, 1, x.rank()));
    to_integers(sums * (x_scale * along(&weight_scale, 1, x.rank()) / scale), &zero, zero.dtype())
}
