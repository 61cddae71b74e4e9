//! Copies between the host and the device: straight through a mapping where that is quick, and otherwise by staging.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ash::vk;
use tefra_plan::BackendError;
use tefra_profiler::{Profile, now};

use crate::Result;
use crate::backend::Vulkan;
use crate::block::{Block, MemoryKind};
use crate::frame::Frame;
use crate::pool::{DIRECT_READ_BYTES, FirstWriter, Lease};
use crate::queue::Queue;

/// The most that is staged at once.
pub const CHUNK_BYTES: usize = 8 << 20;

/// Without a transfer queue, an upload waits only when the compute queue is this many submissions behind.
const BACKLOG: u64 = 32;

static UPLOAD: LazyLock<Arc<str>> = LazyLock::new(|| "upload".into());
static DOWNLOAD: LazyLock<Arc<str>> = LazyLock::new(|| "download".into());

impl Vulkan {
    pub fn copy_to_device(&self, bytes: &[u8], timed: bool) -> Result<Lease> {
        let label = (timed && !bytes.is_empty()).then(|| &*UPLOAD);
        if let Some(buffer) = self.pool.take_mapped(bytes.len())? {
            // SAFETY: the lease is new, and the work that used its block has finished.
            self.on_host(label, || unsafe { buffer.write(0, bytes) })?;
            return Ok(buffer);
        }
        let writer = if self.transfer_queue.is_some() { FirstWriter::Other } else { FirstWriter::Launch };
        let buffer = self.pool.take(MemoryKind::Device, bytes.len(), writer)?;
        for (index, chunk) in bytes.chunks(CHUNK_BYTES).enumerate() {
            let staging = self.pool.take(MemoryKind::Host, chunk.len(), FirstWriter::Other)?;
            // SAFETY: as above.
            unsafe { staging.write(0, chunk) };
            let region = vk::BufferCopy::default().dst_offset((index * CHUNK_BYTES) as u64).size(chunk.len() as u64);
            let number = self.copy(&staging, &buffer, region, label)?;
            // On the compute queue the copy is in order with the launches, and nothing need wait for it.
            self.finish_copy(if self.transfer_queue.is_some() { number } else { number.saturating_sub(BACKLOG) })?;
        }
        Ok(buffer)
    }

    pub fn copy_to_host(&self, buffer: &Lease, offset: usize, into: &mut [u8], timed: bool) -> Result<()> {
        if offset.checked_add(into.len()).is_none_or(|end| end > buffer.bytes) {
            let (length, size) = (into.len(), buffer.bytes);
            return Err(BackendError::Unsupported(format!(
                "cannot read {length} bytes at offset {offset} from a buffer of {size}"
            )));
        }
        self.compute.finish(buffer.last_use())?;
        let label = (timed && !into.is_empty()).then(|| &*DOWNLOAD);
        if buffer.location != MemoryKind::Device && (buffer.is_cached() || into.len() <= DIRECT_READ_BYTES) {
            // SAFETY: the launches that use the lease have finished.
            return self.on_host(label, || unsafe { buffer.read(offset, into) });
        }
        for (index, chunk) in into.chunks_mut(CHUNK_BYTES).enumerate() {
            let staging = self.pool.take(MemoryKind::Host, chunk.len(), FirstWriter::Other)?;
            let start = offset + index * CHUNK_BYTES;
            let region = vk::BufferCopy::default().src_offset(start as u64).size(chunk.len() as u64);
            self.finish_copy(self.copy(buffer, &staging, region, label)?)?;
            // SAFETY: the copy has finished, and nothing else has the staging buffer.
            unsafe { staging.read(0, chunk) };
        }
        Ok(())
    }

    fn copy_queue(&self) -> &Queue {
        self.transfer_queue.as_ref().unwrap_or(&self.compute)
    }

    /// Waits for a copy. Should the wait fail, the copy's blocks still must not be reused while it runs.
    fn finish_copy(&self, number: u64) -> Result<()> {
        self.copy_queue().finish(number).inspect_err(|_| self.copy_queue().timeline.drain())
    }

    /// Submits a copy. One on the transfer queue must be waited for before either block is dropped.
    fn copy(&self, from: &Block, to: &Block, region: vk::BufferCopy, label: Option<&Arc<str>>) -> Result<u64> {
        let record = |_, frame: &mut Frame| {
            if let Some(label) = label {
                frame.reserve_stamps(2)?;
                frame.stamp();
                frame.span(label.clone(), None);
            }
            // SAFETY: both callers cut the region to the leases, and the blocks are marked below or waited for.
            unsafe { frame.copy(from, to, region) };
            if label.is_some() {
                frame.stamp();
            }
            Ok(())
        };
        self.copy_queue().submit(1, record, |number| {
            if self.transfer_queue.is_none() {
                from.used_by(number);
                to.used_by(number);
            }
        })
    }

    /// Runs a copy that the host makes, and publishes its time if it has a label.
    fn on_host(&self, label: Option<&Arc<str>>, copy: impl FnOnce()) -> Result<()> {
        let Some(label) = label else {
            copy();
            return Ok(());
        };
        let start = now();
        copy();
        let length = now() - start;
        let mut profile = Profile::new(start, length);
        profile.push(label.clone(), Duration::ZERO, length, None);
        self.compute.publish(profile);
        self.compute.retire()
    }
}
