//! Devices, as scripts see them.

use std::fmt;
use std::str::FromStr;

use tefra_decisions::DecisionLog;
use tefra_runtime::{DeviceReport, DeviceType, Error, PipelineStatistics, Profiler, Result, Tally, Unavailable};

/// A place where tensors live and operations run: the CPU, or a Vulkan device.
///
/// Each device is opened once for the whole process, from any thread; this is a handle to it. It displays as `cpu` or
/// `vulkan:N`, and parses from any selector that [`Device::open`] takes.
///
/// ```
/// # use tefra_tensor::*;
/// let device = Device::best()?;
/// println!("{device}: {}", device.reason());
/// assert_eq!(Tensor::ones(3, &device).to_device(&Device::cpu()?).device().to_string(), "cpu");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device(pub(crate) tefra_runtime::Device);

impl Device {
    /// The device that `TEFRA_DEVICE` names, or else the best: a discrete GPU, an integrated one, the CPU back end.
    /// [`Device::reason`] says why.
    pub fn best() -> Result<Self> {
        Self::select(None)
    }

    /// The report of the device that [`Device::best`] would open, and the reason, without opening it.
    pub fn best_report() -> Result<(DeviceReport, String)> {
        tefra_runtime::choose(None)
    }

    /// The device that a selector names: `auto`, `cpu`, `vulkan` (the best of those), `vulkan:N`, or a type:
    /// `discrete`, `integrated`, `virtual` or `software`.
    pub fn open(selector: &str) -> Result<Self> {
        Self::select(Some(selector))
    }

    /// Every script comes through here before it can flush, so this is where its variables start a recording.
    fn select(selector: Option<&str>) -> Result<Self> {
        let device = tefra_runtime::Device::open_with(selector, |report| match report.device_type {
            DeviceType::Dry => tefra_predict::dry_device(),
            _ => tefra_runtime::Device::from_report(report),
        })?;
        tefra_trace::record_from_environment()?;
        Ok(Self(device))
    }

    /// The CPU back end.
    pub fn cpu() -> Result<Self> {
        Self::open("cpu")
    }

    /// The Vulkan device with this index. Indices may change between runs; [`Device::of_type`] is more stable.
    pub fn vulkan(index: usize) -> Result<Self> {
        Self::open(&format!("vulkan:{index}"))
    }

    /// The best usable device of a type.
    pub fn of_type(device_type: DeviceType) -> Result<Self> {
        Self::open(&format!("{device_type:?}").to_lowercase())
    }

    /// The devices that can hold a tensor, the CPU first. None is opened.
    pub fn available() -> Vec<DeviceReport> {
        tefra_runtime::all_reports().into_iter().filter(|report| report.unusable.is_none()).collect()
    }

    /// Every device that Vulkan lists, unusable ones too; empty without Vulkan. None is opened.
    pub fn vulkan_reports() -> Vec<DeviceReport> {
        tefra_runtime::vulkan_reports()
    }

    /// Whether some Vulkan device can be used; if none can, why, and what to do.
    pub fn vulkan_usable() -> Result<(), Unavailable> {
        tefra_runtime::vulkan_unavailable().map_or(Ok(()), Err)
    }

    /// Why this device was chosen, fit for a log.
    pub fn reason(&self) -> String {
        self.decisions().choice_of_device().map_or_else(|| "it was opened directly".into(), |choice| choice.because)
    }

    /// What the device is and has.
    pub fn report(&self) -> DeviceReport {
        self.0.report()
    }

    /// What the device has done so far.
    pub fn counters(&self) -> Tally {
        self.0.counters()
    }

    /// Resets [`Tally::peak_bytes`] to the bytes that are live now.
    pub fn reset_peak_bytes(&self) {
        self.0.reset_peak();
    }

    /// Bounds the bytes that may be live on the device, in place of `TEFRA_MEMORY_LIMIT`; `None` lifts the bound.
    pub fn set_memory_limit(&self, bytes: Option<usize>) {
        self.0.set_memory_limit(bytes);
    }

    /// Makes each plan's third run wait for its best kernels, until the guard is dropped. A benchmark wants this for its
    /// warm-up: otherwise they are built in the background, and take over when they are ready.
    pub fn wait_for_kernels(&self) -> tefra_runtime::WaitForKernels {
        self.0.wait_for_kernels()
    }

    /// The device's timings.
    pub fn profiler(&self) -> &'static Profiler {
        self.0.profiler()
    }

    /// The device's log of decisions.
    pub fn decisions(&self) -> &'static DecisionLog {
        self.0.decisions()
    }

    /// Whether the device has timestamps that really advance. Some virtual devices claim them but never advance them.
    pub fn clock_advances(&self) -> bool {
        self.0.clock_advances()
    }

    /// What the driver's compiler says about each pipeline; empty where it says nothing.
    pub fn pipeline_statistics(&self) -> Vec<PipelineStatistics> {
        self.0.backend().pipeline_statistics()
    }

    /// For tests: pins the width of subgroups, within the range that the report gives. `None` undoes it.
    #[doc(hidden)]
    pub fn set_subgroup_width(&self, width: Option<usize>) -> Result<()> {
        self.0.set_subgroup_width(width)
    }

    /// The half type to [`autocast`](crate::autocast) to: `bf16`, unless the device has tensor cores only for `f16`.
    pub fn half_dtype(&self) -> crate::DType {
        self.0.half_dtype()
    }

    /// The ways in which the device can multiply 8-bit integers, fastest first.
    pub fn int8_paths(&self) -> Vec<tefra_runtime::Int8Path> {
        self.0.int8_paths()
    }

    /// For tests: forces every 8-bit GEMM onto one of [`Device::int8_paths`]. `None` lets the scheduler choose again.
    #[doc(hidden)]
    pub fn force_int8_path(&self, path: Option<tefra_runtime::Int8Path>) -> Result<()> {
        self.0.force_int8_path(path)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(selector: &str) -> Result<Self> {
        Self::open(selector)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

/// The runtime's handle.
pub fn runtime_device(device: &Device) -> tefra_runtime::Device {
    device.0
}

/// The scripts' handle.
pub fn wrap_device(device: tefra_runtime::Device) -> Device {
    Device(device)
}
