//! A half type is rounded once, and what PyTorch gives exactly on ordinary values is exact here.

use tefra::options::{Addmm, BatchNormOptions};
use tefra::prelude::*;
use tefra_tests::{alone, assert_close, device, floats, tensor};

#[test]
fn a_bias_is_added_before_a_product_is_rounded_to_a_half_type() {
    for (half, x, bias, sum) in [(DType::BF16, [256.0, 1.0], -256.0, 1.0), (DType::F16, [4e4, 4e4], -4e4, 4e4)] {
        let [x, w, bias] = [tensor(&x, [1, 2]), tensor(&[1.0, 1.0], [1, 2]), tensor(&[bias], 1)].map(|x| x.with_grad());
        let operations: [&dyn Fn() -> Tensor; 6] = [
            &|| x.linear(&w, Some(&bias)),
            &|| x.unsqueeze(0).linear(&w, Some(&bias)),
            &|| bias.addmm(&x, &w.t()),
            &|| (&bias * 0.5).addmm_with(&x, &w.t(), Addmm::new().beta(2.0)),
            &|| x.reshape([1, 2, 1]).conv1d(&w.reshape([1, 2, 1]), Some(&bias)),
            &|| x.reshape([1, 2, 1, 1]).conv_transpose2d(&w.reshape([2, 1, 1, 1]), Some(&bias)),
        ];
        for (number, operation) in operations.into_iter().enumerate() {
            let result = autocast(half, operation);
            assert_eq!((result.dtype(), floats(&result)), (half, vec![sum]), "operation {number}");
            let gradients = result.sum(..).backward();
            let got = [&x, &w, &bias].map(|leaf| floats(gradients.get(leaf).unwrap()));
            assert_eq!(got, [floats(&w), floats(&x), vec![1.0]], "operation {number}");
        }
    }
}

#[test]
fn a_0_dim_operand_is_not_rounded_to_the_half_type_of_the_other() {
    let half = |value: f32, dtype| tensor(&[value], 1).to_dtype(dtype);
    let trues = Tensor::full(70_000, true, &device()).sum(..);
    assert_eq!(floats(&(half(35_008.0, DType::F16) / &trues)), [0.5]);
    assert_eq!(floats(&(half(256.0, DType::BF16) / Tensor::full((), 257, &device()))), [255.0 / 256.0]);
    assert_eq!(floats(&(half(0.25, DType::F16) * half(131_072.0, DType::BF16).reshape(()))), [32_768.0]);
}

#[test]
fn the_gradient_of_a_half_function_is_rounded_once() {
    let functions: [fn(&Tensor) -> Tensor; 5] =
        [Tensor::sin, Tensor::cos, Tensor::erf, Tensor::log1p, Tensor::reciprocal];
    let x = (Tensor::arange(64, &device()) / 32.0 + 0.25).to_dtype(DType::BF16);
    for (number, function) in functions.into_iter().enumerate() {
        let [narrow, wide] = [DType::BF16, DType::F32].map(|dtype| {
            let x = x.to_dtype(dtype).with_grad();
            floats(&(function(&x) * 0.6875).sum(..).backward().get(&x).unwrap().to_dtype(DType::BF16))
        });
        assert_eq!(narrow, wide, "function {number}");
    }
}

#[test]
fn the_logarithm_of_a_power_of_its_base_is_a_whole_number() {
    let of_powers = |base: f64, exponents: &[f32], logarithm: fn(&Tensor) -> Tensor| {
        let powers = Vec::from_iter(exponents.iter().map(|&exponent| base.powi(exponent as i32) as f32));
        assert_eq!(floats(&logarithm(&tensor(&powers, powers.len()))), exponents);
    };
    of_powers(2.0, &Vec::from_iter((-126_i16..=127).map(f32::from)), Tensor::log2);
    of_powers(10.0, &Vec::from_iter((-37_i16..=38).map(f32::from)), Tensor::log10);
    let others = [0.0, -1.0, f32::INFINITY, f32::NAN, f32::MAX, 0.9999, 1.41, 1.42, 3.0, 1e-30];
    assert_close(&tensor(&others, 10).log2(), &others.map(|x| f64::from(x).log2()));
    assert_close(&tensor(&others, 10).log10(), &others.map(|x| f64::from(x).log10()));
}

