//! Counting steps on the host, although a device may void some of them later.
//!
//! A device fault disables every commit from its own launch until it is reported, which on a GPU is a few steps later.
//! So each step keeps a receipt for its launch, and steps that turn out to be void are subtracted from the counts.

use std::collections::VecDeque;

use smallvec::SmallVec;
use tefra_tensor::internal::Receipt;

/// Far more steps than a device lets be in flight, and less than the bits of [`UpdateCount::recent`].
const MAX_RECENT: usize = 32;

/// The receipts of the latest steps, one for each device that a step touched.
#[derive(Default)]
pub struct RecentSteps(VecDeque<SmallVec<[Receipt; 1]>>);

impl RecentSteps {
    pub fn push(&mut self, receipts: SmallVec<[Receipt; 1]>) {
        if self.0.len() == MAX_RECENT {
            self.0.pop_front();
        }
        self.0.push_back(receipts);
    }

    /// How many of the latest steps are known to have changed nothing.
    pub fn voided(&self) -> u32 {
        self.0.iter().rev().take_while(|receipts| receipts.iter().all(Receipt::is_void)).count() as u32
    }

    pub fn forget(&mut self, steps: u32) {
        self.0.truncate(self.0.len() - steps as usize);
    }
}

/// The number of steps in which one parameter was updated.
#[derive(Clone, Copy, Default)]
pub struct UpdateCount {
    pub total: u64,
    /// Bit `n` says whether it was updated `n` steps before the latest.
    recent: u64,
}

impl UpdateCount {
    pub fn starting_at(total: u64) -> Self {
        Self { total, recent: 0 }
    }

    #[must_use]
    pub fn after_step(self, updated: bool) -> Self {
        Self { total: self.total + u64::from(updated), recent: self.recent << 1 | u64::from(updated) }
    }

    #[must_use]
    pub fn without_latest(self, steps: u32) -> Self {
        let undone = (self.recent & ((1 << steps) - 1)).count_ones();
        Self { total: self.total - u64::from(undone), recent: self.recent >> steps }
    }
}
