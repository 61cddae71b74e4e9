//! `tefra doctor`.

use std::time::Instant;

use clap::Args;
use serde_json::{Value, json};
use tefra::Device;
use tefra::doctor::{Check, examine};

use crate::devices::describe;
use crate::options::DeviceOption;
use crate::output::{Outcome, Report, counted, labelled};

/// The variables that change what a device computes. Others may hold paths, which are not for a bug tracker.
const VARIABLES: [&str; 9] = [
    "TEFRA_DEVICE",
    "TEFRA_THREADS",
    "TEFRA_MEMORY_LIMIT",
    "TEFRA_MIN_SPEC",
    "TEFRA_VALIDATE",
    "TEFRA_TENSOR_CORES",
    "TEFRA_MATRIX2",
    "TEFRA_NATIVE",
    "TEFRA_PIPELINE_STATISTICS",
];

/// Check a device's kernels against the CPU, and print a report for a bug tracker
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra doctor\n  tefra doctor --device vulkan:1 > report.txt")]
pub struct Arguments {
    #[command(flatten)]
    device: DeviceOption,
}

pub fn run(arguments: Arguments) -> Outcome {
    let (start, device) = (Instant::now(), arguments.device.open()?);
    let checks = examine(&device)?;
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
    let json = json!({
        "passed": failed == 0,
        "version": version,
        "system": system,
        "variables": variables,
        "unavailable_reason": unavailable,
        "device": device.to_string(),
        "report": device.report(),
        "checks": Vec::from_iter(checks.iter().map(object)),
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
