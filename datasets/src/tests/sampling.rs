//! Weighted draws, batches of similar length, and streams.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tefra::{Device, Error, ErrorKind, Result};

use super::loader::{batches, numbers};
use super::{assert_error, device};
use crate::{IterableDataset, StreamLoader};

/// The numbers below an end, of which 1,000 is an error.
#[derive(Default)]
struct Counting {
    end: usize,
    uploads: Arc<AtomicUsize>,
}

impl IterableDataset for Counting {
    type Item = usize;
    type Batch = Vec<usize>;

    fn items(&self, _: usize) -> Result<impl Iterator<Item = Result<usize>> + Send + 'static> {
        Ok((0..self.end).map(|item| if item == 1000 { Err(Error::new(ErrorKind::Io, "line 1000")) } else { Ok(item) }))
    }

    fn key(item: &usize) -> impl AsRef<[u8]> {
        item.to_le_bytes()
    }

    fn batch(&self, items: Vec<usize>, _: &Device) -> Result<Vec<usize>> {
        self.uploads.fetch_add(1, Ordering::Relaxed);
        Ok(items)
    }
}

fn stream(end: usize, batch_size: usize) -> StreamLoader<Counting> {
    StreamLoader::new(Counting { end, ..Counting::default() }, batch_size).on(&device())
}

fn length(item: usize) -> usize {
    1 + item * 37 % 100
}

/// The share of a padded epoch that is padding.
fn padding(batches: &[Vec<usize>]) -> f64 {
    let padded = batches.iter().map(|batch| batch.len() * batch.iter().copied().map(length).max().unwrap());
    1.0 - batches.concat().into_iter().map(length).sum::<usize>() as f64 / padded.sum::<usize>() as f64
}

fn sorted(batches: &[Vec<usize>]) -> Vec<usize> {
    let mut items = batches.concat();
    items.sort_unstable();
    items
}

#[test]
fn items_are_drawn_in_proportion_to_their_weights_however_large() {
    let weights = (0..8000).map(|item| [0.0, 0.25, 0.75, 0.0][item % 4] * f64::MAX);
    let loader = numbers(8000, 500).shuffled_with(1).weighted(weights);
    let drawn = batches(loader.epoch(0)).concat();
    let counts = [0, 1, 2, 3].map(|class| drawn.iter().filter(|&item| item % 4 == class).count());
    assert!(matches!(counts, [0, 1880..2120, 5880..6120, 0]), "{counts:?}");
    assert!(drawn == loader.order(0) && drawn != loader.order(1));
}

#[test]
fn balancing_draws_a_rare_class_as_often_as_a_common_one() {
    let order = numbers(4000, 64).shuffled_with(1).balanced((0..4000).map(|item| item < 40)).order(0);
    assert!((1900..2100).contains(&order.iter().filter(|&&item| item < 40).count()));
}

#[test]
fn bad_weights_are_refused_with_their_cause() {
    let cases: [(&[f64], _); 4] = [
        (&[1.0], "each of 2 items, but got 1"),
        (&[1.0, -1.0], "item 1 has the weight -1"),
        (&[f64::NAN, 1.0], "item 0 has the weight NaN"),
        (&[0.0, 0.0], "no item has a weight above 0"),
    ];
    for (weights, cause) in cases {
        let panic = std::panic::catch_unwind(|| drop(numbers(2, 1).weighted(weights.iter().copied()))).unwrap_err();
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        assert!(message.unwrap().contains(cause), "{message:?}");
    }
}

#[test]
fn grouping_by_length_pads_little_and_keeps_every_item_in_a_random_order() {
    let loader = numbers(995, 10).shuffled_with(1).grouped_by_length((0..995).map(length));
    let streamed = stream(995, 10).shuffled_with(500, 1).grouped_by_length(|&item| length(item));
    assert!(padding(&batches(numbers(995, 10).shuffled_with(1).epoch(0))) > 0.4);
    for [first, second] in [[0, 1].map(|epoch| loader.epoch(epoch)), [0, 1].map(|epoch| streamed.epoch(epoch))] {
        let (first, second) = (batches(first), batches(second));
        assert!(padding(&first) < 0.03 && sorted(&first) == Vec::from_iter(0..995), "{}", padding(&first));
        assert!(first[99].len() == 5 && first != second);
        let rises = first.windows(2).filter(|pair| length(pair[0][0]) < length(pair[1][0])).count();
        assert!((35..65).contains(&rises), "{rises}");
    }
}

#[test]
fn without_a_shuffle_the_longest_come_first() {
    let lengths = [2, 9, 4, 9, 1];
    let expected = [vec![1, 3], vec![2, 0], vec![4]];
    assert_eq!(batches(numbers(5, 2).grouped_by_length(lengths).epoch(0)), expected);
    assert_eq!(batches(stream(5, 2).grouped_by_length(move |&item| lengths[item]).epoch(0)), expected);
    assert_eq!(numbers(5, 2).grouped_by_length(lengths).drop_last().order(0), [1, 3, 2, 0]);
}

#[test]
fn every_order_resumes_from_any_batch() {
    let loader = numbers(23, 3).weighted(1..24).grouped_by_length((0..23).map(length));
    let all = batches(loader.epoch(2));
    assert!(all.len() == 8 && (0..=8).all(|first| batches(loader.epoch_from(2, first)) == all[first..]));

    for end in [0, 2, 18, 23] {
        let shuffled = || stream(end, 3).shuffled(8);
        for loader in [stream(end, 3), shuffled(), shuffled().drop_last().grouped_by_length(|&item| length(item))] {
            let all = batches(loader.epoch(2));
            assert!((0..=all.len()).all(|first| batches(loader.epoch_from(2, first)) == all[first..]), "{loader:?}");
            assert_error(loader.epoch_from(2, all.len() + 1).next().unwrap(), &["the stream ends before batch"]);
        }
        assert_eq!(sorted(&batches(shuffled().epoch(0))), Vec::from_iter(0..end));
    }
}

#[test]
fn a_stream_resumes_without_uploading_and_ends_at_its_first_error() {
    let loader = stream(usize::MAX, 10);
    let mut epoch = loader.epoch_from(0, 99);
    assert_eq!(epoch.next().unwrap().unwrap(), Vec::from_iter(990..1000));
    assert_error(epoch.next().unwrap(), &["line 1000"]);
    assert!(epoch.next().is_none() && loader.dataset().uploads.load(Ordering::Relaxed) == 1);
}
