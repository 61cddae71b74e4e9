//! Descriptions of devices, for people.

use std::fmt;

use serde::Serialize;

use crate::MatrixShape;

/// The kinds of device, best first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DeviceType {
    /// A GPU with its own memory.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A GPU seen through a virtual machine, or one that does not say what it is.
    Virtual,
    /// Tefra's CPU back end.
    #[default]
    Cpu,
    /// A Vulkan driver that runs on the CPU.
    Software,
    /// The device that records and plans, but computes nothing.
    Dry,
}

impl fmt::Display for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Discrete => "discrete GPU",
            Self::Integrated => "integrated GPU",
            Self::Virtual => "virtual GPU",
            Self::Cpu => "CPU back end",
            Self::Software => "software Vulkan",
            Self::Dry => "dry run",
        })
    }
}

/// A feature that Tefra needs or can use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Feature {
    /// As the Vulkan specification or the processor's maker spells it.
    pub name: String,
    /// Whether Tefra cannot run without it.
    pub required: bool,
    /// Whether the device has it.
    pub present: bool,
}

impl Feature {
    #[doc(hidden)]
    pub fn new(name: &str, required: bool, present: bool) -> Self {
        Self { name: name.into(), required, present }
    }
}

/// A memory heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Heap {
    /// Its size.
    pub bytes: u64,
    /// Whether it is the device's own.
    pub device_local: bool,
}

impl Heap {
    #[doc(hidden)]
    pub fn new(bytes: u64, device_local: bool) -> Self {
        Self { bytes, device_local }
    }
}

/// The widths of a device's subgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Subgroups {
    /// The default width.
    pub size: usize,
    /// The least and the greatest width that a pipeline can ask for, if it can ask.
    pub controllable: Option<(usize, usize)>,
}

impl Subgroups {
    #[doc(hidden)]
    pub fn new(size: usize, controllable: Option<(usize, usize)>) -> Self {
        Self { size, controllable }
    }
}

/// What a device is and has. Limits that only a Vulkan device has are `None` for the CPU back end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    /// Its index among the Vulkan devices, which may change between runs.
    pub index: Option<usize>,
    /// Its name.
    pub name: String,
    /// Its kind.
    #[serde(rename = "type")]
    pub device_type: DeviceType,
    /// The driver and its version; for the CPU back end, the instruction set in use.
    pub driver: String,
    /// Required and optional features.
    pub features: Vec<Feature>,
    /// Subgroup widths.
    pub subgroups: Option<Subgroups>,
    /// Threads in one workgroup.
    pub max_workgroup_invocations: Option<usize>,
    /// Workgroups along each axis of a dispatch.
    pub max_workgroup_count: Option<[usize; 3]>,
    /// Shared memory for one workgroup.
    pub max_shared_bytes: Option<usize>,
    /// Bytes of push constants.
    pub max_push_constant_bytes: Option<usize>,
    /// Multiprocessors where the driver says, or the CPU back end's threads.
    pub compute_units: Option<usize>,
    /// What its tensor cores multiply, one shape for each dtype that Tefra uses them for.
    pub matrices: Vec<MatrixShape>,
    /// Why the matrices that its driver lists are not used, if they are not.
    pub unused_matrices: Option<&'static str>,
    /// How each kernel on tensor cores that has failed its check on the open device did so.
    pub failed_checks: Vec<String>,
    /// Whether it is an integrated GPU so small that the CPU back end is chosen before it.
    pub slower_than_cpu: bool,
    /// The most floating-point operations in one submission to a Vulkan device.
    pub submission_flops: Option<u64>,
    /// Whether a Vulkan device runs PTX kernels, or why not.
    pub native: Option<crate::Native>,
    /// Which integer dot products it accelerates, if it has `shaderIntegerDotProduct`.
    pub integer_dot_product: Option<crate::DotProperties>,
    /// Its memory heaps.
    pub heaps: Vec<Heap>,
    /// Whether the device says that it has timestamps.
    pub timestamps: bool,
    /// Why Tefra cannot use the device, if it cannot.
    pub unusable: Option<Unavailable>,
}

impl DeviceReport {
    #[doc(hidden)]
    pub fn new(name: String, device_type: DeviceType, driver: String) -> Self {
        Self { name, device_type, driver, ..Self::default() }
    }

    /// The report of the device that plans but computes nothing.
    #[doc(hidden)]
    pub fn dry() -> Self {
        Self::new("no hardware".into(), DeviceType::Dry, "none".into())
    }

    /// The size of its largest device-local heap.
    #[doc(hidden)]
    pub fn local_memory_bytes(&self) -> Option<u64> {
        self.heaps.iter().filter(|heap| heap.device_local).map(|heap| heap.bytes).max()
    }

    /// What `--device` calls it: `cpu`, `vulkan:N` or `dry`.
    pub fn selector(&self) -> String {
        let word = if self.device_type == DeviceType::Dry { "dry" } else { "cpu" };
        self.index.map_or_else(|| word.into(), |index| format!("vulkan:{index}"))
    }
}

/// Why Vulkan, or one Vulkan device, cannot be used. It displays with what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Unavailable {
    /// The loader library is missing; the text is the system's.
    #[error(
        "no Vulkan loader was found ({0}); install your GPU's driver, or the loader (Debian and Ubuntu: libvulkan1; macOS: MoltenVK)"
    )]
    NoLoader(String),
    /// The loader cannot create an instance; the text is its answer.
    #[error(
        "the Vulkan loader cannot create an instance ({0}); install or update your GPU's driver, and check VK_DRIVER_FILES if it is set"
    )]
    NoInstance(String),
    /// There is an instance, but it lists no device.
    #[error(
        "Vulkan lists no devices; check that the GPU's driver is loaded and, in a container, that the GPU is passed through"
    )]
    NoDevices,
    /// A device lacks a required feature.
    #[error("{device} lacks the Vulkan feature {feature}; update its driver to one with Vulkan 1.2 or later")]
    MissingFeature {
        /// The device's name.
        device: String,
        /// The first that is missing of `bufferDeviceAddress`, `scalarBlockLayout` and `timelineSemaphore`.
        feature: String,
    },
    /// A variable that hands out GPUs does not name a device.
    #[error("{device} is hidden by {setting}; change or unset that variable if the GPU is yours to use")]
    Hidden {
        /// The device's name.
        device: String,
        /// The variable and its value, such as `CUDA_VISIBLE_DEVICES=1`.
        setting: String,
    },
}

/// What the driver's compiler says about one pipeline.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PipelineStatistics {
    /// The kernel.
    pub kernel: String,
    /// Each figure under the driver's own name for it: registers, spills, occupancy and the like.
    pub figures: Vec<(String, f64)>,
}

impl PipelineStatistics {
    #[doc(hidden)]
    pub fn new(kernel: String, figures: Vec<(String, f64)>) -> Self {
        Self { kernel, figures }
    }

    /// The spills that Mesa's compilers count: vector registers on AMD, and store instructions on Intel. `None` from a
    /// driver that counts none.
    pub fn spills(&self) -> Option<u64> {
        let counts_spills = |name: &str| ["Spilled VGPRs", "Spills", "Spill Count"].contains(&name);
        self.figures.iter().find(|(name, _)| counts_spills(name)).map(|&(_, count)| count as u64)
    }
}
