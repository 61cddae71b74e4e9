//! The timing mode, and the ring buffer of recent submissions.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Weak};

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

/// Observes every event that a profiler gets, whatever the ring's capacity. It is called under the profiler's lock.
#[doc(hidden)]
pub trait ProfileObserver: Send + Sync {
    /// A finished submission.
    fn profile(&self, profile: &Arc<Profile>);

    /// A finished span of the host.
    fn span(&self, span: &HostSpan);
}

#[derive(Default)]
struct Ring {
    /// What the script has set.
    requested: (Timing, usize),
    /// What captures in progress need. The ring serves the greatest need.
    claims: Vec<(Timing, usize)>,
    observers: Vec<Weak<dyn ProfileObserver>>,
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
        let greater = |a: (Timing, usize), b: &(Timing, usize)| (a.0.max(b.0), a.1.max(b.1));
        let (timing, capacity) = ring.claims.iter().fold(ring.requested, greater);
        self.timing.store(timing as u8, Ordering::Relaxed);
        ring.capacity = capacity;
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

    /// Holds timing and capacity at no less than these until [`Self::release`], whatever anyone else sets. Returns what
    /// has been offered so far.
    #[doc(hidden)]
    pub fn claim(&self, timing: Timing, submissions: usize) -> EventCounts {
        let mut offered = EventCounts::default();
        self.adjust(|ring| {
            ring.claims.push((timing, submissions));
            offered = ring.offered;
        });
        offered
    }

    /// Ends a claim with these figures.
    #[doc(hidden)]
    pub fn release(&self, timing: Timing, submissions: usize) {
        self.adjust(|ring| {
            if let Some(at) = ring.claims.iter().position(|&claim| claim == (timing, submissions)) {
                ring.claims.swap_remove(at);
            }
        });
    }

    /// What the ring still holds of all that came after `mark`, and how much that was.
    #[doc(hidden)]
    pub fn since(&self, mark: EventCounts) -> (Vec<Arc<Profile>>, Vec<HostSpan>, EventCounts) {
        let ring = self.ring.lock();
        let (submissions, spans) = (ring.offered.submissions - mark.submissions, ring.offered.spans - mark.spans);
        (latest(&ring.profiles, submissions), latest(&ring.spans, spans), EventCounts { submissions, spans })
    }

    /// Subscribes an observer to all further events, for as long as it lives.
    #[doc(hidden)]
    pub fn subscribe(&self, observer: Weak<dyn ProfileObserver>) {
        let mut ring = self.ring.lock();
        ring.observers.retain(|observer| observer.strong_count() > 0);
        ring.observers.push(observer);
    }

    /// Takes a finished submission from a back end.
    #[doc(hidden)]
    pub fn publish(&self, profile: Profile) {
        let profile = Arc::new(profile);
        let mut ring = self.ring.lock();
        ring.observers.iter().filter_map(Weak::upgrade).for_each(|observer| observer.profile(&profile));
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
        ring.observers.iter().filter_map(Weak::upgrade).for_each(|observer| observer.span(&span));
        ring.spans.push_back(span);
        ring.trim();
        result
    }
}

impl std::fmt::Debug for Profiler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (timing, capacity) = (self.timing(), self.capacity());
        f.debug_struct("Profiler").field("timing", &timing).field("capacity", &capacity).finish_non_exhaustive()
    }
}
