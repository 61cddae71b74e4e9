//! Counting steps.

use std::ops::{Bound, RangeBounds, RangeInclusive};
use std::time::Duration;

use tefra_decisions::FlushReason;

/// The first and the last step of any range.
pub fn inclusive(steps: impl RangeBounds<u64>) -> RangeInclusive<u64> {
    let first = match steps.start_bound() {
        Bound::Included(&first) => first,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let last = match steps.end_bound() {
        Bound::Included(&last) => last,
        Bound::Excluded(&after) => after.saturating_sub(1),
        Bound::Unbounded => u64::MAX,
    };
    first..=last
}

/// The program's current step. A step ends with an optimizer's flush; until there has been one, each flush may be a step, so
/// both are counted. Initializers belong to the step that follows them.
pub struct StepCounter {
    pub by_optimizer: u64,
    pub by_flush: u64,
    pub training: bool,
    /// When the last flush returned.
    pub since: Duration,
}

impl StepCounter {
    pub fn new(first: u64) -> Self {
        Self { by_optimizer: first, by_flush: first, training: false, since: tefra_profiler::now() }
    }

    /// Notes a flush that is about to run, and says whether it is the first of an optimizer.
    pub fn begin(&mut self, reason: FlushReason) -> bool {
        let first = reason == FlushReason::OptimizerStep && !self.training;
        self.training |= first;
        first
    }

    /// Notes a flush that has returned.
    pub fn end(&mut self, reason: FlushReason) {
        self.by_optimizer = self.by_optimizer.saturating_add(reason.ends_step(true).into());
        self.by_flush = self.by_flush.saturating_add(reason.ends_step(false).into());
        self.since = tefra_profiler::now();
    }

    /// The step that is under way.
    pub fn current(&self) -> u64 {
        if self.training { self.by_optimizer } else { self.by_flush }
    }
}
