//! Reuse of `Arc` allocations, so that a steady training step allocates nothing for its operations.

use std::sync::Arc;

/// More than the operations of a large model's step.
const CAPACITY: usize = 1 << 14;

/// Allocations that nothing else refers to.
pub struct FreeList<T>(Vec<Arc<T>>);

impl<T> FreeList<T> {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Keeps the allocation if this is its last handle. Its contents must hold no device memory.
    pub fn recycle(&mut self, handle: Arc<T>) {
        if self.0.len() < CAPACITY && Arc::strong_count(&handle) == 1 && Arc::weak_count(&handle) == 0 {
            self.0.push(handle);
        }
    }

    /// A recycled allocation that `reset` has updated in place, or else a new one from `make`. Either gets `args`.
    #[inline]
    pub fn reuse_or<A>(&mut self, args: A, reset: impl FnOnce(&mut T, A), make: impl FnOnce(A) -> T) -> Arc<T> {
        let mut recycled = self.0.pop();
        match recycled.as_mut().and_then(Arc::get_mut) {
            Some(old) => reset(old, args),
            None => return Arc::new(make(args)),
        }
        recycled.expect("it was just reset")
    }

    /// As `Arc::new(make())`, in a recycled allocation if there is one.
    #[inline]
    pub fn allocate(&mut self, make: impl FnOnce() -> T) -> Arc<T> {
        self.reuse_or(make, |old, make| *old = make(), |make| make())
    }
}

impl<T> Default for FreeList<T> {
    fn default() -> Self {
        Self::new()
    }
}
