//! Where random operations get their keys.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState as Entropy};

use parking_lot::Mutex;
use tefra_graph::random::threefry;

/// The position of a thread's random generator: a seed, and the number of random operations recorded since.
///
/// An operation takes its place in the sequence when it is recorded, so its numbers do not depend on when, or on which
/// device, it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RandomState {
    seed: u64,
    draws: u64,
}

thread_local! {
    static STATE: Cell<Option<RandomState>> = const { Cell::new(None) };
}

thread_local_guard!(struct StateGuard(STATE: Option<RandomState>));

/// Gives seeds to threads that draw without one of their own.
static FOR_OTHER_THREADS: Mutex<Option<RandomState>> = Mutex::new(None);

/// Seeds this thread's random operations, and the initializers of the layers that it makes.
///
/// A thread that never calls this gets a sequence of its own, derived from the last seed in the order in which threads
/// first draw; with no seed at all, runs differ.
///
/// ```
/// # use tefra_tensor::*;
/// let device = Device::cpu()?;
/// let [first, second] = [7, 7].map(|number| {
///     seed(number);
///     Tensor::randn(4, &device)
/// });
/// assert_eq!(first.to_vec::<f32>()?, second.to_vec::<f32>()?);
/// # Ok::<(), Error>(())
/// ```
pub fn seed(seed: u64) {
    RandomState::new(seed, 0).restore();
    *FOR_OTHER_THREADS.lock() = Some(RandomState::new(seed, 1 << 63));
}

impl RandomState {
    /// The state after `draws` random operations under a seed.
    pub fn new(seed: u64, draws: u64) -> Self {
        Self { seed, draws }
    }

    /// This thread's state.
    pub fn current() -> Self {
        STATE.get().unwrap_or_else(|| {
            let mut source = FOR_OTHER_THREADS.lock();
            let state = Self::new(source.get_or_insert_with(|| Self::new(Entropy::new().hash_one(0), 0)).draw(), 0);
            state.restore();
            state
        })
    }

    /// Makes this the thread's state.
    pub fn restore(self) {
        STATE.set(Some(self));
    }

    /// A new, independent sequence, for the price of one draw from this thread's.
    pub fn fork() -> Self {
        Self::new(next_key(), 0)
    }

    /// Runs `work` from this state, and then puts the thread's own back.
    pub fn apply<T>(self, work: impl FnOnce() -> T) -> T {
        let _state = StateGuard::set(Some(self));
        work()
    }

    /// The seed.
    pub fn seed(self) -> u64 {
        self.seed
    }

    /// The number of random operations since the seed.
    pub fn draws(self) -> u64 {
        self.draws
    }

    fn draw(&mut self) -> u64 {
        self.draws = self.draws.wrapping_add(1);
        threefry(self.seed, self.draws)
    }
}

/// The key of the next random operation.
pub fn next_key() -> u64 {
    let mut state = RandomState::current();
    let key = state.draw();
    state.restore();
    key
}
