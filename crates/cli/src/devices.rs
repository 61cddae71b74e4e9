//! `tefra devices`.

use clap::Args;
use indicatif::{BinaryBytes, HumanCount};
use serde_json::{Value, json};
use tefra::Device;
use tefra::device::{DeviceReport, DotProperties, Heap, Native, Subgroups};

use crate::options::device_failure;
use crate::output::{Outcome, Report};

/// The width to which a list of features is wrapped.
const LIST_WIDTH: usize = 100;

/// Describe the devices, and say which is the best and why
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra devices\n  tefra devices --device vulkan --json")]
pub struct Arguments {
    /// Open this device, and give it as the best; fail if it cannot be used
    #[arg(long, value_name = "DEVICE")]
    device: Option<String>,
}

pub fn run(arguments: Arguments) -> Outcome {
    let chosen = match &arguments.device {
        Some(selector) => Device::open(selector).map(|device| (device.report(), device.reason())),
        None => Device::best_report(),
    };
    let (best, reason) = chosen.map_err(device_failure)?;
    let cpu = Device::available().into_iter().filter(|report| report.index.is_none());
    let reports: Vec<_> = cpu.chain(Device::vulkan_reports()).collect();
    let unavailable = Device::vulkan_usable().err().map(|why| why.to_string());

    let mut paragraphs: Vec<_> = reports.iter().map(describe).collect();
    paragraphs.extend(unavailable.iter().map(|why| format!("Vulkan cannot be used: {why}.")));
    paragraphs.push(format!("The best is {}, because {reason}.", best.selector()));
    let json = json!({
        "devices": reports.iter().map(object).collect::<Vec<_>>(),
        "best": { "device": best.selector(), "reason": reason },
        "unavailable_reason": unavailable,
    });
    Ok(Report::new(paragraphs.join("\n\n"), json))
}

fn object(report: &DeviceReport) -> Value {
    let mut object = json!(report);
    object["device"] = report.selector().into();
    object
}

/// A heading, and the facts that the device has. A fact may take several lines.
pub fn describe(report: &DeviceReport) -> String {
    let features = |wanted: fn(bool, bool) -> bool| {
        let features = report.features.iter().filter(|feature| wanted(feature.required, feature.present));
        wrapped(features.map(|feature| &*feature.name))
    };
    let bytes = |bytes: usize| BinaryBytes(bytes as u64).to_string();
    let heap =
        |heap: &Heap| format!("{}{}", BinaryBytes(heap.bytes), if heap.device_local { "" } else { " of the host's" });
    let units = if report.index.is_some() { "multiprocessors" } else { "threads" };
    let counts = |counts: [usize; 3]| counts.map(|count| HumanCount(count as u64).to_string()).join(" x ");
    let unused = report.unused_matrices.map(|why| format!("listed, but not used: {why}"));
    let submission = report.submission_flops.map(|flops| format!("up to {} GFLOP", flops as f64 / 1e9));
    let facts: [(&str, Vec<String>); 18] = [
        ("unusable", report.unusable.iter().map(ToString::to_string).collect()),
        ("driver", vec![report.driver.clone()]),
        (units, report.compute_units.iter().map(ToString::to_string).collect()),
        ("memory", report.heaps.iter().map(heap).collect()),
        ("subgroup width", report.subgroups.iter().map(widths).collect()),
        ("workgroup size", report.max_workgroup_invocations.iter().map(|most| format!("up to {most}")).collect()),
        ("workgroups", report.max_workgroup_count.iter().map(|&most| format!("up to {}", counts(most))).collect()),
        ("shared memory", report.max_shared_bytes.into_iter().map(bytes).collect()),
        ("push constants", report.max_push_constant_bytes.into_iter().map(bytes).collect()),
        ("tensor cores", report.matrices.iter().map(ToString::to_string).chain(unused).collect()),
        ("failed checks", report.failed_checks.clone()),
        ("native kernels", report.native.iter().map(native).collect()),
        ("integer dot", report.integer_dot_product.map(accelerated).unwrap_or_default()),
        ("one submission", submission.into_iter().collect()),
        ("timestamps", vec![if report.timestamps { "yes" } else { "no" }.into()]),
        ("has (required)", features(|required, present| required && present)),
        ("has (optional)", features(|required, present| !required && present)),
        ("lacks", features(|_, present| !present)),
    ];
    let mut text = format!("{}: {} ({})", report.selector(), report.name, report.device_type);
    for (label, lines) in facts {
        for (index, line) in lines.iter().enumerate() {
            text += &format!("\n  {:<16} {line}", if index == 0 { label } else { "" });
        }
    }
    text
}

/// How many forms of the integer dot product are accelerated, and which.
fn accelerated(properties: DotProperties) -> Vec<String> {
    let names: Vec<_> = properties.iter().filter_map(|(name, holds)| holds.then_some(name)).collect();
    let forms = names.iter().map(|name| name.trim_start_matches("integerDotProduct").trim_end_matches("Accelerated"));
    [vec![format!("{} of 30 forms accelerated", names.len())], wrapped(forms)].concat()
}

fn native(native: &Native) -> String {
    if *native == Native::Hopper { native.to_string() } else { format!("none: {native}") }
}

fn widths(subgroups: &Subgroups) -> String {
    match subgroups.controllable {
        Some((least, most)) => format!("{}, controllable from {least} to {most}", subgroups.size),
        None => format!("{}, not controllable", subgroups.size),
    }
}

fn wrapped<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for name in names {
        match lines.last_mut().filter(|line| line.len() + name.len() < LIST_WIDTH) {
            Some(line) => *line += &format!(" {name}"),
            None => lines.push(name.into()),
        }
    }
    lines
}
