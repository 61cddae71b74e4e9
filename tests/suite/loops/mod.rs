//! Loops whose shapes vary, that never flush, or that go through time.

mod early_flush;
mod head_start;
mod kernels;
mod memory;
mod recomputation;
mod recurrences;
mod slices;
mod specializing;

use tefra::prelude::*;
use tefra::{RandomState, Result};
use tefra_tests::{device, floats};

#[track_caller]
fn assert_near(got: &Tensor, want: &Tensor, what: impl std::fmt::Debug) {
    assert_eq!(got.shape(), want.shape(), "{what:?}");
    let (got, want) = (floats(got), floats(want));
    let scale = want.iter().fold(1.0_f32, |most, number| most.max(number.abs()));
    let off = got.iter().zip(&want).position(|(got, want)| got.is_nan() || (got - want).abs() > 2e-5 * scale);
    assert!(off.is_none(), "{what:?}: {:?}", off.map(|at| (at, got[at], want[at])));
}

/// Trains on ragged batches, in micro-batches, and calls `between` after each part of each. Returns all the bits.
fn ragged_training(mut between: impl FnMut() -> Result<()>) -> Result<Vec<u32>> {
    let device = device();
    let block = nn::TransformerBlock::new(16, 2, 32, &device).dropout(0.1);
    let mut model = (nn::Embedding::new(11, 16, &device), block, nn::Gru::new(16, 8, &device).bidirectional());
    let (mut optimizer, mut losses) = (optim::AdamW::new(0.01).clip_norm(1.0), Vec::new());
    for times in [[5, 9], [12, 3], [5, 9], [7, 7], [2, 11], [5, 9]] {
        let mut total = None::<tefra::Gradients>;
        for time in times {
            let (ids, lengths) =
                (Tensor::randint(0, 11, [time, 3], &device), Tensor::randint(0, time as i64 + 1, 3, &device));
            let mixed = model.1.forward(&model.0.forward(&ids));
            between()?;
            let (states, mut shifted) = (model.2.forward_padded(&mixed, &lengths, None).0, mixed.zeros_like());
            for t in 1..time {
                shifted = shifted.slice_assign(t, states.i(t - 1).tanh());
                between()?;
            }
            let loss = shifted.flatten(0, 1).cross_entropy(&ids.flatten(0, 1));
            between()?;
            match &mut total {
                Some(total) => total.accumulate(loss.backward()),
                None => total = Some(loss.backward()),
            }
            losses.push(loss.detach());
            between()?;
        }
        optimizer.step(&mut model, total.expect("there are micro-batches"))?;
    }
    let weights = model.named_parameters().into_iter().map(|(_, param)| param.value());
    Ok(weights.chain(losses).flat_map(|tensor| floats(&tensor)).map(f32::to_bits).collect())
}

#[test]
fn random_flushes_in_loops_of_varying_shape_change_no_bit() -> Result<()> {
    let unflushed = RandomState::new(1, 0).apply(|| ragged_training(|| Ok(())))?;
    for seed in 0..if device().report().device_type == tefra::device::DeviceType::Software { 1 } else { 8 } {
        let mut draws = (0..).map(|draw| tefra_graph::random::bits(seed, draw));
        let sometimes = || if draws.next().is_some_and(|bits| bits % 5 == 0) { tefra::flush() } else { Ok(()) };
        assert!(RandomState::new(1, 0).apply(|| ragged_training(sometimes))? == unflushed, "seed {seed}");
    }
    Ok(())
}
