//! A loop that reads every step's result starts the GPU before the step is recorded whole.

use tefra::prelude::*;
use tefra_decisions::{FlushReason, LogEntry};
use tefra_tests::{alone, device, floats};

/// Eight long steps, each from the result of the one before. Returns the last result, and the early flushes.
fn feed_back() -> (Vec<f32>, usize) {
    let device = device();
    device.decisions().set_capacity(0);
    device.decisions().set_capacity(100);
    let mut state = vec![0.5, -0.25, 2.0];
    for _ in 0..8 {
        let x = Tensor::from_slice(&state, 3, &device);
        state = floats(&(0..700).fold(x.clone(), |y, _| (y + &x).tanh()));
    }
    let is_early =
        |entry: &&LogEntry| matches!(entry, LogEntry::Flush(flush) if flush.reason == FlushReason::HeadStart);
    (state, device.decisions().entries().iter().filter(is_early).count())
}

#[test]
fn from_the_fourth_step_inference_on_a_gpu_flushes_early_and_keeps_its_bits() {
    alone(&[], || {
        let (early, whole) = (no_grad(feed_back), feed_back());
        assert_eq!(early, (whole.0, if device().to_string() == "cpu" { 0 } else { 5 * 2 }));
        assert_eq!(whole.1, 0, "training has more to fuse than to overlap");
    });
}
