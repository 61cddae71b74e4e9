//! `tefra doctor`.

mod rates;

use std::time::Instant;

use clap::Args;
use serde_json::{Value, json};
use tefra::Device;
use tefra::doctor::{Check, examine_with};

use self::rates::Rate;
use crate::devices::describe;
use crate::options::DeviceOption;
use crate::output::{Outcome, Report, counted, labelled, note};

/// The variables that change what a device computes. Others may hold paths, which are not for a bug tracker.
const VARIABLES: [&str; 14] = [
    "TEFRA_DEVICE",
    "TEFRA_THREADS",
    "TEFRA_MEMORY_LIMIT",
    "TEFRA_MIN_SPEC",
    "TEFRA_VALIDATE",
    "TEFRA_TENSOR_CORES",
    "TEFRA_MATRIX2",
    "TEFRA_NATIVE",
    "TEFRA_PIPELINE_STATISTICS",
    "TEFRA_SUBMISSION_GFLOP",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
];

/// Check a device's kernels against the CPU, time a few, and print a report for a bug tracker
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra doctor\n  tefra doctor --device vulkan:1 > report.txt")]
pub struct Arguments {
    #[command(flatten)]
    device: DeviceOption,
}

pub fn run(arguments: Arguments) -> Outcome {
    let (start, device) = (Instant::now(), arguments.device.open()?);
    let checks = examine_with(&device, |name, number, all| {
        note(labelled("checking", format_args!("{number} of {all}: {name}")))
    })?;
    let (seconds, failed) =
        (start.elapsed().as_secs_f64(), checks.iter().filter(|check| check.failure.is_some()).count());
    let (version, system) =
        (env!("CARGO_PKG_VERSION"), format!("{} on {}", std::env::consts::OS, std::env::consts::ARCH));
    let variables =
        Vec::from_iter(VARIABLES.iter().filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?))));
    let unavailable = Device::vulkan_usable().err().map(|why| why.to_string());

    let mut lines = vec![labelled("tefra", version), labelled("system", &system)];
    lines.extend(variables.iter().map(|variable| labelled("variable", variable)));
    lines.extend(unavailable.iter().map(|why| labelled("no Vulkan", why)));
    lines.push(format!("\n{}\n", describe(&device.report())));
    lines.push(format!("{:<6} {:<28} {:<7} {:>8} {:>9}", "", "check", "against", "error", "tolerance"));
    lines.extend(checks.iter().map(row));
    let count = counted(checks.len(), "check");
    lines.push(match failed {
        0 => format!("\nAll {count} passed on {device}, in {seconds:.1} s."),
        _ => format!(
            "\n{failed} of {count} failed on {device}. Update its driver; if they still fail, report this text."
        ),
    });
    let rates = rates::measure(&device);
    lines.push(String::new());
    lines.extend(rates.iter().map(Rate::line));
    let pipelines = device.pipeline_statistics();
    let counted_spills =
        Vec::from_iter(pipelines.iter().filter_map(|pipeline| Some((&pipeline.kernel, pipeline.spills()?))));
    let spills = Vec::from_iter(counted_spills.iter().filter(|(_, spills)| *spills > 0));
    if !counted_spills.is_empty() {
        lines.push(format!("{} of {} spill registers", spills.len(), counted(counted_spills.len(), "kernel")));
        lines.extend(spills.iter().map(|(kernel, spills)| format!("{spills:>6} in {kernel}")));
    }
    let json = json!({
        "passed": failed == 0,
        "version": version,
        "system": system,
        "variables": variables,
        "unavailable_reason": unavailable,
        "device": device.to_string(),
        "report": device.report(),
        "checks": Vec::from_iter(checks.iter().map(object)),
        "rates": rates,
        "spills": spills,
        "seconds": seconds,
    });
    Ok(Report::new(lines.join("\n"), json).succeeds_if(failed == 0))
}

fn row(check: &Check) -> String {
    let Check { name, reference, error, tolerance, failure, .. } = check;
    let figure = |number: f64| if number == 0.0 { "0".into() } else { format!("{number:.1e}") };
    let [error, tolerance] = [*error, error.and(Some(*tolerance))].map(|number| number.map_or("-".into(), figure));
    let verdict = if failure.is_some() { "FAILED" } else { "ok" };
    let details = failure.iter().flat_map(|failure| failure.lines()).map(|line| format!("\n         {line}"));
    format!("{verdict:<6} {name:<28} {reference:<7} {error:>8} {tolerance:>9}{}", String::from_iter(details))
}

fn object(check: &Check) -> Value {
    json!({
        "name": check.name,
        "against": check.reference.to_string(),
        "error": check.error,
        "tolerance": check.tolerance,
        "failure": check.failure,
        "seconds": check.time.as_secs_f64(),
    })
}
