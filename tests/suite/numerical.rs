//! Transforms, scans, solvers and CTC at sizes where their kernels work in blocks, chunks or stages.

use std::f64::consts::TAU;

use tefra::prelude::*;
use tefra::{Grad, RandomState};
use tefra_tests::{alone, assert_close, device, floats, tensor};

fn noise<const N: usize>(shape: [usize; N]) -> Tensor {
    RandomState::new(7, 0).apply(|| Tensor::randn(shape, &device()))
}

fn exact(x: &Tensor) -> Vec<f64> {
    floats(x).into_iter().map(f64::from).collect()
}

#[test]
fn an_fft_of_any_length_matches_the_definition_and_inverts() {
    // Smooth, prime, twice a prime, and too long for a vector of rows.
    for (rows, length) in [(1, 1), (17, 2 * 3 * 5 * 7), (9, 97), (2, 2 * 1009), (1, 6000), (1, 8191)] {
        let (x, options) = (noise([rows, length]), Fft::new().norm(FftNorm::Ortho).n(length));
        let (spectra, signal) = (x.rfft_with(1, options.clone()), exact(&x.i(-1)));
        let bins = Vec::from_iter((0..=length / 2).rev().step_by(1 + length / 40));
        let term = |bin: usize, at: usize, part: usize| {
            let (sine, cosine) = (TAU * (bin * at % length) as f64 / length as f64).sin_cos();
            signal[at] * [cosine, -sine][part] / (length as f64).sqrt()
        };
        let want = bins.iter().flat_map(|&bin| [0, 1].map(|part| (0..length).map(|at| term(bin, at, part)).sum()));
        let chosen = Tensor::new(Vec::from_iter(bins.iter().map(|&bin| bin as i64)), &device());
        assert_close(&spectra.i(-1).index_select(0, &chosen), &Vec::from_iter(want));
        assert_close(&spectra.irfft_with(1, options), &exact(&x));
    }
}

#[test]
fn long_scans_carry_across_their_chunks() {
    let x = noise([40_001]) + Tensor::linspace(0.0, 200.0, 40_001, &device());
    let running = |x: &Tensor, combine: fn(f64, f64) -> f64| {
        let mut line = exact(x);
        (1..line.len()).for_each(|at| line[at] = combine(line[at - 1], line[at]));
        line
    };
    assert_close(&x.logcumsumexp(0), &running(&x, |a, b| (a.exp() + b.exp()).ln()));
    let (largest, at) = x.cummax(0);
    assert_eq!((exact(&largest), exact(&x.gather(0, &at))), (running(&x, f64::max), running(&x, f64::max)));
    let factors = noise([40_001]) * 0.01 + 1.0;
    assert_close(&factors.cumprod(0), &running(&factors, |a, b| a * b));
}

#[test]
fn the_gradient_of_a_running_product_passes_zeros() {
    let x = tensor(&[2.0, 0.0, 3.0, 0.0, 5.0], 5).with_grad();
    assert_close(&Grad::of(&x.cumprod(0).sum(..)).wrt([&x])[0], &[1.0, 8.0, 0.0, 0.0, 0.0]);
}

#[test]
fn factorizations_of_several_blocks_solve_their_systems() {
    const SIZE: usize = 150;
    let eye = Tensor::eye(SIZE, &device());
    let (small, b) = (noise([2, SIZE, SIZE]) * 0.02, noise([2, SIZE, 3]));
    let a = &small + eye.roll(70, 0);
    assert_close(&a.matmul(&a.solve(&b)), &exact(&b));
    assert_close(&a.inv().matmul(&a), &exact(&eye.expand([2, SIZE, SIZE])));
    assert_close(&(&small + &eye).triu(0).matmul(&(&small + &eye).solve_triangular(&b, true)), &exact(&b));
    let positive = a.matmul(&a.transpose(1, 2));
    let lower = positive.cholesky();
    assert_close(&lower.matmul(&lower.transpose(1, 2)), &exact(&positive));
    let (sign, logarithm) = a.slogdet();
    assert_close(&(logarithm + 1.0), &exact(&(lower.diagonal_with(0, 1, 2).log().sum(1) + 1.0)));
    assert_eq!((floats(&sign), floats(&a.flip(1).slogdet().0)), (vec![1.0; 2], vec![-1.0; 2]));
}

