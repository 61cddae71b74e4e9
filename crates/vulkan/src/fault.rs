//! Fault cells, laid out as [`FAULT_CELL_BYTES`] describes.

use tefra_kernels::FAULT_CELL_BYTES;
use tefra_plan::{Fault, FaultCell};

use crate::Result;
use crate::backend::Vulkan;
use crate::block::MemoryKind;
use crate::pool::{FirstWriter, Lease};

pub struct VulkanFaultCell {
    pub on_device: Lease,
    pub mirror: Lease,
}

impl VulkanFaultCell {
    pub fn new(vulkan: &Vulkan) -> Result<Self> {
        let mut contents = [0; FAULT_CELL_BYTES];
        let mirror = vulkan.pool.take(MemoryKind::Host, FAULT_CELL_BYTES, FirstWriter::Other)?;
        // SAFETY: the lease is new, and the work that used its block has finished.
        unsafe { mirror.write(0, &contents) };
        contents[8..16].copy_from_slice(&mirror.address.to_le_bytes());
        Ok(Self { on_device: vulkan.copy_to_device(&contents, false)?, mirror })
    }

    fn word(&self, index: usize) -> u32 {
        // SAFETY: the mirror is mapped, aligned and coherent. The read is volatile because a kernel may be writing.
        unsafe { self.mirror.pointer(4 * index, 4).cast::<u32>().read_volatile() }
    }
}

impl FaultCell for VulkanFaultCell {
    fn peek(&self) -> Option<Fault> {
        let words @ [written, tag, serial, low, high, size] = std::array::from_fn(|index| self.word(index));
        // Each word changes at most once, from zero, so the count is reached only when all have.
        let complete = written != 0 && words.iter().filter(|&&word| word != 0).count() == written as usize;
        complete.then_some(Fault { tag, serial, index: (u64::from(high) << 32 | u64::from(low)) as i64, size })
    }
}
