//! Sums, whose bits may depend on sizes but not on how the work is laid out.

use tefra_graph::{Binary, Conv, ConvPass, DType, Reduction, SlidingWindow};
use tefra_plan::{ConvShape, Gemm, KernelKind, Kind, Reg, RowReduction, SizeMode, Tile, Ty};

use super::{access, device, noise, run, step, to_bytes, to_floats};

/// A sum in the order that [`RowReduction`] lays down.
fn canonical_sum(values: &[f32], partials: usize) -> f32 {
    let mut sums = vec![0.0; partials];
    values.iter().enumerate().for_each(|(i, value)| sums[i % partials] += value);
    for gap in (0..partials.ilog2()).rev().map(|level| 1 << level) {
        (0..gap).for_each(|partial| sums[partial] += sums[partial + gap]);
    }
    sums[0]
}

/// A row-major matrix in column-major order.
fn transposed(values: &[f32], rows: usize) -> Vec<f32> {
    (0..values.len()).map(|i| values[i % rows * (values.len() / rows) + i / rows]).collect()
}

#[test]
fn dependent_reductions_follow_the_canonical_order_in_every_layout() {
    let Some(device) = device() else { return };
    for (rows, length, partials, sizes) in [
        (70, 7, 4, SizeMode::Specialized),
        (9, 100, 32, SizeMode::RunTime),
        (32, 64, 32, SizeMode::Specialized),
        (260, 250, 32, SizeMode::Specialized),
        (8, 300, 128, SizeMode::Specialized),
        (5, 701, 128, SizeMode::Specialized),
        (3, 2500, 1024, SizeMode::RunTime),
    ] {
        let values = noise(1, rows * length);
        let expected = |row: &[f32]| {
            let first = canonical_sum(row, partials);
            let second = canonical_sum(&row.iter().map(|value| value * first).collect::<Vec<_>>(), partials);
            row.iter().map(|value| value + second).collect::<Vec<_>>()
        };
        let want: Vec<_> = values.chunks(length).flat_map(expected).collect();
        for across in [false, true] {
            let by_rows = [(rows, length), (length, 1)];
            let expr = [
                Kind::Load(access(0, DType::F32, &if across { [(rows, 1), (length, rows)] } else { by_rows })),
                Kind::Reduce(Reduction::Sum, Reg(0)),
                Kind::Binary(Binary::Mul, Reg(0), Reg(1)),
                Kind::Reduce(Reduction::Sum, Reg(2)),
                Kind::Binary(Binary::Add, Reg(0), Reg(3)),
            ];
            let kind = KernelKind::Reduce(RowReduction { partials, chunk: length, across });
            let stores = vec![(4, access(1, DType::F32, &by_rows))];
            let step = step(kind, &[rows, length], expr.map(|kind| (Ty::F32, kind)).into(), stores);
            let input = if across { transposed(&values, rows) } else { values.clone() };
            let got = to_floats(&run(device, &step, sizes, &[to_bytes(&input)])[0]);
            assert_eq!(got, want, "{rows} rows of {length} in {partials} partial sums, across: {across}");
        }
    }
}

#[test]
fn a_gemm_has_the_same_bits_under_every_tile_and_layout() {
    same_bits(1, [([64, 64, 8], [8, 8]), ([32, 32, 8], [4, 4]), ([16, 32, 16], [2, 2]), ([4, 8, 32], [1, 1])]);
}

#[test]
fn a_sliced_gemm_has_the_same_bits_under_every_tile_and_layout() {
    same_bits(2, [([32, 32, 8], [8, 4]), ([32, 16, 16], [4, 4]), ([16, 16, 32], [2, 4]), ([16, 32, 16], [4, 8])]);
    same_bits(4, [([32, 32, 16], [8, 4]), ([8, 8, 16], [4, 4]), ([16, 16, 32], [4, 4]), ([16, 32, 16], [8, 8])]);
}

