//! Handles that are used again, so that a step like the last one allocates nothing for its operations.

use std::cell::RefCell;
use std::sync::Arc;

use tefra_graph::{DType, shape_of};

use crate::Device;
use crate::autograd::Tape;
use crate::tensor::{Data, Source};

/// More than the operations of a large model's step.
const MOST: usize = 1 << 14;

/// Handles that nothing else holds.
pub struct Spares<T>(Vec<Arc<T>>);

impl<T> Spares<T> {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// Keeps a handle if it is the last. What it points to must hold no memory of a device.
    pub fn offer(&mut self, handle: Arc<T>) {
        if self.0.len() < MOST && Arc::strong_count(&handle) == 1 && Arc::weak_count(&handle) == 0 {
            self.0.push(handle);
        }
    }

    /// A spare handle that `renew` has overwritten, or else a new one; either is given the `parts`.
    #[inline]
    pub fn take<P>(&mut self, parts: P, renew: impl FnOnce(&mut T, P), make: impl FnOnce(P) -> T) -> Arc<T> {
        let mut spare = self.0.pop();
        match spare.as_mut().and_then(Arc::get_mut) {
            Some(old) => renew(old, parts),
            None => return Arc::new(make(parts)),
        }
        spare.expect("it was just renewed")
    }

    #[inline]
    fn holding(&mut self, make: impl FnOnce() -> T) -> Arc<T> {
        self.take(make, |old, make| *old = make(), |make| make())
    }
}

impl<T> Default for Spares<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// The scalar operands that this thread has made. Nothing says when one is dropped, so they are looked over from time to time.
struct Scalars {
    spares: Spares<Data>,
    lent: Vec<Arc<Data>>,
    /// The length of `lent` at which to look next: twice what was left the last time.
    review_at: usize,
}

thread_local! {
    static SCALARS: RefCell<Scalars> = const { RefCell::new(Scalars { spares: Spares::new(), lent: Vec::new(), review_at: 0 }) };
    static TAPES: RefCell<Spares<Tape>> = const { RefCell::new(Spares::new()) };
}

/// A handle to one number everywhere.
pub fn filled(shape: &[usize], dtype: DType, device: Device, source: Source) -> Arc<Data> {
    SCALARS.with_borrow_mut(|Scalars { spares, lent, review_at }| {
        if spares.0.is_empty() && lent.len() >= *review_at {
            lent.extract_if(.., |data| Arc::strong_count(data) == 1).for_each(|data| spares.offer(data));
            *review_at = 2 * lent.len() + 16;
        }
        let data = spares.holding(|| Data::new(shape_of(shape), dtype, device, source));
        lent.push(data.clone());
        data
    })
}

/// A handle to an entry of the tape.
#[inline]
pub fn tape(make: impl FnOnce() -> Tape) -> Arc<Tape> {
    TAPES.with_borrow_mut(|spares| spares.holding(make))
}

/// Takes back an entry that a backward pass has emptied.
pub fn give_back(tape: Arc<Tape>) {
    TAPES.with_borrow_mut(|spares| spares.offer(tape));
}
