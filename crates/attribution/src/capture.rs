//! Capturing a profile window from a live device.

use std::time::Duration;

use tefra_decisions::{DecisionLog, LogEntry, Topic};
use tefra_profiler::{EventCounts, Profiler, Timing, now};

use crate::{DeviceInfo, ProfileWindow};

/// A flush of views alone is logged but submits nothing, so the log must be longer than the ring.
const FLUSHES_PER_SUBMISSION: usize = 4;

/// Keeps a device's ring and log on until it is dropped. Captures may overlap in any way.
pub struct Capture<'a> {
    profiler: &'a Profiler,
    log: &'a DecisionLog,
    timing: Timing,
    submissions: usize,
    started: Duration,
    offered: EventCounts,
    published: u64,
}

impl<'a> Capture<'a> {
    /// Starts a region, of which the last `submissions` are kept. Synchronize the device first.
    pub fn start(profiler: &'a Profiler, log: &'a DecisionLog, timing: Timing, submissions: usize) -> Self {
        log.claim(submissions.saturating_mul(FLUSHES_PER_SUBMISSION));
        let (published, started) = (log.published(), now());
        let offered = profiler.claim(timing, submissions);
        Self { profiler, log, timing, submissions, started, offered, published }
    }

    /// The region so far. Synchronize the device first.
    pub fn window(&self, device: DeviceInfo) -> ProfileWindow {
        let (mut profiles, spans, offered) = self.profiler.since(self.offered);
        let wall = self.started..now();
        profiles.drain(..profiles.len().saturating_sub(self.submissions));

        let (mut entries, published) = self.log.since(self.published);
        let mut published = published - self.published;
        let is_choice =
            |entry: &LogEntry| matches!(entry, LogEntry::Single(decision) if decision.topic == Topic::Device);
        if let Some(choice) = self.log.choice_of_device().filter(|_| !entries.iter().any(is_choice)) {
            entries.insert(0, LogEntry::Single(choice));
            published += 1;
        }
        ProfileWindow { device, timing: self.timing, wall, profiles, spans, entries, offered, published }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        self.profiler.release(self.timing, self.submissions);
        self.log.release(self.submissions.saturating_mul(FLUSHES_PER_SUBMISSION));
    }
}
