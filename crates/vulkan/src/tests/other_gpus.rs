//! What other vendors' drivers do, as a mock layer plays it on this one.

use std::time::Duration;

use ash::vk;
use spirv::Op;
use tefra_plan::{Backend, BackendError, Unavailable};

use super::driver::{self, FaultPlan};
use super::rig::{self, Job, Stall};
use crate::instance::{self, Instance};
use crate::options::Options;
use crate::spirv::instructions;

const MIB: usize = 1 << 20;

#[test]
fn the_pool_gives_up_its_spare_blocks_and_then_refuses_rather_than_exceed_the_budget() {
    let Some(mock) = driver::lock_mock() else { return };
    let mut instance = Instance::new(mock.entry.clone(), &Options::default()).unwrap();
    instance.devices.iter_mut().for_each(|device| device.has_budget = true);
    let vulkan = rig::open(rig::best(Some(&instance)).unwrap(), &Options::default()).unwrap();
    driver::inject(FaultPlan { budget: Some(50 << 20), ..FaultPlan::default() });
    drop(vulkan.allocate(30 * MIB).unwrap());
    let _held = vulkan.allocate(24 * MIB).unwrap();
    assert_eq!(vulkan.pool.reserved(), 24 * MIB);
    assert_eq!(vulkan.allocate(28 * MIB).err(), Some(BackendError::OutOfMemory { requested: 28 * MIB }));
    // There is no room for a whole allocation of 32 MiB to cut this from.
    let _small = vulkan.allocate(8 * MIB).unwrap();
    assert_eq!(vulkan.counters.peak_reserved_bytes.get(), 32 << 20);
}

#[test]
fn a_device_that_finishes_nothing_is_given_up_with_what_was_pending() {
    let Some(place) = rig::shared(false) else { return };
    let vulkan =
        rig::open(place, &Options { timeout: Some(Duration::from_millis(300)), ..Options::default() }).unwrap();
    let (job, data) = (Job::chain(&vulkan, &[2]).unwrap(), rig::filled(&vulkan, 1).unwrap());
    let _stall = Stall::new(&vulkan);
    let first = vulkan.compute.timeline.submitted() + 1;
    for _ in 0..2 {
        job.launch(&[&data], &[0]).unwrap();
    }
    let error = rig::words::<1>(&vulkan, &data).unwrap_err();
    let pending = format!("for 0.3 s, with submissions {first} to {} of kernels pending", first + 1);
    assert!(
        matches!(&error, BackendError::Lost(why) if why.contains(&pending) && why.contains("TEFRA_DEVICE_TIMEOUT")),
        "{error}"
    );
    assert_eq!(vulkan.synchronize(), Err(error));
}

#[test]
fn a_lost_device_says_what_to_try() {
    let Some(mock) = driver::lock_mock() else { return };
    let options = Options { submission_flops: Some(8_000_000_000), ..Options::default() };
    let instance = Instance::new(mock.entry.clone(), &options).unwrap();
    let vulkan = rig::open(rig::best(Some(&instance)).unwrap(), &options).unwrap();
    let (job, data) = (Job::chain(&vulkan, &[2]).unwrap(), rig::filled(&vulkan, 1).unwrap());
    driver::inject(FaultPlan {
        refuse: Some(("vkQueueSubmit", vk::Result::ERROR_DEVICE_LOST)),
        ..FaultPlan::default()
    });
    let error = job.launch(&[&data], &[0]).unwrap_err().to_string();
    assert!(error.contains("TEFRA_SUBMISSION_GFLOP=2, down from 8") && error.contains("tefra doctor"), "{error}");
}

