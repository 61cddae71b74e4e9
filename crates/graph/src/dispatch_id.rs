//! The identity on which decisions and timings are joined.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

/// Names one execution of one kernel. Ids compare for equality and nothing else: they carry no order and no meaning.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DispatchId(u64);

impl fmt::Debug for DispatchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dispatch#{:x}", self.0)
    }
}

/// The ids of one run of a plan, one for each step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DispatchIds {
    first: u64,
    count: usize,
}

impl DispatchIds {
    /// Takes `count` ids that nothing else in this process has or will have.
    pub fn reserve(count: usize) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { first: NEXT.fetch_add(count as u64, Ordering::Relaxed), count }
    }

    /// The id of a step.
    pub fn get(self, step: usize) -> DispatchId {
        assert!(step < self.count, "step {step} of a plan with {} steps", self.count);
        DispatchId(self.first + step as u64)
    }

    /// The step that has this id, if it is one of these.
    pub fn step_of(self, id: DispatchId) -> Option<usize> {
        id.0.checked_sub(self.first).filter(|&step| step < self.count as u64).map(|step| step as usize)
    }

    /// The ids, in the order of the steps.
    pub fn iter(self) -> impl ExactSizeIterator<Item = DispatchId> {
        (0..self.count).map(move |step| self.get(step))
    }
}
