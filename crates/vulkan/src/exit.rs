//! Leaving the process while a device is busy.
//!
//! Drivers free their global state in exit handlers, and crash if a thread is inside them or their own threads still
//! have work. Handlers run last to first, so one that is registered after a driver's can bring all that to rest.

use std::ffi::c_int;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::timeline::Timeline;

/// How long an exit may be held up.
const PATIENCE: Duration = Duration::from_secs(20);

static GATE: RwLock<()> = RwLock::new(());
static TIMELINES: Mutex<Vec<Weak<Timeline>>> = Mutex::new(Vec::new());
static LAST_WORDS: Mutex<Vec<fn()>> = Mutex::new(Vec::new());

unsafe extern "C" {
    pub safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// Keeps the process from tearing down the driver until the guard is dropped. Once the process is exiting, this never
/// returns. A thread must not hold two.
pub fn hold() -> RwLockReadGuard<'static, ()> {
    GATE.read()
}

/// Makes the process wait for this timeline's work before it exits.
pub fn watch(timeline: &Arc<Timeline>) {
    let mut timelines = TIMELINES.lock();
    timelines.retain(|timeline| timeline.strong_count() > 0);
    timelines.push(Arc::downgrade(timeline));
    go_first();
}

/// Runs `work` when the process exits normally, while its devices can still be used. It loads no driver.
pub fn at_exit(work: fn()) {
    LAST_WORDS.lock().push(work);
    go_first();
}

/// Puts the wait ahead of every exit handler that has been registered so far.
pub fn go_first() {
    atexit(come_to_rest);
}

/// Calls [`go_first`] when this thread ends or calls `exit`, which drops its thread-locals before it runs any handler.
pub fn go_first_on_leaving() {
    struct Leaving;
    impl Drop for Leaving {
        fn drop(&mut self) {
            go_first();
        }
    }
    thread_local!(static LEAVING: Leaving = const { Leaving });
    // It fails only if the thread is leaving already.
    LEAVING.try_with(|_| ()).unwrap_or_else(|_| go_first());
}

extern "C" fn come_to_rest() {
    static DONE: std::sync::Once = std::sync::Once::new();
    DONE.call_once(|| {
        let last_words = std::mem::take(&mut *LAST_WORDS.lock());
        last_words.into_iter().for_each(|work| work());
        let deadline = Instant::now() + PATIENCE;
        std::mem::forget(GATE.try_write_until(deadline));
        for timeline in TIMELINES.lock().iter().filter_map(Weak::upgrade) {
            timeline.drain(deadline.saturating_duration_since(Instant::now()));
        }
    });
}
