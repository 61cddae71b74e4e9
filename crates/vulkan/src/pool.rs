//! A caching allocator: free lists of blocks by size class, so that a recurring step allocates nothing from the driver.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::Arc;

use ash::vk;
use parking_lot::Mutex;
use tefra_plan::{ALIGNMENT, BackendError, Counters, Memory};

use crate::Result;
use crate::block::{Block, BlockAllocator, MemoryKind};
use crate::device::Device;
use crate::instance::Instance;
use crate::physical::Physical;
use crate::timeline::Timeline;

/// Classes for each doubling of the size, so that rounding up wastes at most an eighth.
const CLASSES_PER_DOUBLING: usize = 8;

/// All blocks together may take this much, or a fifth more than has ever been asked for at once. Of that fifth, rounding up
/// may take an eighth, and leases of larger blocks than their class a sixteenth.
pub const MIN_POOL_BYTES: usize = 64 << 20;

/// The most that the host reads straight from uncached memory, which gives it a few bytes a microsecond.
pub const DIRECT_READ_BYTES: usize = 256;

/// The index and the size of the smallest class that holds `bytes`.
pub fn class(bytes: usize) -> (usize, usize) {
    let units = bytes.div_ceil(ALIGNMENT).max(1);
    let shift = (units / CLASSES_PER_DOUBLING).max(1).ilog2() as usize;
    let steps = units.div_ceil(1 << shift);
    (shift * CLASSES_PER_DOUBLING + steps, (steps << shift) * ALIGNMENT)
}

/// Who writes a buffer first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FirstWriter {
    /// A launch. It runs after those that used the block before, so they need not have finished.
    Launch,
    /// Likewise, and it is given back at once, so a block of any size wastes nothing.
    Scratch,
    /// The host, or another queue.
    Other,
}

/// How much of the device's memory is host-visible: its BAR.
#[derive(Clone, Copy)]
enum HostVisible {
    None,
    Bytes(usize),
    All,
}

impl HostVisible {
    fn of(physical: &Physical) -> Self {
        use vk::MemoryPropertyFlags as Flags;
        let types = physical.memory.memory_types_as_slice();
        let mappable = |kind: &&vk::MemoryType| {
            kind.property_flags.contains(Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT)
        };
        let first_local = types.iter().find(|kind| kind.property_flags.contains(Flags::DEVICE_LOCAL));
        match types.iter().find(mappable) {
            _ if physical.min_spec => Self::None,
            None => Self::None,
            Some(_) if first_local.as_ref().is_some_and(mappable) => Self::All,
            Some(kind) => Self::Bytes(physical.memory.memory_heaps[kind.heap_index as usize].size as usize),
        }
    }
}

/// A free block, and the order in which it was freed.
struct FreeBlock {
    block: Box<Block>,
    returned: u64,
}

#[derive(Default)]
struct FreeLists {
    /// By location and class, oldest first.
    free: [Vec<VecDeque<FreeBlock>>; 3],
    /// Bytes in all blocks, by location.
    reserved: [usize; 3],
    /// The bytes that leases asked for, now and at the most.
    live: usize,
    peak: usize,
    /// By how much the leases' blocks are larger than their classes.
    oversize: usize,
    returns: u64,
}

fn oversize(block: &Block, bytes: usize) -> usize {
    block.size.saturating_sub(class(bytes).1)
}

impl FreeLists {
    fn mark_used(&mut self, block: &Block, bytes: usize) {
        self.live += bytes;
        self.peak = self.peak.max(self.live);
        self.oversize += oversize(block, bytes);
    }

    /// What must be given back before a new block is made for so many bytes.
    fn surplus(&self, bytes: usize) -> usize {
        let peak = self.peak.max(self.live + bytes);
        (self.reserved.iter().sum::<usize>() + class(bytes).1).saturating_sub((peak + peak / 5).max(MIN_POOL_BYTES))
    }

