//! Writing traces.

mod definitions;
mod environment;
mod flight;
mod recorder;
mod slots;
mod steps;
mod timings;
mod writer;

use std::io::Write;
use std::time::Duration;

pub use environment::{forbid_data, ignore_environment, parse_steps, record_from_environment};
pub use flight::{Flight, FlightRecorder};
pub use recorder::{Recorder, Recording};
pub use steps::inclusive;

/// How long an exit waits for a flush of another thread to return.
const EXIT_TIMEOUT: Duration = Duration::from_secs(20);

/// Prints to standard error, where no caller is left to take an error. Unlike `eprintln!`, it cannot panic.
fn print_notice(message: impl std::fmt::Display) {
    drop(writeln!(std::io::stderr(), "tefra: {message}"));
}
