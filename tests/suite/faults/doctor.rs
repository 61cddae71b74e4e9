//! `tefra::doctor` passes a sound device, and names what is wrong with another.

use tefra::doctor::examine;
use tefra::prelude::*;
use tefra_plan::{BackendError, KernelKind, Kind};

use super::devices::{Script, flaky_device};
use crate::trace::wrong::wrong_device;

fn failures(device: &Device) -> Vec<(&'static str, String)> {
    examine(device).unwrap().into_iter().filter_map(|check| Some((check.name, check.failure?))).collect()
}

#[test]
fn the_doctor_passes_the_device_and_leaves_the_generator_alone() {
    let draw = || Tensor::rand(2, &Device::cpu().unwrap()).to_vec::<f32>().unwrap();
    tefra::seed(3);
    let wanted = draw();
    tefra::seed(3);
    let device = if super::must_be_brief() { Device::cpu().unwrap() } else { tefra_tests::device() };
    assert_eq!(failures(&device), []);
    assert_eq!(draw(), wanted);
}

#[test]
fn the_doctor_finds_matmuls_that_are_wrong_by_a_thousandth() {
    let wrong = wrong_device(Some("wrong"), 1.001, |step, kind| {
        matches!((&step.kind, kind), (KernelKind::Gemm(_), Kind::KernelOutput))
    });
    let failed = Vec::from_iter(failures(&wrong).into_iter().map(|(name, _)| name));
    assert!(["product, f32", "linear layer and loss"].iter().all(|name| failed.contains(name)), "{failed:?}");
    assert!(!failed.contains(&"long sums"), "{failed:?}");
}

#[test]
fn the_doctor_reports_an_error_and_goes_on() {
    let (device, script) = flaky_device();
    let error = Some(BackendError::Driver("no such kernel".into()));
    *script.lock().unwrap() = Script { times: 1, error, ..Script::default() };
    assert!(matches!(&failures(&device)[..], [(_, failure)] if failure.contains("no such kernel")));
}
