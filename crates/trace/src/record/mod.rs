//! Writing traces.

mod definitions;
mod environment;
mod flight;
mod recorder;
mod scribe;
mod slots;
mod steps;
mod timings;

use std::io::Write;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

pub use environment::{forbid_data, ignore_environment, parse_steps, record_from_environment};
pub use flight::{Flight, FlightRecorder};
use parking_lot::Mutex;
pub use recorder::{Recorder, Recording};
pub use steps::inclusive;

/// How long an exit waits for a flush of another thread to return.
const PATIENCE: Duration = Duration::from_secs(20);

/// What has a file to finish if the process exits.
trait Unfinished: Send + Sync {
    fn on_exit(&self);
}

fn finish_at_exit(recording: Weak<dyn Unfinished>) {
    static ALL: Mutex<Vec<Weak<dyn Unfinished>>> = Mutex::new(Vec::new());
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

/// Tells the user what no caller is left to hear. Unlike `eprintln!`, it cannot panic.
fn announce(message: impl std::fmt::Display) {
    drop(writeln!(std::io::stderr(), "tefra: {message}"));
}

fn start_frame(structure_only: bool, steps: (u64, u64), cause: Option<&str>) -> crate::format::Frame {
    let (writer, cause) = (env!("CARGO_PKG_VERSION").into(), cause.map(Into::into));
    crate::format::Frame::Start(crate::format::Start { writer, structure_only, steps, cause })
}
