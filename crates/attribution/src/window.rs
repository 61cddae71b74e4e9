//! The plain data that a report is made from, and its capture from a live device.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tefra_decisions::{DecisionLog, LogEntry, Topic};
use tefra_profiler::{ClaimGuard, EventCounts, HostSpan, Profile, Profiler, Timing, now};

/// What a report says about its device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceInfo {
    /// `cpu` or `vulkan:N`.
    pub selector: String,
    /// Its name.
    pub name: String,
    /// Whether it is a Vulkan device, and so runs beside the host.
    pub is_gpu: bool,
    /// Whether its timestamps are supported and really advance.
    pub clock_advances: bool,
}

/// What one device kept of one region of a run.
#[derive(Clone, Debug, Default)]
pub struct ProfileWindow {
    /// The device.
    pub device: DeviceInfo,
    /// How the work was timed. Under [`Timing::Off`] a report counts the dispatches of `entries`, and gives no times.
    pub timing: Timing,
    /// The whole region, on the clock of the profiles. If the window is truncated, a report covers only its end.
    pub wall: Range<Duration>,
    /// The last submissions of the region, oldest first.
    pub profiles: Vec<Arc<Profile>>,
    /// The last host spans of the region, in the order of their ends.
    pub spans: Vec<HostSpan>,
    /// The last entries of the decisions log, oldest first. Every node and step that a record names must be within it.
    pub entries: Vec<LogEntry>,
    /// The submissions and spans of the region, kept or not. Where no more were offered than kept, none is missing.
    pub offered: EventCounts,
    /// The decisions of the region, kept or not.
    pub published: u64,
}

/// A flush of views alone is logged but submits nothing, so the log must be longer than the ring.
const FLUSHES_PER_SUBMISSION: usize = 4;

/// Keeps a device's ring and log on until it is dropped. Captures may overlap in any way.
pub struct Capture<'a> {
    claim: ClaimGuard<'a>,
    log: &'a DecisionLog,
    timing: Timing,
    submissions: usize,
    started: Duration,
    published: u64,
}

impl<'a> Capture<'a> {
    /// Starts a region, of which the last `submissions` are kept. Synchronize the device first.
    pub fn start(profiler: &'a Profiler, log: &'a DecisionLog, timing: Timing, submissions: usize) -> Self {
        log.claim(submissions.saturating_mul(FLUSHES_PER_SUBMISSION));
        let (published, started) = (log.published(), now());
        Self { claim: profiler.claim(timing, submissions), log, timing, submissions, started, published }
    }

    /// The region so far. Synchronize the device first.
    pub fn window(&self, device: DeviceInfo) -> ProfileWindow {
        let (mut profiles, spans, offered) = self.claim.events();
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
        self.log.release(self.submissions.saturating_mul(FLUSHES_PER_SUBMISSION));
    }
}
