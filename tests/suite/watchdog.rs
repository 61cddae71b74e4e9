//! Work that is too long for one submission is spread over several, and gives the same bits.

use tefra::decisions::Topic;
use tefra::prelude::*;
use tefra_tests::{alone, device, floats, stderr_alone};

/// Any dispatch of two million operations is split.
const SHORT: [(&str, &str); 1] = [("TEFRA_SUBMISSION_GFLOP", "0.002")];

/// A checksum of results and gradients of each kind of kernel. The turns of one recurrence outnumber its parts, and those
/// of the other do not.
fn checksum() -> u32 {
    tefra::seed(1);
    let (device, mut checksum) = (device(), crc32fast::Hasher::new());
    let random = |shape: &[usize]| Tensor::randn(shape, &device).with_grad();
    let mut add = |input: &Tensor, result: Tensor| {
        let gradient = result.square().sum(..).backward().get(input).unwrap().clone();
        [floats(&result), floats(&gradient)].concat().iter().for_each(|value| checksum.update(&value.to_le_bytes()));
    };
    let (rows, images, heads) = (random(&[300, 200]), random(&[4, 8, 20, 20]), random(&[1, 4, 100, 32]));
    add(&rows, rows.matmul(&random(&[200, 150])).softmax(1).cumsum(1));
    add(&images, images.conv2d(&random(&[16, 8, 3, 3]), None).max_pool2d(2));
    add(&heads, heads.scaled_dot_product_attention(&heads, &heads));
    for (shape, width) in [([9, 2, 4], 8), ([2, 100, 4], 64)] {
        let sequences = random(&shape);
        add(&sequences, nn::Lstm::new(4, width, &device).forward(&sequences));
    }
    checksum.finalize()
}

#[test]
fn dispatches_that_are_split_give_the_same_bits() {
    let printed = stderr_alone(&SHORT, || {
        device().decisions().set_capacity(1000);
        eprintln!("checksum {}.", checksum());
        let decisions = device().decisions().decisions();
        let splits =
            decisions.iter().filter(|decision| decision.topic == Topic::Batch && decision.chosen.contains("spread"));
        assert_eq!(splits.count() >= 10, device().report().index.is_some());
    });
    if let Some(printed) = printed {
        assert!(printed.contains(&format!("checksum {}.", checksum())), "{printed}");
    }
}

#[test]
fn a_profile_counts_a_split_dispatch_once() {
    alone(&SHORT, || {
        let (device, square) = (device(), Tensor::ones([200, 200], &device()));
        floats(&square);
        let (before, session) = (device.counters(), tefra::profile::start(&device).unwrap());
        assert_eq!(floats(&square.matmul(&square)), vec![200.0; 40_000]);
        let (report, after) = (session.finish().unwrap(), device.counters());
        assert_eq!(report.dispatches, after.dispatches - before.dispatches);
        assert_eq!(report.by_kernel.iter().find(|row| row.name.starts_with("matmul")).unwrap().count, 1);
        assert_eq!(after.submissions - before.submissions >= 8, device.report().index.is_some());
    });
}
