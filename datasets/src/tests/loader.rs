use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam::channel::unbounded;
use tefra::{Device, Error, ErrorKind, Result};

use super::device;
use crate::{Dataset, Epoch, Loader};

/// Its batches are their indices, once a check has passed them.
struct Numbers<F>(usize, F);

impl<F: Fn(&[usize]) -> Result<()> + Send + Sync + 'static> Dataset for Numbers<F> {
    type Batch = Vec<usize>;

    fn len(&self) -> usize {
        self.0
    }

    fn batch(&self, indices: &[usize], _: &Device) -> Result<Vec<usize>> {
        self.1(indices).map(|()| indices.into())
    }
}

fn checked<F>(items: usize, batch_size: usize, check: F) -> Loader<Numbers<F>>
where
    F: Fn(&[usize]) -> Result<()> + Send + Sync + 'static,
{
    Loader::new(Numbers(items, check), batch_size).on(&device())
}

pub fn numbers(items: usize, batch_size: usize) -> Loader<impl Dataset<Batch = Vec<usize>>> {
    checked(items, batch_size, |_| Ok(()))
}

pub fn batches(epoch: Epoch<Vec<usize>>) -> Vec<Vec<usize>> {
    epoch.collect::<Result<_>>().unwrap()
}

#[test]
fn a_short_last_batch_is_kept_unless_it_is_dropped() {
    assert_eq!(batches(numbers(5, 2).epoch(0)), [vec![0, 1], vec![2, 3], vec![4]]);
    assert_eq!(batches(numbers(5, 2).drop_last().epoch(0)), [[0, 1], [2, 3]]);
    for (items, batch_size) in [(0, 3), (2, 3), (3, 3), (7, 3), (2, usize::MAX)] {
        for loader in [numbers(items, batch_size), numbers(items, batch_size).drop_last()] {
            assert_eq!(loader.epoch(0).count(), loader.batches());
        }
    }
}

#[test]
fn the_order_depends_only_on_the_seed_and_the_epoch() {
    let order = |seed, batch_size, epoch| batches(numbers(50, batch_size).shuffled_with(seed).epoch(epoch)).concat();
    let used = numbers(50, 8).shuffled_with(1);
    used.epoch(0).next();
    tefra::seed(9);
    assert_eq!(batches(used.epoch(3)).concat(), order(1, 7, 3));
    assert_ne!(order(1, 8, 3), order(1, 8, 4));
    assert_ne!(order(1, 8, 3), order(2, 8, 3));
    let mut sorted = order(1, 8, 3);
    sorted.sort_unstable();
    assert_eq!(sorted, Vec::from_iter(0..50));
}

#[test]
fn shuffling_follows_the_global_seed() {
    let order = |seed| {
        tefra::seed(seed);
        batches(numbers(50, 8).shuffled().epoch(0))
    };
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
}

#[test]
fn an_epoch_resumes_with_the_batches_that_it_had_left() {
    let loader = numbers(50, 8).shuffled_with(1);
    assert_eq!(batches(loader.epoch_from(2, 3)), batches(loader.epoch(2))[3..]);
    assert_eq!(loader.epoch_from(2, 99).count(), 0);
}

#[test]
fn batches_are_made_before_they_are_asked_for() {
    let (sender, made) = unbounded();
    let loader = checked(100, 1, move |indices| {
        sender.send(indices[0]).unwrap();
        Ok(())
    });
    let _epoch = loader.epoch(0);
    assert_eq!(Vec::from_iter(made.iter().take(3)), [0, 1, 2]);
}

#[test]
fn an_error_takes_the_place_of_its_batch() {
    let error = Error::new(ErrorKind::Invalid, "item 1 is bad");
    let raised = error.clone();
    let loader = checked(3, 1, move |indices| if indices == [1] { Err(raised.clone()) } else { Ok(()) });
    assert_eq!(Vec::from_iter(loader.epoch(0)), [Ok(vec![0]), Err(error), Ok(vec![2])]);
}

#[test]
fn a_panic_in_the_dataset_reaches_the_caller_after_the_good_batches() {
    let loader = checked(3, 1, |indices| if indices == [1] { panic!("item 1 is cursed") } else { Ok(()) });
    let mut epoch = loader.epoch(0);
    assert_eq!(epoch.next(), Some(Ok(vec![0])));
    let panic = catch_unwind(AssertUnwindSafe(|| epoch.next())).unwrap_err();
    assert_eq!(panic.downcast_ref::<&str>(), Some(&"item 1 is cursed"));
    assert_eq!(epoch.next(), None);
}

#[test]
fn dropping_an_epoch_stops_its_thread() {
    let made = Arc::new(AtomicUsize::new(0));
    let counter = made.clone();
    let loader = checked(1000, 1, move |_| {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(())
    });
    loader.epoch(0).next();
    drop(loader);
    assert_eq!(Arc::strong_count(&made), 1, "the thread has let go of the dataset");
    assert!(made.load(Ordering::Relaxed) < 10);
}

#[test]
fn what_a_batch_draws_follows_from_the_seed_the_epoch_and_the_batch() {
    struct Noise;
    impl crate::Dataset for Noise {
        type Batch = (u64, u32);

        fn len(&self) -> usize {
            4
        }

        fn batch(&self, _: &[usize], device: &tefra::Device) -> tefra::Result<Self::Batch> {
            Ok((tefra::RandomState::current().seed(), tefra::Tensor::rand((), device).item::<f32>()?.to_bits()))
        }
    }
    for shuffles in [false, true] {
        let drawn = |seed, epoch, first| {
            let loader = tefra::RandomState::new(seed, 0).apply(|| {
                let loader = Loader::new(Noise, 1).on(&device());
                if shuffles { loader.shuffled() } else { loader }
            });
            Vec::from_iter(loader.epoch_from(epoch, first).map(Result::unwrap))
        };
        assert_eq!(drawn(1, 3, 2), drawn(1, 3, 0)[2..]);
        let (seeds, numbers): (std::collections::HashSet<_>, std::collections::HashSet<_>) =
            [drawn(1, 3, 0), drawn(1, 4, 0), drawn(2, 3, 0)].concat().into_iter().unzip();
        assert_eq!((seeds.len(), numbers.len()), (12, 12));
    }
}
