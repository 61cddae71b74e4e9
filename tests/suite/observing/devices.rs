//! Listing, choosing and opening devices, and what they count.

use tefra::ErrorKind;
use tefra::device::{DeviceType, Unavailable};
use tefra::prelude::*;
use tefra_tests::{alone, device, floats};

use super::{has_vulkan, resident, submit};

/// A loader that is given only a driver that does not exist.
const NO_DRIVER: [(&str, &str); 3] =
    [("VK_DRIVER_FILES", "no-such-driver.json"), ("VK_ICD_FILENAMES", "no-such-driver.json"), ("TEFRA_DEVICE", "")];

#[test]
fn every_available_device_opens_once_from_any_thread_and_holds_a_tensor() {
    let available = Device::available();
    assert_eq!(available[0].device_type, DeviceType::Cpu);
    for report in available {
        let open = || report.index.map_or_else(Device::cpu, Device::vulkan).unwrap();
        let opened =
            std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(open)).map(|thread| thread.join().unwrap()));
        assert!(opened.iter().all(|&device| device == opened[0]));
        assert_eq!((opened[0].report(), opened[0].to_string()), (report.clone(), report.selector()));
        assert_eq!(floats(&Tensor::from_slice(&[1.0_f32, 2.0], 2, &opened[0]).square()), [1.0, 4.0]);
        assert_eq!(Device::of_type(report.device_type).unwrap().report().device_type, report.device_type);
    }
}

#[test]
fn the_best_device_is_of_the_best_type_and_says_why() {
    alone(&[("TEFRA_DEVICE", "")], || {
        use DeviceType::{Cpu, Discrete, Integrated, Software};
        assert!([Discrete, Integrated, Cpu, Software].is_sorted());
        let (report, reason) = Device::best_report().unwrap();
        assert_eq!(Some(report.device_type), Device::available().iter().map(|report| report.device_type).min());
        let best = Device::best().unwrap();
        assert_eq!((best.report(), best.reason()), (report, reason.clone()));
        assert!(reason.contains("GPU") && !reason.contains('\n'), "{reason}");
    });
}

#[test]
fn a_vulkan_report_has_the_required_features_and_at_least_the_specifications_limits() {
    if !has_vulkan() {
        return;
    }
    let reports = Device::vulkan_reports();
    assert!(!reports.is_empty());
    for (index, report) in reports.into_iter().enumerate() {
        let required = report.features.iter().filter(|feature| feature.required);
        let names: Vec<_> = required.clone().map(|feature| &feature.name).collect();
        assert_eq!(names, ["bufferDeviceAddress", "scalarBlockLayout", "timelineSemaphore"]);
        assert_eq!(report.unusable.is_none(), required.clone().all(|feature| feature.present));
        assert!(report.index == Some(index) && report.features.len() > 3 && !report.heaps.is_empty(), "{report:?}");
        assert!(!report.name.is_empty() && !report.driver.is_empty(), "{report:?}");
        assert!(report.max_workgroup_invocations >= Some(128) && report.max_workgroup_count >= Some([65535; 3]));
        assert!(report.max_shared_bytes >= Some(16384) && report.max_push_constant_bytes >= Some(128));
    }
}

#[test]
fn without_a_driver_the_reports_are_empty_the_cpu_is_best_and_the_reason_says_what_to_do() {
    alone(&NO_DRIVER, || {
        assert_eq!((Device::vulkan_reports(), Device::available().len()), (Vec::new(), 1));
        let why = Device::vulkan_usable().unwrap_err();
        assert!(matches!(why, Unavailable::NoInstance(_) | Unavailable::NoLoader(_)), "{why:?}");
        assert!(why.to_string().contains("install"), "{why}");
        let (best, refusal) = (Device::best().unwrap(), Device::vulkan(0).unwrap_err());
        assert_eq!((best, refusal.kind()), (Device::cpu().unwrap(), ErrorKind::Unavailable));
        assert!(Device::best_report().unwrap().1.contains(&why.to_string()));
        assert!(refusal.to_string().contains(&why.to_string()), "{refusal}");
    });
}

#[test]
fn a_missing_device_is_told_apart_from_a_selector_that_means_nothing() {
    assert_eq!(Device::vulkan(999).unwrap_err().kind(), ErrorKind::Unavailable);
    let error = Device::open("cuda").unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("vulkan:N"), "{error}");
}

#[test]
fn the_counters_follow_the_work_exactly() {
    alone(&[], || {
        let device = device();
        for round in 1..=2 {
            let x = resident([32, 32]);
            assert_eq!(device.counters().live_bytes, 4096);
            floats(&x.matmul(&x).matmul(&x));
            let counters = device.counters();
            assert_eq!([counters.uploads, counters.downloads, counters.submissions, counters.barriers], [round; 4]);
            assert_eq!([counters.uploaded_bytes, counters.downloaded_bytes], [4096 * round; 2]);
            assert_eq!([counters.dispatches, counters.allocations], [2 * round, 3 * round]);
            assert_eq!([counters.plans_built, counters.plan_hits, counters.peak_bytes], [1, round - 1, 3 * 4096]);
        }
        device.reset_peak_bytes();
        assert_eq!([device.counters().live_bytes, device.counters().peak_bytes], [0, 0]);
    });
}

#[test]
fn synchronize_runs_what_is_pending_and_waits_for_it() {
    alone(&[], || {
        let x = resident([128, 128]);
        let matmul = x.matmul(&x);
        assert_eq!(device().counters().submissions, 0);
        device().synchronize().unwrap();
        assert_eq!((device().counters().submissions, matmul.is_ready()), (1, Ok(true)));
    });
}

#[test]
fn pipeline_statistics_come_where_the_driver_has_them() {
    alone(&[], || {
        submit(&resident([64]));
        let offers = |feature: &tefra::device::Feature| feature.name == "pipelineExecutableInfo" && feature.present;
        let statistics = device().pipeline_statistics();
        assert_eq!(!statistics.is_empty(), device().report().features.iter().any(offers), "{statistics:?}");
    });
}

#[test]
fn a_variable_turns_pipeline_statistics_off() {
    alone(&[("TEFRA_PIPELINE_STATISTICS", "0")], || {
        submit(&resident([64]));
        assert_eq!(device().pipeline_statistics(), []);
    });
}

#[test]
fn a_subgroup_width_is_refused_outside_the_range_and_can_be_undone() {
    alone(&[], || {
        let device = device();
        let sum = || floats(&Tensor::from_slice(&[1.0_f32; 257], 257, &device).sum(..));
        let range = device.report().subgroups.and_then(|subgroups| subgroups.controllable);
        for width in range.map_or(vec![8], |(least, most)| vec![0, least / 2, 2 * most, most + 1]) {
            assert_eq!(device.set_subgroup_width(Some(width)).unwrap_err().kind(), ErrorKind::Unsupported, "{width}");
        }
        for width in range.into_iter().flat_map(|(least, most)| [Some(least), Some(most)]).chain([None]) {
            device.set_subgroup_width(width).unwrap();
            assert_eq!(sum(), [257.0]);
        }
    });
}
