//! The flags that name a machine, and the caveats that go with a prediction for one.

use std::path::{Path, PathBuf};

use clap::Args;
use tefra::machine::{self, Fit, Machine};
use tefra::{Device, Result};

use crate::output::{labelled, note};

/// What completes any machine.
#[derive(Args)]
pub struct HostOptions {
    /// The machine's host: a file, a name in `tefra machine list`, or `default` for this computer
    #[arg(long, value_name = "H", help_heading = "Machine")]
    host: Option<PathBuf>,

    /// Use a file's measurements in place of the claims beside them
    #[arg(long, help_heading = "Machine")]
    as_measured: bool,
}

impl HostOptions {
    fn complete(&self, machine: Machine) -> Result<Machine> {
        let hosted =
            self.host.iter().try_fold(machine, |machine, host| Result::Ok(machine.with_host(&machine::host(host)?)?));
        hosted.map(|machine| self.choose_figures(machine))
    }

    fn choose_figures(&self, machine: Machine) -> Machine {
        if self.as_measured { machine.as_measured() } else { machine }
    }

    /// A machine in this host.
    pub fn load(&self, machine: &Path) -> Result<Machine> {
        self.complete(Machine::load(machine)?)
    }
}

/// `--machine` and `--host`, for the commands that run or report on a step.
#[derive(Args)]
pub struct MachineOptions {
    /// Admit and predict for this machine: a file, or a name in `tefra machine list`
    #[arg(long, value_name = "M", help_heading = "Machine")]
    machine: Option<PathBuf>,

    #[command(flatten)]
    host: HostOptions,
}

impl MachineOptions {
    /// The machine, if a flag names one. A host alone is its own machine.
    pub fn load(&self) -> Result<Option<Machine>> {
        match (&self.machine, &self.host.host) {
            (Some(machine), _) => self.host.load(machine).map(Some),
            (None, Some(host)) => Ok(Some(self.host.choose_figures(machine::host(host)?))),
            (None, None) => Ok(None),
        }
    }

    /// Declares the machine on a device. A host alone leaves a GPU with the model from its report.
    pub fn declare(&self, device: &Device) -> Result<Option<Machine>> {
        let hosts_a_gpu = self.machine.is_none() && self.host.host.is_some() && device.report().index.is_some();
        let machine = if hosts_a_gpu { Some(self.host.complete(device.machine())?) } else { self.load()? };
        if let Some(machine) = &machine {
            device.set_machine(Some(machine))?;
            note(labelled("machine", machine.name()));
        }
        Ok(machine)
    }
}

/// The line that says on which unverified figures an answer rests.
pub fn unverified_note(unverified: &[String]) -> String {
    match unverified {
        [] => String::new(),
        _ => format!("\n! This rests on unverified figures: {}.", unverified.join(", ")),
    }
}

/// The lines that say what a prediction rests on, and what it leaves out.
pub fn caveats(fit: &Fit) -> String {
    fit.notices.iter().fold(unverified_note(&fit.unverified), |text, notice| format!("{text}\n! Note: {notice}."))
}
