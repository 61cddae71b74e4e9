//! The GPU kernels, and the filling of their hooks from a plan's step. This crate makes text: it knows no Vulkan call.
//!
//! In `glsl/`, each `.comp` file is a kernel, `lib/` holds the functions that fused expressions call, and `include/`
//! holds pieces that are filled once for each load, reduction or operand. The modules here choose a kernel's constants
//! and print the lines that go into its hooks. The kernels in `ptx/` have a printer of their own.

mod access;
mod attention;
mod custom;
mod depthwise;
mod elementwise;
mod expr;
mod gemm;
mod gemm_cooperative;
mod glsl;
mod int8;
mod ptx;
mod reduce;
mod routine;
mod shader;
mod source;
mod template;
#[cfg(test)]
mod tests;
mod timers;

use tefra_plan::{BackendError, GpuLimits, Implementation, SizeMode, Step};

pub use custom::Origin;
pub use ptx::{MapBuilder, Ptx, TensorMap};
pub use shader::{FAULT_CELL_BYTES, Kernel, Parameter, Shader};
pub use timers::{Clocks, Records, clock_shader, timed_shader};

/// The kernel of each step, or of each step in its body if it is a loop, on a device with these limits.
pub fn kernels(steps: &[Step], limits: &GpuLimits, sizes: SizeMode) -> Result<Vec<Kernel>, BackendError> {
    let kernel = |step: &Step| match step.kind.implementation(Some(limits)) {
        Implementation::Hopper => ptx::print(step, limits, sizes).map(Kernel::Ptx),
        _ => shader(step, limits, sizes).map(Kernel::Shader),
    };
    steps.iter().flat_map(Step::body).map(kernel).collect()
}

/// The shader of a step that is not in PTX.
pub fn shader(step: &Step, limits: &GpuLimits, sizes: SizeMode) -> Result<Shader, BackendError> {
    let (source, dispatch) = glsl::print(step, limits, sizes)?;
    source.finish(dispatch)
}

/// The GLSL extension behind [`GpuLimits::matrix_elements`].
const MATRIX_ELEMENTS: &str = "GL_NV_cooperative_matrix2";

/// Whether a shader's source needs SPIR-V 1.6 and Vulkan 1.3. All others are content with SPIR-V 1.5 and Vulkan 1.2.
pub fn needs_spirv_1_6(source: &str) -> bool {
    Origin::of(source).is_none() && source.contains(&format!("#extension {MATRIX_ELEMENTS} "))
}
