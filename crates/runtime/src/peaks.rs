//! Peak memory within any number of regions, which may overlap.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};
use slotmap::{DefaultKey, SlotMap};

use crate::Device;

#[derive(Default)]
pub(crate) struct Peaks {
    /// The peak since a region last began or was read. An allocation updates only this, and so takes no lock.
    recent: AtomicU64,
    regions: Mutex<SlotMap<DefaultKey, u64>>,
}

impl Peaks {
    pub fn raise(&self, live: u64) {
        self.recent.fetch_max(live, Ordering::Relaxed);
    }
}

impl Device {
    /// Starts tracking peak memory over a region.
    pub fn track_peak(self) -> PeakTracker {
        PeakTracker(self, self.region_peaks().insert(self.0.counters.live_bytes.get()))
    }

    /// Folds the recent peak into the open regions, and resets it.
    fn region_peaks(self) -> MutexGuard<'static, SlotMap<DefaultKey, u64>> {
        let mut regions = self.0.peaks.regions.lock();
        let recent = self.0.peaks.recent.swap(0, Ordering::Relaxed).max(self.0.counters.live_bytes.get());
        regions.values_mut().for_each(|peak| *peak = recent.max(*peak));
        regions
    }
}

/// Tracks a device's peak memory until it is dropped. It does not touch the device's own `peak_bytes`.
pub struct PeakTracker(Device, DefaultKey);

impl PeakTracker {
    /// The most bytes that have been live since tracking began.
    pub fn peak(&self) -> u64 {
        self.0.region_peaks()[self.1]
    }
}

impl Drop for PeakTracker {
    fn drop(&mut self) {
        self.0.0.peaks.regions.lock().remove(self.1);
    }
}
