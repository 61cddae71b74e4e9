//! The timing mode, and the ring buffer of recent submissions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use parking_lot::Mutex;
use tefra_graph::Site;

use crate::{HostActivity, HostSpan, Profile, now};

/// Host spans kept for each submission that the ring can hold.
const SPANS_PER_SUBMISSION: usize = 8;

/// Whether and how a device's work is timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Timing {
    /// Nothing is timed, at no cost.
    #[default]
    Off,
    /// Work runs as it always does. Dispatches that overlap on a GPU cannot be told apart.
    On,
    /// Dispatches run one at a time, so that each has an exact figure and the whole is slower.
    Isolated,
}

/// A finished submission, or a finished span of the host.
#[doc(hidden)]
#[derive(Clone)]
pub enum ProfilerEvent {
    Submission(Arc<Profile>),
    Span(HostSpan),
}

/// What a capture or a subscriber needs of a profiler.
struct Claim {
    timing: Timing,
    submissions: usize,
    listener: Box<dyn Fn(&ProfilerEvent) + Send + Sync>,
}

#[derive(Default)]
struct Ring {
    /// What the script has set.
    requested: (Timing, usize),
    /// The ring serves the greatest need.
    claims: Vec<Arc<Claim>>,
    capacity: usize,
    offered: EventCounts,
    last: Option<Arc<Profile>>,
    profiles: VecDeque<Arc<Profile>>,
    spans: VecDeque<HostSpan>,
}

impl Ring {
    fn trim(&mut self) {
        self.profiles.drain(..self.profiles.len().saturating_sub(self.capacity));
        self.spans.drain(..self.spans.len().saturating_sub(self.capacity.saturating_mul(SPANS_PER_SUBMISSION)));
    }
}

/// How many events a ring has been given, whether it kept them or not.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EventCounts {
    pub submissions: u64,
    pub spans: u64,
}

/// Those that a ring still holds of the last `count` items offered to it.
fn latest<T: Clone>(items: &VecDeque<T>, count: u64) -> Vec<T> {
    items.iter().skip(items.len().saturating_sub(count.try_into().unwrap_or(usize::MAX))).cloned().collect()
}

/// One device's timings. A submission shows here once the device has finished it: synchronize before reading.
#[derive(Default)]
pub struct Profiler {
    timing: AtomicU8,
    ring: Mutex<Ring>,
}

impl Profiler {
    /// Switches timing, for work submitted from now on.
    pub fn set_timing(&self, timing: Timing) {
        self.adjust(|ring| ring.requested.0 = timing);
    }

    fn adjust(&self, change: impl FnOnce(&mut Ring)) {
        let ring = &mut *self.ring.lock();
        change(ring);
        let timing = ring.claims.iter().map(|claim| claim.timing).fold(ring.requested.0, Timing::max);
        self.timing.store(timing as u8, Ordering::Relaxed);
        ring.capacity = ring.claims.iter().map(|claim| claim.submissions).fold(ring.requested.1, usize::max);
        ring.trim();
        ring.profiles.shrink_to_fit();
        ring.spans.shrink_to_fit();
    }

    /// How work is being timed.
    pub fn timing(&self) -> Timing {
        [Timing::Off, Timing::On, Timing::Isolated][usize::from(self.timing.load(Ordering::Relaxed))]
    }

    /// Keeps the last `submissions` profiles. It starts at 0, which frees the ring.
    pub fn set_capacity(&self, submissions: usize) {
        self.adjust(|ring| ring.requested.1 = submissions);
    }

    /// The number of profiles that the ring can hold.
    pub fn capacity(&self) -> usize {
        self.ring.lock().capacity
    }

    /// The latest profile, with or without a ring.
    pub fn last(&self) -> Option<Arc<Profile>> {
        self.ring.lock().last.clone()
    }

