//! Depthwise convolutions.

use tefra_graph::{ConvPass, SlidingWindow};
use tefra_plan::{Depthwise, Ty};

use crate::access::VECTOR;
use crate::source::{LaunchConfig, ShaderBuilder};
use crate::template::glsl;

/// The most pixels of which a thread holds vectors.
const MAX_VECTORS: [usize; 2] = [20, 10];

pub(crate) fn depthwise(source: &mut ShaderBuilder<'_>, conv: &Depthwise) -> LaunchConfig {
    let (shape, threads) = (conv.shape, source.default_threads().min(128));
    let (SlidingWindow { kernel, stride, padding, dilation }, pass) = (shape.conv.sliding, shape.conv.pass);
    let is_input_grad = pass == ConvPass::InputGrad;
    let (image, [rows, columns, channels]) =
        if is_input_grad { (shape.output, shape.input) } else { (shape.input, shape.output) };
    let step = if is_input_grad { 1 } else { stride[1] as usize };
    let span = |pixels: usize| (pixels - 1) * step + ((kernel[1] - 1) * dilation[1]) as usize + 1;
    let max_vectors = source.by_registers(MAX_VECTORS);
    let is_apt =
        |&pixels: &usize| source.knows(columns) && columns.is_multiple_of(pixels) && span(pixels) <= max_vectors;
    let pixels = [8, 7].into_iter().find(is_apt).unwrap_or(4);
    let width = if channels.is_multiple_of(VECTOR) && span(pixels) <= max_vectors { VECTOR } else { 1 };

    // The geometry sizes arrays, so it is always compiled in.
    for (name, [height, width]) in
        [("KERNEL", kernel), ("STRIDE", stride), ("PADDING", padding), ("DILATION", dilation)]
    {
        source.define(name, format!("uvec2({height}u, {width}u)"));
    }
    source.constants([("PIXELS", pixels), ("SPAN", span(pixels))]);
    source.define("INPUT_GRAD", is_input_grad);
    source.size_pair("IMAGE", [image[0], image[1]]);
    source.size_pair("SLID", [rows, columns]);
    source.size("IMAGES", shape.images);
    source.size("CHANNELS", channels);
    source.loader("load_image", &conv.image, width);
    source.loader("load_factors", &conv.factors, width);
    source.emit_epilogue(width, Some(Ty::F32));
    source.push(glsl!("include/depthwise_window.glsl"));
    let items = if pass == ConvPass::WeightGrad {
        source.size("CHUNK", conv.chunk);
        source.push(glsl!("depthwise_weight_grad.comp"));
        source.step.axes[0] / kernel[1] as usize
    } else {
        source.push(glsl!("depthwise.comp"));
        shape.images * rows * columns.div_ceil(pixels)
    };
    LaunchConfig::covering(items * (channels / width), threads, threads)
}
