//! Exiting the process while a device is busy.
//!
//! Drivers free their global state in exit handlers, and crash if a thread is inside the driver or their own threads
//! still have work. Handlers run in reverse order, so one that is registered after a driver's can drain the devices
//! first.

use std::ffi::c_int;
use std::sync::Weak;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::timeline::Timeline;

/// How long an exit may be delayed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(20);

/// Every call into the driver holds it for reading, and the exit handler takes it for writing.
static DRIVER_LOCK: RwLock<()> = RwLock::new(());
static TIMELINES: Mutex<Vec<Weak<Timeline>>> = Mutex::new(Vec::new());
static EXIT_HOOKS: Mutex<Vec<fn()>> = Mutex::new(Vec::new());

unsafe extern "C" {
    pub safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// Keeps the process from tearing down the driver until the guard is dropped. Once the process is exiting, this never
/// returns. A thread must not hold two.
pub fn hold() -> RwLockReadGuard<'static, ()> {
    DRIVER_LOCK.read()
}

/// Makes the process wait for this timeline's work before it exits.
pub fn watch(timeline: Weak<Timeline>) {
    let mut timelines = TIMELINES.lock();
    timelines.retain(|timeline| timeline.strong_count() > 0);
    timelines.push(timeline);
    reregister_handler();
}

/// Runs `hook` when the process exits normally, while its devices can still be used. It loads no driver.
pub fn at_exit(hook: fn()) {
    EXIT_HOOKS.lock().push(hook);
    reregister_handler();
}

/// Registers the handler again, so that it runs before every exit handler that has been registered so far.
pub fn reregister_handler() {
    atexit(drain_devices);
}

/// Calls [`reregister_handler`] when this thread ends or calls `exit`, which drops its thread-locals before it runs any handler.
pub fn reregister_on_thread_exit() {
    struct OnThreadExit;
    impl Drop for OnThreadExit {
        fn drop(&mut self) {
            reregister_handler();
        }
    }
    thread_local!(static GUARD: OnThreadExit = const { OnThreadExit });
    // It fails only if the thread is already exiting.
    GUARD.try_with(|_| ()).unwrap_or_else(|_| reregister_handler());
}

extern "C" fn drain_devices() {
    static DONE: std::sync::Once = std::sync::Once::new();
    DONE.call_once(|| {
        let hooks = std::mem::take(&mut *EXIT_HOOKS.lock());
        hooks.into_iter().for_each(|hook| hook());
        let deadline = Instant::now() + EXIT_TIMEOUT;
        std::mem::forget(DRIVER_LOCK.try_write_until(deadline));
        for timeline in TIMELINES.lock().iter().filter_map(Weak::upgrade) {
            timeline.drain_within(deadline.saturating_duration_since(Instant::now()));
        }
    });
}
