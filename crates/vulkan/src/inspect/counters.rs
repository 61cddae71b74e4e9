//! Collecting hardware counters, through `VK_KHR_performance_query`.
//!
//! Each dispatch gets a command buffer whose first command begins the query and whose last ends it, which suits
//! counters of every scope. Where the counters need several passes, that buffer is submitted once for each, and what
//! the dispatch updates in place is put back in between.

use std::ffi::c_void;
use std::sync::Arc;

use ash::{khr, vk};
use tefra_plan::BackendError;
use tefra_profiler::Probe;

use crate::Result;
use crate::commands::{CommandPool, QueryPool};
use crate::device::Device;
use crate::perf_counters::PerfCounters;
use crate::pool::Lease;

/// How long to wait for another process that is profiling.
const LOCK_NANOSECONDS: u64 = 5_000_000_000;

struct ProfilingLock<'a>(&'a khr::performance_query::Device);

impl Drop for ProfilingLock<'_> {
    fn drop(&mut self) {
        // SAFETY: the lock is held, and the command buffers that used it are gone.
        unsafe { self.0.release_profiling_lock() }
    }
}

/// Collects counters for one launch. The fields drop in their order: the lock must outlive the command buffers.
pub struct CounterSession<'a> {
    commands: CommandPool,
    queries: QueryPool,
    _lock: ProfilingLock<'a>,
    hardware: &'a PerfCounters,
    indices: &'a [u32],
    passes: u32,
    device: &'a Device,
}

impl<'a> CounterSession<'a> {
    pub fn new(device: &'a Arc<Device>, hardware: &'a PerfCounters, indices: &'a [u32]) -> Result<Self> {
        let api = device.performance_query.as_ref().expect("a device with counters has their extension");
        let info = vk::AcquireProfilingLockInfoKHR::default().timeout(LOCK_NANOSECONDS);
        // SAFETY: the extension is enabled.
        match unsafe { api.acquire_profiling_lock(&info) } {
            Err(vk::Result::TIMEOUT) => {
                return Err(BackendError::Unsupported(format!(
                    "the profiling lock of {} could not be had; close other profilers, and check that this user may \
                     read the GPU's counters",
                    device.physical.name()
                )));
            }
            acquired => device.check("vkAcquireProfilingLockKHR", acquired)?,
        }
        let (_lock, mut chosen) = (ProfilingLock(api), hardware.choose(indices));
        let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::PERFORMANCE_QUERY_KHR).query_count(1);
        let queries = QueryPool::new(device, &info.push_next(&mut chosen))?;
        let commands = CommandPool::new(device, hardware.family, vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER, 3)?;
        Ok(Self { commands, queries, _lock, hardware, indices, passes: hardware.passes(indices), device })
    }

    /// Whether each dispatch runs more than once.
    pub fn repeats(&self) -> bool {
        self.passes > 1
    }

    /// Runs one dispatch, on a queue that the caller has alone. `saved` has each buffer that it updates in place, with a backup buffer and an offset in that.
    pub fn measure(
        &mut self,
        queue: vk::Queue,
        saved: &[(&Lease, &Lease, u64)],
        dispatch: impl FnOnce(vk::CommandBuffer),
    ) -> Result<Vec<(Probe, f64)>> {
        const PREPARE: usize = 0;
        const MEASURE: usize = 1;
        const RESTORE: usize = 2;
        let (device, pool) = (self.device, self.queries.raw);
        let copy = |commands, back: bool| {
            for &(binding, backup, offset) in saved {
                let region = vk::BufferCopy::default().size(binding.bytes as u64);
                let (from, to, region) = match back {
                    false => (binding, backup, region.dst_offset(offset)),
                    true => (backup, binding, region.src_offset(offset)),
                };
                // SAFETY: the buffer is recording, and the caller made room for each binding at its offset.
                unsafe { device.raw.cmd_copy_buffer(commands, from.buffer, to.buffer, &[region]) };
            }
            // SAFETY: the buffer is recording.
            unsafe { device.full_barrier(commands, true) };
        };
        // A buffer that begins a performance query must not be the one that resets it.
        self.commands.record(PREPARE, |commands| {
            // SAFETY: the buffer is recording, and the query is not in use.
            unsafe { device.raw.cmd_reset_query_pool(commands, pool, 0, 1) };
            copy(commands, false);
        })?;
        // SAFETY: the buffer is recording under the profiling lock, and the query is reset before it runs.
        self.commands.record(MEASURE, |commands| unsafe {
            device.raw.cmd_begin_query(commands, pool, 0, vk::QueryControlFlags::empty());
            dispatch(commands);
            device.full_barrier(commands, true);
            device.raw.cmd_end_query(commands, pool, 0);
        })?;
        self.commands.record(RESTORE, |commands| copy(commands, true))?;

        self.commands.run(queue, PREPARE, None)?;
        for pass in 0..self.passes.max(1) {
            if pass > 0 && !saved.is_empty() {
                self.commands.run(queue, RESTORE, None)?;
            }
            self.commands.run(queue, MEASURE, Some(pass))?;
        }
        self.results()
    }

    fn results(&self) -> Result<Vec<(Probe, f64)>> {
        let device = self.device;
        let mut results = vec![vk::PerformanceCounterResultKHR::default(); self.indices.len()];
        let (bytes, data) = (size_of_val(&results[..]), results.as_mut_ptr().cast::<c_void>());
        // SAFETY: the one query's result is this array. `ash`'s wrapper would take each element for a query.
        let read = unsafe {
            let (get, wait) = (device.raw.fp_v1_0().get_query_pool_results, vk::QueryResultFlags::WAIT);
            get(device.raw.handle(), self.queries.raw, 0, 1, bytes, data, bytes as u64, wait)
        };
        device.check("vkGetQueryPoolResults", read.result())?;
        let figure = |(&index, result): (&u32, _)| {
            Some((Probe::Counter(index), self.hardware.counters[index as usize].value(result)?))
        };
        Ok(self.indices.iter().zip(results).filter_map(figure).collect())
    }
}
