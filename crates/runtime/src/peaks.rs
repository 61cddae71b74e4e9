//! Peak memory within any number of regions, which may overlap.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};
use slotmap::{DefaultKey, SlotMap};
use tefra_plan::Counters;

pub(crate) struct Peaks {
    counters: Arc<Counters>,
    /// The peak since a region last began or was read. An allocation updates only this, and so takes no lock.
    recent: AtomicU64,
    regions: Mutex<SlotMap<DefaultKey, u64>>,
}

impl Peaks {
    pub fn new(counters: Arc<Counters>) -> Self {
        Self { counters, recent: AtomicU64::new(0), regions: Mutex::default() }
    }

    pub fn raise(&self, live: u64) {
        self.recent.fetch_max(live, Ordering::Relaxed);
    }

    /// Folds the recent peak into the open regions, and resets it.
    fn updated_regions(&self) -> MutexGuard<'_, SlotMap<DefaultKey, u64>> {
        let mut regions = self.regions.lock();
        let recent = self.recent.swap(0, Ordering::Relaxed).max(self.counters.live_bytes.get());
        regions.values_mut().for_each(|peak| *peak = recent.max(*peak));
        regions
    }

    pub fn track(&'static self) -> PeakTracker {
        PeakTracker(self, self.updated_regions().insert(self.counters.live_bytes.get()))
    }
}

/// Tracks a device's peak memory until it is dropped. It does not touch the device's own `peak_bytes`.
pub struct PeakTracker(&'static Peaks, DefaultKey);

impl PeakTracker {
    /// The most bytes that have been live since tracking began.
    pub fn peak(&self) -> u64 {
        self.0.updated_regions()[self.1]
    }
}

impl Drop for PeakTracker {
    fn drop(&mut self) {
        self.0.regions.lock().remove(self.1);
    }
}
