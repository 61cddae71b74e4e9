//! Buffers as the driver knows them: each a `VkBuffer` on an allocation, or on a piece of one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ash::vk;
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme, Allocator, AllocatorCreateDesc};
use gpu_allocator::{AllocationError, AllocationSizes, AllocatorDebugSettings, MemoryLocation};
use parking_lot::Mutex;
use tefra_plan::{ALIGNMENT, BackendError, Counters};

use crate::Result;
use crate::device::Device;
use crate::instance::Instance;
use crate::physical::Physical;

const MIB: u64 = 1 << 20;

/// The size from which a block has an allocation to itself, so that freeing it leaves no hole that only smaller ones can
/// use. Drivers on Windows allow 4,096 allocations, so the largest heap must not hold more than half as many.
fn dedicated_bytes(physical: &Physical) -> usize {
    let heap = physical.memory.memory_heaps_as_slice().iter().map(|heap| heap.size).max().unwrap_or(0);
    (2 * heap / u64::from(physical.properties.limits.max_memory_allocation_count)).max(4 * MIB) as usize
}

/// Where memory lies. All that the host can reach is coherent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// On the device, and perhaps out of the host's reach.
    Device,
    /// On the device, where the host can write it, and read it slowly.
    Mapped,
    /// On the host, in its caches if the driver allows.
    Host,
}

pub struct Block {
    pub buffer: vk::Buffer,
    pub address: u64,
    pub size: usize,
    pub location: MemoryKind,
    /// The last submission on the compute queue that uses it.
    last_use: AtomicU64,
    allocation: Allocation,
}

impl Block {
    pub fn last_use(&self) -> u64 {
        self.last_use.load(Ordering::Acquire)
    }

    /// Called under the compute queue's lock, so the numbers only rise.
    pub fn used_by(&self, submission: u64) {
        self.last_use.store(submission, Ordering::Release);
    }

    /// Whether the host reads it as fast as its own memory.
    pub fn is_cached(&self) -> bool {
        self.allocation.memory_properties().contains(vk::MemoryPropertyFlags::HOST_CACHED)
    }

    /// The host's pointer to a range of a block that is not at [`MemoryKind::Device`].
    pub fn pointer(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.size && length <= self.size - offset, "{length} bytes at {offset} of {}", self.size);
        self.allocation.mapped_ptr().expect("the block is mapped").as_ptr().cast::<u8>().wrapping_add(offset)
    }

    /// # Safety
    /// Nothing else, on the host or the device, may be using the range.
    pub unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `pointer` checks the range, and the caller has it alone.
        unsafe { self.pointer(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// # Safety
    /// Nothing, on the host or the device, may be writing the range.
    pub unsafe fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: `pointer` checks the range, and the caller guarantees that nothing writes it.
        unsafe { self.pointer(offset, into.len()).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) }
    }
}

/// Creates and destroys blocks.
pub struct BlockAllocator {
    allocator: Mutex<Allocator>,
    counters: Arc<Counters>,
    device: Arc<Device>,
}

impl BlockAllocator {
    pub fn new(instance: &Instance, device: Arc<Device>, counters: Arc<Counters>) -> Result<Self> {
        let allocator = Allocator::new(&AllocatorCreateDesc {
            instance: instance.raw.clone(),
            device: device.raw.clone(),
            physical_device: device.physical.handle,
            debug_settings: AllocatorDebugSettings::default(),
            buffer_device_address: true,
            // Small, since the driver clears them, and one block in use keeps a whole one.
            allocation_sizes: AllocationSizes::new(32 * MIB, 8 * MIB).with_max_host_memblock_size(32 * MIB),
        });
        let allocator = allocator.map_err(|error| BackendError::Driver(error.to_string()))?;
        Ok(Self { allocator: Mutex::new(allocator), counters, device })
    }

