//! Applies the autotuner's tiles. The scheduler measures nothing, and accepts only tiles that leave the bits unchanged.

use std::sync::Arc;

use tefra_decisions::{Decision, Topic};
use tefra_plan::{Capabilities, KernelKind, Tile};

use crate::{Schedule, ScheduleError, explain, tile_candidates};

/// The tile that a step is to have, with the words of its decision.
#[derive(Clone, Debug)]
pub struct TunedTile {
    /// One of the step's [`tile_candidates`].
    pub tile: Tile,
    /// The other candidates.
    pub instead_of: String,
    /// Why it was chosen.
    pub because: String,
}

impl Schedule {
    /// Gives these steps these tiles.
    pub fn retile(&mut self, capabilities: &Capabilities, winners: &[(usize, TunedTile)]) -> Result<(), ScheduleError> {
        for (number, TunedTile { tile, instead_of, because }) in winners {
            let step = &mut self.plan.steps[*number];
            let admitted = capabilities.gpu.as_ref().is_some_and(|gpu| tile_candidates(gpu, step).contains(tile));
            match &mut step.kind {
                KernelKind::Gemm(gemm) if admitted => gemm.tile = Some(*tile),
                _ => return Err(ScheduleError::Unsound(format!("step {number} was to get {tile}, not meant for it"))),
            }
            if !self.is_explained {
                continue;
            }
            let chosen = explain::kernel_decision(step, capabilities).chosen;
            let old = Arc::make_mut(&mut self.explanation)
                .choices
                .iter_mut()
                .find(|old| old.step == Some(*number) && old.decision.topic == Topic::Kernel);
            old.expect("every step has its choice of kernel").decision =
                Decision::new(Topic::Kernel, chosen, instead_of, because);
        }
        self.tuned_tiles.extend_from_slice(winners);
        Ok(())
    }
}
