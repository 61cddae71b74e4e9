//! Owners of a `VkQueryPool` and of a `VkCommandPool`. Work that uses either must finish before it is dropped.

use std::sync::Arc;

use ash::vk;

use crate::Result;
use crate::device::Device;

pub struct QueryPool {
    pub raw: vk::QueryPool,
    pub count: usize,
    device: Arc<Device>,
}

impl QueryPool {
    /// The device must have enabled what the type of query needs.
    pub fn new(device: &Arc<Device>, info: &vk::QueryPoolCreateInfo<'_>) -> Result<Self> {
        // SAFETY: the device is live, and has the type of query.
        let raw = device.check("vkCreateQueryPool", unsafe { device.raw.create_query_pool(info, None) })?;
        Ok(Self { raw, count: info.query_count as usize, device: device.clone() })
    }

    /// Reads one number for each of the first queries, which finished work has written.
    pub fn read<T: AsMut<[u64]>>(&self, mut into: T) -> Result<T> {
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: each of these queries has been written, and has a result of one number.
        let read = unsafe { self.device.raw.get_query_pool_results(self.raw, 0, into.as_mut(), flags) };
        self.device.check("vkGetQueryPoolResults", read).map(|()| into)
    }
}

impl Drop for QueryPool {
    fn drop(&mut self) {
        // SAFETY: its users wait for what they submit.
        unsafe { self.device.raw.destroy_query_pool(self.raw, None) }
    }
}

pub struct CommandPool {
    pub raw: vk::CommandPool,
    pub buffers: Vec<vk::CommandBuffer>,
    device: Arc<Device>,
}

impl CommandPool {
    pub fn new(device: &Arc<Device>, family: u32, flags: vk::CommandPoolCreateFlags, buffers: u32) -> Result<Self> {
        let info = vk::CommandPoolCreateInfo::default().flags(flags).queue_family_index(family);
        // SAFETY: the device has a queue of this family.
        let raw = device.check("vkCreateCommandPool", unsafe { device.raw.create_command_pool(&info, None) })?;
        let mut pool = Self { raw, buffers: Vec::new(), device: device.clone() };
        let info = vk::CommandBufferAllocateInfo::default().command_pool(raw).command_buffer_count(buffers);
        // SAFETY: no other thread has the pool.
        pool.buffers =
            device.check("vkAllocateCommandBuffers", unsafe { device.raw.allocate_command_buffers(&info) })?;
        Ok(pool)
    }

    /// Records one of the buffers of a pool that was made with `RESET_COMMAND_BUFFER`.
    pub fn record(&mut self, buffer: usize, record: impl FnOnce(vk::CommandBuffer)) -> Result<()> {
        let (device, commands) = (&self.device, self.buffers[buffer]);
        // SAFETY: no other thread has the pool, and `run` leaves nothing in flight.
        unsafe {
            device.check("vkBeginCommandBuffer", device.raw.begin_command_buffer(commands, &Default::default()))?;
            record(commands);
            device.check("vkEndCommandBuffer", device.raw.end_command_buffer(commands))
        }
    }

    /// Submits a recorded buffer to a queue that the caller has alone, and waits. `pass` is that of its hardware counters.
    pub fn run(&mut self, queue: vk::Queue, buffer: usize, pass: Option<u32>) -> Result<()> {
        let device = &self.device;
        // Commands that the validation layer has rejected might crash the driver.
        device.check_health()?;
        let mut counters = vk::PerformanceQuerySubmitInfoKHR::default().counter_pass_index(pass.unwrap_or(0));
        let mut info = vk::SubmitInfo::default().command_buffers(&self.buffers[buffer..=buffer]);
        if pass.is_some() {
            info = info.push_next(&mut counters);
        }
        // SAFETY: the buffer is recorded, and what it uses outlives this call, which waits for it.
        unsafe {
            let fence = device.check("vkCreateFence", device.raw.create_fence(&Default::default(), None))?;
            let nanoseconds = device.timeout.and_then(|time| time.as_nanos().try_into().ok()).unwrap_or(u64::MAX);
            let submitted = device.raw.queue_submit(queue, &[info], fence);
            let finished = submitted.and_then(|()| device.raw.wait_for_fences(&[fence], true, nanoseconds));
            if finished == Err(vk::Result::TIMEOUT) {
                return Err(device.time_out("a dispatch under hardware counters"));
            }
            device.raw.destroy_fence(fence, None);
            device.check(if submitted.is_ok() { "vkWaitForFences" } else { "vkQueueSubmit" }, finished)
        }
    }
}

impl Drop for CommandPool {
    fn drop(&mut self) {
        // SAFETY: none of its buffers is in flight.
        unsafe { self.device.raw.destroy_command_pool(self.raw, None) }
    }
}
