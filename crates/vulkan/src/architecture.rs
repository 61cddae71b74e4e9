//! What Tefra assumes about each vendor's GPUs, beyond what Vulkan lets a driver say. Each exception has its reason here.

use ash::vk;
use tefra_plan::DeviceType;

pub const NVIDIA: u32 = 0x10de;
pub const AMD: u32 = 0x1002;
pub const INTEL: u32 = 0x8086;
pub const APPLE: u32 = 0x106b;

/// The operations that one of NVIDIA's multiprocessors does in 0.25 s at a quarter of its peak.
pub const SUBMISSION_FLOPS_PER_UNIT: u64 = 16_000_000_000;

/// What a driver reports that tells the architectures apart.
#[derive(Clone, Debug)]
pub struct Identity {
    pub vendor: u32,
    pub driver: vk::DriverId,
    pub name: String,
    pub device_type: DeviceType,
    /// The least width of a subgroup, or its only one.
    pub narrowest_subgroup: usize,
    /// Whether dot products of signed with unsigned bytes are accelerated, which AMD added along with matrix units.
    pub has_mixed_dot: bool,
    /// Multiprocessors, where a vendor's extension counts them.
    pub compute_units: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Nvidia,
    /// AMD's before RDNA, whose waves are always 64 wide.
    Gcn,
    /// RDNA and RDNA2.
    Rdna,
    /// RDNA3 and later.
    Rdna3,
    /// Intel's up to Arc A, whose registers are 8 lanes wide.
    Xe,
    /// Lunar Lake, Battlemage and later, whose registers are 16 lanes wide.
    Xe2,
    Apple,
    Software,
    Unknown,
}

impl Identity {
    pub fn architecture(&self) -> Architecture {
        use Architecture::*;
        match self.vendor {
            _ if self.device_type == DeviceType::Software => Software,
            NVIDIA => Nvidia,
            AMD if self.narrowest_subgroup == 64 => Gcn,
            AMD if self.has_mixed_dot => Rdna3,
            AMD => Rdna,
            INTEL if self.narrowest_subgroup == 16 => Xe2,
            INTEL => Xe,
            APPLE => Apple,
            _ => Unknown,
        }
    }

    /// The multiprocessors, or an estimate. Split-K and reductions are partitioned by this figure, so it must not depend
    /// on the number of the host's cores.
    pub fn estimated_units(&self) -> usize {
        self.compute_units.unwrap_or(match self.device_type {
            DeviceType::Discrete => 32,
            DeviceType::Software => 2,
            _ => 8,
        })
    }

    /// The most work in one submission. Watchdogs allow about two seconds, and `amdgpu` may end a submission that takes
    /// longer with no error at all.
    ///
    /// The figures for other vendors than NVIDIA are those at which llama.cpp's users stopped losing their devices (its
    /// pull requests 25240 and 26813): 0.5 GFLOP for each unit of GCN, 2 for each of RDNA, and 200 in all.
    pub fn submission_flops(&self) -> u64 {
        const GIGA: u64 = 1_000_000_000;
        let units = self.estimated_units() as u64;
        match self.architecture() {
            Architecture::Nvidia | Architecture::Software => SUBMISSION_FLOPS_PER_UNIT * units,
            Architecture::Gcn | Architecture::Unknown => GIGA / 2 * units,
            _ if self.is_slower_than_cpu() => GIGA / 2 * units,
            _ => (2 * GIGA * units).min(200 * GIGA),
        }
    }

    /// The width of subgroups, where the driver's default is a poor one. The lanes of an Intel subgroup share 128
    /// registers of the narrowest width, so the default of 32 leaves each thread a quarter or a half of them.
    pub fn preferred_subgroup(&self) -> Option<usize> {
        matches!(self.architecture(), Architecture::Xe | Architecture::Xe2).then_some(self.narrowest_subgroup)
    }

    /// The 32-bit registers of a thread in a subgroup of this width.
    pub fn registers(&self, subgroup: usize) -> usize {
        use Architecture::*;
        match self.architecture() {
            Nvidia | Gcn | Rdna | Rdna3 | Software => 256,
            Xe | Xe2 => 128 * self.narrowest_subgroup / subgroup.max(self.narrowest_subgroup).max(1),
            Apple | Unknown => 128,
        }
    }

