//! Gradient accumulation gives the run of the large batch.

use std::sync::atomic::{AtomicBool, Ordering};

use tefra::prelude::*;
use tefra::ranks::World;
use tefra::{Error, ErrorKind};
use tefra_datasets::{Dataset, Loader};
use tefra_models::Training;
use tefra_tests::{cpu, device, panic_of};

use crate::ranks::{Waves, distance, network, on_ranks, weights};

type Run = Training<nn::Sequential>;

fn run_on<D: Dataset<Batch = (Tensor, Tensor)>>(loader: Loader<D>) -> Run {
    let optimizer = optim::Sgd::new(0.1).momentum(0.9).clip_norm(0.5).loss_scaling(256.0, 100);
    Training::new(network(0), optimizer, loader.shuffled_with(1).on(&device()), 5, |model, (inputs, targets)| {
        model.forward(&inputs).mse_loss(&targets)
    })
}

/// The losses of the remaining steps, and then the weights.
fn finish(mut run: Run) -> Vec<f32> {
    let losses = std::iter::from_fn(|| run.step().unwrap()).map(|loss| loss.item::<f32>().unwrap());
    [losses.collect(), weights(run.model())].concat()
}

#[test]
fn uneven_micro_batches_give_the_losses_and_weights_of_the_large_batch() {
    // An epoch ends with micro-batches of four and one, unless that step is dropped.
    for finish_with in [std::convert::identity, Loader::drop_last] {
        let large = run_on(finish_with(Loader::new(Waves(17), 12)));
        let accumulated = run_on(finish_with(Loader::new(Waves(17), 4))).accumulate(3);
        assert_eq!((accumulated.batch_size(), accumulated.micro_batch_size()), (12, 4));
        assert_eq!(accumulated.steps_per_epoch(), large.steps_per_epoch());
        assert!(distance(&finish(accumulated), &finish(large)) < 1e-5);
    }
}

#[test]
fn micro_batches_across_ranks_give_the_large_batch_of_one_process() {
    let expected = finish(run_on(Loader::new(Waves(17), 12)));
    let all = on_ranks(3, |world| finish(run_on(Loader::new(Waves(17), 4).shared_among(&world)).accumulate(3)));
    assert!(all.iter().all(|rank| *rank == all[0]) && distance(&all[0], &expected) < 1e-5);
}

#[test]
fn micro_batches_in_f16_are_unscaled_before_they_are_added() {
    let large = run_on(Loader::new(Waves(16), 8)).in_precision(DType::F16);
    let accumulated = run_on(Loader::new(Waves(16), 4)).accumulate(2).in_precision(DType::F16);
    // The two round their gradients to 11 bits at different points.
    assert!(distance(&finish(accumulated), &finish(large)) < 1e-3);
}

/// Item `n` has `n % 3` tokens, and every third has none.
struct Sentences;

impl Dataset for Sentences {
    type Batch = ((Tensor, Tensor), usize);

    fn len(&self) -> usize {
        12
    }

    fn batch(&self, indices: &[usize], device: &Device) -> tefra::Result<Self::Batch> {
        let tokens = Vec::from_iter(indices.iter().flat_map(|&item| (0..item % 3).map(move |token| 3 * item + token)));
        Ok((Waves(0).batch(&tokens, device)?, tokens.len()))
    }
}

#[test]
fn a_loss_with_a_count_is_the_mean_over_all_tokens_of_all_micro_batches_and_ranks() {
    let run = |world: &World, batch_size, batches| {
        let loader = Loader::new(Sentences, batch_size).shared_among(world).on(&device());
        let run = Training::new(network(0), optim::Sgd::new(0.2), loader, 3, |model, ((inputs, targets), tokens)| {
            (model.forward(&inputs).mse_loss(&targets), tokens)
        });
        finish(run.accumulate(batches))
    };
    let expected = run(&World::alone(), 4, 1);
    assert!(distance(&run(&World::alone(), 1, 4), &expected) < 1e-5);
    assert!(distance(&on_ranks(2, |world| run(&world, 2, 2))[1], &expected) < 1e-5);
}

/// Fails the first time that it is asked for a batch of one item.
struct Flaky(AtomicBool);

impl Dataset for Flaky {
    type Batch = (Tensor, Tensor);

    fn len(&self) -> usize {
        9
    }

    fn batch(&self, indices: &[usize], device: &Device) -> tefra::Result<Self::Batch> {
        if indices.len() == 1 && self.0.swap(false, Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Io, "the disk is busy"));
        }
        Waves(0).batch(indices, device)
    }
}

#[test]
fn a_step_that_fails_in_its_last_micro_batch_comes_again_from_its_first() {
    let run = |fails: bool| run_on(Loader::new(Flaky(fails.into()), 4)).accumulate(3);
    let mut flaky = run(true);
    assert!(flaky.step().unwrap_err().to_string().contains("the disk is busy"));
    assert_eq!(finish(flaky), finish(run(false)));
}

#[test]
fn a_run_with_dropout_resumes_to_the_same_bits_on_ranks_with_empty_shares() {
    let all = on_ranks(2, |world| {
        let start = || {
            let loader = Loader::new(Waves(5), 2).shuffled_with(1).shared_among(&world).on(&cpu());
            let run = Training::new(network(0), optim::Adam::new(0.1), loader, 4, |model, (inputs, targets)| {
                model.forward(&inputs.dropout(0.5)).mse_loss(&targets)
            });
            run.model().move_to(&cpu()).unwrap();
            run.accumulate(3)
        };
        let (mut whole, mut resumed) = (start(), start());
        whole.step().unwrap();
        resumed.load_state_dict(&whole.state_dict().unwrap()).unwrap();
        [finish(whole), finish(resumed)]
    });
    assert!(all.iter().flatten().all(|run| *run == all[0][0]));
}

#[test]
fn accumulating_more_than_the_data_has_is_refused() {
    let (message, _) = panic_of(|| run_on(Loader::new(Waves(7), 4).drop_last()).accumulate(2)).unwrap();
    assert!(message.contains("fewer items than 2 batches of 4"), "{message}");
}
