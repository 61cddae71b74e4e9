//! The bounded log.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::{Decision, FlushRecord};

/// What the log keeps: a whole flush, or a decision made outside one.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum LogEntry {
    Flush(FlushRecord),
    Single(Decision),
}

impl LogEntry {
    /// The number of decisions that it expands into.
    pub fn decision_count(&self) -> u64 {
        match self {
            Self::Flush(record) => record.decision_count() as u64,
            Self::Single(_) => 1,
        }
    }
}

#[derive(Default)]
struct LogState {
    entries: VecDeque<LogEntry>,
    published: u64,
    /// The capacity that the script has set.
    requested: usize,
    /// What captures in progress need. The log serves the greatest need.
    claims: Vec<usize>,
    choice_of_device: Option<Decision>,
}

impl LogState {
    fn push(&mut self, entry: LogEntry, capacity: usize) {
        self.published += entry.decision_count();
        self.entries.push_back(entry);
        self.trim(capacity);
    }

    fn trim(&mut self, capacity: usize) {
        self.entries.drain(..self.entries.len().saturating_sub(capacity));
    }
}

/// One device's recent decisions. It is off until it is given a capacity.
#[derive(Default)]
pub struct DecisionLog {
    capacity: AtomicUsize,
    state: Mutex<LogState>,
}

impl DecisionLog {
    /// Keeps the decisions of the last `flushes` flushes; 0 turns the log off and frees it. A log that is turned on
    /// starts with the reason why its device was chosen.
    pub fn set_capacity(&self, flushes: usize) {
        self.adjust(|state| state.requested = flushes);
    }

    fn adjust(&self, change: impl FnOnce(&mut LogState)) {
        let mut state = self.state.lock();
        change(&mut state);
        let flushes = state.claims.iter().copied().fold(state.requested, usize::max);
        let was_off = self.capacity.swap(flushes, Ordering::Relaxed) == 0;
        if let Some(choice) = state.choice_of_device.clone().filter(|_| was_off && flushes > 0) {
            state.push(LogEntry::Single(choice), flushes);
        }
        state.trim(flushes);
        state.entries.shrink_to_fit();
    }

    /// The number of flushes that the log can hold.
    pub fn capacity(&self) -> usize {
        self.capacity.load(Ordering::Relaxed)
    }

    /// The decisions that are kept, oldest first.
    pub fn decisions(&self) -> Vec<Decision> {
        let mut decisions = Vec::new();
        for entry in self.entries() {
            match entry {
                LogEntry::Flush(record) => decisions.extend(record.decisions()),
                LogEntry::Single(decision) => decisions.push(decision),
            }
        }
        decisions
    }

    /// The number of decisions published while the log was on. If it is more than are kept, some were dropped.
    pub fn published(&self) -> u64 {
        self.state.lock().published
    }

    /// The entries that are kept, oldest first.
    #[doc(hidden)]
    pub fn entries(&self) -> Vec<LogEntry> {
        self.state.lock().entries.iter().cloned().collect()
    }

    /// Holds the capacity at no less than this until [`Self::release`], whatever anyone else sets.
    #[doc(hidden)]
    pub fn claim(&self, flushes: usize) {
        self.adjust(|state| state.claims.push(flushes));
    }

    /// Ends a claim of this size.
    #[doc(hidden)]
    pub fn release(&self, flushes: usize) {
        self.adjust(|state| {
            if let Some(at) = state.claims.iter().position(|&claim| claim == flushes) {
                state.claims.swap_remove(at);
            }
        });
    }

    /// The kept entries that came after [`Self::published`] was `mark`, and what it is now.
    #[doc(hidden)]
    pub fn since(&self, mark: u64) -> (Vec<LogEntry>, u64) {
        let state = self.state.lock();
        let (mut first, mut before) = (state.entries.len(), state.published);
        while first > 0 && before > mark {
            first -= 1;
            before -= state.entries[first].decision_count();
        }
        (state.entries.range(first..).cloned().collect(), state.published)
    }

    /// Adds an entry, if the log is on.
    #[doc(hidden)]
    pub fn publish(&self, entry: LogEntry) {
        if self.capacity() > 0 {
            self.state.lock().push(entry, self.capacity());
        }
    }

    /// Notes why the device was chosen, which happens before anyone can turn its log on.
    #[doc(hidden)]
    pub fn publish_choice_of_device(&self, decision: Decision) {
        if self.state.lock().choice_of_device.replace(decision.clone()).as_ref() != Some(&decision) {
            self.publish(LogEntry::Single(decision));
        }
    }

    /// Why the device was last chosen.
    pub fn choice_of_device(&self) -> Option<Decision> {
        self.state.lock().choice_of_device.clone()
    }
}

impl std::fmt::Debug for DecisionLog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DecisionLog").field("capacity", &self.capacity()).finish_non_exhaustive()
    }
}
