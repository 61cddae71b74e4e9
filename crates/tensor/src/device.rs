//! Devices, as scripts see them.

use std::fmt;
use std::str::FromStr;

use tefra_decisions::{DecisionLog, FlushReason};
use tefra_runtime::{DeviceReport, DeviceType, Error, PipelineStatistics, Profiler, Result, Tally, Unavailable};

use crate::Tensor;
use crate::context::{GradGuard, current_site};
use crate::stream::Stream;
use crate::tensor::Source;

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

    /// The ways in which the device can multiply 8-bit integers, fastest first.
    pub fn int8_paths(&self) -> Vec<tefra_runtime::Int8Path> {
        self.0.int8_paths()
    }

    /// For tests: forces every 8-bit GEMM onto one of [`Device::int8_paths`]. `None` lets the scheduler choose again.
    #[doc(hidden)]
    pub fn force_int8_path(&self, path: Option<tefra_runtime::Int8Path>) -> Result<()> {
        self.0.force_int8_path(path)
    }

    /// Runs this thread's pending operations on the device, and waits until the device has finished all its work.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let (stream, site) = (Stream::current(*self), current_site());
        stream.flush(FlushReason::Requested, site)?;
        self.profiler().host(tefra_runtime::HostActivity::Read, site, || self.0.synchronize())?;
        stream.report_fault(site)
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

/// Starts this thread's pending operations, on every device, without waiting for them.
#[track_caller]
pub fn flush() -> Result<()> {
    flush_because(FlushReason::Requested)
}

/// Flushes each of this thread's streams, even if one fails, and reports a fault that is already known.
#[track_caller]
pub fn flush_because(reason: FlushReason) -> Result<()> {
    let site = current_site();
    let mut result = Ok(());
    for stream in Stream::all() {
        let flushed = stream.flush(reason, site);
        result = result.and(flushed).and_then(|()| stream.report_fault(site));
    }
    result
}

/// A handle to the outcome of this thread's next flush on a device.
pub fn next_launch(device: &Device) -> Result<tefra_runtime::Receipt> {
    Stream::current(*device).next_launch()
}

/// Computes a tensor into memory of its own, now, and leaves this thread's pending operations as they are. If that
/// fails, the tensor carries the error, which is returned beside it.
#[track_caller]
pub fn evaluate_apart(device: &Device, make: impl FnOnce() -> Tensor) -> (Tensor, Result<()>) {
    let (site, _no_grad) = (current_site(), GradGuard::set(false));
    let _outside = (crate::autograd::checkpoint::RegionGuard::suspend(), crate::autocast::AutocastGuard::off());
    Stream::apart(*device, || {
        let _site = crate::context::SiteGuard::at(site);
        let made = make();
        let tensor = if let Source::Filled { .. } = made.data.source { made.opaque() } else { made.detach() };
        drop(made);
        let result = tensor.value(FlushReason::Initializer, site).map(drop);
        (tensor, result)
    })
}

/// The runtime's handle.
pub fn runtime_device(device: &Device) -> tefra_runtime::Device {
    device.0
}

/// The scripts' handle.
pub fn wrap_device(device: tefra_runtime::Device) -> Device {
    Device(device)
}