#[test]
fn an_adaptive_mean_of_equal_whole_numbers_is_that_number() {
    for (side, output) in [(7, 1), (11, 1), (10, 3), (13, 2)] {
        let means = Tensor::full([1, 1, side, side], 3.0, &device()).adaptive_avg_pool2d(output);
        assert_eq!(floats(&means), vec![3.0; output * output], "{side} to {output}");
    }
}

#[test]
fn equal_numbers_have_no_variance() {
    for value in [1000.1, 1.7] {
        let x = tensor(&[value; 768], 768);
        assert_eq!((floats(&x.var(..)), floats(&x.std(..))), (vec![0.0], vec![0.0]));
    }
}

#[test]
fn a_norm_of_equal_numbers_is_zero() {
    for (value, eps) in [(1000.1, 1e-5), (1.7, 1e-12), (-3.3e7, 1e-12)] {
        let x = tensor(&[value; 4 * 768], [4, 2, 384]);
        let rows = x.reshape([4, 768]).layer_norm(768, None, None, eps);
        let channels = x.batch_norm(None, None, None, BatchNormOptions::new().training(true).eps(eps));
        for normalized in [rows, channels] {
            assert_eq!(floats(&normalized), [0.0; 4 * 768], "{value}");
        }
    }
}

#[test]
fn the_gradient_of_a_broadcast_matrix_is_summed_within_its_matmul() {
    alone(&[], || {
        for is_left in [false, true] {
            let shared = Tensor::randn([16, 100, 100], &device()).with_grad();
            let vectors = Tensor::randn([512, 16, 100], &device());
            let sums = vectors.sum(0).unsqueeze(if is_left { 1 } else { 2 }).expand([16, 100, 100]);
            let want = Vec::from_iter(floats(&sums).into_iter().map(f64::from));
            device().reset_peak_bytes();
            let product =
                if is_left { shared.matmul(&vectors.unsqueeze(3)) } else { vectors.unsqueeze(2).matmul(&shared) };
            assert_close(product.sum(..).backward().get(&shared).unwrap(), &want);
            assert!(device().counters().peak_bytes < 20 << 20, "{}", device().counters().peak_bytes);
        }
    });
}

#[test]
fn a_skipped_step_leaves_the_running_statistics_as_they_were() {
    let weight = nn::Param::from_tensor(&tensor(&[4.0], [1, 1]));
    let mut model =
        nn::Sequential::new().then(nn::Linear::from_parameters(weight, None)).then(nn::BatchNorm::new(1, &device()));
    let mut optimizer = optim::Sgd::new(0.0).loss_scaling(1.0, 100);
    // The factor stands for an overflow that comes only in the backward pass.
    let mut step = |batches: &[[f32; 2]], factor: f32| {
        let loss = |batch: &[f32; 2]| autocast(DType::F16, || model.forward(&tensor(batch, [2, 1])).square().sum(..));
        let loss = batches.iter().map(loss).reduce(|a, b| a + b).unwrap() * factor;
        let gradients = optimizer.scaled_backward(&loss);
        optimizer.step(&mut model, gradients).unwrap();
        Vec::from_iter(model.named_buffers().iter().flat_map(|(_, buffer)| floats(&buffer.value())))
    };
    assert_eq!(step(&[[1.0, 20_000.0]], 1.0), [0.0, 1.0, 0.0]);
    assert_eq!(step(&[[1.0, 2.0], [3.0, 5.0]], f32::INFINITY), [0.0, 1.0, 0.0]);
    assert_close(&tensor(&step(&[[1.0, 2.0]], 1.0), 3), &[0.6, 1.7, 1.0]);
}

#[test]
fn a_tied_weight_is_chosen_by_any_of_its_paths() {
    let after_a_step = |mut optimizer: optim::Sgd| {
        let weight = nn::Param::from_tensor(&tensor(&[1.0], 1));
        let mut model = [weight.tied(), weight];
        let gradients = (model[0].value() * 0.0).sum(..).backward();
        optimizer.step(&mut model, gradients).unwrap();
        floats(&model[0].value())[0]
    };
    let decaying = || optim::Sgd::new(0.5).weight_decay(0.5);
    for (name, want) in [("0", 0.75), ("1", 0.75), ("2", 1.0)] {
        assert_eq!(after_a_step(decaying().decay_only(move |path, _| path == name)), want);
        assert_eq!(after_a_step(optim::Sgd::new(0.5).group(move |path, _| path == name, decaying())), want);
    }
}
