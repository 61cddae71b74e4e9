//! Whether metrics may be collected, in the whole process.

use parking_lot::Mutex;

/// The number of live guards, while collection is enabled.
static GUARDS: Mutex<Option<usize>> = Mutex::new(None);

/// Allows collection. If it is allowed already, nothing changes.
pub fn enable() {
    GUARDS.lock().get_or_insert(0);
}

/// Whether collection is allowed.
pub fn is_enabled() -> bool {
    GUARDS.lock().is_some()
}

/// Forbids collection, unless there are live guards. Returns whether it is forbidden now.
pub fn disable() -> bool {
    let mut guards = GUARDS.lock();
    guards.take_if(|count| *count == 0);
    guards.is_none()
}

/// Keeps collection enabled while it lives.
#[derive(Debug)]
pub struct CollectionGuard(());

impl CollectionGuard {
    /// `None` if collection is not enabled.
    pub fn take() -> Option<Self> {
        *GUARDS.lock().as_mut()? += 1;
        Some(Self(()))
    }
}

impl Clone for CollectionGuard {
    fn clone(&self) -> Self {
        Self::take().expect("a guard keeps collection enabled")
    }
}

impl Drop for CollectionGuard {
    fn drop(&mut self) {
        *GUARDS.lock().as_mut().expect("a guard keeps collection enabled") -= 1;
    }
}
