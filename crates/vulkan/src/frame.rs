//! One submission's command buffer and timestamps, which are used again once it has finished.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ash::vk;
use tefra_graph::DispatchId;
use tefra_profiler::{Profile, now};

use crate::Result;
use crate::block::Block;
use crate::clock::TimestampClock;
use crate::commands::{CommandPool, QueryPool};
use crate::device::Device;

/// A dispatch or a copy that lies between two of the frame's timestamps.
struct TimedRange {
    label: Arc<str>,
    dispatch: Option<DispatchId>,
    stamps: Range<usize>,
}

pub struct Frame {
    pub commands: vk::CommandBuffer,
    /// Its place on the timeline.
    pub number: u64,
    /// When it was submitted, if it is timed.
    pub submitted: Option<Duration>,
    /// Whatever must outlive its commands.
    pub keeps: Option<Arc<dyn Any + Send + Sync>>,
    /// Profiles of copies made elsewhere since it was submitted, which are published after its own.
    pub later_profiles: Vec<Profile>,
    /// Its timestamps, which are zero until its profile has been taken.
    pub ticks: Vec<u64>,
    pool: CommandPool,
    queries: Option<QueryPool>,
    spans: Vec<TimedRange>,
    family: u32,
    device: Arc<Device>,
}

impl Frame {
    pub fn new(device: Arc<Device>, family: u32) -> Result<Self> {
        let pool = CommandPool::new(&device, family, vk::CommandPoolCreateFlags::TRANSIENT, 1)?;
        let (number, submitted, keeps, later_profiles, queries, ticks, spans) = Default::default();
        let commands = pool.buffers[0];
        Ok(Self { commands, number, submitted, keeps, later_profiles, pool, queries, ticks, spans, family, device })
    }

    /// Starts recording into a frame that is not in flight.
    pub fn begin(&mut self) -> Result<()> {
        self.ticks.clear();
        self.spans.clear();
        let device = &self.device;
        let info = vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // SAFETY: the pool is this frame's alone, and the queue hands out only frames that have finished.
        unsafe {
            let reset = device.raw.reset_command_pool(self.pool.raw, vk::CommandPoolResetFlags::empty());
            device.check("vkResetCommandPool", reset)?;
            device.check("vkBeginCommandBuffer", device.raw.begin_command_buffer(self.commands, &info))
        }
    }

    /// Makes room for this many timestamps, before the first.
    pub fn reserve_stamps(&mut self, count: usize) -> Result<()> {
        let device = &self.device;
        if !device.physical.can_time(self.family) {
            return Ok(());
        }
        let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP);
        let queries = match &self.queries {
            Some(queries) if count <= queries.count => queries.raw,
            _ => self.queries.insert(QueryPool::new(device, &info.query_count(count.next_power_of_two() as u32))?).raw,
        };
        // SAFETY: the queries exist and are not in use. Without a host reset, only a compute queue is timed.
        unsafe {
            if device.physical.optional.host_query_reset {
                device.raw.reset_query_pool(queries, 0, count as u32);
            } else {
                device.raw.cmd_reset_query_pool(self.commands, queries, 0, count as u32);
            }
        }
        Ok(())
    }

    /// Writes the time at which all that came before has finished.
    pub fn stamp(&mut self) {
        self.stamp_at(vk::PipelineStageFlags::BOTTOM_OF_PIPE);
    }

    /// Writes the time at which the last barrier was passed. It must have been one that holds back timestamps.
    pub fn stamp_barrier(&mut self) {
        self.stamp_at(vk::PipelineStageFlags::TOP_OF_PIPE);
    }

    fn stamp_at(&mut self, stage: vk::PipelineStageFlags) {
        if self.device.physical.can_time(self.family) {
            let (query, queries) = (self.ticks.len(), self.queries.as_ref().expect("timestamps were reserved"));
            assert!(query < queries.count, "more timestamps than were reserved");
            // SAFETY: the frame is recording, and the query has been reset and not written.
            unsafe { self.device.raw.cmd_write_timestamp(self.commands, stage, queries.raw, query as u32) };
        }
        self.ticks.push(0);
    }

    /// Notes work that lies between the last timestamp and the next.
    pub fn span(&mut self, label: Arc<str>, dispatch: Option<DispatchId>) {
        self.spans.push(TimedRange { label, dispatch, stamps: self.ticks.len() - 1..self.ticks.len() });
    }

    /// Makes later kernels wait for earlier ones, and see what they wrote.
    pub fn barrier(&mut self, holds_timestamps: bool) {
        let top = if holds_timestamps { vk::PipelineStageFlags::TOP_OF_PIPE } else { vk::PipelineStageFlags::empty() };
        // SAFETY: the frame is recording, and only one whose family runs kernels has any to order.
        unsafe { self.device.compute_barrier(self.commands, top) }
    }

    /// # Safety
    /// The region must lie within both blocks, which must live until the frame has finished.
    pub unsafe fn copy(&mut self, from: &Block, to: &Block, region: vk::BufferCopy) {
        // SAFETY: the frame is recording, and the caller guarantees the rest.
        unsafe { self.device.raw.cmd_copy_buffer(self.commands, from.buffer, to.buffer, &[region]) }
    }

    /// Ends with a barrier, so that the host and every later submission find the work done.
    pub fn end(&mut self) -> Result<()> {
        let flags = self.device.physical.families[self.family as usize].queue_flags;
        // SAFETY: the frame is recording.
        unsafe { self.device.full_barrier(self.commands, flags.contains(vk::QueueFlags::COMPUTE)) };
        // SAFETY: as above.
        self.device.check("vkEndCommandBuffer", unsafe { self.device.raw.end_command_buffer(self.commands) })
    }

    pub fn is_timed(&self) -> bool {
        !self.ticks.is_empty()
    }

    /// The intervals of a frame that has finished, if it was timed. Without timestamps, all are empty.
    pub fn profile(&mut self, clock: &mut TimestampClock) -> Result<Option<Profile>> {
        let Some(submitted) = self.submitted.take() else { return Ok(None) };
        let seen = now();
        if let Some(queries) = &self.queries {
            queries.read(&mut self.ticks)?;
            clock.calibrate(&self.device)?;
        }
        let first = self.ticks[0];
        let whole = clock.between(first, self.ticks[self.ticks.len() - 1]);
        let mut profile = Profile::new(clock.host_start(first, whole, submitted..seen), whole);
        for TimedRange { label, dispatch, stamps } in self.spans.drain(..) {
            let [start, end] = [stamps.start, stamps.end].map(|at| clock.between(first, self.ticks[at]).min(whole));
            profile.push(label, start, end.saturating_sub(start), dispatch);
        }
        Ok(Some(profile))
    }
}
