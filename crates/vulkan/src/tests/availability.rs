//! Which devices there are, and why there may be none.

use ash::vk;
use tefra_plan::{Backend, GpuLimits, Unavailable};

use super::driver::{self, FaultPlan};
use super::rig::{self, Job};
use crate::instance::{self, Instance};
use crate::options::Options;

#[test]
fn a_loader_that_refuses_means_no_instance() {
    let Some(lock_mock) = driver::lock_mock() else { return };
    let refuse = Some(("vkCreateInstance", vk::Result::ERROR_INCOMPATIBLE_DRIVER));
    driver::inject(FaultPlan { refuse, ..FaultPlan::default() });
    let reason = Instance::new(lock_mock.entry.clone(), &Options::default()).err();
    assert_eq!(reason, Some(Unavailable::NoInstance("ERROR_INCOMPATIBLE_DRIVER".into())));
}

#[test]
fn an_empty_or_failed_enumeration_means_no_devices() {
    let Some(lock_mock) = driver::lock_mock() else { return };
    let refuse = Some(("vkEnumeratePhysicalDevices", vk::Result::ERROR_INITIALIZATION_FAILED));
    for faults in [FaultPlan { no_devices: true, ..FaultPlan::default() }, FaultPlan { refuse, ..FaultPlan::default() }]
    {
        driver::inject(faults);
        let instance = Instance::new(lock_mock.entry.clone(), &Options::default()).unwrap();
        assert_eq!((instance.unavailable(), instance.reports()), (Some(Unavailable::NoDevices), Vec::new()));
        let error = rig::open((&instance, 0), &Options::default()).err().unwrap();
        assert!(error.to_string().contains("no vulkan:0"), "{error}");
    }
}

#[test]
fn the_first_missing_feature_is_named_and_the_device_is_still_listed() {
    let Some(lock_mock) = driver::lock_mock() else { return };
    for (hide, missing) in [
        ([true, true, true], "bufferDeviceAddress"),
        ([false, true, true], "scalarBlockLayout"),
        ([false, false, true], "timelineSemaphore"),
    ] {
        driver::inject(FaultPlan { hide, ..FaultPlan::default() });
        let instance = Instance::new(lock_mock.entry.clone(), &Options::default()).unwrap();
        let reason = instance.unavailable();
        assert!(
            matches!(&reason, Some(Unavailable::MissingFeature { feature, .. }) if feature == missing),
            "{reason:?}"
        );
        let report = instance.reports().into_iter().find(|report| report.unusable == reason).unwrap();
        assert!(report.features.iter().any(|feature| feature.name == missing && feature.required && !feature.present));
        let error = rig::open((&instance, report.index.unwrap()), &Options::default()).err().unwrap();
        assert!(error.to_string().contains(missing), "{error}");
    }
}

#[test]
fn listing_opens_no_device_and_an_open_one_gives_the_same_report() {
    let Some(lock_mock) = driver::lock_mock() else { return };
    driver::inject(FaultPlan { refuse: Some(("vkCreateDevice", vk::Result::ERROR_UNKNOWN)), ..FaultPlan::default() });
    let instance = Instance::new(lock_mock.entry.clone(), &Options::default()).unwrap();
    let (place, reports) = (rig::best(Some(&instance)).unwrap(), instance.reports());
    assert_eq!(instance.unavailable(), None);
    assert!(rig::open(place, &Options::default()).is_err());
    driver::inject(FaultPlan::default());
    assert_eq!(rig::open(place, &Options::default()).unwrap().report(), reports[place.1]);
}

#[test]
fn the_minimum_hides_every_optional_feature_and_limit() {
    let Some(place) = rig::shared(true) else { return };
    let vulkan = rig::open(place, &Options::default()).unwrap();
    let (capabilities, report) = (vulkan.capabilities(), vulkan.report());
    assert_eq!((capabilities.gpu, capabilities.max_buffer_bytes), (Some(GpuLimits::MINIMUM), 1 << 30));
    assert!(report.features.iter().all(|feature| feature.present == feature.required));
    assert_eq!((report.max_push_constant_bytes, report.max_workgroup_invocations), (Some(128), Some(128)));
    assert!(vulkan.set_subgroup_width(Some(8)).unwrap_err().to_string().contains("subgroupSizeControl"));
}

#[test]
fn a_feature_used_under_the_minimum_is_a_validation_error_that_fails_every_later_call() {
    let own = instance::load().and_then(|entry| Instance::new(entry, &rig::validated(true))).ok();
    let Some(place) = rig::best(own.as_ref()) else { return };
    if !place.0.validated {
        return eprintln!("skipped: no validation layer");
    }
    let vulkan = rig::open(place, &rig::validated(true)).unwrap();
    let text = "#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
        layout(push_constant) uniform Block { Words to; int64_t wide; };
        void main() { to.at[0] = uint(wide * wide >> 40); }";
    let error = Job::new(&vulkan, rig::plan([0]), vec![rig::shader(text, Vec::new())]).err().unwrap();
    assert!(error.to_string().contains("Int64"), "{error}");
    assert_eq!(vulkan.allocate(4).err(), Some(error.clone()));
    assert_eq!(vulkan.synchronize(), Err(error));
    assert!(place.0.validation.errors()[0].contains("Int64"));
}

#[test]
fn eight_threads_can_open_compute_and_close_at_once() {
    let Some(place) = rig::shared(false) else { return };
    std::thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || {
                for _ in 0..2 {
                    let vulkan = rig::open(place, &Options::default()).unwrap();
                    let data = rig::filled(&vulkan, thread).unwrap();
                    Job::chain(&vulkan, &[2]).unwrap().launch(&[&data], &[1]).unwrap();
                    assert_eq!(rig::words(&vulkan, &data), Ok([2 * thread + 1; 64]));
                }
            });
        }
    });
}
