//! `tefra metrics`, and `tefra trace metrics`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::json;
use tefra::metrics::{self, DeviceMetric};
use tefra::profile::Format;
use tefra::trace::Trace;

use crate::options::{DeviceOption, check_output, device_failure, is_same_file};
use crate::output::{Failure, Outcome, Report, labelled};

/// Say what can be measured about each dispatch
#[derive(Args)]
#[command(
    after_help = "Examples:\n  tefra metrics list\n  tefra trace metrics run.trace --metrics time.isolated,rate.flops"
)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List a device's metrics, and say why it has no others
    #[command(after_help = "Example:\n  tefra metrics list --device vulkan")]
    List(DeviceOption),
}

/// The arguments of `tefra trace metrics`.
#[derive(Args)]
pub struct Replays {
    /// The trace
    pub file: PathBuf,

    /// Names from `tefra metrics list`. One that ends in * stands for all that start so
    #[arg(long, value_name = "A,B", value_delimiter = ',', required = true)]
    metrics: Vec<String>,

    /// Write the report, with the metrics, as one HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    device: DeviceOption,
}

pub fn run(Arguments { command: Command::List(device) }: Arguments) -> Outcome {
    // Hardware counters are looked for only if this comes before the device is opened.
    metrics::enable();
    let device = device.open()?;
    let (offered, missing) = (metrics::list(&device)?, metrics::missing(&device)?);
    let width = offered.iter().map(|metric| metric.name.len()).max().unwrap_or(0);
    let describe = |DeviceMetric { name, unit, description, source, basis, .. }: &DeviceMetric| {
        format!("{name:<width$}  {unit:<11}  {source:<19}  {basis}\n    {}", description.replace(char::is_control, " "))
    };
    let mut lines = vec![format!("{:<width$}  {:<11}  {:<19}  basis", "name", "unit", "source")];
    lines.extend(offered.iter().map(describe));
    lines.extend((!missing.is_empty()).then(String::new));
    lines.extend(missing.iter().map(|(source, why)| format!("Nothing from {source}: {why}.")));
    let missing: Vec<_> = missing.iter().map(|(source, why)| json!({ "source": source, "reason": why })).collect();
    Ok(Report::new(lines.join("\n"), json!({ "device": device.to_string(), "metrics": offered, "missing": missing })))
}

pub fn replay(arguments: &Replays, trace: &Trace) -> Outcome {
    if let Some(page) = &arguments.html {
        if is_same_file(page, &arguments.file) {
            return Err(Failure::Usage(format!("--html {} would overwrite the trace", page.display())));
        }
        check_output(page, tefra_files::OutputKind::Page)?;
    }
    metrics::enable();
    let device = arguments.device.open()?;
    let mut profile = trace.metrics(&device, &metrics::named(&device, &arguments.metrics).map_err(device_failure)?)?;
    let saved = arguments.html.as_ref().map(|page| profile.save(Format::Html, page).map(|()| page));

    let measurements = profile.measurements.take().expect("a collection gives measurements");
    let mut report = Report::of(&measurements);
    report.json["device"] = json!(device.to_string());
    report.json["profile"] = json!(profile);
    match saved {
        Some(Ok(page)) => report.text += &format!("\n\n{}", labelled("page", page.display())),
        Some(Err(error)) => report.fail(error),
        None => {}
    }
    Ok(report)
}
