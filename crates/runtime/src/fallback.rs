//! Planning again when a kernel on tensor cores fails its check.

use std::sync::atomic::Ordering;

use tefra_decisions::{Decision, LogEntry, Topic};
use tefra_graph::Site;

use crate::{Device, Result};

impl Device {
    /// Runs `attempt` until it ends with no new failed check. Each leaves the device without the tensor cores that failed,
    /// so the next plan has plainer kernels. A check precedes a kernel's first launch, so no result came from it.
    pub(crate) fn with_fallback<T>(self, site: Site, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            let failed = self.0.counters.failed_checks.get();
            if failed > self.0.announced_checks.load(Ordering::Acquire) {
                self.announce_failed_checks(site);
            }
            match attempt() {
                Err(_) if self.0.counters.failed_checks.get() > failed => {}
                outcome => return outcome,
            }
        }
    }

    fn announce_failed_checks(self, site: Site) {
        let failures = self.report().failed_checks;
        self.clear_plan_cache();
        let announced = self.0.announced_checks.fetch_max(failures.len() as u64, Ordering::AcqRel);
        for failure in failures.into_iter().skip(announced as usize) {
            tracing::warn!("{failure}. Slower kernels take their place; please report this with `tefra doctor`");
            let mut decision =
                Decision::new(Topic::Kernel, "plainer kernels from now on", "those that failed", failure);
            decision.source = Some(site);
            self.decisions().publish(LogEntry::Single(decision));
        }
    }
}
