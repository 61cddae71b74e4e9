//! The flags that record a command's run.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use serde_json::json;
use tefra::internal::{forbid_data, parse_steps};
use tefra::ranks::World;
use tefra::trace::{Flight, FlightRecorder, Recorder, Recording};
use tefra_models::flags::at_least_one;

use crate::output::{Report, insist, labelled};

#[derive(Args)]
#[command(next_help_heading = "Recording")]
pub struct RecordOptions {
    /// Record the steps to a trace, for `tefra trace`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,

    /// Record only these steps, counted from 1: 30, 30-40, or 30-
    #[arg(long, value_name = "A-B", requires = "record", value_parser = parse_steps)]
    record_steps: Option<RangeInclusive<u64>>,

    /// Leave all data out of the trace
    #[arg(long, requires = "record", conflicts_with = "flight_recorder")]
    structure_only: bool,

    /// Store each step's values in full until the trace has this many MiB of tensors [default: 256, or 0 on the CPU]
    #[arg(long, value_name = "MIB", requires = "record", conflicts_with = "structure_only")]
    value_budget: Option<u32>,

    /// Write the last steps to a trace if the loss stops being finite
    #[arg(long, value_name = "FILE")]
    flight_recorder: Option<PathBuf>,

    /// The least number of steps that it keeps [default: 16]
    #[arg(long, value_name = "N", requires = "flight_recorder", value_parser = at_least_one)]
    flight_steps: Option<usize>,
}

/// What [`RecordOptions::start`] has started.
pub struct Recorders {
    recording: Option<(PathBuf, Recording)>,
    flight: Option<Flight>,
}

/// What came of a recording.
pub struct Recorded(Option<(PathBuf, tefra::Result<()>)>);

impl RecordOptions {
    /// Extends `--structure-only` to the recorders that variables start. They start when a device is first opened.
    pub fn restrict_variables(&self) {
        if self.structure_only {
            forbid_data();
        }
    }

    /// Starts recording, before the step with this number. Each of several ranks has a file of its own.
    pub fn start(&self, next_step: usize, world: &World) -> tefra::Result<Recorders> {
        let record = |path: &PathBuf| {
            let mut recorder = Recorder::new(path).first_step(next_step as u64).structure_only(self.structure_only);
            if let Some(steps) = self.record_steps.clone() {
                recorder = recorder.steps(steps);
            }
            if let Some(mebibytes) = self.value_budget {
                recorder = recorder.value_budget(u64::from(mebibytes) << 20);
            }
            recorder.start().map(|recording| (path.clone(), recording))
        };
        let arm = |path: &PathBuf| {
            let recorder = FlightRecorder::new(path).first_step(next_step as u64);
            self.flight_steps.iter().fold(recorder, |recorder, &steps| recorder.steps(steps as u64)).start()
        };
        let own = |path: &Option<PathBuf>| path.as_ref().map(|path| world.own_path(path));
        let flight = own(&self.flight_recorder).as_ref().map(arm).transpose()?;
        Ok(Recorders { recording: own(&self.record).as_ref().map(record).transpose()?, flight })
    }
}

impl Recorders {
    /// Ends the files. A failure is told at once, and does not cost the run its results.
    pub fn finish(self) -> Recorded {
        // A flight recorder says for itself what it has written.
        drop(self.flight);
        let recorded = self.recording.map(|(path, recording)| (path, recording.finish()));
        if let Some((_, Err(error))) = &recorded {
            insist(format_args!("error: {error}"));
        }
        Recorded(recorded)
    }
}

impl Recorded {
    /// Adds the trace, or its failure, to a command's result.
    pub fn add_to(self, mut report: Report) -> Report {
        match self.0 {
            None => {}
            Some((path, Ok(()))) => {
                report.text += &format!("\n{}", labelled("trace", path.display()));
                report.json["trace"] = json!(path.display().to_string());
            }
            Some((_, Err(error))) => {
                report.json["trace_error"] = json!(error.to_string());
                report.status = ExitCode::FAILURE;
            }
        }
        report
    }
}
