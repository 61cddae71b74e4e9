//! Memory, limits, threads, and faults on the device.

use std::sync::Mutex;

use tefra::ErrorKind;
use tefra::prelude::*;
use tefra_tests::{alone, device, floats, tensor};

#[test]
fn a_tensor_over_the_memory_limit_is_an_error_after_which_the_device_works() {
    alone(&[("TEFRA_MEMORY_LIMIT", "256MiB")], || {
        let (large, line) = (Tensor::rand(128 << 20, &device()), line!());
        let error = large.is_ready().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        for part in ["536870912", "268435456", &format!("{}:{line}", file!())] {
            assert!(error.to_string().contains(part), "{error}");
        }
        assert_eq!((large * 2.0).is_ready(), Err(error));
        assert_eq!(floats(&(tensor(&[1.0, 2.0], 2) + 1.0)), [2.0, 3.0]);
    });
}

#[test]
fn forward_passes_with_no_backward_hold_no_memory() {
    alone(&[], || {
        let w = tensor(&[0.5; 16], [4, 4]).with_grad();
        let pass = || assert!(floats(&w.matmul(&w).tanh().sum(..))[0] > 0.0);
        pass();
        let before = device().counters();
        (0..300).for_each(|_| pass());
        let after = device().counters();
        assert_eq!((after.live_bytes, after.peak_bytes, after.plans_built), (before.live_bytes, before.peak_bytes, 1));
    });
}

#[test]
fn sums_and_matmuls_of_ones_are_exact_at_ragged_sizes() {
    for n in [7, 9, 31, 33, 65, 257] {
        let ones = tensor(&vec![1.0; n * n], [n, n]);
        assert_eq!(floats(&ones.sum(1)), vec![n as f32; n]);
        assert_eq!(floats(&ones.sum(0)), vec![n as f32; n]);
        assert_eq!(floats(&ones.matmul(&ones)), vec![n as f32; n * n]);
    }
}

#[test]
fn seventy_thousand_small_matmuls_are_right_to_the_last() {
    let matrices: Vec<_> = (0..70_000).flat_map(|k| [k as f32, 1.0, 0.0, 1.0]).collect();
    let right = tensor(&[1.0, 0.0, 1.0, 2.0], [1, 2, 2]);
    let want: Vec<_> = (0..70_000).flat_map(|k| [k as f32 + 1.0, 2.0, 1.0, 2.0]).collect();
    assert!(floats(&tensor(&matrices, [70_000, 2, 2]).matmul(&right)) == want);
}

#[test]
fn a_bad_index_fails_what_follows_from_it_and_nothing_else() {
    let (table, index) = (tensor(&[1.0, 2.0, 3.0], 3), Tensor::from_slice(&[0_i64, 3], 2, &device()));
    let (bad, line) = (table.index_select(0, &index), line!());
    let bystander = &table * 2.0;
    let error = bad.to_vec::<f32>().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Fault);
    assert_eq!(error.to_string(), format!("index 3 is out of range for size 3, at {}:{line}", file!()));
    assert_eq!(floats(&bystander), [2.0, 4.0, 6.0]);
    assert_eq!(bad.to_vec::<f32>(), Err(error.clone()));
    assert_eq!(bad.sum(..).item::<f32>(), Err(error));
    assert_eq!(floats(&table.index_select(0, &(index - 1).abs())), [2.0, 3.0]);
}

#[test]
fn a_fault_is_reported_even_if_its_result_is_never_read() {
    let bad = tensor(&[1.0], 1).index_select(0, &Tensor::from_slice(&[-5_i64], 1, &device()));
    assert!(device().synchronize().unwrap_err().to_string().contains("index -5"));
    assert_eq!(device().synchronize(), Ok(()));
    drop(bad);
}

#[test]
fn eight_threads_read_a_pending_tensor_that_another_keeps_replacing() {
    let shared = Mutex::new(tensor(&[0.0, 0.0], 2));
    let finished = std::sync::atomic::AtomicBool::new(false);
    std::thread::scope(|threads| {
        for _ in 0..8 {
            threads.spawn(|| {
                while !finished.load(std::sync::atomic::Ordering::Relaxed) {
                    let seen = shared.lock().unwrap().clone();
                    let pair = floats(&(seen * 2.0));
                    assert_eq!(pair[0], pair[1]);
                }
            });
        }
        for _ in 0..200 {
            let next = shared.lock().unwrap().clone() + 1.0;
            *shared.lock().unwrap() = next;
            std::thread::yield_now();
        }
        finished.store(true, std::sync::atomic::Ordering::Relaxed);
    });
    assert_eq!(floats(&shared.lock().unwrap()), [200.0, 200.0]);
}

#[test]
fn eight_threads_open_the_device_and_compute_at_once() {
    alone(&[], || {
        std::thread::scope(|threads| {
            for thread in 0..8 {
                threads.spawn(move || {
                    for round in 0..100 {
                        let x = Tensor::from_slice(&[thread as f32], 1, &Device::best().unwrap());
                        assert_eq!(floats(&(x + round)), [(thread + round) as f32]);
                    }
                });
            }
        });
    });
}

#[test]
fn a_tensor_whose_flush_panicked_is_an_error_rather_than_zeros() {
    let device = crate::trace::wrong::wrong_device(None, 1.0, |_, _| panic!("a bug in a back end"));
    let x = Tensor::from_slice(&[1.0_f32], 1, &device) + 1.0;
    assert!(tefra_tests::panic_of(|| x.item::<f32>()).is_some());
    assert_eq!(x.item::<f32>().unwrap_err().kind(), ErrorKind::Internal);
}

#[test]
fn a_very_long_sum_is_right_or_refused_by_name() {
    for terms in [55_999, 249_999, 1_100_000] {
        let (ones, index) =
            (tensor(&vec![1.0; terms], terms), Tensor::from_slice(&vec![0_i64; terms], terms, &device()));
        let matrix = ones.expand([if terms < 60_000 { 160 } else { 2 }, terms]);
        let sums: [&dyn Fn() -> Tensor; 4] =
            [&|| ones.sum(..), &|| ones.cumsum(0).select(0, -1), &|| matrix.matmul(&matrix.t()).amin(..), &|| {
                tensor(&[0.0; 4], [1, 4]).index_add(0, &index, &(ones.unsqueeze(1) * tensor(&[1.0; 4], 4))).amin(..)
            }];
        for (number, sum) in sums.into_iter().enumerate() {
            match sum().item::<f32>() {
                Ok(total) => assert_eq!(total, terms as f32, "sum {number}"),
                Err(error) => assert!(terms > 56_000 && error.to_string().contains("65,535 turns"), "{error}"),
            }
        }
    }
}
