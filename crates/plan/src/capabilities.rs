//! What the scheduler and the kernels may assume about a device.

use std::fmt;

use serde::Serialize;

use crate::MatrixShapes;

/// What a device can do. Plans are a function of the graph and of this alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// The largest single allocation, in bytes.
    pub max_buffer_bytes: usize,
    /// The most positions along one axis of a step, and the most elements in one buffer.
    pub max_elements: usize,
    /// The work, in floating-point operations, after which a submission is cut so that no watchdog fires.
    pub submission_flops: u64,
    /// Absent on the CPU back end.
    pub gpu: Option<GpuLimits>,
    /// What it has for integer GEMMs.
    pub integers: crate::IntegerUnits,
}

/// The limits and optional features of a Vulkan device, as enabled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuLimits {
    /// Threads in one workgroup, and along its first axis.
    pub workgroup_invocations: usize,
    /// Workgroups along each axis of a dispatch.
    pub workgroup_count: [usize; 3],
    /// Bytes of shared memory for one workgroup.
    pub shared_bytes: usize,
    /// Bytes of push constants.
    pub push_constant_bytes: usize,
    /// The number of multiprocessors, from a vendor's extension or else estimated from the device's type.
    pub compute_units: usize,
    /// The width of subgroups, if they can shuffle and every pipeline gets full subgroups of exactly this width.
    pub subgroup_width: Option<usize>,
    /// The 32-bit registers that a thread can have before it spills.
    pub registers: usize,
    /// `shaderInt64`.
    pub int64: bool,
    /// `storageBuffer8BitAccess`.
    pub storage8: bool,
    /// `storageBuffer16BitAccess`.
    pub storage16: bool,
    /// `shaderSignedZeroInfNanPreserveFloat32`.
    pub preserves_special_floats: bool,
    /// What a subgroup multiplies at once under `VK_KHR_cooperative_matrix`. With any shape come `subgroup_width`,
    /// `storage16`, `shaderFloat16` and the Vulkan memory model; with an integer one, `shaderInt8`.
    pub matrices: MatrixShapes,
    /// The reductions, conversions and per-element operations of `VK_NV_cooperative_matrix2`, and with them SPIR-V 1.6.
    pub matrix_elements: bool,
    /// Whether it runs PTX kernels.
    pub native: Native,
}

impl GpuLimits {
    /// The least that the Vulkan specification allows. It says nothing of registers.
    pub const MINIMUM: Self = Self {
        workgroup_invocations: 128,
        workgroup_count: [65_535; 3],
        shared_bytes: 16_384,
        push_constant_bytes: 128,
        compute_units: 1,
        subgroup_width: None,
        registers: 256,
        int64: false,
        storage8: false,
        storage16: false,
        preserves_special_floats: false,
        matrices: MatrixShapes::NONE,
        matrix_elements: false,
        native: Native::OtherGpu,
    };

    /// Whether a thread has fewer registers than on NVIDIA's and AMD's GPUs, for which the largest tiles are made.
    pub fn is_short_of_registers(&self) -> bool {
        self.registers < 256
    }

    /// The longest run that one workgroup sorts without merging.
    pub fn sort_run(&self) -> usize {
        256
    }
}

/// Whether a device runs PTX kernels, or else why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Native {
    /// It runs those for Hopper.
    Hopper,
    /// None are written for it.
    OtherGpu,
    /// The environment hides them.
    TurnedOff,
    /// The driver lacks `VK_NVX_binary_import`.
    NoExtension,
    /// The driver lists the extension, but lacks what it loads for it.
    NoCompiler,
    /// The driver lists the extension, but does not open the device with it.
    Refused,
    /// One of them has failed its check against the SPIR-V kernel.
    FailedCheck,
}

impl fmt::Display for Native {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hopper => "PTX for Hopper (wgmma, TMA), through VK_NVX_binary_import",
            Self::OtherGpu => "PTX kernels are written only for NVIDIA's Hopper GPUs",
            Self::TurnedOff => "TEFRA_NATIVE=0 or TEFRA_TENSOR_CORES=0 turns PTX kernels off",
            Self::NoExtension => "the driver lacks VK_NVX_binary_import, which launches PTX kernels",
            Self::NoCompiler => {
                "VK_NVX_binary_import is listed, but needs libcuda, libnvidia-ptxjitcompiler and /dev/nvidia-uvm, and \
                 one is missing"
            }
            Self::Refused => "VK_NVX_binary_import is listed, but the driver does not open the device with it",
            Self::FailedCheck => "a PTX kernel failed its check",
        })
    }
}
