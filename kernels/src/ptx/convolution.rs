//! A convolution's tensors as the operands of an implicit GEMM. [`ConvShape`] says which are its rows and columns.

use minijinja::{Value, context};
use tefra_graph::ConvPass;
use tefra_plan::hopper::{ATOM, VECTOR};
use tefra_plan::{Access, ConvShape, Gemm, Strides, Tile};

use super::operand::{Operand, stack, strided, widest_copy};
use super::{Hooks, TensorMap};

/// The pixels of a grid, each of which stands for the corner of a window.
fn pixels(hooks: &mut Hooks, grid: [usize; 2], step: [isize; 2], origin: [isize; 2]) -> Value {
    context! {
        kind => "pixels",
        grid => grid.map(|size| hooks.divisor(size)),
        step => step.map(|step| hooks.word(step)),
        origin => origin.map(|origin| hooks.word(origin)),
    }
}

/// The taps of a window, each with so many channels.
fn taps(hooks: &mut Hooks, shape: &ConvShape, channels: usize, step: [isize; 2]) -> Value {
    context! {
        kind => "taps",
        channels => hooks.divisor(channels),
        across => hooks.divisor(shape.conv.sliding.kernel[1] as usize),
        step => step.map(|step| hooks.word(step)),
    }
}

/// An operand that is gathered by whole vectors of channels, given the stride between groups.
fn gathered(access: &Access, groups: Strides, tile_mn: usize, k_major: bool, sides: [Value; 2]) -> Operand {
    let copy_width = widest_copy(|copy_width| access.offset.is_multiple_of(copy_width as isize));
    let stack = stack(access, groups);
    Operand { tile_mn, k_major, map: None, stack, sides, image: None, copy_width, inner_stride: 1 }
}

/// The weights by input channel, and by tap and output channel.
fn transposed_filter(hooks: &mut Hooks, shape: &ConvShape, weights: &Access, tile_mn: usize) -> Operand {
    let (groups, [rows, columns]) = (shape.conv.groups as usize, shape.conv.sliding.kernel);
    let (inputs, outputs, count) = (shape.input[2] / groups, shape.output[2] / groups, (rows * columns) as usize);
    let k_index = context! {
        kind => "filter",
        channels => hooks.divisor(outputs),
        across => hooks.divisor(columns as usize),
        taps => hooks.size(count),
        stride => hooks.size(inputs),
    };
    // A box must lie within one tap.
    let by_tma = outputs.is_multiple_of(ATOM) && weights.offset.is_multiple_of(VECTOR as isize);
    let map = by_tma.then(|| TensorMap {
        buffer: weights.buffer,
        offset: weights.offset.clone(),
        sizes: [inputs, outputs, count, groups],
        strides: [count * inputs, inputs, outputs * count * inputs],
        rows: ATOM,
    });
    let by_group = Strides::strided(groups, (outputs * count * inputs) as isize);
    Operand { map, ..gathered(weights, by_group, tile_mn, false, [strided(hooks, 1), k_index]) }
}

pub(super) fn operands(hooks: &mut Hooks, gemm: &Gemm, shape: &ConvShape, tile: Tile) -> [Operand; 2] {
    let (sliding, groups, [m, n, k]) = (shape.conv.sliding, shape.conv.groups as usize, shape.gemm_sizes());
    let [stride, padding, dilation] =
        [sliding.stride, sliding.padding, sliding.dilation].map(|pair| pair.map(|size| size as isize));
    let negated = |pair: [isize; 2]| pair.map(|size| -size);
    let image = |access, sizes: [usize; 3], tile_mn, k_major, sides| {
        let by_group = Strides::strided(groups, (sizes[2] / groups) as isize);
        Operand { image: Some(sizes), ..gathered(access, by_group, tile_mn, k_major, sides) }
    };
    let matrices = |access: &Access, axes: [(usize, usize); 3]| Access {
        axes: axes.map(|(size, stride)| Strides::strided(size, stride as isize)).into(),
        ..access.clone()
    };
    let windows = |hooks: &mut Hooks| {
        let corners = pixels(hooks, [shape.output[0], shape.output[1]], stride, negated(padding));
        [corners, taps(hooks, shape, shape.input[2] / groups, dilation)]
    };
    match shape.conv.pass {
        ConvPass::Forward => [
            image(&gemm.a, shape.input, tile.m, true, windows(hooks)),
            Operand::matrices(hooks, &matrices(&gemm.b, [(groups, n * k), (n, k), (k, 1)]), [1, 2], tile.n),
        ],
        ConvPass::WeightGrad => {
            let [corners, taps] = windows(hooks);
            [
                Operand::matrices(hooks, &matrices(&gemm.a, [(groups, m), (m, 1), (k, groups * m)]), [1, 2], tile.m),
                image(&gemm.b, shape.input, tile.n, false, [taps, corners]),
            ]
        }
        ConvPass::InputGrad => {
            let corners = pixels(hooks, cells(shape), [1, 1], padding);
            let taps = taps(hooks, shape, shape.output[2] / groups, negated(dilation));
            [
                image(&gemm.a, shape.output, tile.m, true, [corners, taps]),
                transposed_filter(hooks, shape, &gemm.b, tile.n),
            ]
        }
    }
}

/// The cells of stride pixels that cover the input.
fn cells(shape: &ConvShape) -> [usize; 2] {
    [0, 1].map(|axis| shape.input[axis].div_ceil(shape.conv.sliding.stride[axis] as usize))
}

/// What `gemm/scheduler.ptx` needs in order to go by phases.
pub(super) fn phases(hooks: &mut Hooks, shape: &ConvShape) -> Value {
    let sliding = shape.conv.sliding;
    context! {
        stride => sliding.stride.map(|size| hooks.divisor(size as usize)),
        padding => sliding.padding.map(|size| hooks.size(size as usize)),
        reach => [0, 1].map(|axis| hooks.size((sliding.kernel[axis] + sliding.stride[axis] - 1) as usize)),
        channels => hooks.size(shape.output[2] / shape.conv.groups as usize),
        cells => cells(shape).map(|size| hooks.divisor(size)),
        image => [0, 1].map(|axis| hooks.size(shape.input[axis])),
    }
}
