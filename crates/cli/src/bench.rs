//! `tefra bench`.

use std::time::{Duration, Instant};

use clap::Args;
use clap::builder::PossibleValuesParser;
use serde_json::{Value, json};
use tefra::Device;
use tefra::device::DeviceType;
use tefra_models::flags::{at_least_one, precision};
use tefra_models::{Bench, Measurement, Precision, Workload};

use crate::machine_options::{MachineOptions, caveats};
use crate::options::{DeviceOption, note_missing_tensor_cores, seconds};
use crate::output::{Failure, Outcome, Report, counted, labelled, note};
use crate::profile::ProfileOptions;

const MATMUL_SIZE: usize = 4096;
/// Far beyond any cache.
const STREAMED_SIZE: usize = 8192;

/// Time one training step of a model, or one operation on matrices
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra bench cnn\n  tefra bench matmul --size 1024 --device cpu --json")]
pub struct Arguments {
    /// What to time
    #[arg(value_parser = PossibleValuesParser::new(Workload::all(0).iter().map(Workload::name)))]
    workload: String,

    /// The rows of each square matrix [default: 4096 for matmul, or else 8192]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    size: Option<usize>,

    /// Time a published model at its small size, which suits a CPU
    #[arg(long)]
    small: bool,

    /// Run this many steps, with no warm-up, and report their time in all
    #[arg(long, value_name = "N", value_parser = at_least_one, conflicts_with = "window")]
    steps: Option<usize>,

    /// About how long each of the five timed windows lasts
    #[arg(long, value_name = "SECONDS", default_value = "0.5", value_parser = seconds)]
    window: Duration,

    /// The dtype of matmuls and convolutions [default: bf16 for the large models but lstm, or else f32]
    #[arg(long, value_name = "P", value_parser = precision())]
    precision: Option<Precision>,

    /// The most memory in tensors, such as 8GiB. A step that needs more recomputes activations [default: TEFRA_MEMORY_LIMIT]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<usize>,

    #[command(flatten)]
    device: DeviceOption,

    #[command(flatten)]
    machine: MachineOptions,

    #[command(flatten)]
    profile: ProfileOptions,
}

fn size(text: &str) -> Result<usize, &'static str> {
    tefra::internal::parse_size(text).ok_or("expected bytes, or a size such as 256MiB")
}

impl Arguments {
    fn workload(&self) -> Result<Workload, Failure> {
        let size = self.size.unwrap_or(if self.workload == "matmul" { MATMUL_SIZE } else { STREAMED_SIZE });
        let named = Workload::all(size).into_iter().find(|workload| workload.name() == self.workload);
        let named = named
            .filter(|workload| self.size.is_none() || workload.size().is_some())
            .ok_or(Failure::Usage("--size applies only to matmul and the other operations on matrices".into()))?;
        let no_small = || Failure::Usage(format!("{} has no small size", self.workload));
        if self.small { named.small().ok_or_else(no_small) } else { Ok(named) }
    }
}

