//! `tefra machine`.

mod fit;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand};
use serde_json::json;
use tefra::machine::{Bytes, Figure, Machine, Probe, Quantity};
use tefra_files::{OutputKind, write_output};

use crate::machine_options::{HostOptions, unverified_note};
use crate::options::{DeviceOption, check_output, seconds};
use crate::output::{Failure, Outcome, Report, labelled, note, table};

/// Ask a machine file: will it fit, and how fast will it run?
#[derive(Args)]
#[command(after_help = "Examples:\n  tefra machine list\n  tefra machine fit resnet18 --machine h100,rtx-4090")]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the machines that are built in
    #[command(after_help = "Example:\n  tefra machine list")]
    List,
    /// Check a machine, and show its figures with their sources
    #[command(after_help = "Example:\n  tefra machine check mine.vx --host default")]
    Check(Subject),
    /// Find the cheapest route between two spaces, and its time
    #[command(after_help = "Example:\n  tefra machine route h100 --from CPU_DRAM --to HBM --bytes 1GiB")]
    Route {
        #[command(flatten)]
        subject: Subject,

        /// The space that the bytes leave
        #[arg(long, value_name = "A")]
        from: String,

        /// The space that they enter
        #[arg(long, value_name = "B")]
        to: String,

        /// How many: 4096, or a size such as 1.5GiB
        #[arg(long, value_name = "N")]
        bytes: Bytes,
    },
    /// Say whether tensors fit a space at once, and by what margin
    #[command(after_help = "Example:\n  tefra machine admit h100 --bytes 60GiB --bytes 30GiB")]
    Admit {
        #[command(flatten)]
        subject: Subject,

        /// The space [default: the main one]
        #[arg(long, value_name = "S")]
        space: Option<String>,

        /// The size of a tensor; repeat it for each
        #[arg(long, value_name = "N", required = true)]
        bytes: Vec<Bytes>,
    },
    /// Measure a device of this computer, and write its machine file
    #[command(after_help = "Example:\n  tefra machine probe --out mine.vx")]
    Probe {
        /// The file to write
        #[arg(long, value_name = "F")]
        out: PathBuf,

        /// About how long each of a figure's five timed windows lasts
        #[arg(long, value_name = "SECONDS", default_value = "0.05", value_parser = seconds)]
        window: Duration,

        #[command(flatten)]
        device: DeviceOption,
    },
    Fit(Box<fit::Arguments>),
}

#[derive(Args)]
struct Subject {
    /// A file, or a name in `tefra machine list`
    #[arg(value_name = "M")]
    machine: PathBuf,

    #[command(flatten)]
    host: HostOptions,
}

fn list() -> tefra::Result<Report> {
    let machines = Machine::fleet().map(Machine::load).collect::<Result<Vec<_>, _>>()?;
    let shown = |figure: Option<Quantity>| figure.map_or("-".into(), |figure| figure.to_string());
    let unverified = |machine: &Machine| machine.figures().iter().filter(|figure| !figure.is_verified()).count();
    let row = |machine: &Machine| {
        let rate = |dtype| machine.compute().and_then(|compute| compute.rates.get(dtype).copied().map(Quantity::Rate));
        [
            machine.name().into(),
            machine.main().capacity.map_or("-".into(), Bytes::rounded),
            shown(machine.main().bandwidth.map(Quantity::Bandwidth)),
            shown(rate("f32")),
            shown(rate("bf16")),
            format!("{} of {}", unverified(machine), machine.figures().len()),
            machine.title().unwrap_or_default(),
        ]
    };
    let headings = ["name", "memory", "bandwidth", "f32", "bf16", "unverified", ""].map(String::from);
    let object = |machine: &Machine| {
        json!({
            "name": machine.name(),
            "title": machine.title(),
            "capacity_bytes": machine.main().capacity,
            "unverified_figures": unverified(machine),
        })
    };
    let text = table(std::iter::once(headings).chain(machines.iter().map(row)));
    Ok(Report::new(text, json!({ "machines": machines.iter().map(object).collect::<Vec<_>>() })))
}

fn describe(machine: &Machine) -> Report {
    let row = |figure: &Figure| {
        let evidence = match (&figure.measured, figure.source.as_deref().unwrap_or("no source")) {
            (Some(measured), _) if figure.is_verified() => format!("measured: {}", measured.method),
            (Some(measured), source) => {
                format!("unverified ({source}); measured {}: {}", measured.value, measured.method)
            }
            (None, source) => format!("unverified ({source})"),
        };
        [figure.name.clone(), figure.value.to_string(), evidence]
    };
    let spaces: Vec<_> = machine.spaces().iter().map(|space| space.name.as_str()).collect();
    let mut lines = vec![
        labelled("machine", format_args!("{} is coherent", machine.name())),
        labelled("spaces", format_args!("{}; the main one is {}", spaces.join(", "), machine.main().name)),
    ];
    if machine.compute().is_none() {
        lines.push(labelled("note", "no Compute block: predictions count memory only"));
    }
    let text = format!("{}\n\n{}", lines.join("\n"), table(machine.figures().iter().map(row)));
    Report::new(text.trim_end().into(), json!(machine))
}

fn probe(out: &Path, window: Duration, device: &DeviceOption) -> Outcome {
    check_output(out, OutputKind::Probe)?;
    let device = device.open()?;
    note(labelled("probing", "leave the computer alone until this ends"));
    let machine = Probe::new().window(window).run(&device)?;
    write_output(out, |to| write!(to, "{machine}")).map_err(|cause| tefra::Error::io(out, cause))?;
    let mut report = describe(&machine);
    report.text += &format!("\n\nWrote {}.", out.display());
    report.json["out"] = json!(out.display().to_string());
    Ok(report)
}

pub fn run(arguments: Arguments) -> Outcome {
    // A TEFRA_RECORD that is still set is meant for the run, and not for the reading of its trace.
    tefra::internal::ignore_environment();
    let failed = |error: tefra::machine::MachineError| Failure::Failed(error.to_string());
    match arguments.command {
        Command::List => Ok(list()?),
        Command::Check(Subject { machine, host }) => Ok(describe(&host.load(&machine)?)),
        Command::Route { subject: Subject { machine, host }, from, to, bytes } => {
            let route = host.load(&machine)?.route(&from, &to, bytes).map_err(failed)?;
            let exactly = route.picoseconds.map_or(String::new(), |time| format!(" ({} ps)", time.0));
            Ok(Report::new(format!("{route}{exactly}{}", unverified_note(&route.unverified)), json!(route)))
        }
        Command::Admit { subject: Subject { machine, host }, space, bytes } => {
            let machine = host.load(&machine)?;
            let admission = machine.admit(space.as_ref().unwrap_or(&machine.main().name), bytes).map_err(failed)?;
            let unverified = machine.unverified([format!("{}.capacity", admission.space).as_str()]);
            let mut report = Report::new(format!("{admission}{}", unverified_note(&unverified)), json!(admission));
            report.json["unverified"] = json!(unverified);
            Ok(report.succeeds_if(admission.admitted))
        }
        Command::Probe { out, window, device } => probe(&out, window, &device),
        Command::Fit(arguments) => fit::run(*arguments),
    }
}
