//! Autocast and loss scaling.

use tefra::autocast_dtype;
use tefra::prelude::*;
use tefra_tests::{alone, assert_close, device, floats, panic_of, tensor};

use super::{assert_refused, classifier, classifier_loss, contents, exact, param, value};

const HALVES: [DType; 2] = [DType::BF16, DType::F16];

#[test]
fn matmuls_drop_to_the_half_type_and_sensitive_operations_give_f32() {
    let (x, labels) = (Tensor::ones([2, 2, 2, 2], &device()), Tensor::zeros([2, 2, 2], &device()).to_dtype(DType::I64));
    let (matrix, vector) = (x.i((0, 0)), x.i((0, 0, 0)));
    for half in HALVES {
        autocast(half, || {
            let y = x.matmul(&x);
            let lowered = [
                x.linear(&matrix, Some(&vector)),
                matrix.addmm(&matrix, &matrix),
                x.conv2d(&x, Some(&vector)),
                x.scaled_dot_product_attention(&y, &x),
                Tensor::einsum("ij,jk->ik", [&matrix, &matrix]),
                y.gelu(),
                y.max_pool2d(2),
            ];
            assert_eq!(lowered.map(|result| result.dtype()), [half; 7]);
            let kept = [
                &x + &y,
                y.sum(..),
                y.softmax(1),
                y.exp(),
                y.pow(3),
                y.layer_norm(2, Some(&vector), None, 1e-5),
                y.cross_entropy(&labels),
                y.mse_loss(&y),
                autocast(DType::F32, || x.matmul(&x)),
            ];
            assert_eq!(kept.map(|result| result.dtype()), [DType::F32; 9]);
        });
    }
}

#[test]
fn a_matmul_rounds_its_operands_and_its_result_but_not_its_sum() {
    // 257 is 256 in bf16, and a sum of ones in bf16 would stop at 256.
    let (row, ones) = (Tensor::full([1, 1024], 257.0, &device()), Tensor::ones([1024, 1], &device()));
    assert_eq!(floats(&autocast(DType::BF16, || row.matmul(&ones))), [256.0 * 1024.0]);
}

#[test]
fn the_scope_ends_with_a_panic_and_belongs_to_its_thread() {
    assert!(panic_of(|| autocast(DType::F16, || panic!("inside"))).is_some());
    assert_eq!(autocast_dtype(), DType::F32);
    assert_eq!(autocast(DType::F16, || std::thread::spawn(autocast_dtype).join().unwrap()), DType::F32);
    assert_refused(&["autocast", "i8"], || autocast(DType::I8, || ()));
}

#[test]
fn gradients_are_f32_and_do_not_depend_on_where_backward_is_called() {
    let gradient = |forward: DType, backward: DType| {
        let w = tensor(&[0.3, -0.7, 1.1, 0.2], [2, 2]).with_grad();
        let loss = autocast(forward, || tensor(&[1.1, 2.3], [1, 2]).matmul(&w).tanh().square().sum(..));
        let gradient = autocast(backward, || loss.backward()).get(&w).unwrap().clone();
        assert_eq!(gradient.dtype(), DType::F32);
        floats(&gradient)
    };
    let full = gradient(DType::F32, DType::F32);
    assert_eq!(gradient(DType::F32, DType::BF16), full);
    for half in HALVES {
        let mixed = gradient(half, DType::F32);
        assert_eq!(gradient(half, half), mixed);
        assert!(
            mixed != full && mixed.iter().zip(&full).all(|(a, b)| approx::abs_diff_eq!(a / b, 1.0, epsilon = 0.2)),
            "{mixed:?} {full:?}"
        );
    }
}

#[test]
fn master_weights_take_updates_that_a_half_type_would_lose() {
    let (mut weight, mut optimizer) = (param(&[1.0], [1, 1]), optim::Sgd::new(1e-4));
    for _ in 0..4 {
        let loss = autocast(DType::BF16, || tensor(&[1.0], [1, 1]).matmul(&weight.value()).sum(..));
        optimizer.step(&mut weight, loss.backward()).unwrap();
    }
    approx::assert_abs_diff_eq!(value(&weight)[0], 0.9996, epsilon = 1e-6);
}

