//! The benchmark workloads, and how a step is timed. `tests/peers/torch_step.py` does the same work in PyTorch.

mod matrices;
mod networks;
mod steps;
mod workload;

use std::fmt;
use std::time::{Duration, Instant};

use tefra::prelude::*;
use tefra::{Error, ErrorKind, Result};

pub use self::workload::{Scale, Workload};
use crate::train::fit::limiting_machine;
use crate::train::training::check_precision;

/// The steps of a warm-up window, and the fewest of a timed one.
const MIN_STEPS: usize = 5;
const WINDOWS: usize = 5;

/// Starts a step, given its number, and returns its result.
type Step = Box<dyn FnMut(usize) -> Result<Tensor> + Send>;

/// A workload that is ready to run on a device.
///
/// ```no_run
/// use tefra_models::{Bench, Workload};
///
/// let measurement = Bench::new(Workload::Cnn, &tefra::Device::best()?)?.measure()?;
/// println!("{:?} a step", measurement.step);
/// # Ok::<(), tefra::Error>(())
/// ```
pub struct Bench {
    workload: Workload,
    precision: DType,
    device: Device,
    step: Step,
    parameters: usize,
    first_step: Duration,
    window: Duration,
}

/// What [`Bench::measure`] found. Counts are those of the timed windows, which follow the warm-up.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Measurement {
    /// The time of a step: the median over five windows, each closed by waiting for the device.
    pub step: Duration,
    /// The time to make the model and its data, and to finish the first step.
    pub first_step: Duration,
    /// The most memory that the device's tensors and scratch held since the workload was made.
    pub peak_bytes: u64,
    /// The steps that were timed.
    pub steps: usize,
    /// Kernels run per step.
    pub dispatches: f64,
    /// Submissions per step.
    pub submissions: f64,
    /// Plans built, in all.
    pub plans_built: u64,
    /// Pipelines built, in all.
    pub pipelines_built: u64,
    /// For a matmul, 10^12 floating-point operations per second.
    pub tflops: Option<f64>,
    /// For the other operations on matrices, 10^9 bytes per second, counting each operand and each result once.
    pub gb_per_s: Option<f64>,
}

impl Bench {
    /// Seeds this thread's generator with 0, makes the model and its data, and runs the first step, in
    /// [`Workload::precision`].
    pub fn new(workload: Workload, device: &Device) -> Result<Self> {
        Self::in_precision(workload, workload.precision(), device)
    }

    /// As [`Bench::new`], in `f32`, `bf16` or `f16`. A model runs under [`autocast`]; matrices have the dtype.
    pub fn in_precision(workload: Workload, precision: DType, device: &Device) -> Result<Self> {
        check_precision(precision)?;
        limiting_machine(device).map_or(Ok(()), |machine| workload.fit(precision, &machine)?.require())?;
        tefra::seed(0);
        device.reset_peak_bytes();
        let start = Instant::now();
        let (step, parameters) = workload.prepare(precision, device)?;
        // Making the data must not become part of the first step's plan.
        device.synchronize()?;
        let window = Duration::from_millis(500);
        let mut bench =
            Self { workload, precision, device: *device, step, parameters, first_step: Duration::ZERO, window };
        bench.run(1)?;
        Ok(Self { first_step: start.elapsed(), ..bench })
    }

    /// About how long each timed window lasts, though it has at least five steps. The default is half a second.
    #[must_use]
    pub fn window(self, window: Duration) -> Self {
        Self { window, ..self }
    }

    /// The number of the model's parameters; 0 for an operation on matrices.
    pub fn parameter_count(&self) -> usize {
        self.parameters
    }

    /// Runs some steps, waits for the device, and returns the time that it all took.
    pub fn run(&mut self, steps: usize) -> Result<Duration> {
        let start = Instant::now();
        for number in 0..steps {
            let _ = (self.step)(number)?;
        }
        self.device.synchronize().map(|()| start.elapsed())
    }

    /// Warms up until its kernels are specialized, and times the workload. It fails if the result is then not finite.
    pub fn measure(&mut self) -> Result<Measurement> {
        let (device, period) = (self.device, self.workload.period());
        let (_waiting, fewest) = (device.wait_for_kernels(), MIN_STEPS.next_multiple_of(period));
        // A ragged step's kernels are settled once each of its lengths has recurred.
        self.run(fewest.max(3 * period))?;
        // A GPU's clock can fall to a fifth while kernels compile, and is slow to recover.
        let mut warm = Duration::ZERO;
        while warm < 2 * self.window {
            warm += self.run(fewest)?;
        }
        let estimate = self.run(fewest)?.div_f64(fewest as f64).max(Duration::from_nanos(1));
        let per_window = fewest.max(self.window.div_duration_f64(estimate) as usize).next_multiple_of(period);

        let before = self.device.counters();
        let mut windows = (0..WINDOWS).map(|_| self.run(per_window)).collect::<Result<Vec<_>>>()?;
        let after = self.device.counters();
        self.check_result()?;

        windows.sort_unstable();
        let step_seconds = windows[WINDOWS / 2].as_secs_f64() / per_window as f64;
        let steps = WINDOWS * per_window;
        Ok(Measurement {
            step: Duration::from_secs_f64(step_seconds),
            first_step: self.first_step,
            peak_bytes: after.peak_bytes,
            steps,
            dispatches: (after.dispatches - before.dispatches) as f64 / steps as f64,
            submissions: (after.submissions - before.submissions) as f64 / steps as f64,
            plans_built: after.plans_built - before.plans_built,
            pipelines_built: after.pipelines_built - before.pipelines_built,
            tflops: match self.workload {
                Workload::Matmul(size) => Some(2.0 * (size as f64).powi(3) / step_seconds / 1e12),
                _ => None,
            },
            gb_per_s: self.workload.least_bytes(self.precision).map(|bytes| bytes as f64 / step_seconds / 1e9),
        })
    }

    fn check_result(&mut self) -> Result<()> {
        let result = (self.step)(0)?.to_dtype(DType::F32).to_vec::<f32>()?;
        result.iter().find(|value| !value.is_finite()).map_or(Ok(()), |value| {
            let message =
                format!("{} computed {value} on {}, so its time means nothing", self.workload.name(), self.device);
            Err(Error::new(ErrorKind::Internal, message))
        })
    }
}

impl fmt::Debug for Bench {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bench").field("workload", &self.workload).field("device", &self.device).finish_non_exhaustive()
    }
}
