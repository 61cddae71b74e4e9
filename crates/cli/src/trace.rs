//! `tefra trace`.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand, ValueEnum};
use serde_json::json;
use tefra::internal::parse_steps;
use tefra::profile::{self, Format, Session};
use tefra::trace::Trace;
use tefra_files::{OutputKind, write_output};

use crate::machine_options::MachineOptions;
use crate::options::{DeviceOption, check_output, is_same_file};
use crate::output::{Failure, Outcome, Report, note};
use crate::profile::ProfileOptions;

/// Look into a recorded run: report on it, replay it, compare it, find a NaN
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra train cnn --steps 50 --record run.trace\n  tefra trace show run.trace")]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// Run the custom kernels that the trace carries. They are code: allow it only for a file that you trust
    #[arg(long, global = true, display_order = 99)]
    allow_custom_kernels: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Say what a trace holds
    #[command(after_help = "Example:\n  tefra trace show run.trace")]
    Show {
        /// The trace
        file: PathBuf,
    },
    /// Say where the recorded run's time went, and why
    #[command(after_help = "Example:\n  tefra trace report run.trace --steps 10-")]
    Report(Selection),
    /// Write the report as a timeline or a page, or a step's graph for Graphviz
    #[command(after_help = "Example:\n  tefra trace export run.trace --format html --out run.html")]
    Export(Export),
    /// Schedule and run a trace again, on any device
    #[command(after_help = "Example:\n  tefra trace replay run.trace --device vulkan --check")]
    Replay(Replay),
    /// Replay a trace once for each set of metrics, and join their values by dispatch
    #[command(
        after_help = "Example:\n  tefra trace metrics run.trace --metrics time.isolated,rate.flops --html run.html"
    )]
    Metrics(crate::metrics::Replays),
    /// Show what changed in structure, decisions, time and values, largest first
    #[command(after_help = "Example:\n  tefra trace diff before.trace after.trace")]
    Diff {
        /// The trace from before
        a: PathBuf,
        /// The trace from after
        b: PathBuf,
    },
    /// Put the traces of one job's ranks side by side, and name the rank that the others wait for
    #[command(after_help = "Example:\n  tefra trace merge run.rank*.trace --steps 5- --out ranks.json")]
    Merge(Merge),
    /// Name the first operation that made a NaN or an infinity which mattered
    #[command(after_help = "Example:\n  tefra trace find-nan crash.trace")]
    FindNan {
        /// The trace
        file: PathBuf,

        #[command(flatten)]
        device: DeviceOption,
    },
}

#[derive(Args)]
struct Selection {
    /// The trace
    file: PathBuf,

    /// Only these steps: 30, 30-40, or 30-
    #[arg(long, value_name = "A-B", value_parser = parse_steps)]
    steps: Option<RangeInclusive<u64>>,

    /// Which of the recorded devices, as `trace show` names it [default: the busiest]
    #[arg(long, value_name = "DEVICE")]
    recorded_on: Option<String>,

    #[command(flatten)]
    machine: MachineOptions,
}

#[derive(Args)]
struct Merge {
    /// The ranks' traces, in any order
    #[arg(required = true, num_args = 2..)]
    files: Vec<PathBuf>,

    /// Only these steps: 30, 30-40, or 30-
    #[arg(long, value_name = "A-B", value_parser = parse_steps)]
    steps: Option<RangeInclusive<u64>>,

    /// Write the timelines of all ranks on one clock, for ui.perfetto.dev
    #[arg(long, value_name = "F")]
    out: Option<PathBuf>,
}

#[derive(Args)]
struct Export {
    #[command(flatten)]
    selection: Selection,

    /// The form of the file
    #[arg(long)]
    format: ExportFormat,

    /// The file to write
    #[arg(long, value_name = "F")]
    out: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum ExportFormat {
    /// A timeline, for ui.perfetto.dev
    Perfetto,
    /// One page that needs nothing else
    Html,
    /// The graphs of one step, the last unless --steps names another
    Dot,
}

#[derive(Args)]
struct Replay {
    /// The trace
    file: PathBuf,

    /// Demand the recorded bits on the same device and driver; elsewhere, compare with the CPU or the stored values
    #[arg(long, conflicts_with = "ProfileOptions")]
    check: bool,

    #[command(flatten)]
    device: DeviceOption,

    #[command(flatten)]
    machine: MachineOptions,

