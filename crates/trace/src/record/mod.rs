//! Writing traces.

mod definitions;
mod environment;
mod exit;
mod flight;
mod privacy;
mod recorder;
mod slots;
mod steps;
mod timings;
mod writer;

pub use environment::{ignore_environment, parse_steps, record_from_environment};
pub use flight::{Flight, FlightRecorder};
pub use privacy::forbid_data;
pub use recorder::{Recorder, Recording};
pub use steps::inclusive;
