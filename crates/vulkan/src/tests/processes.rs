//! What only a process of its own can show: the environment, the cache between runs, and exit.

use std::process::Command;
use std::sync::Arc;

use tefra_plan::{Backend, Unavailable, settings};

use super::rig::{self, Job};
use crate::backend::Vulkan;
use crate::{INSTANCE, OPTIONS};

const ROLE: &str = "TEFRA_TEST_PART";

/// In a child, its role.
fn role() -> Option<String> {
    settings::text(ROLE)
}

/// Runs the current test again in a child, where Vulkan is usable, and expects it to pass.
fn run_child(role: &str, variables: &[(&str, &str)]) {
    if rig::shared(false).is_none() {
        return;
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env(ROLE, role)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains("running 1 test"), "{}\n{out}{errors}", output.status);
}

/// The device as the environment has it, never closed, as the runtime keeps it.
fn leaked() -> &'static Vulkan {
    let place = rig::best(INSTANCE.as_ref().ok()).unwrap();
    Box::leak(Box::new(rig::open(place, OPTIONS.as_ref().unwrap()).unwrap()))
}

fn refusal() -> String {
    let index = rig::best(INSTANCE.as_ref().ok()).unwrap().1;
    crate::open(index, Arc::default(), Arc::default()).err().unwrap().to_string()
}

#[test]
fn a_second_process_compiles_no_shader_even_if_the_first_was_never_closed() {
    let Some(expected) = role() else {
        let cache = tempfile::tempdir().unwrap();
        let variables = [("TEFRA_CACHE_DIR", cache.path().to_str().unwrap())];
        return ["2", "0"].into_iter().for_each(|expected| run_child(expected, &variables));
    };
    let vulkan = leaked();
    Job::chain(vulkan, &[2, 3]).unwrap();
    assert_eq!(vulkan.counters.shaders_compiled.get().to_string(), expected);
}

#[test]
fn a_process_exits_cleanly_while_threads_compile_launch_and_upload() {
    let Some(delay) = role() else {
        let cache = tempfile::tempdir().unwrap();
        let variables = [("TEFRA_CACHE_DIR", cache.path().to_str().unwrap())];
        return ["0", "3", "20", "60"].into_iter().for_each(|delay| run_child(delay, &variables));
    };
    let vulkan = leaked();
    let step = move |factor| Job::chain(vulkan, &[factor])?.launch(&[&rig::filled(vulkan, 1)?], &[0]);
    step(1).unwrap();
    std::thread::spawn(move || (2..).try_for_each(|factor| step(factor).map(drop)));
    std::thread::spawn(move || while step(1).is_ok() {});
    std::thread::spawn(move || while vulkan.upload(&vec![0; 1 << 24]).is_ok() {});
    std::thread::sleep(std::time::Duration::from_millis(delay.parse().unwrap()));
    std::process::exit(0);
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn a_software_device_is_drained_before_a_handler_that_was_registered_after_its_launch() {
    use std::sync::atomic::{AtomicBool, Ordering};

    static DRAINED: AtomicBool = AtomicBool::new(false);
    extern "C" fn tear_down_the_driver() {
        assert!(DRAINED.load(Ordering::Relaxed), "the driver's handler ran first");
    }
    if role().is_none() {
        return run_child("child", &[]);
    }
    let vulkan = leaked();
    if vulkan.device.physical.identity.device_type != tefra_plan::DeviceType::Software {
        return eprintln!("skipped: the test needs a software device");
    }
    crate::at_exit(|| DRAINED.store(true, Ordering::Relaxed));
    Job::chain(vulkan, &[2]).unwrap().launch(&[&rig::filled(vulkan, 1).unwrap()], &[0]).unwrap();
    crate::exit::atexit(tear_down_the_driver);
    std::process::exit(0);
}

#[test]
fn validation_without_the_layer_is_an_error_that_says_what_to_install() {
    if role().is_none() {
        let empty = tempfile::tempdir().unwrap();
        return run_child("child", &[("TEFRA_VALIDATE", "1"), ("VK_LAYER_PATH", empty.path().to_str().unwrap())]);
    }
    assert!(refusal().contains("vulkan-validationlayers"));
}

#[test]
fn a_switch_that_is_neither_on_nor_off_is_an_error_on_opening() {
    if role().is_none() {
        return run_child("child", &[("TEFRA_MIN_SPEC", "maybe")]);
    }
    assert_eq!(refusal(), "TEFRA_MIN_SPEC is `maybe`; expected 1 or 0");
}

#[test]
fn a_loader_with_no_driver_gives_no_reports_and_a_reason() {
    if role().is_none() {
        let empty = tempfile::tempdir().unwrap();
        let none = empty.path().to_str().unwrap();
        return run_child("child", &[("VK_DRIVER_FILES", none), ("VK_ICD_FILENAMES", none)]);
    }
    assert!(matches!(crate::unavailable(), Some(Unavailable::NoInstance(_))));
    assert!(crate::reports().is_empty() && crate::open(0, Arc::default(), Arc::default()).is_err());
}
