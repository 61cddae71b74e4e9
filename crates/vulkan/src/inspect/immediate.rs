//! Query pools, and command buffers that are submitted to an idle queue and waited for at once.

use ash::vk;

use crate::Result;
use crate::device::Device;

/// A pool of queries. All work that uses it must have finished before it is dropped.
pub struct QueryPool<'a> {
    pub raw: vk::QueryPool,
    device: &'a Device,
}

impl<'a> QueryPool<'a> {
    /// The device must have enabled what the type of query needs.
    pub fn new(device: &'a Device, info: &vk::QueryPoolCreateInfo<'_>) -> Result<Self> {
        // SAFETY: the device is live, and has the type of query.
        let raw = device.check("vkCreateQueryPool", unsafe { device.raw.create_query_pool(info, None) })?;
        Ok(Self { raw, device })
    }

    /// The first results, one number for each query, of work that has finished.
    pub fn numbers<const N: usize>(&self) -> Result<[u64; N]> {
        let (mut numbers, flags) = ([0; N], vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT);
        // SAFETY: each of these queries has been written, and has a result of one number.
        let read = unsafe { self.device.raw.get_query_pool_results(self.raw, 0, &mut numbers, flags) };
        self.device.check("vkGetQueryPoolResults", read).map(|()| numbers)
    }
}

impl Drop for QueryPool<'_> {
    fn drop(&mut self) {
        // SAFETY: its users wait for what they submit.
        unsafe { self.device.raw.destroy_query_pool(self.raw, None) }
    }
}

/// Makes all that came before visible to all that follows, the host included.
///
/// # Safety
/// The buffer must be recording, for a family that computes.
pub unsafe fn full_barrier(device: &Device, commands: vk::CommandBuffer) {
    use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
    let (stages, writes) = (Stage::TRANSFER | Stage::COMPUTE_SHADER, Access::TRANSFER_WRITE | Access::SHADER_WRITE);
    let reads = Access::TRANSFER_READ | Access::SHADER_READ | Access::HOST_READ;
    let barrier = [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(writes | reads)];
    let flags = vk::DependencyFlags::empty();
    // SAFETY: the caller guarantees that the buffer is recording.
    unsafe { device.raw.cmd_pipeline_barrier(commands, stages, stages | Stage::HOST, flags, &barrier, &[], &[]) }
}

/// Command buffers for the compute queue, each of which can be run any number of times.
pub struct ImmediateCommands<'a> {
    pool: vk::CommandPool,
    buffers: Vec<vk::CommandBuffer>,
    device: &'a Device,
}

impl<'a> ImmediateCommands<'a> {
    pub fn new(device: &'a Device, count: u32) -> Result<Self> {
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(device.compute.family);
        // SAFETY: the device has a queue of this family.
        let pool = device.check("vkCreateCommandPool", unsafe { device.raw.create_command_pool(&info, None) })?;
        let mut immediate = Self { pool, buffers: Vec::new(), device };
        let info = vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(count);
        // SAFETY: the pool is this one's alone.
        immediate.buffers =
            device.check("vkAllocateCommandBuffers", unsafe { device.raw.allocate_command_buffers(&info) })?;
        Ok(immediate)
    }

    /// Records one of the buffers anew.
    pub fn record(&mut self, buffer: usize, record: impl FnOnce(vk::CommandBuffer)) -> Result<()> {
        let (device, commands) = (self.device, self.buffers[buffer]);
        // SAFETY: the pool is this one's alone, and `run` leaves nothing in flight.
        unsafe {
            device.check("vkBeginCommandBuffer", device.raw.begin_command_buffer(commands, &Default::default()))?;
            record(commands);
            device.check("vkEndCommandBuffer", device.raw.end_command_buffer(commands))
        }
    }

    /// Runs a recorded buffer to its end, on a queue that the caller has alone. `pass` is that of its hardware counters.
    pub fn run(&mut self, queue: vk::Queue, buffer: usize, pass: Option<u32>) -> Result<()> {
        let device = self.device;
        // Commands that the validation layer has rejected might crash the driver.
        device.check_health()?;
        let mut counters = vk::PerformanceQuerySubmitInfoKHR::default().counter_pass_index(pass.unwrap_or(0));
        let mut info = vk::SubmitInfo::default().command_buffers(&self.buffers[buffer..=buffer]);
        if pass.is_some() {
            info = info.push_next(&mut counters);
        }
        // SAFETY: the buffer is recorded, and what it uses outlives this call, which waits for it.
        unsafe {
            device.check("vkQueueSubmit", device.raw.queue_submit(queue, &[info], vk::Fence::null()))?;
            device.check("vkQueueWaitIdle", device.raw.queue_wait_idle(queue))
        }
    }
}

impl Drop for ImmediateCommands<'_> {
    fn drop(&mut self) {
        // SAFETY: none of its buffers is in flight.
        unsafe { self.device.raw.destroy_command_pool(self.pool, None) }
    }
}
