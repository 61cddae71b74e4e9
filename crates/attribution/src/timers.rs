//! The report of in-kernel timers.

use serde::Serialize;
use tefra_profiler::{KernelTimes, ShaderClock};

/// Where the time went inside kernels. It displays as tables for a terminal, and serializes under the names of its
/// fields.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TimerReport {
    /// The clock whose ticks the figures are; absent if the device has none, and then nothing was timed.
    pub clock: Option<ShaderClock>,
    /// What to know before trusting the figures, in words.
    pub notices: Vec<String>,
    /// Each kernel that has marks and ran, those with the most ticks first.
    pub kernels: Vec<KernelTimes>,
}

pub(crate) fn ticks(kernel: &KernelTimes) -> u64 {
    kernel.regions.iter().map(|region| region.total).fold(0, u64::saturating_add)
}

impl TimerReport {
    /// `clock` is the device's, or why it has none.
    #[doc(hidden)]
    pub fn new(clock: Result<ShaderClock, &str>, mut kernels: Vec<KernelTimes>) -> Self {
        let opaque: Vec<_> = kernels.extract_if(.., |kernel| kernel.is_opaque).map(|kernel| kernel.kernel).collect();
        kernels.sort_by_key(|kernel| std::cmp::Reverse(ticks(kernel)));
        let mut notices = Vec::from_iter(match clock {
            Err(why) => Some(format!("No shader clock, so no region was timed: {why}.")),
            Ok(_) if kernels.is_empty() => Some("No kernel with timer marks ran.".into()),
            Ok(ShaderClock { nanoseconds_per_tick: None, .. }) => {
                Some("Ticks only: the shader clock could not be calibrated against timestamps.".into())
            }
            Ok(_) => None,
        });
        if !opaque.is_empty() {
            let advice = "TEFRA_NATIVE=0 runs SPIR-V kernels in their place";
            notices.push(format!("Timers cannot see into PTX kernels: {}. {advice}.", opaque.join(", ")));
        }
        for kernel in &kernels {
            notices.extend(kernel.regions.iter().filter(|region| region.saturated).map(|region| {
                let (name, kernel) = (&region.name, &kernel.kernel);
                format!("A pass through {name} in {kernel} took 2^32 ticks or more, so its extremes and deviation are too low.")
            }));
        }
        Self { clock: clock.ok(), notices, kernels }
    }

    /// The kernel with the most ticks of those whose label starts with this.
    pub fn kernel(&self, name: &str) -> Option<&KernelTimes> {
        self.kernels.iter().find(|kernel| kernel.kernel.starts_with(name))
    }

    /// Ticks as nanoseconds, if the clock is calibrated.
    pub fn nanoseconds(&self, ticks: f64) -> Option<f64> {
        Some(ticks * self.clock?.nanoseconds_per_tick?)
    }
}
