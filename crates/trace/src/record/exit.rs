//! Finishing recordings when the process exits, and reporting when no caller is left to take an error.

use std::io::Write;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tefra_runtime::Observer;

/// How long an exit waits for a flush of another thread to return.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(20);

/// A recording that has a file to finish if the process exits.
pub trait FinishOnExit: Send + Sync {
    fn on_exit(&self);

    /// Called from the panic hook, if a flight recorder has installed that.
    fn on_panic(&self, _cause: &str) {}
}

static RECORDINGS: Mutex<Vec<Weak<dyn FinishOnExit>>> = Mutex::new(Vec::new());

fn live_recordings() -> Vec<Arc<dyn FinishOnExit>> {
    RECORDINGS.lock().iter().filter_map(Weak::upgrade).collect()
}

/// Starts a recording: it observes the runtime, and is finished when the process exits.
pub fn register(recording: &Arc<impl FinishOnExit + Observer + 'static>) {
    static HOOK: Once = Once::new();
    tefra_runtime::observe(recording.clone());
    HOOK.call_once(|| tefra_runtime::at_exit(|| live_recordings().iter().for_each(|recording| recording.on_exit())));
    let mut recordings = RECORDINGS.lock();
    recordings.retain(|recording| recording.strong_count() > 0);
    recordings.push(Arc::downgrade(recording) as Weak<dyn FinishOnExit>);
}

pub fn install_panic_hook() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            print(panic);
            let cause =
                panic.location().map_or("a panic".into(), |at| format!("a panic at {}:{}", at.file(), at.line()));
            live_recordings().iter().for_each(|recording| recording.on_panic(&cause));
        }));
    });
}

/// Prints to standard error. Unlike `eprintln!`, it cannot panic.
pub fn print_notice(message: impl std::fmt::Display) {
    drop(writeln!(std::io::stderr(), "tefra: {message}"));
}