fn same_bits(slices: usize, tiles: [([usize; 3], [usize; 2]); 4]) {
    let Some(device) = device() else { return };
    let (m, n, k, chunk) = (36, 44, 52, 28);
    let (a, b) = (noise(2, m * k), noise(3, k * n));
    let results = [
        (tiles[0], [false, true], SizeMode::RunTime),
        (tiles[1], [true, false], SizeMode::Specialized),
        (tiles[2], [false, false], SizeMode::RunTime),
        (tiles[3], [true, true], SizeMode::Specialized),
    ]
    .map(|((tile, subtile), flips, sizes)| {
        let operand = |buffer: usize, values: &[f32], rows, columns| {
            let (strides, values) =
                if flips[buffer] { ([1, rows], transposed(values, rows)) } else { ([columns, 1], values.into()) };
            (access(buffer, DType::F32, &[(1, 0), (rows, strides[0]), (columns, strides[1])]), to_bytes(&values))
        };
        let ((a, a_bytes), (b, b_bytes)) = (operand(0, &a, m, k), operand(1, &b, k, n));
        let tile = Some(Tile::simt(tile, subtile, slices));
        let kind = KernelKind::Gemm(Gemm { a, b, batch: 1, k, chunk, tile, conv: None });
        let stores = vec![(0, access(2, DType::F32, &[(2, m * n), (m, n), (n, 1)]))];
        run(device, &step(kind, &[2, m, n], vec![(Ty::F32, Kind::KernelOutput)], stores), sizes, &[a_bytes, b_bytes])
            .remove(0)
    });
    assert!(results.iter().all(|result| *result == results[0]));
    for (i, got) in to_floats(&results[0]).into_iter().enumerate() {
        let (split, row, column) = (i / (m * n), i / n % m, i % n);
        let term = |depth: usize| f64::from(a[row * k + depth]) * f64::from(b[depth * n + column]);
        let want: f64 = (split * chunk..k.min((split + 1) * chunk)).map(term).sum();
        assert!((f64::from(got) - want).abs() < 1e-5, "element {i} is {got}, not {want}");
    }
}

/// The indices into `[x, w, y]` of every term of a convolution.
pub fn terms(shape: &ConvShape) -> Vec<[usize; 3]> {
    let ([h, w, c], [oh, ow, o], groups) = (shape.input, shape.output, shape.conv.groups as usize);
    let SlidingWindow { kernel, stride, padding, dilation } = shape.conv.sliding;
    let (taps, group_in) = ((kernel[0] * kernel[1]) as usize, c / groups);
    let meets = |axis: usize, output: usize, tap: u32| {
        (output as u32 * stride[axis] + tap * dilation[axis]).wrapping_sub(padding[axis]) as usize
    };
    let term = |y: usize, within: usize| {
        let (pixel, tap) = (y / o, (within / group_in) as u32);
        let (row, column) = (meets(0, pixel / ow % oh, tap / kernel[1]), meets(1, pixel % ow, tap % kernel[1]));
        let channel = y % o / (o / groups) * group_in + within % group_in;
        (row < h && column < w)
            .then(|| [((pixel / ow / oh * h + row) * w + column) * c + channel, y % o * taps * group_in + within, y])
    };
    let outputs = 0..shape.images * oh * ow * o;
    outputs.flat_map(|y| (0..taps * group_in).filter_map(move |within| term(y, within))).collect()
}

#[test]
fn each_pass_of_a_grouped_strided_dilated_convolution_sums_its_terms() {
    let Some(device) = device() else { return };
    let sliding = SlidingWindow { kernel: [3, 2], stride: [2, 1], padding: [1, 2], dilation: [1, 2] };
    for (c, o, sizes) in [(6, 10, SizeMode::RunTime), (8, 16, SizeMode::Specialized)] {
        for pass in [ConvPass::Forward, ConvPass::InputGrad, ConvPass::WeightGrad] {
            let shape =
                ConvShape { conv: Conv { pass, sliding, groups: 2 }, images: 2, input: [6, 5, c], output: [3, 7, o] };
            let counts = [2 * 6 * 5 * c, o * 6 * c / 2, 2 * 3 * 7 * o];
            // For each operand, and then the result, which of `[x, w, y]` it is.
            let roles =
                [0, 1, 2].map(|operand| pass.roles(0, 1, 2).iter().position(|&other| other == operand).unwrap());
            // Small whole numbers make every order exact.
            let [a, b] =
                [0, 1].map(|i| noise(i as u64, counts[roles[i]]).iter().map(|x| (9.0 * x).round()).collect::<Vec<_>>());
            let mut want = vec![0.0; counts[roles[2]]];
            terms(&shape).iter().for_each(|term| want[term[roles[2]]] += a[term[roles[0]]] * b[term[roles[1]]]);

            let [m, n, k] = shape.gemm_sizes();
            let axes =
                if pass == ConvPass::WeightGrad { [(2, m * n), (m, n), (n, 1)] } else { [(2, n), (m, 2 * n), (n, 1)] };
            let gemm = Gemm {
                a: access(0, DType::F32, &[(a.len(), 1)]),
                b: access(1, DType::F32, &[(b.len(), 1)]),
                batch: 2,
                k,
                chunk: k,
                tile: Some(Tile::simt([16, 16, 8], [2, 4], 1)),
                conv: Some(shape),
            };
            let stores = vec![(0, access(2, DType::F32, &axes))];
            let step = step(KernelKind::Gemm(gemm), &[2, m, n], vec![(Ty::F32, Kind::KernelOutput)], stores);
            assert_eq!(to_floats(&run(device, &step, sizes, &[to_bytes(&a), to_bytes(&b)])[0]), want, "{shape:?}");
        }
    }
}
