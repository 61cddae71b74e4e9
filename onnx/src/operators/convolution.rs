//! Convolutions, and the folding of patches into an image.

use tefra::options::{Conv, ConvTranspose, Patches};
use tefra::{Result, Tensor};

use super::call::sizes;
use super::indexing::along;
use super::window::{AutoPad, Window, pad_spatial};
use super::{Call, Operator, many, one};
use crate::error::unsupported;

pub const CONV: &str = "auto_pad dilations group kernel_shape pads strides";

pub const OPERATORS: &[Operator] = &[
    one("Conv", CONV, convolve),
    one(
        "ConvTranspose",
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        convolve_transposed,
    ),
    many("CausalConvWithState", "activation dilation", convolve_causally),
    one("Col2Im", "dilations pads strides", fold),
];

/// The options of a convolution, but for its padding.
pub fn options(call: &Call<'_>, window: &Window) -> Result<Conv> {
    Ok(Conv::new().stride(&window.strides).dilation(&window.dilations).groups(call.count("group", Some(1))?))
}

pub fn kernel_of(weight: &Tensor) -> &[usize] {
    weight.shape().get(2..).unwrap_or_default()
}

fn convolve(call: &Call<'_>) -> Result<Tensor> {
    let [x, weight] = call.tensors()?;
    let window = Window::new(call, kernel_of(&weight))?;
    let (x, options) = match window.symmetric_padding() {
        Some(padding) => (x, options(call, &window)?.padding(padding)),
        None => (window.padded(&x, 0), options(call, &window)?),
    };
    let convolve = [Tensor::conv1d_with, Tensor::conv2d_with, Tensor::conv3d_with][window.kernel.len() - 1];
    Ok(convolve(&x, &weight, call.optional_tensor(2).as_ref(), options))
}

/// Computes all that the kernel reaches, and then crops or extends that.
fn convolve_transposed(call: &Call<'_>) -> Result<Tensor> {
    let ([x, weight], auto_pad) = (call.tensors()?, AutoPad::of(call)?);
    let window = Window::as_listed(call, kernel_of(&weight))?;
    let options =
        ConvTranspose::new().stride(&window.strides).dilation(&window.dilations).groups(call.count("group", Some(1))?);
    let convolve = [Tensor::conv_transpose1d_with, Tensor::conv_transpose2d_with, Tensor::conv_transpose3d_with];
    let whole = convolve[window.kernel.len() - 1](&x, &weight, None, options);
    let (extra, stated) = (call.ints("output_padding")?.unwrap_or_default(), call.ints("output_shape")?);
    ensure!(stated.is_none_or(|sizes| sizes.len() >= window.kernel.len()), "its output_shape has too few sizes");
    let growth = window.pads.iter().enumerate().map(|(axis, &listed)| {
        let (extra, same) = (extra.get(axis).copied().unwrap_or(0), (x.size(axis + 2) * window.strides[axis]) as i64);
        let wanted = stated
            .map(|sizes| sizes[sizes.len() - window.kernel.len() + axis])
            .or((auto_pad != AutoPad::None).then_some(same));
        let total = wanted.map(|wanted| whole.size(axis + 2) as i64 + extra - wanted);
        let [before, after] = total.map_or(listed, |total| if total < 0 { [0, total] } else { auto_pad.split(total) });
        [-before, extra - after]
    });
    let y = pad_spatial(&whole, growth, 0);
    Ok(call.optional_tensor(2).into_iter().fold(y, |y, bias| y + along(&bias, 1, x.rank())))
}

fn convolve_causally(call: &Call<'_>) -> Result<Vec<Tensor>> {
    let ([x, weight], dilation) = (call.tensors()?, call.count("dilation", Some(1))?);
    let ([batch, channels, length], history) = (x.dims(), weight.size(2).saturating_sub(1).saturating_mul(dilation));
    let past = call
        .optional_tensor(3)
        .unwrap_or_else(|| Tensor::zeros([batch, channels, history], call.device).to_dtype(x.dtype()));
    ensure!(past.shape() == [batch, channels, history], "expected a state of {history} samples, but got {past:?}");
    let (joined, options) = (Tensor::cat([&past, &x], 2), Conv::new().dilation(dilation).groups(channels));
    let y = if length == 0 { x } else { joined.conv1d_with(&weight, call.optional_tensor(2).as_ref(), options) };
    let is_gated = call.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    Ok(vec![if is_gated { y.silu() } else { y }, joined.narrow(2, length, history)])
}

/// Folds into the padded image, and crops that.
fn fold(call: &Call<'_>) -> Result<Tensor> {
    let (image, window) =
        (call.list(1, "image_shape")?, Window::of_attributes(call, &sizes(&call.list(2, "block_shape")?)?)?);
    if (image.len(), window.kernel.len()) != (2, 2) {
        return Err(unsupported("an image of other than two axes"));
    }
    let padded = image.iter().zip(&window.pads).map(|(size, [before, after])| size.saturating_add(before + after));
    let options = Patches::new().stride(&window.strides).dilation(&window.dilations);
    let folded = call.tensor(0)?.fold_with(sizes(&Vec::from_iter(padded))?, &window.kernel, options);
    Ok(pad_spatial(&folded, window.pads.iter().map(|pads| pads.map(|pad| -pad)), 0))
}
