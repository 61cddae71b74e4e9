//! Running a trace again.

mod check;
mod fused;
mod mismatch;
mod nan;
mod op_runner;
mod player;
mod stored;
mod taint;
mod tolerance;

use std::fmt;
use std::time::Instant;

pub use mismatch::{Checked, Element, Mismatch, MismatchKind};
pub use nan::{InputRange, NonFinite};
use serde::Serialize;
use tefra_attribution::printable;
use tefra_machine::Machine;
use tefra_predict::{DryRun, Fit};
use tefra_runtime::{Device, Result};

use self::player::Player;
use crate::Trace;
use crate::display::counted;

/// What a replay did.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Replayed {
    /// The device that ran it.
    pub device: String,
    /// The steps that ran.
    pub steps: u64,
    /// The flushes that ran.
    pub flushes: u64,
    /// The time that it took.
    pub seconds: f64,
    /// The errors that it reproduced, in words: flushes that failed as they did when recorded, and bad indices.
    pub errors: Vec<String>,
}

impl fmt::Display for Replayed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (steps, flushes) = (counted(self.steps, "step"), counted(self.flushes, "flush"));
        write!(f, "Replayed {steps} ({flushes}) on {} in {:.2} s.", self.device, self.seconds)?;
        self.errors.iter().try_for_each(|error| write!(f, "\nReproduced: {}", printable(error)))
    }
}

impl Trace {
    /// Schedules every flush for a machine. Nothing is computed, and no tensor is read from the file.
    pub fn fit(&self, machine: &Machine) -> Result<Fit> {
        let dry_run = DryRun::new(machine)?;
        Player::for_planning(self)?.run_all(dry_run.device())?;
        let mut fit = dry_run.finish();
        if self.summary.devices.len() > 1 {
            fit.notices.push("the trace has several devices, all of whose work is counted on this one".into());
        }
        Ok(fit)
    }

    /// Schedules and runs every flush on a device. A trace of structure only runs on zeros.
    pub fn replay(&self, device: Device) -> Result<Replayed> {
        let started = Instant::now();
        let errors = Player::new(self)?.run_all(device)?;
        device.synchronize()?;
        let (steps, flushes) = (self.summary.steps, self.summary.flushes);
        Ok(Replayed { device: device.to_string(), steps, flushes, seconds: started.elapsed().as_secs_f64(), errors })
    }
}
