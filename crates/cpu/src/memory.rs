//! Aligned memory, pooled by size.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use parking_lot::Mutex;
use tefra_plan::{BackendError, Memory};

use crate::os;

/// The alignment of every allocation: a cache line, and the widest vector.
pub const LINE: usize = 64;

/// The pool may keep this many idle bytes however few were ever in use.
const IDLE_FLOOR: usize = 16 << 20;

/// Memory from the system. It is asked for zeroed and aligned by hand, so that fresh pages stay untouched until used
/// and no byte is ever uninitialized.
struct Block {
    raw: NonNull<u8>,
    layout: Layout,
    /// Whether it is a mapping of its own, so that its binding to a NUMA node ends with it.
    is_bound: bool,
}

// SAFETY: a block owns its memory, and never reads or writes it.
unsafe impl Send for Block {}
// SAFETY: likewise.
unsafe impl Sync for Block {}

impl Block {
    fn new(capacity: usize, node: Option<u32>) -> Option<Self> {
        let layout = Layout::array::<u8>(capacity.checked_add(LINE)?).ok()?;
        let raw = match node {
            Some(node) => os::map(layout.size(), node).ok(),
            // SAFETY: the layout is not empty.
            None => NonNull::new(unsafe { alloc_zeroed(layout) }),
        };
        let block = Self { raw: raw?, layout, is_bound: node.is_some() };
        #[cfg(target_os = "linux")]
        block.ask_for_huge_pages();
        Some(block)
    }

    /// Huge pages spare large tensors most page faults and TLB misses. A refusal costs only speed.
    #[cfg(target_os = "linux")]
    fn ask_for_huge_pages(&self) {
        const HUGE_PAGE: usize = 2 << 20;
        let skipped = self.raw.align_offset(HUGE_PAGE);
        let length = self.layout.size().saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        if length > 0 {
            // SAFETY: the range lies within the block, and this advice does not change its contents.
            unsafe { libc::madvise(self.raw.as_ptr().add(skipped).cast(), length, libc::MADV_HUGEPAGE) };
        }
    }

    fn capacity(&self) -> usize {
        self.layout.size() - LINE
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        match self.is_bound {
            // SAFETY: the memory came from `map` with this size.
            true => unsafe { os::unmap(self.raw, self.layout.size()) },
            // SAFETY: the memory came from `alloc_zeroed` with this layout.
            false => unsafe { dealloc(self.raw.as_ptr(), self.layout) },
        }
    }
}

/// Rounds a size up by less than an eighth, so that similar sizes share blocks.
fn size_class(bytes: usize) -> Option<usize> {
    let bytes = bytes.max(LINE);
    bytes.checked_next_multiple_of(LINE.max(1 << (bytes.ilog2() - 3)))
}

#[derive(Default)]
struct FreeLists {
    /// Idle blocks by capacity, each with the time of its return; the latest is last.
    idle: BTreeMap<usize, Vec<(u64, Block)>>,
    idle_bytes: usize,
    live_bytes: usize,
    peak_bytes: usize,
    /// That of the block which served as scratch memory last.
    scratch_capacity: usize,
    clock: u64,
}

impl FreeLists {
    /// Frees the blocks that have been idle longest, until at most `keep` bytes are idle.
    fn trim(&mut self, keep: usize) {
        while self.idle_bytes > keep {
            let nonempty = self.idle.values_mut().filter(|list| !list.is_empty());
            let Some(oldest) = nonempty.min_by_key(|list| list[0].0) else { break };
            self.idle_bytes -= oldest.remove(0).1.capacity();
        }
    }
}

/// Hands out memory and takes it back. Whenever it grows, it keeps no more idle than the most that was ever in use.
pub struct MemoryPool {
    free_lists: Mutex<FreeLists>,
    /// A system that overcommits would grant more than this, and end the process once it was touched.
    limit: usize,
    /// The NUMA node to which all its memory is bound.
    node: Option<u32>,
}

impl MemoryPool {
    pub fn new(limit: usize) -> Arc<Self> {
        Self::on_node(limit, None)
    }

