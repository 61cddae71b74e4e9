//! An open device.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;
use tefra_decisions::DecisionLog;
use tefra_graph::DType;
use tefra_plan::{Backend, BackendError, Capabilities, Counters, DeviceReport, Int8Path, Tally};
use tefra_profiler::Profiler;
use tefra_schedule::PlanCache;

use crate::cached_plan::CachedPlan;
use crate::inspect::Inspection;
use crate::machine::MachineState;
use crate::peaks::Peaks;
use crate::recent::RecentLaunches;
use crate::specialize::Specializer;
use crate::tune::Tuner;
use crate::{Error, ErrorKind, Result, environment};

pub(crate) struct DeviceState {
    number: usize,
    selector: String,
    pub backend: Box<dyn Backend>,
    pub counters: Arc<Counters>,
    profiler: Arc<Profiler>,
    decisions: DecisionLog,
    pub plans: Mutex<PlanCache<Arc<CachedPlan>>>,
    pub specializer: Specializer,
    pub tuner: Mutex<Tuner>,
    pub recent: Mutex<RecentLaunches>,
    /// `usize::MAX` for none.
    pub memory_limit: AtomicUsize,
    pub machine: MachineState,
    pub inspection: Inspection,
    pub peaks: Peaks,
    /// How many of the back end's failed checks have been logged.
    pub announced_checks: AtomicU64,
    forced_int8_path: Mutex<Option<Int8Path>>,
}

/// A handle to a device, which stays open for the life of the process.
#[derive(Clone, Copy)]
pub struct Device(pub(crate) &'static DeviceState);

impl Device {
    /// Opens a device on any back end. Each call makes a new one.
    pub fn with_backend(
        open: impl FnOnce(Arc<Profiler>, Arc<Counters>) -> Result<Box<dyn Backend>, BackendError>,
    ) -> Result<Self> {
        static OPENED: AtomicUsize = AtomicUsize::new(0);
        let limit = environment::memory_limit()?;
        let tuner = Tuner::from_environment()?;
        let (profiler, counters) = (Arc::<Profiler>::default(), Arc::<Counters>::default());
        // First, because a back end looks for hardware counters only if metrics are enabled.
        environment::read_metrics_variable()?;
        let inspection = Inspection::new(environment::switch("TEFRA_MARKERS")?);
        let backend = open(profiler.clone(), counters.clone())?;
        Ok(Self(Box::leak(Box::new(DeviceState {
            number: OPENED.fetch_add(1, Ordering::Relaxed),
            selector: backend.report().selector(),
            backend,
            peaks: Peaks::default(),
            counters,
            profiler,
            decisions: DecisionLog::default(),
            plans: Mutex::default(),
            machine: Default::default(),
            specializer: Specializer::default(),
            tuner: tuner.into(),
            recent: Mutex::default(),
            memory_limit: limit.into(),
            inspection,
            announced_checks: AtomicU64::new(0),
            forced_int8_path: Mutex::default(),
        }))))
    }

    /// A small number that no other open device has.
    pub fn number(self) -> usize {
        self.0.number
    }

    /// What the device is.
    pub fn report(self) -> DeviceReport {
        self.0.backend.report()
    }

    /// Its timings.
    pub fn profiler(self) -> &'static Profiler {
        &self.0.profiler
    }

    /// Its decisions.
    pub fn decisions(self) -> &'static DecisionLog {
        &self.0.decisions
    }

    /// What it has done so far.
    pub fn counters(self) -> Tally {
        self.0.counters.plan_bytes.set(self.0.plans.lock().bytes() as u64);
        self.0.counters.tally()
    }

    /// Resets the peak to the bytes that are live now.
    pub fn reset_peak(self) {
        self.0.counters.peak_bytes.set(self.0.counters.live_bytes.get());
        self.0.counters.peak_reserved_bytes.set(self.0.counters.reserved_bytes.get());
    }

    /// Bounds the bytes that may be live.
    pub fn set_memory_limit(self, bytes: Option<usize>) {
        self.0.memory_limit.store(bytes.unwrap_or(usize::MAX), Ordering::Relaxed);
    }

    /// Waits for all that has been launched.
    pub fn synchronize(self) -> Result<()> {
        self.wait_on(|| self.0.backend.synchronize())
    }

    /// Whether timestamps are supported, and really advance.
    pub fn clock_advances(self) -> bool {
        self.0.backend.clock_advances()
    }

    /// Its back end, for queries. Memory and launches must go through the runtime.
    pub fn backend(self) -> &'static dyn Backend {
        &*self.0.backend
    }

    /// Pins the width of subgroups, or undoes that.
    pub fn set_subgroup_width(self, width: Option<usize>) -> Result<()> {
        let mut plans = self.0.plans.lock();
        self.0.backend.set_subgroup_width(width)?;
        *plans = PlanCache::default();
        Ok(())
    }

    /// What plans may assume, with the 8-bit path that a test has forced.
    pub(crate) fn planning_capabilities(self) -> Capabilities {
        let mut capabilities = self.0.backend.capabilities();
        capabilities.integers.forced = *self.0.forced_int8_path.lock();
        capabilities
    }

    /// `bf16`, unless it has tensor cores only for `f16`.
    pub fn half_dtype(self) -> DType {
        let has = |dtype| self.0.backend.capabilities().gpu.is_some_and(|gpu| gpu.matrices.get(dtype).is_some());
        if has(DType::F16) && !has(DType::BF16) { DType::F16 } else { DType::BF16 }
    }

    /// The ways in which it can multiply 8-bit integers.
    pub fn int8_paths(self) -> Vec<Int8Path> {
        let capabilities = self.0.backend.capabilities();
        Int8Path::ALL.iter().copied().filter(|&path| capabilities.has_int8_path(path)).collect()
    }

    /// Forces every 8-bit GEMM onto one path; `None` undoes that.
    pub fn force_int8_path(self, path: Option<Int8Path>) -> Result<()> {
        if let Some(path) = path.filter(|path| !self.int8_paths().contains(path)) {
            let message = format!("{self} cannot multiply 8-bit integers with {path}; see int8_paths");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut plans = self.0.plans.lock();
        *self.0.forced_int8_path.lock() = path;
        *plans = PlanCache::default();
        Ok(())
    }

    /// Empties the plan cache, so that the next flushes run as they would in a new process.
    pub fn clear_plan_cache(self) {
        *self.0.plans.lock() = PlanCache::default();
    }

    /// As [`Self::retry_on_oom`], for a call that depends on earlier launches. Its error names them.
    pub(crate) fn wait_on<T>(self, mut attempt: impl FnMut() -> Result<T, BackendError>) -> Result<T> {
        self.retry_on_oom(|| Ok(attempt()?)).map_err(|error| self.with_recent(&error))
    }

    /// Adds the latest launches to the error of a lost device, since one of them is likely to be the cause.
    pub(crate) fn with_loss_context(self, error: Error) -> Error {
        if error.kind() == ErrorKind::DeviceLost { self.with_recent(&error) } else { error }
    }

    fn with_recent(self, error: &Error) -> Error {
        Error::new(error.kind(), format_args!("{error}{}", self.0.recent.lock().lines()))
    }

    /// Runs `attempt`; if memory runs out, lets the device finish, empties its pools, and tries once more.
    pub(crate) fn retry_on_oom<T>(self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                match self.0.backend.synchronize() {
                    Ok(()) | Err(BackendError::OutOfMemory { .. }) => {}
                    Err(error) => return Err(error.into()),
                }
                self.0.backend.release_memory();
                attempt()
            }
            other => other,
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.selector)
    }
}
