//! Runs on streams, and on loaders that do more than shuffle.

use std::ops::Range;

use tefra::prelude::*;
use tefra::ranks::World;
use tefra_datasets::{BatchSource, Dataset, IterableDataset, Loader, StreamLoader};
use tefra_models::{Metric, Trainer, Training};
use tefra_tests::cpu;

use super::logged;
use crate::ranks::{Waves, distance, on_ranks, weights};

/// These items in epoch 0, and one more in each later epoch.
struct Growing(Range<usize>);

impl IterableDataset for Growing {
    type Item = usize;
    type Batch = (Tensor, Tensor);

    fn items(&self, epoch: usize) -> tefra::Result<impl Iterator<Item = tefra::Result<usize>> + Send + 'static> {
        Ok((self.0.start..self.0.end + epoch).map(Ok))
    }

    fn key(item: &usize) -> impl AsRef<[u8]> {
        item.to_le_bytes()
    }

    fn batch(&self, items: Vec<usize>, device: &Device) -> tefra::Result<Self::Batch> {
        Waves(0).batch(&items, device)
    }
}

const STEPS: usize = 8;

fn training(loader: impl BatchSource<Batch = (Tensor, Tensor)>) -> Training<nn::Linear> {
    tefra::RandomState::new(0, 0).restore();
    let (model, optimizer) = (nn::Linear::new(4, 2, &cpu()), optim::Sgd::new(0.1).momentum(0.9));
    Training::new(model, optimizer, loader, STEPS, |model, (x, y)| model.forward(&x).mse_loss(&y))
}

/// The last weights of a run. It must reach them, to the bit, when a fresh one takes over after every step.
fn resumes_exactly(start: impl Fn() -> Training<nn::Linear>) -> Vec<f32> {
    let (mut whole, mut resumed) = (start(), start());
    while whole.step().unwrap().is_some() {
        resumed.step().unwrap();
        let saved = resumed.state_dict().unwrap();
        resumed = start();
        resumed.load_state_dict(&saved).unwrap();
    }
    assert_eq!((resumed.steps_done(), weights(resumed.model())), (STEPS, weights(whole.model())));
    weights(whole.model())
}

#[test]
fn a_run_on_a_stream_resumes_exactly_and_is_the_same_accumulated_on_ranks() {
    let loader = |batch_size| {
        StreamLoader::new(Growing(0..11), batch_size).shuffled_with(8, 1).grouped_by_length(|item| item % 5).on(&cpu())
    };
    let alone = resumes_exactly(|| training(loader(4)));
    let shared = on_ranks(2, |world| resumes_exactly(|| training(loader(2).shared_among(&world)).accumulate(2)));
    assert!(shared[0] == shared[1] && distance(&shared[0], &alone) < 1e-5);
}

#[test]
fn a_run_does_not_resume_in_a_stream_whose_items_have_changed() {
    let start = |items| training(StreamLoader::new(Growing(items), 4).shuffled_with(8, 1).on(&cpu()));
    let mut run = start(0..40);
    (0..3).for_each(|_| drop(run.step().unwrap()));
    let resume = |items| {
        let mut resumed = start(items);
        resumed.load_state_dict(&run.state_dict().unwrap()).unwrap();
        // The refusal stands, however often the step is tried.
        [0; 2].map(|_| resumed.step().map(drop).map_err(|error| error.to_string()))
    };
    assert_eq!(resume(0..50), [Ok(()), Ok(())]);
    for (items, change) in [(1..41, "has other items before batch 3 of epoch 0"), (0..8, "ends before batch 3")] {
        assert!(resume(items).iter().all(|step| step.as_ref().is_err_and(|error| error.contains(change))));
    }
}

#[test]
fn a_run_on_weighted_and_grouped_items_resumes_exactly_and_is_the_same_on_ranks() {
    let start = |world: &World| {
        let loader = Loader::new(Waves(13), 3).shuffled_with(1 + world.rank() as u64).weighted(0..13);
        training(loader.grouped_by_length((0..13).map(|item| item % 4)).shared_among(world).on(&cpu()))
    };
    let alone = resumes_exactly(|| start(&World::alone()));
    assert!(distance(&on_ranks(2, |world| resumes_exactly(|| start(&world)))[1], &alone) < 1e-5);
}

#[test]
fn a_run_does_not_resume_with_other_weights_of_its_items() {
    let folder = tempfile::tempdir().unwrap();
    let start =
        |last| Trainer::new(training(Loader::new(Waves(3), 2).shuffled_with(0).weighted([1, 1, last]).on(&cpu())));
    start(2).quiet().out(&folder).unwrap().run().unwrap();
    assert!(start(3).resume(&folder).unwrap_err().to_string().contains("sampling was"));
}

#[test]
fn a_trainer_validates_along_a_stream_and_an_empty_one_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let run = training(StreamLoader::new(Growing(0..5), 2).on(&cpu())).validated_by(Metric::lower("val"), |_| Ok(1.0));
    assert_eq!(Trainer::new(run).quiet().out(&folder).unwrap().run().unwrap().steps, STEPS);
    assert_eq!(logged(&folder, "val").len(), STEPS);
    let error = training(StreamLoader::new(Growing(0..0), 2).on(&cpu())).step().unwrap_err();
    assert!(error.to_string().contains("epoch 0 has no batch"), "{error}");
}
