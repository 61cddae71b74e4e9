//! Finishing recordings when the process exits, and reporting when no caller is left to take an error.

use std::io::Write;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;

/// How long an exit waits for a flush of another thread to return.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(20);

/// A recording that has a file to finish if the process exits.
pub trait FinishOnExit: Send + Sync {
    fn on_exit(&self);
}

pub fn finish_at_exit(recording: Weak<dyn FinishOnExit>) {
    static ALL: Mutex<Vec<Weak<dyn FinishOnExit>>> = Mutex::new(Vec::new());
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        tefra_runtime::at_exit(|| {
            let all: Vec<Arc<_>> = ALL.lock().iter().filter_map(Weak::upgrade).collect();
            all.iter().for_each(|recording| recording.on_exit());
        });
    });
    let mut all = ALL.lock();
    all.retain(|recording| recording.strong_count() > 0);
    all.push(recording);
}

/// Prints to standard error. Unlike `eprintln!`, it cannot panic.
pub fn print_notice(message: impl std::fmt::Display) {
    drop(writeln!(std::io::stderr(), "tefra: {message}"));
}
