//! Whether a device can launch PTX. Nothing here opens a device.

use std::ffi::CStr;

use ash::{nvx, vk};
use tefra_plan::Native;

use super::compiler::PtxCompiler;
use crate::options::Options;

const NVIDIA: u32 = 0x10de;

/// The PCI ids of the chip GH100: the H100, H200, H800, H20 and GH200. No query gives a compute capability.
const HOPPER: std::ops::RangeInclusive<u32> = 0x2300..=0x237f;

/// Whether a device that lists these extensions is to run PTX.
pub fn detect(properties: &vk::PhysicalDeviceProperties, has: impl Fn(&CStr) -> bool, options: &Options) -> Native {
    if properties.vendor_id != NVIDIA || !HOPPER.contains(&properties.device_id) || options.min_spec {
        Native::OtherGpu
    } else if options.no_native || options.no_tensor_cores {
        Native::TurnedOff
    } else if !has(nvx::binary_import::NAME) {
        Native::NoExtension
    } else if !has_compiler() {
        Native::NoCompiler
    } else {
        Native::Hopper
    }
}

/// Whether the libraries that the driver loads for the extension are present; a container may hide them. Without them
/// `vkCreateDevice` fails, and with some drivers so does every later call in the process, so this must be known
/// beforehand.
fn has_compiler() -> bool {
    // SAFETY: it is part of the driver, which loads it in the same way.
    let has_cuda = || unsafe { libloading::Library::new("libcuda.so.1") }.is_ok();
    std::path::Path::new("/dev/nvidia-uvm").exists() && has_cuda() && PtxCompiler::installed().is_some()
}
