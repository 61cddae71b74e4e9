//! Fourier transforms. A last axis of 1 holds real numbers, and one of 2 complex ones.

use tefra::options::Fft;
use tefra::{DType, Result, Tensor};

use super::call::sizes;
use super::{Call, Operator, one, resolve_axis};
use crate::error::{invalid, unsupported};
use crate::value::Number;

pub const OPERATORS: &[Operator] = &[one("DFT", "axis inverse onesided", dft), one("STFT", "onesided", stft)];

fn conjugate(z: &Tensor) -> Tensor {
    Tensor::stack([z.select(-1, 0), -z.select(-1, 1)], -1)
}

/// The forward transform along an axis, of so many points. Tefra's is of real signals, so each part takes one.
fn transform(x: &Tensor, axis: usize, length: usize, is_one_sided: bool) -> Result<Tensor> {
    let half = |part: usize| x.select(-1, part).rfft_with(axis, Fft::new().n(length));
    let whole = |part| {
        let half = half(part);
        Tensor::cat([&half, &conjugate(&half.narrow(axis, 1, (length - 1) / 2).flip(axis))], axis)
    };
    match (x.size(-1), is_one_sided) {
        (1, true) => Ok(half(0)),
        (1, false) => Ok(whole(0)),
        (2, false) => Ok(whole(0) + conjugate(&whole(1)).flip(-1)),
        _ => Err(invalid(format_args!(
            "expected a last axis of 1, or of 2 unless it is one-sided, but the shape is {:?}",
            x.shape()
        ))),
    }
}

fn optional_length(call: &Call<'_>, position: usize) -> Result<Option<usize>> {
    call.optional_number(position)?.map(|length| Ok(sizes(&[length.int()])?[0])).transpose()
}

fn dft(call: &Call<'_>) -> Result<Tensor> {
    let (x, dtype) = (call.tensor(0)?.to_dtype(DType::F32), call.value(0)?.dtype());
    let axis = if call.opset < 20 { call.int("axis", 1)? } else { call.optional_number(2)?.map_or(-2, Number::int) };
    let (axis, length) = (resolve_axis(axis, x.rank())?, optional_length(call, 1)?);
    ensure!(axis + 1 < x.rank(), "the last axis holds the parts of a number, and cannot be transformed");
    let y = match (call.flag("inverse")?, call.flag("onesided")?) {
        (false, is_one_sided) => transform(&x, axis, length.unwrap_or(x.size(axis)), is_one_sided)?,
        (true, true) => x.irfft_with(axis, length.into_iter().fold(Fft::new(), Fft::n)).unsqueeze(-1),
        // ONNX's tests of it expect their reference's rounding errors, where the true result is zero.
        (true, false) => return Err(unsupported("an inverse that is not one-sided")),
    };
    Ok(y.to_dtype(dtype))
}

fn stft(call: &Call<'_>) -> Result<Tensor> {
    let (signals, window) = (call.tensor(0)?, call.optional_tensor(2));
    // PyTorch's exporters leave out the last axis.
    let signals = if signals.rank() == 2 { signals.unsqueeze(2) } else { signals };
    let ([_, samples, _], hop) = (signals.dims(), sizes(&[call.number(1)?.int()])?[0]);
    let length = optional_length(call, 3)?.or(window.as_ref().map(Tensor::numel)).unwrap_or(samples);
    let frames = signals.to_dtype(DType::F32).unfold(1, length, hop).transpose(2, 3);
    let frames = window.into_iter().fold(frames, |frames, window| frames * window.reshape([length, 1]));
    Ok(transform(&frames, 2, length, call.int("onesided", 1)? != 0)?.to_dtype(signals.dtype()))
}