#[test]
fn a_hidden_device_is_listed_with_the_variable_and_cannot_be_opened() {
    let Some(mock) = driver::lock_mock() else { return };
    let mut instance = Instance::new(mock.entry.clone(), &Options::default()).unwrap();
    instance.devices.iter_mut().for_each(|device| device.hidden_by = Some("CUDA_VISIBLE_DEVICES=".into()));
    assert!(matches!(instance.unavailable(), Some(Unavailable::Hidden { .. })));
    let error = rig::open((&instance, 0), &Options::default()).err().unwrap().to_string();
    assert!(error.contains("is hidden by CUDA_VISIBLE_DEVICES=;"), "{error}");
}

#[test]
fn a_loader_is_looked_for_where_macos_installers_put_it_and_then_moltenvk_itself() {
    let paths = instance::macos_libraries(Some("/sdk".as_ref()));
    let place = |path: &str| paths.iter().position(|found| found.as_path() == std::path::Path::new(path)).unwrap();
    assert_eq!(place("/sdk/lib/libvulkan.1.dylib"), 0);
    assert!(place("/opt/homebrew/lib/libvulkan.1.dylib") < place("/usr/local/lib/libMoltenVK.dylib"));

    // SAFETY: there is no such library.
    let missing = || unsafe { ash::Entry::load_from("no-such-loader") };
    let reason = instance::load_first(missing(), vec!["nor-this".into()]).err().unwrap();
    assert!(matches!(&reason, Unavailable::NoLoader(why) if why.contains("no-such-loader")), "{reason}");
    assert!(reason.to_string().contains("install"), "{reason}");
    if cfg!(target_os = "linux") && rig::shared(false).is_some() {
        assert!(instance::load_first(missing(), vec!["nor-this".into(), "libvulkan.so.1".into()]).is_ok());
    }
}

#[test]
fn on_moltenvk_products_become_fmas_and_keep_their_values() {
    const TEXT: &str = "layout(push_constant, scalar) uniform Block { Words data; };
        float at(uint i) { return uintBitsToFloat(data.at[i]); }
        void main() {
            precise vec2 scaled = vec2(at(0), at(1)) * at(2), squared = scaled * scaled;
            precise float sum = squared.x * at(3) + squared.y;
            data.at[0] = floatBitsToUint(sum);
        }";
    let shader = rig::shader(TEXT, vec![tefra_kernels::Parameter::Address(tefra_plan::BufferId(0))]);
    let has =
        |words: &[u32], ops: &[Op]| instructions(words).any(|(_, op, _)| ops.contains(&Op::from_u32(op).unwrap()));
    let is_precise = |words: &[u32]| {
        let no_contraction = spirv::Decoration::NoContraction as u32;
        instructions(words).any(|(_, op, operands)| op == Op::Decorate as u32 && operands[1] == no_contraction)
    };
    let [plain, metal] =
        [crate::spirv::translate, crate::spirv_for_metal].map(|build| build("", &shader.source).unwrap());
    assert!(is_precise(&plain) && has(&plain, &[Op::FMul]) && has(&plain, &[Op::VectorTimesScalar]));
    assert!(!is_precise(&metal) && !has(&metal, &[Op::FMul, Op::VectorTimesScalar]));

    let Some(mock) = driver::lock_mock() else { return };
    let mut instance = Instance::new(mock.entry.clone(), &rig::validated(false)).unwrap();
    instance.devices.iter_mut().for_each(|device| device.identity.driver = vk::DriverId::MOLTENVK);
    for fast_math_is_off in [false, true] {
        instance.fast_math_is_off = fast_math_is_off;
        let vulkan = rig::open(rig::best(Some(&instance)).unwrap(), &Options::default()).unwrap();
        let data = vulkan.upload([1.5_f32, -2.0, 2.0, 0.25].map(f32::to_le_bytes).as_flattened()).unwrap();
        Job::new(&vulkan, rig::plan([0]), vec![shader.clone()]).unwrap().launch(&[&data], &[]).unwrap();
        assert_eq!(rig::words(&vulkan, &data), Ok([18.25_f32.to_bits()]));
        assert_eq!(*driver::LAST_MODULE.lock(), *if fast_math_is_off { &metal } else { &plain });
    }
}
