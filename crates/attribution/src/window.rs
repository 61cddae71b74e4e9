//! The plain data that a report is made from.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tefra_decisions::LogEntry;
use tefra_profiler::{EventCounts, HostSpan, Profile, Timing};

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
