//! Pooling, scans, sorts and scatters.

use tefra_graph::{Reduction, SlidingWindow};
use tefra_plan::Pooling;

use super::*;

/// The element of `x` that an output chooses.
fn choice(
    x: &[f32],
    sliding: SlidingWindow,
    [input, output]: [[usize; 2]; 2],
    channels: usize,
    at: usize,
) -> Option<usize> {
    let (pixel, channel) = (at / channels, at % channels);
    let taps = |axis: usize, output: usize| {
        let tap = move |tap: u32| {
            (output as u32 * sliding.stride[axis] + tap * sliding.dilation[axis]).checked_sub(sliding.padding[axis])
        };
        (0..sliding.kernel[axis]).filter_map(tap).map(|at| at as usize).filter(move |&at| at < input[axis])
    };
    let lines = taps(0, pixel / output[1] % output[0]).map(|line| pixel / (output[0] * output[1]) * input[0] + line);
    let under =
        lines.flat_map(|line| taps(1, pixel % output[1]).map(move |at| (line * input[1] + at) * channels + channel));
    under.reduce(|best, next| if x[next] > x[best] || x[next].is_nan() { next } else { best })
}

fn check_pooling(sliding: SlidingWindow, [input, output]: [[usize; 2]; 2], channels: usize, dtype: DType) {
    let [inputs, outputs] = [input, output].map(|[height, width]| 2 * height * width * channels);
    let x: Vec<f32> =
        integers(0, inputs, 7).map(|at| [0.0, 1.0, 1.0, -2.0, 3.0, f32::NEG_INFINITY, f32::NAN][at]).collect();
    let choices: Vec<_> = (0..outputs).map(|at| choice(&x, sliding, [input, output], channels, at)).collect();
    let run = |kind: fn(Pooling) -> KernelKind, values: &[f32], results: usize| {
        let mut case = Case::new(&[results / channels, channels]);
        let [x, values] = [&x[..], values].map(|floats| case.floats(dtype, floats, dense(&[floats.len()])));
        case.run_kernel::<f32>(kind(Pooling { x, values, sliding, input, output }), DType::F32)
    };

    let values: Vec<f32> = integers(1, inputs, 200).map(|value| value as f32).collect();
    let expected: Vec<f32> = choices.iter().map(|choice| choice.map_or(f32::NEG_INFINITY, |at| values[at])).collect();
    assert_same(&run(KernelKind::MaxPool, &values, outputs), &expected, (sliding, input, output, channels));

    let gradient: Vec<f32> = integers(1, outputs, 200).map(|value| value as f32).collect();
    let mut expected = vec![0.0; inputs];
    for (choice, gradient) in choices.iter().zip(&gradient) {
        choice.iter().for_each(|&at| expected[at] += gradient);
    }
    assert_same(&run(KernelKind::MaxPoolGrad, &gradient, inputs), &expected, (sliding, input, output, channels));
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn pooling_takes_the_first_of_equals_and_the_last_nan_and_its_gradient_goes_there(
        (kernel, stride) in (pair(&[1, 2, 2, 3]), pair(&[1_u32, 2, 2, 3])),
        (padding, dilation) in (pair(&[0, 0, 1, 3]), pair(&[1, 1, 1, 2])),
        (input, extra) in (pair(&[1_usize, 6, 19]), pair(&[0, 1])),
        (channels, dtype) in (select(&[1, 3, 16, 100][..]), select(FLOATS)),
    ) {
        let output = [0, 1].map(|axis| (input[axis] / stride[axis] as usize).max(1) + extra[axis]);
        check_pooling(SlidingWindow { kernel, stride, padding, dilation }, [input, output], channels, dtype);
    }
}

#[test]
fn a_scan_starts_anew_with_each_chunk_and_adds_its_carry() {
    for [rows, length, chunk] in [[1, 1, 1], [300, 7, 7], [5, 100, 30], [3, 9000, 2500]] {
        let x: Vec<i64> = (0..rows * length).map(|at| (at as i64 % 11 - 4) << 33).collect();
        let sums =
            |row: &[i64]| Vec::from_iter(row.iter().scan(0, |sum, x| Some(*sum + x).inspect(|next| *sum = *next)));
        let expected: Vec<i64> = x.chunks(length).flat_map(sums).collect();
        let ends = expected.chunks(length).flat_map(|row| row.chunks(chunk).map(|split| split[split.len() - 1]));
        let mut case = Case::new(&[rows, length]);
        let source = case.buffer(DType::I64, &x, dense(&[rows, length]));
        let carry = Some(case.buffer(DType::I64, &Vec::from_iter(ends), dense(&[rows, length.div_ceil(chunk)])));
        let kind = KernelKind::Scan { op: Reduction::Sum, source, factors: None, chunk, carry };
        assert_eq!(case.run_kernel::<i64>(kind, DType::I64), expected);
    }
}

#[test]
fn a_sort_is_stable_in_both_directions_with_equal_zeros_and_nan_largest() {
    let ladder = [f32::NEG_INFINITY, -1.0, -0.0, 0.0, 2.0, f32::INFINITY, f32::NAN, -f32::NAN];
    let ranks: [i64; 8] = [i64::MIN, -1, 0, 0, 2, 1 << 40, i64::MAX, i64::MAX];
    for [rows, length] in [[1, 1], [500, 5], [3, 3000]] {
        for (descending, floats) in [(false, false), (false, true), (true, false), (true, true)] {
            let rungs: Vec<usize> = integers(0, rows * length, ladder.len()).collect();
            let mut case = Case::new(&[rows, length]);
            let keys = if floats {
                case.buffer(DType::F32, &Vec::from_iter(rungs.iter().map(|&at| ladder[at])), dense(&[rows, length]))
            } else {
                case.buffer(DType::I64, &Vec::from_iter(rungs.iter().map(|&at| ranks[at])), dense(&[rows, length]))
            };
            let expected = rungs.chunks(length).flat_map(|row| {
                let mut order: Vec<i32> = (0..length as i32).collect();
                order.sort_by_key(|&at| if descending { !ranks[row[at as usize]] } else { ranks[row[at as usize]] });
                order
            });
            let kind = KernelKind::Sort { keys, descending, run: length, halves: None, only: None };
            assert_eq!(case.run_kernel::<i32>(kind, DType::I32), Vec::from_iter(expected));
        }
    }
}

#[test]
fn a_scatter_adds_rows_in_their_order_and_skips_those_with_no_destination() {
    for [m, n, k] in [[0, 3, 2], [5000, 3000, 1], [200, 65, 40], [30, 4, 1100]] {
        let indices: Vec<i32> = integers(0, m, n + 1).map(|row| row as i32 - 1).collect();
        let mut sorted: Vec<i32> = (0..m as i32).collect();
        sorted.sort_by_key(|&at| indices[at as usize]);
        let x = noise(1, m * k);
        let mut expected = vec![0.0; n * k];
        for (at, x) in x.iter().enumerate().filter(|(at, _)| indices[at / k] >= 0) {
            expected[indices[at / k] as usize * k + at % k] += x;
        }
        let mut case = Case::new(&[n, k]);
        let [index, order] = [&indices, &sorted].map(|list| case.buffer(DType::I32, list, dense(&[m])));
        let kind = KernelKind::Scatter {
            levels: Vec::new(),
            makes_level: false,
            op: Reduction::Sum,
            index,
            order,
            source: case.buffer(DType::F32, &x, dense(&[m, k])),
        };
        assert_same(&case.run_kernel(kind, DType::F32), &expected, [m, n, k]);
    }
}
