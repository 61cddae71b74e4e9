//! Where the time goes inside kernels.
//!
//! ```
//! use tefra::prelude::*;
//!
//! let device = Device::best()?;
//! let x = Tensor::ones([64, 64], &device);
//! let (y, report) = tefra::timers::run(&device, || x.matmul(&x))?;
//! println!("{report}");
//! assert_eq!(report.kernel("matmul").is_some(), report.clock.is_some());
//! # Ok::<(), tefra::Error>(())
//! ```
//!
//! A kernel marks a region with `TIMER_START(name)` and `TIMER_STOP(name)`, which compile to nothing while timers are
//! off. While they are on, dispatches run one at a time and the host waits for each, so the whole is much slower. Results
//! keep their bits.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
pub use tefra_attribution::TimerReport;
use tefra_profiler::metrics::Source;
pub use tefra_profiler::{KernelTimes, Region, ShaderClock, Statistics, Waves};
use tefra_profiler::{ProbeRequest, Sample};
use tefra_runtime::ListenerGuard;
use tefra_tensor::internal::runtime_device;

use crate::{Device, Result};

/// Runs `work` with timers on, and returns its result with the report. Operations whose results nothing holds are not
/// run, so return the tensors that matter.
#[track_caller]
pub fn run<T>(device: &Device, work: impl FnOnce() -> T) -> Result<(T, TimerReport)> {
    let session = start(device)?;
    let result = work();
    Ok((result, session.finish()?))
}

/// Finishes this thread's pending work, and turns timers on. On a device with no shader clock that is no error: the
/// report says so.
#[track_caller]
pub fn start(device: &Device) -> Result<TimerSession> {
    device.synchronize()?;
    let runtime = runtime_device(device);
    let clock = runtime.backend().shader_clock()?.ok_or(runtime.backend().why_no_metrics(Source::InKernelTimers));
    let kernels = Arc::<Mutex<Vec<KernelTimes>>>::default();
    let found = kernels.clone();
    let listener = move |samples: &[Sample]| {
        samples.iter().flat_map(|sample| &sample.timers).for_each(|times| times.add_to(&mut found.lock()));
    };
    let _listener = runtime.listen(ProbeRequest { timers: true, ..ProbeRequest::default() }, listener)?;
    Ok(TimerSession { device: *device, clock, kernels, _listener })
}

/// Keeps a device's timers on. It sees the work of all threads, and may overlap other sessions.
#[must_use = "timers stop when the session is dropped"]
pub struct TimerSession {
    device: Device,
    clock: Result<ShaderClock, &'static str>,
    kernels: Arc<Mutex<Vec<KernelTimes>>>,
    _listener: ListenerGuard,
}

impl TimerSession {
    /// Finishes this thread's pending work, and reports on it all.
    #[track_caller]
    pub fn finish(self) -> Result<TimerReport> {
        self.device.synchronize()?;
        Ok(self.report(None))
    }

    /// What has been found so far, along with what an earlier session found.
    pub(crate) fn report(&self, earlier: Option<TimerReport>) -> TimerReport {
        let mut kernels = earlier.map(|report| report.kernels).unwrap_or_default();
        self.kernels.lock().iter().for_each(|times| times.add_to(&mut kernels));
        TimerReport::new(self.clock, kernels)
    }
}

impl fmt::Debug for TimerSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TimerSession").field("device", &self.device).finish_non_exhaustive()
    }
}
