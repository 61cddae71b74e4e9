//! The GPU kernels, and the filling of their hooks from a plan's step. This crate makes text: it knows no Vulkan call.
//!
//! In `glsl/`, each `.comp` file is a kernel, `lib/` holds the functions that fused expressions call, and `parts/`
//! holds pieces that are filled once for each load, reduction or operand. The modules here choose a kernel's constants
//! and print the lines that go into its hooks. The kernels in `ptx/` have a printer of their own.

mod access;
mod attention;
mod body;
mod custom;
mod int8;
mod map;
mod matrix_product;
mod product;
mod ptx;
mod rows;
mod sequence;
mod shader;
mod source;
mod template;
#[cfg(test)]
mod tests;
mod timers;

use tefra_plan::{BackendError, GpuLimits, Implementation, KernelKind, Sizes, Step};

pub use custom::Origin;
pub use ptx::{MapBuilder, Ptx, TensorMap};
pub use shader::{FAULT_CELL_BYTES, Kernel, Parameter, Shader};
pub use timers::{Clocks, Records, clock_shader, timed_shader};

/// The kernel of each step, on a device with these limits.
pub fn kernels(steps: &[Step], limits: &GpuLimits, sizes: Sizes) -> Result<Vec<Kernel>, BackendError> {
    let mut printer = ptx::Printer::default();
    let kernel = |step: &Step| match step.core.implementation(Some(limits)) {
        Implementation::Hopper => printer.step(step, limits, sizes).map(Kernel::Ptx),
        _ => shader(step, limits, sizes).map(Kernel::Shader),
    };
    steps.iter().map(kernel).collect()
}

/// The shader of a step that is not in PTX.
pub fn shader(step: &Step, limits: &GpuLimits, sizes: Sizes) -> Result<Shader, BackendError> {
    let (source, dispatch) = print(step, limits, sizes)?;
    source.finish(dispatch)
}

fn print<'a>(
    step: &'a Step,
    limits: &'a GpuLimits,
    sizes: Sizes,
) -> Result<(source::Source<'a>, source::Dispatch), BackendError> {
    let mut source = source::Source::new(step, limits, sizes);
    let dispatch = match &step.core {
        KernelKind::Map => map::map(&mut source),
        KernelKind::Rows(rows) => rows::rows(&mut source, rows),
        KernelKind::Gemm(product) => product::product(&mut source, product)?,
        KernelKind::Int8Product(product) => int8::product(&mut source, product)?,
        KernelKind::Attention(core) => attention::attention(&mut source, core)?,
        KernelKind::MaxPool(pool) => map::max_pool(&mut source, pool),
        KernelKind::MaxPoolGrad(pool) => map::max_pool_grad(&mut source, pool),
        KernelKind::Scan { source: summed, chunk, carry } => {
            sequence::scan(&mut source, summed, *chunk, carry.as_ref())
        }
        KernelKind::Sort { keys, descending, run, halves } => {
            sequence::sort(&mut source, keys, *descending, *run, halves.as_ref())?
        }
        KernelKind::Custom { kernel, inputs, tensors, tag } => {
            custom::custom(&mut source, kernel, inputs, tensors, *tag)?
        }
        KernelKind::Scatter { op, index, order, source: rows } => {
            sequence::scatter(&mut source, *op, index, order, rows)
        }
    };
    Ok((source, dispatch))
}

/// The GLSL extension behind [`GpuLimits::matrix_elements`].
const MATRIX_ELEMENTS: &str = "GL_NV_cooperative_matrix2";

/// Whether a shader's source needs SPIR-V 1.6 and Vulkan 1.3. All others are content with SPIR-V 1.5 and Vulkan 1.2.
pub fn needs_spirv_1_6(source: &str) -> bool {
    Origin::of(source).is_none() && source.contains(&format!("#extension {MATRIX_ELEMENTS} "))
}
