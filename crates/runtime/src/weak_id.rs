//! Identifying a value without holding it.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

/// Identifies a value or a fault cell without keeping it alive, or keeping its memory from being donated. An output
/// that takes over a donated buffer has a new id.
#[derive(Clone, Debug)]
pub struct WeakId(Weak<()>);

impl WeakId {
    pub(crate) fn of(alive: &Arc<()>) -> Self {
        Self(Arc::downgrade(alive))
    }

    /// Whether anything still holds what it identifies.
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl PartialEq for WeakId {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Eq for WeakId {}

impl Hash for WeakId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ptr().hash(state);
    }
}
