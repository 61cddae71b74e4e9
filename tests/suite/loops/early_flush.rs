//! A loop whose shapes keep changing plans its optimizer's update once.

use tefra::RandomState;
use tefra::prelude::*;
use tefra_decisions::{FlushReason, LogEntry};
use tefra_tests::{alone, device, floats};

/// Trains for twelve steps, with one optimizer or a new one for each. Returns the weights, and the early flushes.
fn train(rows: impl Fn(usize) -> usize, renews: bool) -> (Vec<f32>, usize) {
    let device = device();
    device.decisions().set_capacity(0);
    device.decisions().set_capacity(1000);
    let weights = RandomState::new(0, 0).apply(|| {
        let (mut model, mut optimizer) = (nn::Linear::new(3, 2, &device), optim::Sgd::new(0.1));
        for step in 0..12 {
            if renews {
                optimizer = optim::Sgd::new(0.1);
            }
            let loss = model.forward(&Tensor::randn([rows(step), 3], &device)).tanh().mean(..);
            optimizer.step(&mut model, loss.backward()).unwrap();
        }
        floats(&model.weight().value())
    });
    let is_early =
        |entry: &&LogEntry| matches!(entry, LogEntry::Flush(flush) if flush.reason == FlushReason::Gradients);
    (weights, device.decisions().entries().iter().filter(is_early).count())
}

#[test]
fn after_eight_new_shapes_gradients_are_flushed_apart_and_keep_their_bits() {
    alone(&[], || {
        let (apart, fused) = (train(|step| 2 + step, false), train(|step| 2 + step, true));
        assert_eq!((apart.1, fused.1, train(|_| 40, false).1), (4, 0, 0));
        assert_eq!(apart.0, fused.0);
    });
}
