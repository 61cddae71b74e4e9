//! Whether metrics may be collected, in the whole process.

use std::sync::Arc;

use parking_lot::Mutex;

/// Set while collection is enabled. Every other guard is a clone of this one.
static ENABLED: Mutex<Option<CollectionGuard>> = Mutex::new(None);

/// Allows collection. If it is allowed already, nothing changes.
pub fn enable() {
    ENABLED.lock().get_or_insert_with(|| CollectionGuard(Arc::new(())));
}

/// Whether collection is allowed.
pub fn is_enabled() -> bool {
    ENABLED.lock().is_some()
}

/// Forbids collection, unless there are live guards. Returns whether it is forbidden now.
pub fn disable() -> bool {
    let mut enabled = ENABLED.lock();
    enabled.take_if(|guard| Arc::strong_count(&guard.0) == 1);
    enabled.is_none()
}

/// Keeps collection enabled while it lives.
#[derive(Clone, Debug)]
pub struct CollectionGuard(Arc<()>);

impl CollectionGuard {
    /// `None` if collection is not enabled.
    pub fn take() -> Option<Self> {
        ENABLED.lock().clone()
    }
}