#[test]
fn a_matrix_that_has_no_factor_gives_no_finite_result() {
    let singular = tensor(&[1.0, 2.0, 2.0, 4.0], [2, 2]);
    assert!(floats(&singular.inv()).iter().all(|x| !x.is_finite()));
    assert_eq!((floats(&singular.slogdet().0), floats(&singular.slogdet().1)), (vec![0.0], vec![f32::NEG_INFINITY]));
    assert!(floats(&tensor(&[1.0, 2.0, 2.0, 1.0], [2, 2]).cholesky())[3].is_nan());
}

#[test]
fn ctc_counts_alignments_and_its_gradient_is_their_share() {
    // In three times, the label 1 has six alignments: 100, 010, 001, 110, 011 and 111.
    let scores = Tensor::zeros([3, 2], &device()).with_grad();
    let [targets, times, count] = [1_i64, 3, 1].map(|number| Tensor::new([number], &device()));
    let loss = scores.ctc_loss(&targets, &times, &count);
    assert_close(&loss, &[-6_f64.ln()]);
    assert_close(&(&Grad::of(&loss).wrt([&scores])[0] * -6.0), &[3.0, 3.0, 2.0, 4.0, 3.0, 3.0]);
    let too_long = |options: CtcLoss| scores.ctc_loss_with(&targets.repeat(3), &times, &times, options);
    assert_close(&too_long(CtcLoss::new()), &[f64::INFINITY]);
    assert_close(&too_long(CtcLoss::new().zero_infinity(true)), &[0.0]);
}

#[test]
fn ctc_and_scans_take_no_dispatch_for_each_time() {
    alone(&[], || {
        let [targets, times, count] = [1_i64, 500, 1].map(|number| Tensor::new([number], &device()));
        let x = noise([500, 4]).with_grad();
        let loss = x.ctc_loss(&targets, &times, &count) + (x.logcumsumexp(0) + x.cumprod(0) + x.cummin(0).0).sum(..);
        let before = device().counters().dispatches;
        floats(&Grad::of(&loss).wrt([&x])[0]);
        assert!((1..100).contains(&(device().counters().dispatches - before)));
    });
}

#[test]
fn allclose_and_pad_sequence_follow_pytorch() -> tefra::Result<()> {
    let x = tensor(&[1.0, f32::INFINITY, f32::NAN], 3);
    assert!(x.allclose_with(&(&x + 5e-6), IsClose::new().equal_nan(true))?);
    assert!(!x.allclose(&x)? && !x.i(..2).allclose(&(x.i(..2) + 5e-5))?);
    let rows = [tensor(&[1.0], 1), tensor(&[2.0, 3.0], 2)];
    assert_close(&Tensor::pad_sequence(&rows, false, -1.0), &[1.0, 2.0, -1.0, 3.0]);
    Ok(())
}

#[test]
fn adaptive_averages_hold_where_the_length_times_the_windows_is_beyond_i32() {
    let (length, count) = (70_001_usize, 40_000_usize);
    let values = Vec::from_iter((0..length).map(|at| (at % 7) as f32));
    let x = tefra::Tensor::from_slice(&values, [1, length], &tefra_tests::device());
    let means = x.adaptive_avg_pool1d(count).to_vec::<f32>().unwrap();
    assert_eq!(means.len(), count);
    for (at, mean) in means.into_iter().enumerate() {
        let window = &values[at * length / count..((at + 1) * length).div_ceil(count)];
        approx::assert_abs_diff_eq!(mean, window.iter().sum::<f32>() / window.len() as f32, epsilon = 1e-6);
    }
}
