//! Who wants samples or markers from a device's launches.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use slotmap::{DefaultKey, SlotMap};
use tefra_profiler::{ProbeRequest, Sample};

type Listener = Arc<dyn Fn(&[Sample]) + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Subscribers {
    pub listeners: SlotMap<DefaultKey, (ProbeRequest, Listener)>,
    /// The open markers, and one more under `TEFRA_MARKERS`.
    pub markers: usize,
}

impl Subscribers {
    /// All that the listeners want; `None` if one launch cannot collect it.
    pub fn wanted(&self) -> Option<ProbeRequest> {
        self.listeners.values().try_fold(ProbeRequest::default(), |all, (wanted, _)| all.and(wanted))
    }
}

/// A device's subscribers. While there are none, a launch pays one atomic load.
#[derive(Default)]
pub(crate) struct Inspection {
    is_on: AtomicBool,
    subscribers: Mutex<Subscribers>,
}

impl Inspection {
    pub fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Subscribers) -> T) -> T {
        let subscribers = &mut *self.subscribers.lock();
        let result = change(subscribers);
        self.is_on.store(subscribers.markers > 0 || !subscribers.listeners.is_empty(), Ordering::Relaxed);
        result
    }
}