    /// Removes the oldest free blocks whose work has finished, until they amount to so many bytes.
    fn evict(&mut self, mut bytes: usize, finished: u64) -> Vec<Block> {
        let mut evict = Vec::new();
        while bytes > 0 {
            let idle = self.free.iter_mut().flatten().filter_map(|list| {
                let position = list.iter().position(|free| free.block.last_use() <= finished)?;
                Some((list[position].returned, position, list))
            });
            let Some((_, position, list)) = idle.min_by_key(|&(returned, ..)| returned) else { break };
            let block = *list.remove(position).expect("the position was just found").block;
            self.reserved[block.location as usize] -= block.size;
            bytes = bytes.saturating_sub(block.size);
            evict.push(block);
        }
        evict
    }

    /// The first submission whose end leaves a free block idle.
    fn next_idle(&self) -> Option<u64> {
        self.free.iter().flatten().flatten().map(|free| free.block.last_use()).min()
    }
}

pub struct Pool {
    lists: Mutex<FreeLists>,
    blocks: BlockAllocator,
    host_visible: HostVisible,
    max_bytes: usize,
    timeline: Arc<Timeline>,
}

impl Pool {
    pub fn new(
        instance: &Instance,
        device: Arc<Device>,
        timeline: Arc<Timeline>,
        counters: Arc<Counters>,
    ) -> Result<Self> {
        let max_bytes = device.physical.max_buffer_bytes;
        let free = std::array::from_fn(|_| (0..=class(max_bytes).0).map(|_| VecDeque::new()).collect());
        Ok(Self {
            lists: Mutex::new(FreeLists { free, ..FreeLists::default() }),
            host_visible: HostVisible::of(&device.physical),
            blocks: BlockAllocator::new(instance, device, counters)?,
            max_bytes,
            timeline,
        })
    }

    /// Where a launch's output goes. The smallest are mapped, so that reading a loss takes no copy.
    pub fn output_location(&self, bytes: usize) -> MemoryKind {
        match self.host_visible {
            HostVisible::All => MemoryKind::Mapped,
            HostVisible::Bytes(_) if bytes <= DIRECT_READ_BYTES => MemoryKind::Mapped,
            _ => MemoryKind::Device,
        }
    }

    /// A buffer on the device that the host may write now, unless there is too little such memory.
    pub fn take_mapped(self: &Arc<Self>, bytes: usize) -> Result<Option<Lease>> {
        let has_room = match self.host_visible {
            HostVisible::None => return Ok(None),
            HostVisible::All => true,
            // The driver needs this heap too, and a few large tensors must not crowd out the batches.
            HostVisible::Bytes(host_visible) => {
                bytes <= host_visible / 32
                    && self.lists.lock().reserved[MemoryKind::Mapped as usize] + bytes <= host_visible / 2
            }
        };
        if has_room {
            return self.take(MemoryKind::Mapped, bytes, FirstWriter::Other).map(Some);
        }
        self.timeline.poll()?;
        Ok(self.reuse(MemoryKind::Mapped, bytes, FirstWriter::Other))
    }

    /// A free buffer, if there is one. This never calls the driver.
    pub fn reuse(self: &Arc<Self>, location: MemoryKind, bytes: usize, writer: FirstWriter) -> Option<Lease> {
        if bytes > self.max_bytes {
            return None;
        }
        let mut lists = self.lists.lock();
        // Where sizes vary, free blocks pile up in other classes. Then some waste is better than a call to the driver.
        let (own, size) = class(bytes);
        let classes = match writer {
            FirstWriter::Scratch => usize::MAX,
            _ if lists.surplus(bytes) == 0 => 1,
            _ => {
                let allowance = (lists.peak.max(MIN_POOL_BYTES) / 16).saturating_sub(lists.oversize);
                class(size + size.min(allowance) + 1).0 - own
            }
        };
        let finished = if writer == FirstWriter::Other { self.timeline.finished() } else { u64::MAX };
        let take = |list: &mut VecDeque<FreeBlock>| match writer {
            FirstWriter::Other => list.remove(list.iter().position(|free| free.block.last_use() <= finished)?),
            _ => list.pop_back(),
        };
        let FreeBlock { block, .. } = lists.free[location as usize][own..].iter_mut().take(classes).find_map(take)?;
        lists.mark_used(&block, bytes);
        Some(Lease { block: Some(block), bytes, pool: self.clone() })
    }

