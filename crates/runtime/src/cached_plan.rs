//! An entry of the plan cache.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tefra_graph::Site;
use tefra_plan::{Program, Sizes};
use tefra_schedule::{Pricing, Schedule};

use crate::recent::GraphSummary;

/// A schedule, with the programs that the back end compiled from it.
pub(crate) struct CachedPlan {
    pub schedule: Schedule,
    /// Set under a declared machine.
    pub pricing: Option<Arc<Pricing>>,
    pub general: Program,
    /// The program with its sizes compiled in, and its schedule if the tuner changed that.
    pub specialized: OnceLock<(Option<Schedule>, Program)>,
    pub runs: AtomicUsize,
    pub summary: Arc<GraphSummary>,
    /// The sites of its last logged run, which the next run shares if they are the same.
    pub sites: Mutex<Arc<[Site]>>,
}

impl CachedPlan {
    /// The specialized program once there is one, and until then the general one.
    pub fn best(&self) -> (&Schedule, &Program, Sizes) {
        match self.specialized.get() {
            Some((tuned, program)) => (tuned.as_ref().unwrap_or(&self.schedule), program, Sizes::Specialized),
            None => (&self.schedule, &self.general, Sizes::RunTime),
        }
    }
}
