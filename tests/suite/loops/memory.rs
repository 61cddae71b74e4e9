//! What loops hold when they never flush, or when their shapes vary.

use tefra::prelude::*;
use tefra_tests::{alone, device, floats};

fn mlp(width: usize) -> nn::Sequential {
    let linear = |inputs, outputs| nn::Linear::new(inputs, outputs, &device());
    let model = nn::Sequential::new().then(linear(16, width)).then_fn(Tensor::relu).then(linear(width, width));
    let model = model.then_fn(Tensor::relu).then(linear(width, 4));
    floats(&model.forward(&Tensor::zeros([1, 16], &device())));
    model
}

/// Checks that some work, which is given a function to call after each part, holds little more if that does not flush.
fn holds_little_more_without_flushes(work: impl Fn(&dyn Fn()) -> Vec<f32>) {
    let run = |between: &dyn Fn()| {
        device().reset_peak_bytes();
        (tefra::RandomState::new(0, 0).apply(|| work(between)), device().counters().peak_bytes)
    };
    let (flushed, whole) = (run(&|| tefra::flush().unwrap()), run(&|| ()));
    assert!(whole.0 == flushed.0 && whole.1 <= 2 * flushed.1, "{} bytes against {}", whole.1, flushed.1);
}

#[test]
fn batches_that_are_read_at_the_end_run_one_after_another() {
    alone(&[], || {
        let model = mlp(64);
        holds_little_more_without_flushes(|between| {
            let batch = |_| (no_grad(|| model.forward(&Tensor::randn([8192, 16], &device())).amax(1)), between()).0;
            floats(&-Tensor::cat((0..12).map(batch), 0))
        });
    });
}

#[test]
fn micro_batches_hold_neither_their_activations_nor_their_gradients_together() {
    alone(&[], || {
        for (width, rows) in [(64, 4096), (768, 4)] {
            let model = mlp(width);
            holds_little_more_without_flushes(|between| {
                let gradients = || model.forward(&Tensor::randn([rows, 16], &device())).square().mean(..).backward();
                let mut total = gradients();
                for _ in 1..16 {
                    between();
                    total.accumulate(gradients());
                }
                let sums =
                    model.named_parameters().into_iter().map(|(_, param)| total.get(&param.value()).unwrap().sum(..));
                floats(&Tensor::stack(sums, 0))
            });
        }
    });
}

#[test]
fn the_plans_of_ever_new_shapes_stay_within_their_budget_and_are_counted() {
    alone(&[("TEFRA_DEVICE", "cpu")], || {
        let run = |size| floats(&(0..400).fold(Tensor::ones(size, &device()), |x, _| &x - x.mean(..)));
        let kept = allocation_counter::measure(|| (2..12).for_each(|size| drop(run(size)))).bytes_current as f64;
        let counted = device().counters().plan_bytes as f64;
        assert!((0.6..1.6).contains(&(counted / kept)), "{counted} of {kept}");
        (12..100).for_each(|size| drop(run(size)));
        assert!((12 << 20..=16 << 20).contains(&device().counters().plan_bytes), "{:?}", device().counters());
    });
}
