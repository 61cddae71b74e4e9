//! Running counts of what a device has done.

use std::sync::atomic::{AtomicU64, Ordering};

/// An atomic counter.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds to the count, and returns the new one.
    pub fn add(&self, amount: usize) -> u64 {
        self.0.fetch_add(amount as u64, Ordering::Relaxed) + amount as u64
    }

    /// Takes from the count.
    pub fn subtract(&self, amount: usize) {
        self.0.fetch_sub(amount as u64, Ordering::Relaxed);
    }

    /// Raises the count to at least this.
    pub fn raise(&self, to: u64) {
        self.0.fetch_max(to, Ordering::Relaxed);
    }

    /// Replaces the count.
    pub fn set(&self, to: u64) {
        self.0.store(to, Ordering::Relaxed);
    }

    /// The count.
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A device's live counters, shared by the runtime and the back end.
        #[derive(Debug, Default)]
        pub struct Counters { $($(#[$doc])* pub $name: Counter,)* }

        /// What a device has done since it was opened, by all threads.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
        #[non_exhaustive]
        pub struct Tally { $($(#[$doc])* pub $name: u64,)* }

        impl Counters {
            /// A snapshot of the counts.
            pub fn tally(&self) -> Tally {
                Tally { $($name: self.$name.get(),)* }
            }
        }
    };
}

counters! {
    /// Buffers handed out, whether from the pool or not.
    allocations,
    /// Bytes in tensors, and in the scratch memory of a flush that is being launched.
    live_bytes,
    /// The most that `live_bytes` has been.
    peak_bytes,
    /// Bytes that a Vulkan driver has allocated: those that are live, and the pool's spare ones.
    reserved_bytes,
    /// The most that `reserved_bytes` has been.
    peak_reserved_bytes,
    /// Kernels run.
    dispatches,
    /// Batches of kernels handed to the device. Copies are not among them.
    submissions,
    /// Barriers between dependency levels.
    barriers,
    /// Copies to the device.
    uploads,
    /// Bytes in those copies.
    uploaded_bytes,
    /// Copies from the device.
    downloads,
    /// Bytes in those copies.
    downloaded_bytes,
    /// Flushes that found their plan in the cache.
    plan_hits,
    /// Flushes that were scheduled anew.
    plans_built,
    /// Bytes of the host's memory in cached plans, as estimated from their sizes.
    plan_bytes,
    /// Pipelines created, with or without help from the disk cache.
    pipelines_built,
    /// Shaders compiled from GLSL, because the disk cache did not have them.
    shaders_compiled,
    /// Kernels on tensor cores that failed their check, and were replaced.
    failed_checks,
}
