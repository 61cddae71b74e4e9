//! `VK_NVX_binary_import`: whether a device can launch PTX, and the kernels that the driver makes of it.

mod compiler;
pub mod cuda_init;
pub mod miniature;
pub mod twin;

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use ash::{nvx, vk};
use tefra_plan::{BackendError, Counters, Native};

use self::compiler::PtxCompiler;
use crate::Result;
use crate::device::Device;
use crate::disk::Disk;
use crate::options::Options;
use crate::pipeline::Recipe;

const NVIDIA: u32 = 0x10de;

/// The PCI ids of the chip GH100: the H100, H200, H800, H20 and GH200. No query gives a compute capability.
const HOPPER: std::ops::RangeInclusive<u32> = 0x2300..=0x237f;

/// Whether a device that lists these extensions is to run PTX.
pub fn support(properties: &vk::PhysicalDeviceProperties, has: impl Fn(&CStr) -> bool, options: &Options) -> Native {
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

/// Whether what the driver loads for the extension is there; a container may hide it. Without it `vkCreateDevice` fails,
/// and with some drivers so does every later call in that process, so it is no use to try and see.
fn has_compiler() -> bool {
    // SAFETY: it is part of the driver, which loads it in the same way.
    let has_cuda = || unsafe { libloading::Library::new("libcuda.so.1") }.is_ok();
    std::path::Path::new("/dev/nvidia-uvm").exists() && has_cuda() && PtxCompiler::installed().is_some()
}

/// A PTX module's `main`, compiled.
pub struct Function {
    pub raw: vk::CuFunctionNVX,
    module: vk::CuModuleNVX,
    device: Arc<Device>,
}

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
}

impl Device {
    fn binary_import(&self) -> &nvx::binary_import::DeviceFn {
        self.binary_import.as_ref().expect("only a device that runs PTX is given any").fp()
    }

    /// # Safety
    /// `commands` must be recording, and the function must outlive them. The parameters and the grid must be those that
    /// it was printed with.
    pub unsafe fn launch_ptx(
        &self,
        commands: vk::CommandBuffer,
        function: vk::CuFunctionNVX,
        grid: Grid,
        block: &[u8],
    ) {
        let parameters = [block.as_ptr().cast::<c_void>()];
        let info = vk::CuLaunchInfoNVX::default()
            .function(function)
            .grid_dim_x(grid.blocks)
            .grid_dim_y(1)
            .grid_dim_z(1)
            .block_dim_x(grid.threads)
            .block_dim_y(1)
            .block_dim_z(1)
            .shared_mem_bytes(grid.shared_bytes)
            .params(&parameters);
        // SAFETY: the caller vouches for the launch, and the driver copies the block before it returns.
        unsafe { (self.binary_import().cmd_cu_launch_kernel_nvx)(commands, &info) }
    }
}

impl Function {
    /// Compiles the recipe's PTX, unless its cubin is on disk, and loads that.
    pub fn build(device: &Arc<Device>, recipe: &Recipe<'_>, disk: &Disk, counters: &Counters) -> Result<Self> {
        let refused = |cause: String| {
            let (kernel, advice) = (recipe.kernel, "TEFRA_NATIVE=0 runs without PTX kernels");
            BackendError::Driver(format!("the driver cannot build the PTX kernel `{kernel}`: {cause}\n{advice}"))
        };
        let key = recipe.key(device);
        let compile = || {
            let compiler = PtxCompiler::installed().expect("only a device whose driver has one runs PTX");
            let cubin = compiler.compile(recipe.source).map_err(refused)?;
            counters.shaders_compiled.add(1);
            disk.store(key, &cubin);
            Ok(cubin)
        };
        let cubin = disk.load(key).map_or_else(compile, Ok)?;
        let (calls, handle) = (device.binary_import(), device.raw.handle());
        let mut function =
            Self { raw: vk::CuFunctionNVX::null(), module: vk::CuModuleNVX::null(), device: device.clone() };
        // SAFETY: the extension is enabled, and the cubin is this driver's; a checksum vouches for it.
        let built = unsafe {
            let info = vk::CuModuleCreateInfoNVX::default().data(&cubin);
            (calls.create_cu_module_nvx)(handle, &info, std::ptr::null(), &mut function.module).result().and_then(
                |()| {
                    let info = vk::CuFunctionCreateInfoNVX::default().module(function.module).name(c"main");
                    (calls.create_cu_function_nvx)(handle, &info, std::ptr::null(), &mut function.raw).result()
                },
            )
        };
        device.check("vkCreateCuModuleNVX", built).map(|()| function).map_err(|error| match error {
            BackendError::Driver(cause) => refused(cause),
            other => other,
        })
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        let (calls, handle) = (self.device.binary_import(), self.device.raw.handle());
        // SAFETY: a frame in flight keeps its program, and the program its functions.
        unsafe {
            if self.raw != vk::CuFunctionNVX::null() {
                (calls.destroy_cu_function_nvx)(handle, self.raw, std::ptr::null());
            }
            if self.module != vk::CuModuleNVX::null() {
                (calls.destroy_cu_module_nvx)(handle, self.module, std::ptr::null());
            }
        }
    }
}