    /// Why cooperative matrices that the driver lists are left unused.
    pub fn objection_to_matrices(&self) -> Option<&'static str> {
        match self.architecture() {
            // Mesa lists them from RDNA3 on. AMD's own drivers list them on all chips (llama.cpp, pull request 11074).
            Architecture::Gcn | Architecture::Rdna => Some("the chip has no matrix units, so the driver emulates them"),
            // llama.cpp, pull request 10597.
            Architecture::Xe => Some("on Intel's GPUs before Xe2 they are slower than plain arithmetic"),
            // Mesa 26 takes minutes to compile what its plain kernels do in a second.
            Architecture::Software => Some("a software driver emulates them"),
            _ => None,
        }
    }

    /// Whether it is there only to drive a display. Those of desktop Ryzens have 2 compute units, and those that Intel
    /// calls HD or UHD Graphics about as much arithmetic: under 1 TFLOP/s, which the cores beside them match.
    pub fn is_slower_than_cpu(&self) -> bool {
        let is_tiny = self.compute_units.is_some_and(|units| units <= 3);
        let is_intel_hd = self.vendor == INTEL && ["HD Graphics", "GT1)"].iter().any(|part| self.name.contains(part));
        self.device_type == DeviceType::Integrated && (is_tiny || is_intel_hd)
    }

    /// Whether a timestamp at the top of the pipe is written without waiting for the dispatch before it. The
    /// specification lets a driver wait, so this holds only for those on which it has been measured.
    pub fn stamps_promptly(&self) -> bool {
        self.driver == vk::DriverId::NVIDIA_PROPRIETARY
    }

    /// Whether the driver silently ends a thread's loops after 65,535 iterations in all, as Mesa's software driver
    /// does.
    pub fn cuts_long_loops(&self) -> bool {
        self.driver == vk::DriverId::MESA_LLVMPIPE
    }
}

#[cfg(test)]
mod tests {
    use DeviceType::{Discrete, Integrated};

    use super::{Architecture::*, *};

    fn gpu(vendor: u32, name: &str, device_type: DeviceType, narrowest: usize, units: Option<usize>) -> Identity {
        let (driver, has_mixed_dot) = (vk::DriverId::default(), name.contains("RX 79"));
        let name = name.into();
        Identity {
            vendor,
            driver,
            name,
            device_type,
            narrowest_subgroup: narrowest,
            has_mixed_dot,
            compute_units: units,
        }
    }

    #[test]
    fn each_class_of_gpu_gets_its_submissions_its_matrices_and_its_rank() {
        for (gpu, architecture, gflop, uses_matrices, is_slow) in [
            (gpu(NVIDIA, "NVIDIA H100", Discrete, 32, Some(132)), Nvidia, 2112, true, false),
            (gpu(AMD, "Radeon RX 580", Discrete, 64, Some(36)), Gcn, 18, false, false),
            (gpu(AMD, "Radeon Vega 8", Integrated, 64, Some(8)), Gcn, 4, false, false),
            (gpu(AMD, "Ryzen 9 7950X", Integrated, 32, Some(2)), Rdna, 1, false, true),
            (gpu(AMD, "Radeon 680M", Integrated, 32, Some(12)), Rdna, 24, false, false),
            (gpu(AMD, "Radeon RX 7900 XTX", Discrete, 32, Some(96)), Rdna3, 192, true, false),
            (gpu(AMD, "A larger one", Discrete, 32, Some(160)), Rdna, 200, false, false),
            (gpu(INTEL, "Intel(R) UHD Graphics 770 (ADL-S GT1)", Integrated, 8, None), Xe, 4, false, true),
            (gpu(INTEL, "Intel(R) Iris(R) Xe Graphics (TGL GT2)", Integrated, 8, None), Xe, 16, false, false),
            (gpu(INTEL, "Intel(R) Arc(tm) A770 Graphics (DG2)", Discrete, 8, None), Xe, 64, false, false),
            (gpu(INTEL, "Intel(R) Arc(tm) B580 Graphics (BMG G21)", Discrete, 16, None), Xe2, 64, true, false),
            (gpu(APPLE, "Apple M1", Integrated, 4, None), Apple, 16, true, false),
            (gpu(0x5143, "Adreno 740", Integrated, 64, None), Unknown, 4, true, false),
        ] {
            let found = (gpu.architecture(), gpu.submission_flops() / 1_000_000_000);
            let verdicts = (gpu.objection_to_matrices().is_none(), gpu.is_slower_than_cpu());
            assert_eq!((found, verdicts), ((architecture, gflop), (uses_matrices, is_slow)), "{}", gpu.name);
        }
    }

    #[test]
    fn a_wider_intel_subgroup_leaves_a_thread_fewer_registers() {
        let [xe, xe2] = [8, 16].map(|narrowest| gpu(INTEL, "Arc", Discrete, narrowest, None));
        assert_eq!([8, 16, 32].map(|width| xe.registers(width)), [128, 64, 32]);
        assert_eq!([16, 32].map(|width| xe2.registers(width)), [128, 64]);
        assert_eq!([xe, xe2].map(|gpu| gpu.preferred_subgroup()), [Some(8), Some(16)]);
    }
}