pub fn run(arguments: Arguments) -> Outcome {
    let workload = arguments.workload()?;
    let device = arguments.device.open()?;
    let machine = arguments.machine.declare(&device)?;
    let precision = arguments.precision.map_or(workload.precision(), |precision| precision.on(&device));
    note_missing_tensor_cores(&device, precision);
    let predicted =
        machine.map(|machine| workload.fit_within(precision, &machine, arguments.memory_limit)).transpose()?;
    if device.report().device_type == DeviceType::Dry {
        let fit =
            predicted.ok_or(Failure::Usage("the dry device can only predict; name a machine with --machine".into()))?;
        let object =
            json!({ "workload": workload.name(), "device": "dry", "precision": precision.name(), "predicted": fit });
        return Ok(Report::new(fit.to_string(), object).succeeds_if(fit.fits));
    }
    arguments.memory_limit.into_iter().for_each(|bytes| device.set_memory_limit(Some(bytes)));
    let started = Instant::now();
    let mut bench = Bench::in_precision(workload, precision, &device)?.window(arguments.window);
    let extent = match (workload, workload.size()) {
        (Workload::Matmul(size), _) => format!("{size} x {size} x {size}"),
        (_, Some(size)) => format!("{size} x {size}"),
        _ => counted(bench.parameter_count(), "parameter"),
    };
    note(labelled("workload", format_args!("{}, {extent}, {precision}", workload.name())));

    let session = arguments.profile.start(&device)?;
    let mut report = match arguments.steps {
        Some(steps) => {
            bench.run(steps - 1)?;
            let seconds = started.elapsed().as_secs_f64();
            let object = json!({ "workload": workload.name(), "device": device.to_string(), "steps": steps, "total_s": seconds });
            Report::new(labelled("in all", format_args!("{seconds:.3} s for {}", counted(steps, "step"))), object)
        }
        None => bench.measure().map(|measured| Report::new(text(&measured), object(&measured, workload, &device)))?,
    };
    let profile = session.map(|session| session.finish()).transpose()?;
    report.json["parameters"] = bench.parameter_count().into();
    report.json["reserved_mib"] = (device.counters().peak_reserved_bytes as f64 / f64::from(1 << 20)).into();
    report.json["shaders_compiled"] = device.counters().shaders_compiled.into();
    report.json["precision"] = precision.name().into();
    if let Some(fit) = predicted {
        let peak = fit.peak_bytes as f64 / f64::from(1 << 20);
        let line = format!("{:.4} ms, bound by {}, and {peak:.1} MiB on {}", fit.step_ms, fit.bound, fit.machine);
        report.text += &format!("\n{}{}", labelled("predicted", line), caveats(&fit));
        report.json["predicted"] = json!(fit);
    }
    arguments.profile.attach(profile, &mut report);
    Ok(report)
}

fn step_ms(measured: &Measurement) -> f64 {
    measured.step.as_nanos() as f64 / 1e6
}

fn peak_mib(measured: &Measurement) -> f64 {
    measured.peak_bytes as f64 / f64::from(1 << 20)
}

fn text(measured: &Measurement) -> String {
    let Measurement { steps, dispatches, submissions, plans_built, pipelines_built, .. } = *measured;
    let rate = measured.tflops.map(|tflops| format!(", {tflops:.3} TFLOP/s"));
    let rate = rate.or(measured.gb_per_s.map(|rate| format!(", {rate:.1} GB/s"))).unwrap_or_default();
    let built = [counted(plans_built as usize, "plan"), counted(pipelines_built as usize, "pipeline")];
    let lines = [
        labelled("step", format_args!("{:.4} ms{rate} (timed over {})", step_ms(measured), counted(steps, "step"))),
        labelled("first step", format_args!("{:.3} s", measured.first_step.as_secs_f64())),
        labelled("memory", format_args!("{:.1} MiB at the peak", peak_mib(measured))),
        labelled("per step", format_args!("dispatches: {dispatches}, submissions: {submissions}")),
        labelled("built", format_args!("{} after warm-up", built.join(" and "))),
    ];
    lines.join("\n")
}

fn object(measured: &Measurement, workload: Workload, device: &Device) -> Value {
    let count = |mean: f64| if mean.fract() == 0.0 { json!(mean as u64) } else { json!(mean) };
    let mut object = json!({
        "workload": workload.name(),
        "device": device.to_string(),
        "step_ms": step_ms(measured),
        "first_step_s": measured.first_step.as_secs_f64(),
        "peak_mib": peak_mib(measured),
        "steps": measured.steps,
        "dispatches": count(measured.dispatches),
        "submissions": count(measured.submissions),
        "plans_built_after_warmup": measured.plans_built,
        "pipelines_built_after_warmup": measured.pipelines_built,
    });
    let rates = [("tflops", measured.tflops), ("gb_per_s", measured.gb_per_s)].map(|(key, rate)| (key, json!(rate)));
    for (key, value) in
        rates.into_iter().chain([("size", json!(workload.size()))]).filter(|(_, value)| !value.is_null())
    {
        object[key] = value;
    }
    object
}