    /// A free buffer, or else a new one.
    pub fn take(self: &Arc<Self>, location: MemoryKind, bytes: usize, writer: FirstWriter) -> Result<Lease> {
        if bytes > self.max_bytes {
            return Err(BackendError::Unsupported(format!(
                "a buffer of {bytes} bytes is larger than the {} that this device allows in one allocation \
                 (maxMemoryAllocationSize); split the tensor or the batch",
                self.max_bytes
            )));
        }
        if let Some(buffer) = self.reuse(location, bytes, writer) {
            return Ok(buffer);
        }
        loop {
            self.timeline.poll()?;
            if let Some(buffer) = self.reuse(location, bytes, writer) {
                return Ok(buffer);
            }
            let surplus = self.lists.lock().surplus(bytes);
            self.evict(surplus);
            let lists = self.lists.lock();
            let Some(submission) = (lists.surplus(bytes) > 0).then(|| lists.next_idle()).flatten() else { break };
            drop(lists);
            self.timeline.wait(submission)?;
        }
        let size = class(bytes).1.min(self.max_bytes);
        let block = match self.blocks.create(location, size, false) {
            Err(BackendError::OutOfMemory { .. }) => {
                self.release().and_then(|()| self.blocks.create(location, size, true))
            }
            made => made,
        };
        let block = block.map_err(|error| match error {
            BackendError::OutOfMemory { .. } => BackendError::OutOfMemory { requested: bytes },
            other => other,
        })?;
        let mut lists = self.lists.lock();
        lists.reserved[location as usize] += size;
        lists.mark_used(&block, bytes);
        Ok(Lease { block: Some(block), bytes, pool: self.clone() })
    }

    /// Waits for the work in flight, and gives every free block back to the driver.
    pub fn release(&self) -> Result<()> {
        self.timeline.wait(self.timeline.submitted())?;
        self.evict(usize::MAX);
        let mut lists = self.lists.lock();
        lists.peak = lists.live;
        Ok(())
    }

    fn evict(&self, bytes: usize) {
        let blocks = self.lists.lock().evict(bytes, self.timeline.finished());
        for block in blocks {
            // SAFETY: only blocks whose last use has finished are evicted.
            unsafe { self.blocks.destroy(block) };
        }
    }

    /// Bytes in all blocks, in use or free.
    #[cfg(test)]
    pub fn reserved(&self) -> usize {
        self.lists.lock().reserved.iter().sum()
    }

    /// The lease behind some memory, if it is one of this pool's.
    pub fn recognize<'a>(self: &Arc<Self>, memory: &'a dyn Memory) -> Result<&'a Lease> {
        let buffer = (memory as &dyn Any).downcast_ref::<Lease>().filter(|buffer| Arc::ptr_eq(&buffer.pool, self));
        buffer.ok_or_else(|| BackendError::Unsupported("the memory belongs to another device".into()))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.timeline.drain();
        for block in self.lists.get_mut().evict(usize::MAX, u64::MAX) {
            // SAFETY: the timeline has been drained, or the device is lost.
            unsafe { self.blocks.destroy(block) };
        }
    }
}

/// A block that goes back to its free list when dropped, without a call to the driver.
pub struct Lease {
    block: Option<Box<Block>>,
    /// The size that was asked for.
    pub bytes: usize,
    pool: Arc<Pool>,
}

impl Memory for Lease {}

impl Deref for Lease {
    type Target = Block;

    fn deref(&self) -> &Block {
        self.block.as_ref().expect("only dropping takes the block")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        let mut lists = self.pool.lists.lock();
        lists.live -= self.bytes;
        lists.oversize -= oversize(&block, self.bytes);
        lists.returns += 1;
        let returned = lists.returns;
        let list = &mut lists.free[block.location as usize][class(block.size).0];
        list.push_back(FreeBlock { block, returned });
    }
}