#[test]
fn scaling_saves_a_gradient_that_vanishes_in_f16() {
    let (w, small) = (tensor(&[1.0], [1, 1]).with_grad(), 2_f32.powi(-28));
    let loss = || autocast(DType::F16, || tensor(&[1.0], [1, 1]).matmul(&w).sum(..) * small);
    assert_eq!(floats(loss().backward().get(&w).unwrap()), [0.0]);
    assert_eq!(floats(optim::Sgd::new(1.0).scaled_backward(&loss()).get(&w).unwrap()), [small]);
}

fn scale_and_skips(optimizer: &dyn Optimizer) -> (f32, i32) {
    let state = optimizer.loss_scale().unwrap();
    (state.scale().item().unwrap(), state.skipped_steps().item().unwrap())
}

#[test]
fn a_step_that_overflows_is_as_if_it_had_not_been() {
    let optimizers: [fn() -> Box<dyn Optimizer>; 2] = [
        || Box::new(optim::AdamW::new(0.1).clip_norm(1.0).loss_scaling(8.0, 2)),
        || Box::new(optim::Sgd::new(0.1).momentum(0.9).dampening(0.5).loss_scaling(8.0, 2)),
    ];
    for optimizer in optimizers {
        let (mut plain, mut scaled) = [(); 2].map(|()| (param(&[1.0, -2.0], 2), optimizer())).into();
        let mut scales = Vec::new();
        for factor in [f32::INFINITY, 1.0, f32::NAN, 2.0, 3.0, 0.5] {
            let gradients = scaled.1.scaled_backward(&(scaled.0.value().square().sum(..) * factor));
            scaled.1.step(&mut scaled.0, gradients).unwrap();
            if factor.is_finite() {
                let gradients = (plain.0.value().square().sum(..) * factor).backward();
                plain.1.step(&mut plain.0, gradients).unwrap();
            }
            assert_close(&scaled.0.value(), &exact(&plain.0.value()));
            scales.push(scale_and_skips(&*scaled.1));
        }
        assert_eq!(scales, [(4.0, 1), (4.0, 1), (2.0, 2), (2.0, 2), (4.0, 2), (4.0, 2)]);
    }
}

fn scaled_step(model: &mut nn::Sequential, optimizer: &mut impl Optimizer) {
    let gradients = optimizer.scaled_backward(&autocast(DType::F16, || classifier_loss(model, 0)));
    optimizer.step(model, gradients).unwrap();
}

#[test]
fn the_scale_is_saved_with_the_optimizer_and_resumes_to_the_same_bits() {
    // The first steps overflow.
    let optimizer = || optim::AdamW::new(0.01).loss_scaling(f64::from(1 << 20), 3);
    let run = |restarts: bool| {
        tefra::seed(1);
        let (mut model, mut adam) = (classifier(), optimizer());
        for _ in 0..9 {
            scaled_step(&mut model, &mut adam);
            if restarts {
                let state = adam.state_dict(&model).unwrap();
                adam = optimizer();
                adam.load_state_dict(&model, &state).unwrap();
            }
        }
        (contents(&model.state_dict()), scale_and_skips(&adam))
    };
    let whole = run(false);
    assert!((1..8).contains(&whole.1.1), "{:?}", whole.1);
    assert!(run(true) == whole);
}

#[test]
fn loss_scaling_reads_nothing_back_and_needs_no_new_plan() {
    alone(&[], || {
        let (mut model, mut optimizer) = (classifier(), optim::AdamW::new(0.01).loss_scaling(f64::from(1 << 22), 2));
        (0..3).for_each(|_| scaled_step(&mut model, &mut optimizer));
        let before = device().counters();
        (0..8).for_each(|_| scaled_step(&mut model, &mut optimizer));
        let after = device().counters();
        assert_eq!((after.downloads, after.plans_built), (before.downloads, before.plans_built));
        assert!((4..11).contains(&scale_and_skips(&optimizer).1));
    });
}