    /// The profiles in the ring, oldest first.
    pub fn profiles(&self) -> Vec<Arc<Profile>> {
        self.ring.lock().profiles.iter().cloned().collect()
    }

    /// The host's spans in the ring, in the order of their ends.
    pub fn host_spans(&self) -> Vec<HostSpan> {
        self.ring.lock().spans.iter().cloned().collect()
    }

    /// The number of submissions offered to the ring so far, kept or not.
    pub fn offered(&self) -> u64 {
        self.ring.lock().offered.submissions
    }

    /// Holds timing and capacity at no less than these while the guard lives, whatever anyone else sets.
    #[doc(hidden)]
    pub fn claim(&self, timing: Timing, submissions: usize) -> ClaimGuard<'_> {
        self.add_claim(Claim { timing, submissions, listener: Box::new(|_| {}) })
    }

    /// Holds timing on while the guard lives, and calls `listener` with every event, under the profiler's lock.
    #[doc(hidden)]
    pub fn subscribe(&self, listener: impl Fn(&ProfilerEvent) + Send + Sync + 'static) -> ClaimGuard<'_> {
        self.add_claim(Claim { timing: Timing::On, submissions: 0, listener: Box::new(listener) })
    }

    fn add_claim(&self, claim: Claim) -> ClaimGuard<'_> {
        let mut guard = ClaimGuard { profiler: self, claim: Arc::new(claim), offered: EventCounts::default() };
        self.adjust(|ring| {
            ring.claims.push(guard.claim.clone());
            guard.offered = ring.offered;
        });
        guard
    }

    /// Takes a finished submission from a back end.
    #[doc(hidden)]
    pub fn publish(&self, profile: Profile) {
        let profile = Arc::new(profile);
        let mut ring = self.ring.lock();
        ring.claims.iter().for_each(|claim| (claim.listener)(&ProfilerEvent::Submission(profile.clone())));
        if ring.capacity > 0 {
            ring.offered.submissions += 1;
            ring.profiles.push_back(profile.clone());
            ring.trim();
        }
        ring.last = Some(profile);
    }

    /// Runs `work`, and records it as a host span if timing is on.
    #[doc(hidden)]
    pub fn host<T>(&self, activity: HostActivity, site: Site, work: impl FnOnce() -> T) -> T {
        if self.timing() == Timing::Off {
            return work();
        }
        let start = now();
        let result = work();
        let mut ring = self.ring.lock();
        ring.offered.spans += 1;
        let span = HostSpan::new(activity, start..now(), site);
        ring.claims.iter().for_each(|claim| (claim.listener)(&ProfilerEvent::Span(span.clone())));
        ring.spans.push_back(span);
        ring.trim();
        result
    }
}

/// Ends a claim or a subscription when it is dropped.
#[doc(hidden)]
#[must_use]
pub struct ClaimGuard<'a> {
    profiler: &'a Profiler,
    claim: Arc<Claim>,
    /// What had been offered when it began.
    offered: EventCounts,
}

impl ClaimGuard<'_> {
    /// What the ring still holds of all that has come since the claim began, and how much that was.
    pub fn events(&self) -> (Vec<Arc<Profile>>, Vec<HostSpan>, EventCounts) {
        let (ring, before) = (self.profiler.ring.lock(), self.offered);
        let (submissions, spans) = (ring.offered.submissions - before.submissions, ring.offered.spans - before.spans);
        (latest(&ring.profiles, submissions), latest(&ring.spans, spans), EventCounts { submissions, spans })
    }
}

impl Drop for ClaimGuard<'_> {
    fn drop(&mut self) {
        self.profiler.adjust(|ring| ring.claims.retain(|claim| !Arc::ptr_eq(claim, &self.claim)));
    }
}

impl std::fmt::Debug for Profiler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (timing, capacity) = (self.timing(), self.capacity());
        f.debug_struct("Profiler").field("timing", &timing).field("capacity", &capacity).finish_non_exhaustive()
    }
}