    pub fn on_node(limit: usize, node: Option<u32>) -> Arc<Self> {
        Arc::new(Self { free_lists: Mutex::default(), limit, node })
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation, BackendError> {
        self.allocate_within(bytes, bytes)
    }

    /// Memory that comes back as soon as its launch ends. Plans of many sizes share the block of the largest, and a
    /// block that has been outgrown is freed.
    pub fn allocate_scratch(self: &Arc<Self>, bytes: usize) -> Result<Allocation, BackendError> {
        let capacity = {
            let lists = &mut *self.free_lists.lock();
            let (old, is_idle) =
                (lists.scratch_capacity, lists.idle.get(&lists.scratch_capacity).is_some_and(|list| !list.is_empty()));
            if bytes > old && is_idle {
                lists.idle_bytes -= lists.idle.entry(old).or_default().pop().map_or(0, |(_, block)| block.capacity());
            }
            if bytes > old || !is_idle {
                lists.scratch_capacity = size_class(bytes).unwrap_or(bytes);
            }
            lists.scratch_capacity
        };
        self.allocate_within(bytes, capacity)
    }

    fn allocate_within(self: &Arc<Self>, bytes: usize, capacity: usize) -> Result<Allocation, BackendError> {
        let block = self.take(capacity).ok_or(BackendError::OutOfMemory { requested: bytes })?;
        let start = block.raw.as_ptr().wrapping_add(block.raw.as_ptr().addr().wrapping_neg() % LINE);
        Ok(Allocation { start, bytes, launches: AtomicUsize::new(0), block: Some(block), pool: self.clone() })
    }

    fn take(&self, bytes: usize) -> Option<Block> {
        let capacity = size_class(bytes)?;
        let mut free_lists = self.free_lists.lock();
        // Where sizes vary, a somewhat larger block that is idle costs less than fresh pages.
        let large_enough = capacity..=capacity.saturating_add(capacity / 2);
        let block = if let Some((_, block)) = free_lists.idle.range_mut(large_enough).find_map(|(_, list)| list.pop()) {
            free_lists.idle_bytes -= block.capacity();
            block
        } else {
            let available = self.limit.checked_sub(free_lists.live_bytes)?.checked_sub(capacity)?;
            let keep = free_lists.peak_bytes.max(IDLE_FLOOR).min(available);
            free_lists.trim(keep);
            Block::new(capacity, self.node).or_else(|| {
                free_lists.trim(0);
                Block::new(capacity, self.node)
            })?
        };
        free_lists.live_bytes += block.capacity();
        free_lists.peak_bytes = free_lists.peak_bytes.max(free_lists.live_bytes);
        Some(block)
    }

    /// Returns every idle block to the system.
    pub fn release(&self) {
        let mut free_lists = self.free_lists.lock();
        *free_lists =
            FreeLists { live_bytes: free_lists.live_bytes, peak_bytes: free_lists.live_bytes, ..FreeLists::default() };
    }
}

/// Memory that goes back to its pool when dropped.
pub struct Allocation {
    start: *mut u8,
    bytes: usize,
    /// The launches that have been called with it and have not returned.
    pub launches: AtomicUsize,
    block: Option<Block>,
    pool: Arc<MemoryPool>,
}

// SAFETY: `start` points into the block that it owns, and whoever reads or writes there orders their own accesses.
unsafe impl Send for Allocation {}
// SAFETY: likewise.
unsafe impl Sync for Allocation {}

impl Memory for Allocation {}

impl Allocation {
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn node(&self) -> Option<u32> {
        self.pool.node
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        let mut free_lists = self.pool.free_lists.lock();
        free_lists.live_bytes -= block.capacity();
        free_lists.idle_bytes += block.capacity();
        free_lists.clock += 1;
        let now = free_lists.clock;
        free_lists.idle.entry(block.capacity()).or_default().push((now, block));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_aligned_and_reused() {
        let pool = MemoryPool::new(usize::MAX);
        for bytes in [0, 1, 100, 5000, 1 << 20] {
            let start = pool.allocate(bytes).unwrap().start();
            assert_eq!(start.addr() % LINE, 0);
            assert_eq!(pool.allocate(bytes).unwrap().start(), start);
        }
    }

    #[test]
    fn an_idle_block_serves_a_somewhat_smaller_size_but_not_a_far_smaller_one() {
        let pool = MemoryPool::new(usize::MAX);
        let start = pool.allocate(140_000).unwrap().start();
        assert_eq!(pool.allocate(100_000).unwrap().start(), start);
        assert_ne!(pool.allocate(50_000).unwrap().start(), start);
    }

    #[test]
    fn ever_growing_sizes_leave_a_bounded_pool() {
        let pool = MemoryPool::new(usize::MAX);
        for mebibytes in 1..=64 {
            drop(pool.allocate(mebibytes << 20).unwrap());
        }
        assert!(pool.free_lists.lock().idle_bytes <= 128 << 20);
        pool.release();
        assert_eq!(pool.free_lists.lock().idle_bytes, 0);
    }

    #[test]
    fn too_much_is_an_error_and_the_pool_still_works() {
        let pool = MemoryPool::new(1 << 20);
        let held = pool.allocate(700 << 10).unwrap();
        assert_eq!(pool.allocate(600 << 10).err(), Some(BackendError::OutOfMemory { requested: 600 << 10 }));
        drop(held);
        assert!(pool.allocate(600 << 10).is_ok());
        for absurd in [usize::MAX, usize::MAX / 4] {
            let refused = MemoryPool::new(usize::MAX).allocate(absurd).err();
            assert_eq!(refused, Some(BackendError::OutOfMemory { requested: absurd }));
        }
    }
}
