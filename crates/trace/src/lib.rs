//! Trace files: their format, and recording, replaying, checking and comparing them. This crate observes the runtime and
//! replays through it; it knows nothing of tensors or gradients.

mod diff;
mod display;
mod dot;
mod format;
mod host_tensor;
mod merge;
mod read;
mod record;
mod replay;
mod report;
mod summary;
mod trace;

pub use diff::{Change, Diff, ValueChange};
pub use display::Operation;
pub use merge::merge;
pub use record::{
    Flight, FlightRecorder, Recorder, Recording, forbid_data, ignore_environment, inclusive, parse_steps,
    record_from_environment,
};
pub use replay::{Checked, Element, InputRange, Mismatch, MismatchKind, NonFinite, Replayed};
pub use summary::{RecordedDevice, RecordedGraph, Summary};
pub use trace::Trace;
