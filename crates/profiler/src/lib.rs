//! When things ran: a ring of timed intervals for each device, in-kernel timers, and metrics. It knows a dispatch only
//! by its id, and nothing of plans or decisions.

mod interval;
pub mod metrics;
mod probe;
mod ring;
mod statistics;
mod timers;

pub use interval::{HostActivity, HostSpan, Interval, Profile, SubmissionId, now};
pub use probe::{Probe, ProbeRequest, Sample};
pub use ring::{ClaimGuard, EventCounts, Profiler, ProfilerEvent, Timing};
pub use statistics::Statistics;
pub use timers::{KernelTimes, Region, RegionCounters, ShaderClock, Waves};
