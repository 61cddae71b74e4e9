//! Record a run to a file; replay it, compare it and debug it anywhere.
//!
//! ```
//! use tefra::prelude::*;
//! use tefra::trace::{Recorder, Trace};
//!
//! let device = Device::cpu()?;
//! let path = std::env::temp_dir().join(format!("tefra-example-{}.trace", std::process::id()));
//! let recording = Recorder::new(&path).start()?;
//! let loss = Tensor::from_slice(&[2.0_f32, 0.0], 2, &device).log().sum(..);
//! assert!(loss.item::<f32>()?.is_infinite());
//! recording.finish()?;
//!
//! let trace = Trace::open(&path)?;
//! assert!(trace.check(&device)?.passed);
//! assert_eq!(trace.find_nan(&device)?.unwrap().operation.name, "log");
//! # std::fs::remove_file(&path)?;
//! # Ok::<(), tefra::Error>(())
//! ```
//!
//! A script needs no change to be recorded: `TEFRA_RECORD=FILE` starts a [`Recorder`], and `TEFRA_FLIGHT_RECORDER=FILE`
//! a [`FlightRecorder`], when it first opens a device.

use std::fmt;
use std::ops::RangeBounds;
use std::path::Path;

pub use tefra_attribution::{Merged, RankRow};
use tefra_tensor::internal::runtime_device;
pub use tefra_trace::{
    Change, Checked, Diff, Element as MismatchedElement, Flight, FlightRecorder, InputRange,
    Mismatch as ReplayMismatch, MismatchKind, NonFinite, Operation as RecordedOperation, RecordedDevice, RecordedGraph,
    Recorder, Recording, Replayed, Summary as TraceSummary, ValueChange,
};

use crate::machine::{Fit, Machine};
use crate::profile::Report;
use crate::{Device, Result};

/// A trace file. It is read as it is needed, so its size does not matter.
pub struct Trace(tefra_trace::Trace);

impl Trace {
    /// Opens a file from any source, and checks every checksum, graph and reference in it before anything can run. One
    /// that was cut short opens with its whole frames, and a warning in its [`TraceSummary`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        tefra_trace::Trace::open(path.as_ref()).map(Self)
    }

    /// Lets the custom kernels that it carries run; otherwise whatever would replay them is an error. They are code, which
    /// can reach any memory of the device, so allow it only for a file that you trust.
    #[must_use]
    pub fn allow_custom_kernels(mut self) -> Self {
        self.0.allows_custom_kernels = true;
        self
    }

    /// What it holds.
    pub fn summary(&self) -> &TraceSummary {
        &self.0.summary
    }

    /// Where the time of some steps went, or of all (`..`), on the recorded device that ran the most operations.
    pub fn report(&self, steps: impl RangeBounds<u64>) -> Result<Report> {
        self.0.report(tefra_trace::inclusive(steps), None)
    }

    /// As [`Trace::report`], for the recorded device with this [`RecordedDevice::selector`].
    pub fn report_on(&self, selector: &str, steps: impl RangeBounds<u64>) -> Result<Report> {
        self.0.report(tefra_trace::inclusive(steps), Some(selector))
    }

    /// Has its reports show a machine's predictions beside the recorded times, for the kernels as they were recorded.
    #[must_use]
    pub fn with_machine(mut self, machine: &Machine) -> Self {
        self.0.machine = Some(machine.clone());
        self
    }

    /// Schedules it again for a machine: whether it fits, its peak, and the time of a step. Nothing is computed. A tensor
    /// that no recorded flush uses is not counted, and placed tensors count as in the main space.
    pub fn fit(&self, machine: &Machine) -> Result<Fit> {
        self.0.fit(machine)
    }

    /// The graphs of a step, or else of the last whole one, in Graphviz's language, with a box around each kernel.
    pub fn to_dot(&self, step: Option<u64>) -> Result<String> {
        self.0.to_dot(step)
    }

    /// Schedules and runs it again on a device. To profile that, call this within [`crate::profile::run`]. A trace of
    /// structure only runs on zeros.
    pub fn replay(&self, device: &Device) -> Result<Replayed> {
        self.0.replay(runtime_device(device))
    }

    /// Replays it once for each set that the metrics need, as [`crate::metrics::collect`] does. Each replay starts from
    /// the recorded state.
    pub fn metrics(&self, device: &Device, metrics: &[crate::metrics::DeviceMetric]) -> Result<Report> {
        crate::metrics::collect(device, metrics, || self.replay(device))
    }

    /// Replays it, and stops at the first operation that diverges.
    ///
    /// On the device and driver of the recording, every result must have the recorded bits. Elsewhere, each step starts
    /// from the reference's inputs: every operation is compared with the CPU back end, and results against any values
    /// that the recording stored. A mismatch is an answer, and not an error: look at [`Checked::passed`].
    pub fn check(&self, device: &Device) -> Result<Checked> {
        self.0.check(runtime_device(device))
    }

    /// Replays it until a NaN or an infinity matters, and names the operation that made it.
    ///
    /// One matters if it reaches the model's or the optimizer's state, a result that the program read, or one that
    /// nothing went on to use. A mask's infinities do not, nor does what a `where` discards.
    pub fn find_nan(&self, device: &Device) -> Result<Option<NonFinite>> {
        self.0.find_nan(runtime_device(device))
    }

    /// Puts the traces of one job's ranks side by side, over those of some steps that all have, to find a straggler.
    pub fn merge(traces: &[Self], steps: impl RangeBounds<u64>) -> Result<Merged> {
        tefra_trace::merge(&traces.iter().map(|trace| &trace.0).collect::<Vec<_>>(), tefra_trace::inclusive(steps))
    }

    /// What changed from this trace to another, in structure, decisions, time and values. Nothing runs.
    pub fn diff(&self, other: &Self) -> Result<Diff> {
        self.0.diff(&other.0)
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Trace").field(self.summary()).finish()
    }
}
