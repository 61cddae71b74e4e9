//! Tefra's Vulkan back end: it finds devices, owns their memory, builds pipelines from the kernels' GLSL and PTX, and
//! runs and times plans. It knows nothing of how plans are made, of autograd, or of decisions.

#![allow(unsafe_code)]

mod architecture;
mod backend;
mod block;
mod check;
mod clock;
mod commands;
mod custom;
mod device;
mod dot;
mod exit;
mod fault;
mod frame;
mod inspect;
mod instance;
#[cfg(test)]
mod kernel_tests;
mod matrices;
mod metal;
mod native;
mod options;
mod perf_counters;
mod physical;
mod pipeline;
mod pipeline_cache;
mod pool;
mod program;
mod queue;
mod reported;
mod spirv;
#[cfg(test)]
mod tests;
mod timeline;
mod transfer;
mod validation;
mod visibility;

use std::any::Any;
use std::sync::{Arc, LazyLock};

use tefra_plan::{Backend, BackendError, Counters, DeviceReport, Plan, Program, SizeMode, Unavailable};
use tefra_profiler::Profiler;

use crate::backend::Vulkan;
pub use crate::exit::at_exit;
use crate::instance::Instance;
use crate::options::Options;
pub use architecture::SUBMISSION_FLOPS_PER_UNIT;
pub use custom::custom_shared_bytes;

type Result<T, E = BackendError> = std::result::Result<T, E>;

/// Rewords a driver's error, and leaves any other as it is.
fn explained(reword: impl FnOnce(String) -> String) -> impl FnOnce(BackendError) -> BackendError {
    |error| match error {
        BackendError::Driver(cause) => BackendError::Driver(reword(cause)),
        other => other,
    }
}

/// The environment, read once. Listing devices cannot fail, so a bad value is reported by [`open`].
static OPTIONS: LazyLock<Result<Options>> = LazyLock::new(Options::from_environment);

static INSTANCE: LazyLock<Result<Instance, Unavailable>> = LazyLock::new(|| {
    let options = OPTIONS.clone().unwrap_or_default();
    Instance::new(instance::load()?, &options)
});

/// Every device that Vulkan lists, usable or not, without opening any. Empty where there is no Vulkan.
pub fn reports() -> Vec<DeviceReport> {
    INSTANCE.as_ref().map_or_else(|_| Vec::new(), Instance::reports)
}

/// Why no Vulkan device can be used, or `None` if one can.
pub fn unavailable() -> Option<Unavailable> {
    INSTANCE.as_ref().map_or_else(|reason| Some(reason.clone()), Instance::unavailable)
}

/// Opens the device with this index in [`reports`].
pub fn open(index: usize, profiler: Arc<Profiler>, counters: Arc<Counters>) -> Result<Box<dyn Backend>> {
    let options = OPTIONS.as_ref().map_err(Clone::clone)?;
    let instance = INSTANCE.as_ref().map_err(|reason| BackendError::Unsupported(reason.to_string()))?;
    Ok(Box::new(Vulkan::open(instance, index, options, profiler, counters)?))
}

/// Builds a plan's pipelines on a device that [`open`] gave, without running the checks that precede their use. This serves
/// a driver that compiles but has no hardware.
pub fn compile_only(device: &dyn Backend, plan: &Plan, sizes: SizeMode) -> Result<Program> {
    let vulkan = (device as &dyn Any).downcast_ref::<Vulkan>().expect("the device is a Vulkan one");
    vulkan.prepare_unchecked(plan, sizes)
}

/// The SPIR-V that MoltenVK is given for a shader's source.
pub fn spirv_for_metal(kernel: &str, source: &str) -> Result<Vec<u32>> {
    spirv::translate(kernel, source).map(|words| metal::without_precise_calls(&words))
}
