//! Scheduling a trace for a machine.

use tefra_machine::Machine;
use tefra_predict::{DryRun, Fit};
use tefra_runtime::Result;

use super::player::Player;
use crate::Trace;

impl Trace {
    /// Schedules every flush for a machine. Nothing is computed, and no tensor is read from the file.
    pub fn fit(&self, machine: &Machine) -> Result<Fit> {
        let (dry_run, mut player) = (DryRun::new(machine)?, Player::for_planning(self)?);
        while let Some(flush) = player.next_flush()? {
            let inputs = player.take_inputs(&flush, dry_run.device())?;
            player.launch(&flush, dry_run.device(), &inputs)?;
        }
        drop(player);
        let mut fit = dry_run.finish();
        if self.summary().devices.len() > 1 {
            fit.notices.push("the trace has several devices, all of whose work is counted on this one".into());
        }
        Ok(fit)
    }
}
