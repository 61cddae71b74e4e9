//! The kernels for thin and lopsided work, each against a composition that takes another.

use tefra::Grad;
use tefra::options::{Conv, MaxPool};
use tefra::prelude::*;
use tefra_tests::{device, floats};

use super::assert_near;

fn random(shape: impl tefra::Sizes) -> Tensor {
    Tensor::randn(shape, &device()).with_grad()
}

/// Compares two ways to a result, and their gradients, on the general kernels and on the specialized ones.
fn assert_same_function(inputs: &[&Tensor], ways: [&dyn Fn() -> Tensor; 2], what: impl std::fmt::Debug) {
    tefra::flush().unwrap();
    let all = |way: &dyn Fn() -> Tensor| {
        let y = way();
        let weights = Tensor::arange(y.numel(), &device()).sin().reshape(y.shape());
        let results = [Grad::weighted(&y, &weights).wrt_slice(inputs), vec![y.detach()]].concat();
        drop(y);
        tefra::flush().map(|()| results).unwrap()
    };
    let (want, [first, _, third]) = (all(ways[1]), [0; 3].map(|_| all(ways[0])));
    for (number, want) in want.iter().enumerate() {
        assert_near(&first[number], want, (&what, number));
        assert_eq!(floats(&first[number]), floats(&third[number]), "{what:?}");
    }
}

#[test]
fn a_depthwise_convolution_is_a_dense_one_with_a_diagonal_weight() {
    for case @ (shape, kernel, stride, padding, dilation) in [
        ([3, 8, 9, 14], [7, 7], [1, 1], [3, 3], [1, 1]),
        ([2, 5, 11, 10], [3, 2], [2, 3], [0, 2], [2, 1]),
        ([2, 4, 1, 300], [1, 5], [1, 2], [0, 4], [1, 5]),
    ] {
        let (channels, x) = (shape[1], random(shape));
        let (w, options) = (
            random([channels, 1, kernel[0], kernel[1]]),
            Conv::new().stride(stride).padding(padding).dilation(dilation),
        );
        let diagonal = || &w * Tensor::eye(channels, &device()).reshape([channels, channels, 1, 1]);
        let depthwise = || x.conv2d_with(&w, None, options.clone().groups(channels));
        assert_same_function(&[&x, &w], [&depthwise, &|| x.conv2d_with(&diagonal(), None, options.clone())], case);
    }
}

#[test]
fn overlapping_max_pooling_is_the_maximum_of_each_window() {
    for case @ (size, stride, padding) in [(3, 2, 1), (2, 3, 0)] {
        let x = random([2, 8, 69, 66]);
        let windows = || {
            x.pad_with([padding; 4], tefra::options::PadMode::Constant((-99.0).into()))
                .unfold(2, size, stride)
                .unfold(3, size, stride)
        };
        let pooled = || x.max_pool2d_with(size, MaxPool::new().stride(stride).padding(padding));
        assert_same_function(&[&x], [&pooled, &|| windows().amax([4, 5])], case);
    }
}

#[test]
fn a_matmul_with_one_row_or_column_has_the_same_bits_in_any_layout() {
    let (vector, matrix) = (random([3, 1, 200]), random([200, 70]));
    let of_rows = || (vector.transpose(1, 2) * &matrix).sum(keepdim(1));
    assert_same_function(&[&vector, &matrix], [&|| vector.matmul(&matrix), &of_rows], "a row");
    let transposed = Tensor::from_slice(&floats(&matrix.transpose(0, 1)), [70, 200], &device());
    assert_eq!(floats(&vector.matmul(&transposed.transpose(0, 1))), floats(&vector.matmul(&matrix)));
    assert_near(&transposed.matmul(&vector.transpose(1, 2)).transpose(1, 2), &of_rows(), "a column");
}

#[test]
fn a_scatter_gives_each_row_all_its_sources_however_many_those_are() {
    // Around the sizes at which a row first has a whole block of each level.
    let counts = [1, 31, 0, 64, 33, 1023, 2047, 5, 3000, 32];
    let mut rows = Vec::from_iter((0_i64..).zip(counts).flat_map(|(row, count)| vec![row; count]));
    rows = Vec::from_iter((0..rows.len()).map(|at| rows[at * 2017 % rows.len()]));
    for width in [1, 4] {
        let (values, mut expected) =
            (Vec::from_iter((0..rows.len() * width).map(|at| (at % 97) as f32)), vec![0.0; counts.len() * width]);
        values
            .iter()
            .enumerate()
            .for_each(|(at, value)| expected[rows[at / width] as usize * width + at % width] += value);
        let (index, source) = (
            Tensor::from_slice(&rows, rows.len(), &device()),
            Tensor::from_slice(&values, [rows.len(), width], &device()),
        );
        assert_eq!(floats(&Tensor::zeros([counts.len(), width], &device()).index_add(0, &index, &source)), expected);
    }
}
