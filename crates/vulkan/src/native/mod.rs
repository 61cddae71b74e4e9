//! `VK_NVX_binary_import`: loading and launching PTX kernels.

mod compiler;
pub mod support;

use std::ffi::c_void;
use std::ptr::null;
use std::sync::Arc;

use ash::{nvx, vk};
use tefra_plan::{BackendError, Counters, DiskCache};

use self::compiler::PtxCompiler;
use crate::device::Device;
use crate::instance::LIFECYCLE;
use crate::pipeline::Recipe;
use crate::{Result, explained};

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
    /// it was generated for.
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
        let _lifecycle = LIFECYCLE.read();
        // SAFETY: the caller guarantees a valid launch, and the driver copies the parameter block before it returns.
        unsafe { (self.binary_import().cmd_cu_launch_kernel_nvx)(commands, &info) }
    }
}

impl Function {
    /// Compiles the recipe's PTX, unless its cubin is on disk, and loads that.
    pub fn build(device: &Arc<Device>, recipe: &Recipe<'_>, disk: &DiskCache, counters: &Counters) -> Result<Self> {
        let refused = |cause: String| {
            let (kernel, advice) = (recipe.kernel, "TEFRA_NATIVE=0 runs without PTX kernels");
            format!("the driver cannot build the PTX kernel `{kernel}`: {cause}\n{advice}")
        };
        let key = recipe.key(device);
        let compile = || {
            let compiler = PtxCompiler::installed().expect("only a device whose driver has one runs PTX");
            let cubin = compiler.compile(recipe.source).map_err(|log| BackendError::Driver(refused(log)))?;
            counters.shaders_compiled.add(1);
            disk.store(key, &cubin);
            Ok(cubin)
        };
        let cubin = disk.load(key).map_or_else(compile, Ok)?;
        let (calls, handle) = (device.binary_import(), device.raw.handle());
        let mut function =
            Self { raw: vk::CuFunctionNVX::null(), module: vk::CuModuleNVX::null(), device: device.clone() };
        // SAFETY: the extension is enabled, and the cubin is from this driver, with a verified checksum.
        let built = unsafe {
            let _lifecycle = LIFECYCLE.read();
            let info = vk::CuModuleCreateInfoNVX::default().data(&cubin);
            let loaded = (calls.create_cu_module_nvx)(handle, &info, null(), &mut function.module).result();
            let info = vk::CuFunctionCreateInfoNVX::default().module(function.module).name(c"main");
            loaded.and_then(|()| (calls.create_cu_function_nvx)(handle, &info, null(), &mut function.raw).result())
        };
        device.check("vkCreateCuModuleNVX", built).map(|()| function).map_err(explained(refused))
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        let (calls, handle) = (self.device.binary_import(), self.device.raw.handle());
        let _lifecycle = LIFECYCLE.read();
        // SAFETY: a frame in flight keeps its program, and the program its functions.
        unsafe {
            if self.raw != vk::CuFunctionNVX::null() {
                (calls.destroy_cu_function_nvx)(handle, self.raw, null());
            }
            if self.module != vk::CuModuleNVX::null() {
                (calls.destroy_cu_module_nvx)(handle, self.module, null());
            }
        }
    }
}
