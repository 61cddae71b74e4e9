//! What the Vulkan back end needs in order to dispatch a step.

use tefra_graph::Slot;
use tefra_plan::{BufferId, Offset};

/// The size of a fault cell, and of its mirror.
///
/// A cell lies in device memory, so that every thread can read it cheaply: word 0 is the flag, and words 2 and 3 are
/// the address of a mirror in host-visible, coherent memory. The thread that turns the flag from 0 to 1 fills the
/// mirror's words 1 to 5 with the tag, the serial, the index (low, high) and the size, and sets its word 0 to the
/// number of its words that are not zero, that one included. They may arrive in any order.
pub const FAULT_CELL_BYTES: usize = 32;

/// One value in a kernel's parameter block. The block is these in order, as 32-bit words with no padding; a 64-bit
/// value is two words, the low one first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// Two words: the device address of a buffer.
    Address(BufferId),
    /// Two words: the device address of the launch's fault cell.
    FaultCell,
    /// Two words: the device address of a timed kernel's [`crate::Records`].
    Timers,
    /// Two words: the device address of the kernel's [`crate::TensorMap`]s.
    TensorMaps,
    /// One word: the launch's serial.
    Serial,
    /// One word that the plan knows: a size or a stride.
    Word(u32),
    /// One word: the low half of a run-time scalar.
    Scalar32(Slot),
    /// Two words: a run-time scalar.
    Scalar64(Slot),
    /// One word: an offset in elements, resolved at launch.
    Offset(Offset),
}

impl Parameter {
    /// Its size in the block.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Address(_) | Self::FaultCell | Self::Timers | Self::TensorMaps | Self::Scalar64(_) => 8,
            Self::Serial | Self::Word(_) | Self::Scalar32(_) | Self::Offset(_) => 4,
        }
    }
}

/// A step, ready to be compiled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// GLSL, for any device.
    Shader(Shader),
    /// PTX, for [`tefra_plan::Implementation::Hopper`].
    Ptx(crate::Ptx),
}

impl From<Shader> for Kernel {
    fn from(shader: Shader) -> Self {
        Self::Shader(shader)
    }
}

/// A step as a compute shader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shader {
    /// Complete GLSL for Vulkan 1.2, with entry point `main`. Steps with equal sources share a pipeline.
    pub source: String,
    /// The parameter block.
    pub parameters: Vec<Parameter>,
    /// If false, the block is the push constants. If true it is too large for them, and they hold its device address,
    /// which is a multiple of 16.
    pub in_table: bool,
    /// Workgroups along each axis, within the device's limits.
    pub grid: [u32; 3],
    /// Whether the grid is dispatched in slices. The push constants then end with the number of a slice's first workgroup.
    pub is_sliced: bool,
    /// Whether the kernel relies on full subgroups of [`tefra_plan::GpuLimits::subgroup_width`].
    pub full_subgroups: bool,
}

/// The number of a parameter in a block, to which it is added if it is new. Words that happen to be equal stay apart,
/// or a kernel's text would depend on their values.
pub(crate) fn intern(block: &mut Vec<Parameter>, parameter: Parameter) -> usize {
    let is_shared = !matches!(parameter, Parameter::Word(_));
    block.iter().position(|other| is_shared && *other == parameter).unwrap_or_else(|| {
        block.push(parameter);
        block.len() - 1
    })
}
