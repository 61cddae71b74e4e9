//! Work at the edges of a device's limits. `TEFRA_MIN_SPEC` holds workgroup counts to 65,535 and buffers to 1 GiB.

use tefra::ErrorKind;
use tefra::prelude::*;
use tefra_tests::{alone, device, floats, tensor};

use super::is_long;

/// Fills `count` elements with their row plus their column, and holds a few stretches of them against that.
fn fill(count: usize) -> tefra::Result<()> {
    const WIDTH: usize = 1025;
    let rows = count.div_ceil(WIDTH);
    let range = |end: usize| tensor(&Vec::from_iter((0..end).map(|at| at as f32)), end);
    let filled = (range(rows).unsqueeze(1) + range(WIDTH)).flatten(0, 1);
    tefra::flush()?;
    for start in (0..8).map(|part| part * (count / 8)).chain([rows * WIDTH - 2000]) {
        let wanted = Vec::from_iter((start..start + 2000).map(|at| (at / WIDTH + at % WIDTH) as f32));
        assert!(filled.narrow(0, start, 2000).to_vec::<f32>()? == wanted, "from element {start}");
    }
    Ok(())
}

#[test]
fn seventy_million_elements_are_filled_to_the_last() {
    fill(70_000_000).unwrap();
}

#[test]
fn more_than_two_to_the_thirty_values_are_right_or_refused_with_the_limit() {
    alone(if is_long() { &[] } else { &[("TEFRA_MEMORY_LIMIT", "1GiB")] }, || {
        if let Err(error) = fill((1 << 30) + 1) {
            assert!(matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Unsupported), "{error}");
            let is_named = ["limit", "allows", "at most", "in all"].iter().any(|word| error.to_string().contains(word));
            assert!(is_named && error.to_string().contains(file!()), "{error}");
        }
        assert_eq!(floats(&(tensor(&[1.0, 2.0], 2) + 1.0)), [2.0, 3.0]);
    });
}

#[test]
fn sums_and_matmuls_of_ones_are_exact_at_every_subgroup_width() {
    alone(&[], || {
        // A device that has one width is covered by the same sums in `limits`.
        let Some((least, most)) = device().report().subgroups.and_then(|subgroups| subgroups.controllable) else {
            return;
        };
        for width in (least..=most).filter(|width| width.is_power_of_two()) {
            device().set_subgroup_width(Some(width)).unwrap();
            for n in [7, 9, 31, 33, 65, 257] {
                let ones = tensor(&vec![1.0; n * n], [n, n]);
                let results = [ones.sum(0), ones.sum(1), ones.matmul(&ones)];
                assert!(results.iter().flat_map(floats).all(|sum| sum == n as f32), "{n} ones at width {width}");
            }
        }
    });
}

/// The scheduler's tests hold the plan to this on any machine; the matmuls themselves are 27 TFLOP.
#[test]
#[ignore = "needs a GPU; tests/long runs it"]
fn two_hundred_large_products_are_split_into_submissions() {
    let shift = Tensor::eye(4096, &device()).roll(1, 1);
    device().synchronize().unwrap();
    let before = device().counters().submissions;
    let power = (0..200).fold(shift.clone(), |power, _| power.matmul(&shift));
    assert_eq!(power.argmax(1).to_vec::<i64>().unwrap(), Vec::from_iter((0..4096).map(|row| (row + 201) % 4096)));
    assert!(device().counters().submissions > before + 2);
}
