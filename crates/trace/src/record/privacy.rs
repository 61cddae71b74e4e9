//! The process-wide switch that keeps user data out of traces.

use std::sync::atomic::{AtomicBool, Ordering};

use tefra_plan::settings;
use tefra_runtime::Result;

static IS_DATA_FORBIDDEN: AtomicBool = AtomicBool::new(false);

/// Does what `TEFRA_RECORD_STRUCTURE_ONLY=1` does, for the recorders that start from now on.
pub fn forbid_data() {
    IS_DATA_FORBIDDEN.store(true, Ordering::Relaxed);
}

pub fn is_data_forbidden() -> Result<bool> {
    Ok(settings::switch("TEFRA_RECORD_STRUCTURE_ONLY", false)? || IS_DATA_FORBIDDEN.load(Ordering::Relaxed))
}
