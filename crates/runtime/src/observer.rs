//! Hooks that see every flush and every read, such as the trace recorder.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};

use parking_lot::RwLock;
use tefra_decisions::{Decision, FlushRecord, LogEntry};

use crate::backends::at_exit;
use crate::{Device, Flush, Result, Value, WeakId};

/// The outputs of a flush, and the record of how it ran.
pub type LaunchResult = Result<(Vec<Value>, FlushRecord)>;

/// Runs a flush, through the observers that remain.
pub type LaunchFn<'a> = &'a mut dyn FnMut() -> LaunchResult;

/// Sees every flush and every read of every device, on the thread that makes it.
pub trait Observer: Send + Sync {
    /// Wraps a flush, under its stream's lock: it must call `launch` once, and return what that gives.
    ///
    /// The inputs may be read before that call; donated ones are overwritten by it. An input of which the observer keeps
    /// a clone is not donated. `faults` identifies the fault cell under which the flush runs.
    fn flush(&self, device: Device, flush: &Flush<'_>, faults: &WeakId, launch: LaunchFn<'_>) -> LaunchResult;

    /// Called once the program has read a value.
    fn read(&self, value: &Value);

    /// Called with a decision that belongs to no flush.
    fn decided(&self, _device: Device, _decision: &Decision) {}

    /// Called when the process exits, while its devices can still be used.
    fn on_exit(&self) {}

    /// Called when any thread panics, after [`observe_panics`].
    fn on_panic(&self, _cause: &str) {}
}

impl Device {
    /// Tells the log and the observers of a decision that belongs to no flush.
    pub fn decide(self, decision: &Decision) {
        current().iter().for_each(|observer| observer.decided(self, decision));
        self.decisions().publish(LogEntry::Single(decision.clone()));
    }
}

static HAS_OBSERVERS: AtomicBool = AtomicBool::new(false);
static OBSERVERS: RwLock<Vec<Arc<dyn Observer>>> = RwLock::new(Vec::new());

/// Adds an observer to those of the process.
pub fn observe(observer: Arc<dyn Observer>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| at_exit(|| current().iter().for_each(|observer| observer.on_exit())));
    let mut observers = OBSERVERS.write();
    observers.push(observer);
    HAS_OBSERVERS.store(true, Ordering::Relaxed);
}

/// Extends the panic hook, so that it tells the observers too.
pub fn observe_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            print(panic);
            let cause =
                panic.location().map_or("a panic".into(), |at| format!("a panic at {}:{}", at.file(), at.line()));
            current().iter().for_each(|observer| observer.on_panic(&cause));
        }));
    });
}

/// Removes an observer. A flush that has begun still goes through it.
pub fn stop_observing(observer: &dyn Observer) {
    let mut observers = OBSERVERS.write();
    observers.retain(|other| !std::ptr::addr_eq(Arc::as_ptr(other), observer));
    HAS_OBSERVERS.store(!observers.is_empty(), Ordering::Relaxed);
}

pub(crate) fn current() -> Vec<Arc<dyn Observer>> {
    if HAS_OBSERVERS.load(Ordering::Relaxed) { OBSERVERS.read().clone() } else { Vec::new() }
}

/// Launches a flush through each observer in turn.
pub(crate) fn launch_through(
    observers: &[Arc<dyn Observer>],
    device: Device,
    flush: &Flush<'_>,
    faults: &WeakId,
    launch: LaunchFn<'_>,
) -> LaunchResult {
    match observers.split_first() {
        Some((first, rest)) => {
            first.flush(device, flush, faults, &mut || launch_through(rest, device, flush, faults, launch))
        }
        None => launch(),
    }
}
