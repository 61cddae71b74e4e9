//! Writing traces.

mod definitions;
mod environment;
mod exit;
mod flight;
mod recorder;
mod slots;
mod steps;
mod timings;
mod writer;

pub use environment::{forbid_data, ignore_environment, parse_steps, record_from_environment};
pub use flight::{Flight, FlightRecorder};
pub use recorder::{Recorder, Recording};
pub use steps::inclusive;