    #[command(flatten)]
    profile: ProfileOptions,
}

/// Opens traces, and keeps their warnings for the result.
struct Opener {
    allows_custom_kernels: bool,
    warnings: Vec<String>,
}

impl Opener {
    fn open(&mut self, path: &Path) -> tefra::Result<Trace> {
        let trace = Trace::open(path)?;
        for warning in trace.summary().warnings.iter().map(|warning| format!("{}: {warning}", path.display())) {
            note(format_args!("warning: {warning}"));
            self.warnings.push(warning);
        }
        Ok(if self.allows_custom_kernels { trace.allow_custom_kernels() } else { trace })
    }
}

impl Selection {
    fn report(&self, trace: Trace) -> tefra::Result<profile::Report> {
        let trace = self.machine.load()?.iter().fold(trace, Trace::with_machine);
        let steps = self.steps.clone().unwrap_or(0..=u64::MAX);
        match &self.recorded_on {
            Some(selector) => trace.report_on(selector, steps),
            None => trace.report(steps),
        }
    }
}

fn refuse_overwriting(trace: &Path, out: &Path) -> Result<(), Failure> {
    if is_same_file(out, trace) {
        return Err(Failure::Usage(format!("--out {} would overwrite the trace", out.display())));
    }
    Ok(())
}

fn merge(Merge { files, steps, out }: Merge, opener: &mut Opener) -> Outcome {
    out.iter().try_for_each(|out| files.iter().try_for_each(|file| refuse_overwriting(file, out)))?;
    out.iter().try_for_each(|out| check_output(out, OutputKind::Timeline))?;
    let traces = files.iter().map(|file| opener.open(file)).collect::<tefra::Result<Vec<_>>>()?;
    let merged = Trace::merge(&traces, steps.unwrap_or(0..=u64::MAX))?;
    let mut report = Report::of(&merged);
    if let Some(out) = out {
        let written = write_output(&out, |to| merged.write_perfetto(to));
        written.map_err(|cause| tefra::Error::io(&out, cause))?;
        report.text += &format!("\nWrote {}.", out.display());
        report.json["out"] = json!(out.display().to_string());
    }
    Ok(report)
}

fn export(Export { selection, format, out }: Export, opener: &mut Opener) -> Outcome {
    refuse_overwriting(&selection.file, &out)?;
    let kind = match format {
        ExportFormat::Perfetto => OutputKind::Timeline,
        ExportFormat::Html => OutputKind::Page,
        ExportFormat::Dot => OutputKind::Graph,
    };
    check_output(&out, kind)?;
    let trace = opener.open(&selection.file)?;
    let save = |trace, format| selection.report(trace)?.save(format, &out).map_err(tefra::Error::from);
    match (format, &selection.steps) {
        (ExportFormat::Perfetto, _) => save(trace, Format::Perfetto)?,
        (ExportFormat::Html, _) => save(trace, Format::Html)?,
        (ExportFormat::Dot, Some(steps)) if steps.start() != steps.end() => {
            return Err(Failure::Usage("--format dot draws one step; name one, as in --steps 30".into()));
        }
        (ExportFormat::Dot, steps) => {
            let dot = trace.to_dot(steps.as_ref().map(|steps| *steps.start()))?;
            write_output(&out, |to| to.write_all(dot.as_bytes())).map_err(|cause| tefra::Error::io(&out, cause))?;
        }
    }
    Ok(Report::new(format!("Wrote {}.", out.display()), json!({ "out": out.display().to_string() })))
}

fn replay(arguments: Replay, opener: &mut Opener) -> Outcome {
    let trace = opener.open(&arguments.file)?;
    let device = arguments.device.open()?;
    arguments.machine.declare(&device)?;
    if arguments.check {
        let checked = trace.check(&device)?;
        return Ok(Report::of(&checked).succeeds_if(checked.passed));
    }
    let session = arguments.profile.start(&device)?;
    let mut report = Report::of(&trace.replay(&device)?);
    arguments.profile.attach(session.map(Session::finish).transpose()?, &mut report);
    Ok(report)
}

fn find_nan(trace: &Trace, device: &DeviceOption) -> Outcome {
    let device = device.open()?;
    let found = trace.find_nan(&device)?;
    let mut text = found.as_ref().map_or("No NaN or infinity reached a result.".into(), ToString::to_string);
    let name = device.report().name;
    if found.is_none() && trace.summary().devices.iter().any(|recorded| recorded.name != name) {
        text += "\nThe trace was recorded on another device; if there was one there, search there.";
    }
    Ok(Report::new(text, json!({ "device": device.to_string(), "found": found.is_some(), "first": found })))
}

pub fn run(arguments: Arguments) -> Outcome {
    // A TEFRA_RECORD that is still set is meant for the run, and not for the reading of its trace.
    tefra::internal::ignore_environment();
    let mut opener = Opener { allows_custom_kernels: arguments.allow_custom_kernels, warnings: Vec::new() };
    let mut report = match arguments.command {
        Command::Show { file } => Report::of(opener.open(&file)?.summary()),
        Command::Report(selection) => Report::of(&selection.report(opener.open(&selection.file)?)?),
        Command::Export(arguments) => export(arguments, &mut opener)?,
        Command::Merge(arguments) => merge(arguments, &mut opener)?,
        Command::Replay(arguments) => replay(arguments, &mut opener)?,
        Command::Metrics(arguments) => crate::metrics::replay(&arguments, &opener.open(&arguments.file)?)?,
        Command::Diff { a, b } => Report::of(&opener.open(&a)?.diff(&opener.open(&b)?)?),
        Command::FindNan { file, device } => find_nan(&opener.open(&file)?, &device)?,
    };
    report.json["warnings"] = json!(opener.warnings);
    Ok(report)
}
