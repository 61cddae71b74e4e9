//! Errors from the driver.

use ash::vk;
use tefra_plan::{Backend, BackendError};
use tefra_profiler::Timing;

use super::driver::{self, FAULTS, FaultPlan};
use super::rig::{self, Job};
use crate::Result;
use crate::backend::Vulkan;
use crate::instance::Instance;
use crate::options::Options;

fn twice<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    attempt().or_else(|_| attempt())
}

/// Makes each call of a short session fail in turn, on a new device. Each operation gets two tries.
fn sweep(error: vk::Result, check: impl Fn(&Vulkan, Result<[u32; 64]>)) {
    let Some(lock_mock) = driver::lock_mock() else { return };
    // The minimum stages its copies, and so makes the most calls.
    let instance = Instance::new(lock_mock.entry.clone(), &rig::validated(true)).unwrap();
    let place = rig::best(Some(&instance)).unwrap();
    for calls in 0.. {
        driver::inject(FaultPlan { fail_after: Some((calls, error)), ..FaultPlan::default() });
        let vulkan = twice(|| rig::open(place, &Options::default())).unwrap();
        let session = || {
            let data = twice(|| rig::filled(&vulkan, 1))?;
            let mut job = twice(|| Job::chain(&vulkan, &[3, 3]))?;
            job.plan.batches = vec![0..1, 1..2];
            vulkan.profiler.set_timing(Timing::On);
            twice(|| job.launch(&[&data], &[1]))?;
            twice(|| rig::words(&vulkan, &data))
        };
        let result = session();
        let unspent = FAULTS.lock().take().unwrap().fail_after.is_some();
        check(&vulkan, result);
        drop(vulkan);
        assert_eq!(instance.validation.errors(), [""; 0], "a misuse or a leak after {calls} calls");
        if unspent {
            return assert!(calls > 40, "the session made only {calls} calls");
        }
    }
}

#[test]
fn whichever_call_runs_out_of_memory_a_second_try_gives_the_right_answer() {
    sweep(vk::Result::ERROR_OUT_OF_HOST_MEMORY, |_, result| assert_eq!(result, Ok([13; 64])));
}

#[test]
fn whichever_call_finds_the_device_full_a_second_try_gives_the_right_answer() {
    sweep(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY, |_, result| assert_eq!(result, Ok([13; 64])));
}

#[test]
fn whichever_call_loses_the_device_every_later_one_fails_in_the_same_way() {
    let losses = std::cell::Cell::new(0);
    sweep(vk::Result::ERROR_DEVICE_LOST, |vulkan, result| match result {
        Err(error) => {
            losses.set(losses.get() + 1);
            assert!(matches!(error, BackendError::Lost(_)), "{error}");
            let later = [vulkan.allocate(4).err(), vulkan.upload(&[1]).err(), vulkan.synchronize().err()];
            assert!(later.iter().all(|later| later.as_ref() == Some(&error)), "{later:?}");
        }
        // The first try at opening took the loss.
        Ok(words) => assert_eq!(words, [13; 64]),
    });
    assert!(losses.get() > 30 || rig::shared(true).is_none());
}

#[test]
fn running_out_of_memory_releases_the_pool_names_the_size_and_leaves_the_device_working() {
    let Some(lock_mock) = driver::lock_mock() else { return };
    let instance = Instance::new(lock_mock.entry.clone(), &rig::validated(false)).unwrap();
    let vulkan = rig::open(rig::best(Some(&instance)).unwrap(), &Options::default()).unwrap();
    drop(vulkan.allocate(1 << 20).unwrap());
    assert_eq!(vulkan.pool.reserved(), 1 << 20);
    let refuse = Some(("vkAllocateMemory", vk::Result::ERROR_OUT_OF_DEVICE_MEMORY));
    driver::inject(FaultPlan { refuse, ..FaultPlan::default() });
    assert_eq!(vulkan.allocate(500_000_000).err(), Some(BackendError::OutOfMemory { requested: 500_000_000 }));
    assert_eq!(vulkan.pool.reserved(), 0);
    driver::inject(FaultPlan::default());
    let data = rig::filled(&vulkan, 1).unwrap();
    Job::chain(&vulkan, &[1]).unwrap().launch(&[&data], &[1]).unwrap();
    assert_eq!(rig::words(&vulkan, &data), Ok([2; 64]));
}

#[test]
fn a_pipeline_that_the_driver_refuses_is_named_and_can_be_built_later() {
    let Some(lock_mock) = driver::lock_mock() else { return };
    let instance = Instance::new(lock_mock.entry.clone(), &Options::default()).unwrap();
    let vulkan = rig::open(rig::best(Some(&instance)).unwrap(), &Options::default()).unwrap();
    driver::inject(FaultPlan {
        refuse: Some(("vkCreateComputePipelines", vk::Result::ERROR_UNKNOWN)),
        ..FaultPlan::default()
    });
    let error = Job::chain(&vulkan, &[2]).err().unwrap().to_string();
    assert!(error.contains("`step 0`") && error.contains("ERROR_UNKNOWN"), "{error}");
    driver::inject(FaultPlan::default());
    assert!(Job::chain(&vulkan, &[2]).is_ok());
}

#[test]
fn a_clock_that_does_not_advance_is_detected() {
    let Some(lock_mock) = driver::lock_mock() else { return };
    let instance = Instance::new(lock_mock.entry.clone(), &Options::default()).unwrap();
    let vulkan = rig::open(rig::best(Some(&instance)).unwrap(), &Options::default()).unwrap();
    driver::inject(FaultPlan { dead_clock: true, ..FaultPlan::default() });
    assert!(!vulkan.clock_advances());
}
