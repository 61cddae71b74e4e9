//! Where the time went, and why.
//!
//! ```
//! use tefra::prelude::*;
//!
//! let device = Device::cpu()?;
//! let x = Tensor::from_slice(&[1.0_f32; 4096], [64, 64], &device);
//! let (y, report) = tefra::profile::run(&device, || x.matmul(&x))?;
//! println!("{report}");
//! assert_eq!(report.by_kernel[0].flops, 2 * 64 * 64 * 64);
//! # Ok::<(), tefra::Error>(())
//! ```
//!
//! [`run`] and [`Session`] join the device's timings with its decisions into a [`Report`]. The raw timings are at
//! [`Device::profiler`], and the raw decisions at [`Device::decisions`].

use std::fmt;

pub use tefra_attribution::{
    Advice, AdviceKind, CountedDecision, Format, Gap, HostRow, MemoryOwner, MemoryPeak, MemoryRole, Operation, Report,
    Row,
};
use tefra_attribution::{Capture, DeviceInfo};
pub use tefra_graph::{DispatchId, Site};
pub use tefra_profiler::{HostActivity, HostSpan, Interval, Profile, Profiler, SubmissionId, Timing};

use crate::{Device, Result};

/// Profiles `work` with the default [`Options`], and returns its result with the report.
#[track_caller]
pub fn run<T>(device: &Device, work: impl FnOnce() -> T) -> Result<(T, Report)> {
    Options::new().run(device, work)
}

/// Starts a [`Session`] with the default [`Options`].
#[track_caller]
pub fn start(device: &Device) -> Result<Session> {
    Options::new().start(device)
}

/// How to profile a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    window: usize,
    isolated: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { window: Self::DEFAULT_WINDOW, isolated: false }
    }
}

impl Options {
    /// The submissions that are kept unless [`Options::window`] says otherwise: a thousand training steps or more.
    pub const DEFAULT_WINDOW: usize = 4096;

    /// The default window, without isolation.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the last `submissions` of the region, which bounds the memory used. Each upload and each read is a
    /// submission too. If there are more, the report says that it is truncated.
    ///
    /// # Panics
    /// If `submissions` is 0.
    #[track_caller]
    pub fn window(self, submissions: usize) -> Self {
        assert!(submissions > 0, "window: expected at least one submission, but got 0");
        Self { window: submissions, ..self }
    }

    /// Whether dispatches run one at a time. On a GPU that makes each one's time exact, and the whole slower. Results
    /// stay the same.
    pub fn isolated(self, isolated: bool) -> Self {
        Self { isolated, ..self }
    }

    /// Finishes this thread's pending work, and starts a region.
    #[track_caller]
    pub fn start(self, device: &Device) -> Result<Session> {
        Session::start(device, if self.isolated { Timing::Isolated } else { Timing::On }, self.window)
    }

    /// Profiles `work`, and returns its result with the report. As ever, operations whose results nothing holds are not
    /// run, so return the tensors that matter.
    #[track_caller]
    pub fn run<T>(self, device: &Device, work: impl FnOnce() -> T) -> Result<(T, Report)> {
        let session = self.start(device)?;
        let result = work();
        Ok((result, session.finish()?))
    }
}

/// A region that is being profiled. It sees the work of all threads on its device, and may overlap other sessions.
/// Finishing or dropping it leaves the profiler and the decisions log as they were set.
#[must_use = "profiling stops when the session is dropped"]
pub struct Session {
    device: Device,
    info: DeviceInfo,
    capture: Capture<'static>,
}

impl Session {
    #[track_caller]
    pub(crate) fn start(device: &Device, timing: Timing, window: usize) -> Result<Self> {
        let report = device.report();
        let info = DeviceInfo {
            selector: report.selector(),
            is_gpu: report.index.is_some(),
            name: report.name,
            clock_advances: device.clock_advances(),
        };
        device.synchronize()?;
        let capture = Capture::start(device.profiler(), device.decisions(), timing, window);
        Ok(Self { device: *device, info, capture })
    }

    /// Finishes this thread's pending work, and gives the region so far.
    #[track_caller]
    pub(crate) fn window(&self) -> Result<tefra_attribution::ProfileWindow> {
        self.device.synchronize()?;
        Ok(self.capture.window(self.info.clone()))
    }

    /// Finishes this thread's pending work, and reports on the region.
    #[track_caller]
    pub fn finish(self) -> Result<Report> {
        Ok(Report::new(&self.window()?))
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("device", &self.device).finish_non_exhaustive()
    }
}
