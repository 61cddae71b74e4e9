//! GEMMs and convolutions against one chain of fused multiply-adds for each element.

use tefra_graph::{Binary, Conv, ConvPass, SlidingWindow};
use tefra_plan::{AxisStrides, ConvShape, Gemm};

use super::*;

/// Floats that a dtype holds exactly.
fn operand(seed: u64, dtype: DType, count: usize) -> Vec<f32> {
    noise(seed, count).iter().map(|&x| f32::from_bits(dtype.encode_float(x.into()) as u32)).collect()
}

/// `[splits * batch, m, n]`, from the terms at `(batch, row, column, k)`.
fn chains([batch, m, n, k]: [usize; 4], chunk: usize, term: impl Fn([usize; 4]) -> (f32, f32)) -> Vec<f32> {
    let element = |at: usize| {
        let (batch_split, row, column) = (at / (m * n), at / n % m, at % n);
        let first = batch_split / batch * chunk;
        let terms = (first..k.min(first + chunk)).map(|depth| term([batch_split % batch, row, column, depth]));
        terms.fold(0.0, |sum, (a, b)| a.mul_add(b, sum))
    };
    (0..k.div_ceil(chunk) * batch * m * n).map(element).collect()
}

/// Strides for `[batch, rows, columns]`, perhaps transposed in memory, and perhaps shared by the batch.
fn layout([batch, rows, columns]: [usize; 3], [transposed, shared]: [bool; 2]) -> AxisStrides {
    let mut axes = dense(&[batch, rows, columns]);
    if transposed {
        axes = dense(&[batch, columns, rows]);
        axes.swap(1, 2);
    }
    if shared {
        axes[0] = Strides::strided(batch, 0);
    }
    axes
}

fn offset_at(axes: &[Strides], position: [usize; 3]) -> usize {
    axes.iter().zip(position).map(|(strides, at)| strides.at(at)).sum::<isize>() as usize
}

const SHAPES: &[[usize; 4]] = &[
    [1, 1, 1, 1],
    [500, 2, 2, 2],
    [1, 1, 130, 300],
    [1, 130, 1, 300],
    [3, 64, 10, 33],
    [2, 17, 65, 257],
    [1, 203, 80, 20],
    [1, 5, 400, 64],
    [1, 200, 600, 3],
    [2, 32, 64, 140],
];

fn check_gemm(shape @ [batch, m, n, k]: [usize; 4], dtype: DType, chunk: usize, layouts: [[bool; 2]; 3]) {
    let batch_splits = k.div_ceil(chunk) * batch;
    let (x, y, bias) = (operand(0, dtype, batch * m * k), operand(1, dtype, batch * k * n), noise(2, n));
    let mut case = Case::new(&[batch_splits, m, n]);
    let a = case.floats(dtype, &x, layout([batch, m, k], layouts[0]));
    let b = case.floats(dtype, &y, layout([batch, k, n], layouts[1]));
    let sums = chains(shape, chunk, |[batch_index, row, column, depth]| {
        (x[offset_at(&a.axes, [batch_index, row, depth])], y[offset_at(&b.axes, [batch_index, depth, column])])
    });
    case.step.kind = KernelKind::Gemm(Gemm { a, b, batch, k, chunk, tile: None, conv: None });
    let sum = case.push(Ty::F32, Kind::KernelOutput);
    let loaded = case.load(
        DType::F32,
        &bias,
        [strides_of(&[(batch_splits, 0)]), strides_of(&[(m, 0)]), strides_of(&[(n, 1)])].into(),
    );
    let biased = case.push(Ty::F32, Kind::Binary(Binary::Add, sum, loaded));
    let out = case.store_at(biased, DType::F32, layout([batch_splits, m, n], layouts[2]), false);

    let mut expected = vec![0.0; sums.len()];
    for (at, sum) in sums.iter().enumerate() {
        expected[offset_at(&out.axes, [at / (m * n), at / n % m, at % n])] = sum + bias[at % n];
    }
    assert_same(&case.run().get(&out), &expected, &case.step);
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn a_gemm_is_one_fma_chain_in_every_layout_and_dtype(
        (shape, dtype, splits) in (select(SHAPES), select(FLOATS), select(&[1, 1, 2][..])),
        (a, b, transposed) in any::<([bool; 2], [bool; 2], bool)>(),
    ) {
        check_gemm(shape, dtype, shape[3].div_ceil(splits), [a, b, [transposed, false]]);
    }
}

