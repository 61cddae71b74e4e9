//! Running a trace again.

mod check;
mod fit;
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
use tefra_runtime::{Device, Result};

use self::player::Player;
use crate::Trace;
use crate::display::{Escaped, counted};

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
        self.errors.iter().try_for_each(|error| write!(f, "\nReproduced: {}", Escaped(error)))
    }
}

impl Trace {
    /// Schedules and runs every flush on a device. A trace of structure only runs on zeros.
    pub fn replay(&self, device: Device) -> Result<Replayed> {
        let (started, mut player) = (Instant::now(), Player::new(self)?);
        while let Some(flush) = player.next_flush()? {
            let inputs = player.take_inputs(&flush, device)?;
            player.launch(&flush, device, &inputs)?;
        }
        let errors = player.finish()?;
        device.synchronize()?;
        let (steps, flushes) = (self.summary().steps, self.summary().flushes);
        Ok(Replayed { device: device.to_string(), steps, flushes, seconds: started.elapsed().as_secs_f64(), errors })
    }
}
