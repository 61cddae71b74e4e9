//! Kernels are specialized in the background, and shapes that vary share them.

use tefra::decisions::Topic;
use tefra::prelude::*;
use tefra_tests::{alone, floats};

/// A device on which no step waits for kernels, if it compiles any.
fn compiling_device() -> Option<Device> {
    let device = Device::best().unwrap();
    device.decisions().set_capacity(1);
    (device.to_string() != "cpu").then_some(device)
}

fn step(length: usize, device: &Device) -> Vec<f32> {
    let (x, w) = (Tensor::ones([4, length, 32], device), Tensor::ones([32, 32], device).with_grad());
    let y = (x.cumsum(1) * 0.01).matmul(&w).layer_norm(32, None, None, 1e-5) + x.cumsum(2).sin();
    let [gradient] = tefra::Grad::of(&y.gelu().mean(1).square().sum(..)).wrt([&w]);
    drop(y);
    floats(&gradient)
}

fn was_specialized(device: &Device) -> bool {
    device
        .decisions()
        .decisions()
        .iter()
        .any(|decision| decision.topic == Topic::Cache && decision.chosen.contains("compiled in"))
}

#[test]
fn a_plan_gets_better_kernels_after_its_third_run_without_waiting_and_keeps_its_bits() {
    alone(&[], || {
        let Some(device) = compiling_device() else { return };
        let (first, general) = (step(9, &device), device.counters().pipelines_built);
        let runs = (2..100_000).find(|_| {
            assert_eq!(step(9, &device), first);
            was_specialized(&device)
        });
        assert!(runs > Some(3) && device.counters().pipelines_built > general, "{runs:?}");
    });
}

#[test]
fn a_hundred_lengths_need_under_three_times_the_pipelines_of_one_and_give_the_same_bits() {
    alone(&[], || {
        let Some(device) = compiling_device() else { return };
        let _waiting = device.wait_for_kernels();
        (0..3).for_each(|_| drop(step(70, &device)));
        let of_one = device.counters().pipelines_built;
        let all = || Vec::from_iter((20..120).map(|length| step(length, &device)));
        let general = all();
        assert!((0..2).all(|_| all() == general) && was_specialized(&device));
        let built = device.counters().pipelines_built;
        assert!(built < 3 * of_one, "{built} against {of_one}");

        // A length that was never seen starts on the shared kernels, and so has none to wait for later.
        for length in [121, 122, 121, 122, 121] {
            step(length, &device);
            assert!(!was_specialized(&device) && device.counters().pipelines_built == built, "{length}");
        }
    });
}

#[test]
fn a_worker_of_the_scripts_pool_takes_up_no_other_job_while_its_kernels_compile() {
    alone(&[], || {
        let Some(device) = compiling_device() else { return };
        let (pool, busy) = (rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap(), std::sync::Mutex::new(()));
        let job = || busy.try_lock().map(|_alone| step(9, &device)).ok();
        let (first, second) = pool.join(job, job);
        assert!(first.is_some() && first == second);
    });
}