    /// A block within the device's budget. An `exact` one takes no more from the driver than its own size.
    pub fn create(&self, location: MemoryKind, size: usize, exact: bool) -> Result<Box<Block>> {
        use vk::BufferUsageFlags as Usage;
        let device = &self.device;
        let mut info = vk::BufferCreateInfo::default()
            .size(size as u64)
            .usage(Usage::STORAGE_BUFFER | Usage::SHADER_DEVICE_ADDRESS | Usage::TRANSFER_SRC | Usage::TRANSFER_DST);
        let families = [device.compute.family, device.transfer.unwrap_or(device.compute).family];
        if families[0] != families[1] {
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(&families);
        }
        // SAFETY: the size is above zero and within the device's limit, and the families are those of its queues.
        let buffer = device.check("vkCreateBuffer", unsafe { device.raw.create_buffer(&info, None) })?;
        let (last_use, allocation) = Default::default();
        let mut block = Box::new(Block { buffer, address: 0, size, location, last_use, allocation });
        match self.bind(&mut block, exact || size >= dedicated_bytes(&device.physical)) {
            Ok(()) => Ok(block),
            Err(error) => {
                // SAFETY: nothing has used the block.
                unsafe { self.destroy(*block) };
                Err(error)
            }
        }
    }

    fn bind(&self, block: &mut Block, is_dedicated: bool) -> Result<()> {
        let device = &self.device;
        // SAFETY: the buffer is live.
        let requirements = unsafe { device.raw.get_buffer_memory_requirements(block.buffer) };
        let mut allocator = self.allocator.lock();
        let allocation = allocator.allocate(&AllocationCreateDesc {
            name: "",
            requirements: requirements.alignment(requirements.alignment.max(ALIGNMENT as u64)),
            location: match block.location {
                MemoryKind::Device => MemoryLocation::GpuOnly,
                MemoryKind::Mapped => MemoryLocation::CpuToGpu,
                MemoryKind::Host => MemoryLocation::GpuToCpu,
            },
            linear: true,
            allocation_scheme: match is_dedicated {
                true => AllocationScheme::DedicatedBuffer(block.buffer),
                false => AllocationScheme::GpuAllocatorManaged,
            },
        });
        block.allocation = device.check("vkAllocateMemory", allocation.map_err(|error| vulkan_error(&error)))?;
        let reserved = allocator.capacity();
        if reserved > self.counters.reserved_bytes.get() && device.is_over_budget(self.heap_of(block)) {
            return Err(BackendError::OutOfMemory { requested: block.size });
        }
        self.counters.reserved_bytes.set(reserved);
        self.counters.peak_reserved_bytes.raise(reserved);
        // SAFETY: the allocation meets the buffer's requirements, and was made for device addresses.
        unsafe {
            let bound =
                device.raw.bind_buffer_memory(block.buffer, block.allocation.memory(), block.allocation.offset());
            device.check("vkBindBufferMemory", bound)?;
            let info = vk::BufferDeviceAddressInfo::default().buffer(block.buffer);
            block.address = device.raw.get_buffer_device_address(&info);
        }
        Ok(())
    }

    /// The allocator takes the first type of memory that has the properties.
    fn heap_of(&self, block: &Block) -> usize {
        let mut types = self.device.physical.memory.memory_types_as_slice().iter();
        let found = types.find(|kind| kind.property_flags == block.allocation.memory_properties());
        found.expect("the allocation is of one of the device's types").heap_index as usize
    }

    /// # Safety
    /// Every submission that uses the block must have finished.
    pub unsafe fn destroy(&self, block: Block) {
        // SAFETY: the caller knows the buffer to be unused.
        unsafe { self.device.raw.destroy_buffer(block.buffer, None) };
        let mut allocator = self.allocator.lock();
        allocator.free(block.allocation).expect("the allocation came from this allocator");
        self.counters.reserved_bytes.set(allocator.capacity());
    }
}

/// The allocator passes on most of the driver's errors only as text.
fn vulkan_error(error: &AllocationError) -> vk::Result {
    use vk::Result as Code;
    let named = |code: &Code| error.to_string().contains(&format!("{code:?}"));
    match error {
        AllocationError::OutOfMemory => Code::ERROR_OUT_OF_DEVICE_MEMORY,
        AllocationError::FailedToMap(_) => Code::ERROR_OUT_OF_HOST_MEMORY,
        _ => [Code::ERROR_OUT_OF_HOST_MEMORY, Code::ERROR_DEVICE_LOST, Code::ERROR_TOO_MANY_OBJECTS]
            .into_iter()
            .find(named)
            .unwrap_or(Code::ERROR_UNKNOWN),
    }
}
