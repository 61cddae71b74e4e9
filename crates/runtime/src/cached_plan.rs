//! An entry of the plan cache.

use std::sync::Arc;

use parking_lot::Mutex;
use tefra_graph::Site;
use tefra_schedule::Pricing;

use crate::recent::GraphSummary;
use crate::specialize::Specialization;

/// What all runs of a plan share.
pub(crate) struct CachedPlan {
    pub kernels: Mutex<Specialization>,
    /// Set under a declared machine.
    pub pricing: Option<Arc<Pricing>>,
    pub summary: Arc<GraphSummary>,
    /// The sites of its last logged run, which the next run shares if they are the same.
    pub sites: Mutex<Arc<[Site]>>,
    /// The bytes that a launch allocates.
    pub bytes: usize,
    /// A slower plan for when those are not left, and the room that it was made for.
    pub recomputing: Mutex<Option<(Arc<CachedPlan>, usize)>>,
}
