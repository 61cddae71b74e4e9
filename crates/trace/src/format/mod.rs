//! The file format, which stays readable in every later release, and is described in the book.
//!
//! These types are the format: `bincode` writes their fields in order, so none may be added, removed, moved or retyped.
//! New facts go into new kinds of frame. Operations, dtypes, reasons and topics are names, so the set of each can grow.

pub mod explanations;
pub mod framing;
pub mod graphs;

use std::fmt;
use std::ops::Deref;

pub use framing::Frame;
use serde::{Deserialize, Deserializer, Serialize};

/// Names a definition. No two definitions of a file share one, except that a [`Site`] may be defined again.
pub type Id = u64;

/// Names a value, or a fault cell, for as long as the recorded program held it.
pub type Slot = u32;

/// Nanoseconds, on a clock of the recording process.
pub type Nanos = u64;

/// A string that is borrowed from the payload before it is copied, so that a corrupt length cannot cause a huge
/// allocation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Text(pub String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&str>::deserialize(deserializer).map(Self::from)
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&tefra_attribution::printable(&self.0))
    }
}

/// The first frame.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// The version of Tefra that wrote the file.
    pub writer: Text,
    pub structure_only: bool,
    /// The first and the last step that were asked for. A flush of any other step is to be ignored.
    pub steps: (u64, u64),
    /// Why a flight recorder wrote the file.
    pub cause: Option<Text>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    pub selector: Text,
    pub name: Text,
    pub kind: Text,
    pub driver: Text,
    /// The whole report, as a JSON object.
    pub report: Text,
    pub clock_advances: bool,
    /// Whether dispatches were timed one at a time.
    pub isolated: bool,
    pub choice: Option<Decision>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub file: Text,
    pub line: u32,
    pub backward: bool,
    /// The user's scopes, outermost first.
    pub labels: Vec<Text>,
    pub module: Option<Text>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub op: Text,
    pub attributes: Vec<i64>,
    pub operands: Vec<u32>,
    pub dtype: Text,
    pub shape: Vec<u64>,
}

/// The part of a flush that is the same in every step. The slots change in the order of the fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub device: Id,
    pub graph: Id,
    pub sites: Id,
    pub reason: Text,
    pub site: Id,
    /// What the program has dropped since the last flush.
    pub released: Vec<Slot>,
    pub faults: Slot,
    /// The inputs, by number, that no recorded flush has produced or used.
    pub given: Vec<u32>,
    /// For each input, where it is, or goes if it is given.
    pub inputs: Vec<Slot>,
    /// The inputs that end with this flush, which may overwrite them.
    pub donated: Vec<Slot>,
    /// The wanted nodes, ascending, and where each goes.
    pub outputs: Vec<(u32, Slot)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decision {
    pub topic: Text,
    pub chosen: Text,
    pub instead_of: Text,
    pub because: Text,
    pub required: Option<u64>,
    pub available: Option<u64>,
    pub dispatch: Option<u32>,
    pub node: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dispatch {
    pub label: Text,
    pub operations: Vec<(Text, u32)>,
    pub main: u32,
    pub level: u32,
    pub flops: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeakBuffer {
    pub node: u32,
    pub bytes: u64,
    pub role: Text,
}

/// The scheduler's explanation of how a graph ran.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub decisions: Vec<Decision>,
    pub dispatches: Vec<Dispatch>,
    pub peak: Vec<PeakBuffer>,
}

/// A flush is about to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flush {
    pub serial: u64,
    /// Its step, if the file has a `Training` frame.
    pub step: u64,
    /// Its step otherwise.
    pub count: u64,
    /// When the flush before it returned.
    pub since: Nanos,
    pub call: Id,
    pub scalars: Vec<u64>,
    /// The tensor of each given input; empty in a trace of structure only.
    pub given: Vec<Id>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CacheMiss {
    pub difference: Text,
    pub node: Option<u32>,
    pub shape_changed: bool,
}

/// What is kept of every result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Digest {
    /// XXH3-64 of the elements, with every NaN set to all ones.
    pub checksum: u64,
    /// The Euclidean norm of the finite elements.
    pub norm: f64,
    pub non_finite: u64,
    /// A few evenly spaced elements, starting with the first.
    pub sample: Vec<f64>,
}

/// The tensors of all of a flush's inputs and outputs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stored {
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
}

/// The last flush was launched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub plan: Id,
    pub miss: Option<CacheMiss>,
    pub specialized_after: Option<u64>,
    pub live_bytes: u64,
    /// One for each output.
    pub digests: Option<Vec<Digest>>,
    pub stored: Option<Stored>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Work {
    /// By its place in the flush's plan.
    Dispatch(u32),
    Copy(Text),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission {
    pub device: Id,
    /// The serial of the flush whose dispatches it holds.
    pub flush: Option<u64>,
    pub started: Nanos,
    pub duration: Nanos,
    /// Each with its start within the submission, and its duration.
    pub intervals: Vec<(Work, Nanos, Nanos)>,
}

/// An interval of the host's time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    pub device: Id,
    pub activity: Text,
    pub started: Nanos,
    pub duration: Nanos,
    pub site: Id,
}

/// The recording process was one of several.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rank {
    pub rank: u64,
    pub ranks: u64,
    /// The same for the ranks of one job.
    pub job: u64,
    /// When all the ranks synchronized.
    pub joined: Nanos,
}

/// A decision that belongs to no flush.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decided {
    pub device: Id,
    pub at: Nanos,
    pub site: Option<Id>,
    pub decision: Decision,
}

/// Applies a [`Frame::Move`] to anything that is kept by slot.
pub fn move_slots<T>(kept: &mut rustc_hash::FxHashMap<Slot, T>, moves: &[(Slot, Slot)]) {
    for (from, to) in moves {
        match kept.remove(from) {
            Some(moved) => kept.insert(*to, moved),
            None => kept.remove(to),
        };
    }
}

/// A duration as the format has it.
pub fn nanos(duration: std::time::Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}