/// The term of a convolution's GEMM, from the tensors `x`, `w` and `y`.
fn conv_term(shape: &ConvShape, [x, w, y]: &[Vec<f32>; 3], [group, row, column, depth]: [usize; 4]) -> (f32, f32) {
    let SlidingWindow { kernel, stride, padding, dilation } = shape.conv.sliding;
    let ([h, wd, c], [oh, ow, o], groups) = (shape.input, shape.output, shape.conv.groups as usize);
    let (cg, og, taps) = (c / groups, o / groups, (kernel[0] * kernel[1]) as usize);
    let reach = |axis: usize, tap: usize| {
        let tap = [tap / kernel[1] as usize, tap % kernel[1] as usize][axis];
        (tap * dilation[axis] as usize) as isize - padding[axis] as isize
    };
    let under = |pixel: usize, tap_and_channel: usize| {
        let (tap, channel) = (tap_and_channel / cg, group * cg + tap_and_channel % cg);
        let at = |axis: usize, output: usize| (output as isize * stride[axis] as isize + reach(axis, tap)) as usize;
        let (line, along) = (at(0, pixel / ow % oh), at(1, pixel % ow));
        if line < h && along < wd { x[((pixel / (oh * ow) * h + line) * wd + along) * c + channel] } else { 0.0 }
    };
    match shape.conv.pass {
        ConvPass::Forward => (under(row, depth), w[(group * og + column) * taps * cg + depth]),
        ConvPass::WeightGrad => (y[depth * o + group * og + row], under(depth, column)),
        ConvPass::InputGrad => {
            let (tap, channel) = (depth / og, group * og + depth % og);
            let output = |axis: usize, input: usize, size: usize| {
                (0..size).find(|&output| output as isize * stride[axis] as isize + reach(axis, tap) == input as isize)
            };
            let place = output(0, row / wd % h, oh).zip(output(1, row % wd, ow));
            let gradient =
                place.map_or(0.0, |(line, along)| y[((row / (h * wd) * oh + line) * ow + along) * o + channel]);
            (gradient, w[(channel * taps + tap) * cg + column])
        }
    }
}

fn check_convolution(conv: Conv, images: usize, size: [u32; 2], [c, o]: [usize; 2], dtype: DType, splits: usize) {
    let (Conv { pass, sliding, .. }, groups) = (conv, conv.groups as usize);
    let SlidingWindow { kernel, stride, .. } = sliding;
    let [oh, ow] = [0, 1].map(|axis| {
        let span = (kernel[axis] - 1) * sliding.dilation[axis] + 1;
        ((size[axis] + 2 * sliding.padding[axis] - span) / stride[axis] + 1) as usize
    });
    let shape = ConvShape { conv, images, input: [size[0] as usize, size[1] as usize, c], output: [oh, ow, o] };

    let weights = o * (kernel[0] * kernel[1]) as usize * c / groups;
    let counts = [images * shape.input.iter().product::<usize>(), weights, images * oh * ow * o];
    let tensors = [0, 1, 2].map(|role| operand(role as u64, dtype, counts[role]));
    let [m, n, k] = shape.gemm_sizes();
    let chunk = k.div_ceil(splits);
    let mut case = Case::new(&[k.div_ceil(chunk) * groups, m, n]);
    let operands = [[0, 1], [2, 1], [2, 0]][pass as usize];
    let [a, b] = operands.map(|role| case.floats(dtype, &tensors[role], dense(&[counts[role]])));
    let kind = KernelKind::Gemm(Gemm { a, b, batch: groups, k, chunk, tile: None, conv: Some(shape) });
    let expected = chains([groups, m, n, k], chunk, |at| conv_term(&shape, &tensors, at));
    assert_same(&case.run_kernel(kind, DType::F32), &expected, (shape, chunk, dtype));
}

proptest! {
    #![proptest_config(config(150))]

    #[test]
    fn each_pass_of_a_convolution_is_one_fma_chain(
        (kernel, stride) in (pair(&[1, 2, 3, 3]), pair(&[1, 1, 1, 2, 3])),
        (padding, dilation) in (pair(&[0, 1, 1, 3]), pair(&[1, 1, 1, 2])),
        (pass, dtype, splits) in (select(ConvPass::ALL), select(FLOATS), select(&[1, 1, 3][..])),
        (images, size) in (select(&[1, 3][..]), pair(&[5, 8, 11])),
        (c, o) in (select(&[1_usize, 3, 8, 35][..]), select(&[1, 5, 16, 34][..])),
        (groups, depthwise) in (select(&[1, 1, 1, 3][..]), prop::bool::weighted(0.25)),
    ) {
        let (groups, channels) =
            if depthwise { (groups * c, [groups * c; 2]) } else { (groups, [groups * c, groups * o]) };
        let conv = Conv { pass, sliding: SlidingWindow { kernel, stride, padding, dilation }, groups: groups as u32 };
        check_convolution(conv, images, size, channels, dtype, splits);
    }
}
