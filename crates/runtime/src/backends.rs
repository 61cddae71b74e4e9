//! The back ends that are built in. No other module names them: the rest of the runtime sees a [`tefra_plan::Backend`].

pub(crate) use tefra_cpu::{check_node as check_numa_node, numa_nodes, report as cpu_report};
use tefra_plan::{DeviceReport, DeviceType};

pub use tefra_vulkan::{at_exit, reports as vulkan_reports, unavailable as vulkan_unavailable};

use crate::{Device, Error, ErrorKind, Result};

/// The CPU back end, then every Vulkan device.
pub fn all_reports() -> Vec<DeviceReport> {
    std::iter::once(cpu_report()).chain(vulkan_reports()).collect()
}

impl Device {
    /// Opens a new handle to the CPU or a Vulkan device, with its own caches, counters, logs and limit.
    pub fn from_report(report: &DeviceReport) -> Result<Self> {
        if report.device_type == DeviceType::Dry {
            return Err(Error::new(ErrorKind::Unsupported, "the runtime has no back end for the dry device"));
        }
        Self::with_backend(|profiler, counters| match report.index {
            Some(index) => tefra_vulkan::open(index, profiler, counters),
            None => tefra_cpu::open(profiler, counters),
        })
    }
}
