//! The contract between the runtime and a back end.

use std::any::Any;

use tefra_graph::{DispatchIds, Site};
use tefra_profiler::metrics::{Metric, Source};
use tefra_profiler::{ProbeRequest, Sample, ShaderClock};

use crate::{BackendError, Capabilities, DeviceReport, PipelineStatistics, Plan, Step};

type Result<T> = std::result::Result<T, BackendError>;

/// The name of a thread that prepares programs which no step is waiting for.
pub const BACKGROUND_THREAD: &str = "tefra-specialize";

/// An allocation on a device. It may be dropped while launches that use it are in flight.
pub trait Memory: Any + Send + Sync {}

/// An owned allocation, which goes back to its device's pool when dropped.
pub type Buffer = Box<dyn Memory>;

/// Whatever a back end needs in order to launch one plan. It may be dropped while in flight.
pub type Program = Box<dyn Any + Send + Sync>;

/// An index that a [`crate::Kind::Check`] found out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The check's tag.
    pub tag: u32,
    /// The [`Launch::serial`] under which it ran.
    pub serial: u32,
    /// The index.
    pub index: i64,
    /// The number of valid indices.
    pub size: u32,
}

/// Device memory that keeps the first fault raised in it. It is never cleared.
pub trait FaultCell: Any + Send + Sync {
    /// The fault, without waiting. A launch's fault is visible at the latest once the launch has finished.
    fn peek(&self) -> Option<Fault>;
}

/// Whether kernels take their sizes at run time. Both kinds give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SizeMode {
    /// Few pipelines serve every shape.
    RunTime,
    /// The sizes are compiled in, for a plan that keeps recurring: all, or its steps' [`Step::stable_sizes`].
    Specialized,
}

/// One run of a plan.
pub struct Launch<'a> {
    /// The plan.
    pub plan: &'a Plan,
    /// What [`Backend::prepare`] made of it.
    pub program: &'a Program,
    /// The memory that [`crate::Place::binding`] refers to.
    pub bindings: &'a [&'a dyn Memory],
    /// The run-time scalars, encoded as in [`tefra_graph::Graph::scalars`].
    pub scalars: &'a [u64],
    /// Where faults go.
    pub faults: &'a dyn FaultCell,
    /// The number of this launch among those that use that cell, from 1.
    pub serial: u32,
    /// The identity of each step in this run.
    pub ids: DispatchIds,
}

/// A device that runs plans. Any thread may call any method at any time.
///
/// Launches take effect in the order of their calls, and after every upload that has returned. A back end is opened with
/// a profiler, to which it publishes intervals while that is on, and with [`crate::Counters`], in which it counts
/// submissions, barriers, shaders and pipelines.
pub trait Backend: Any + Send + Sync {
    /// What the device is.
    fn report(&self) -> DeviceReport;

    /// What plans may assume. It changes only through [`Self::set_subgroup_width`], or when
    /// [`crate::Counters::failed_checks`] rises.
    fn capabilities(&self) -> Capabilities;

    /// Memory with unspecified contents, for a launch to write. `bytes` may be 0.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    /// The same for memory that is given back as soon as its launch has started, so that any larger block will do.
    fn allocate_scratch(&self, bytes: usize) -> Result<Buffer> {
        self.allocate(bytes)
    }

    /// Memory with these contents. It waits for the launches in flight only if it needs their memory.
    fn upload(&self, bytes: &[u8]) -> Result<Buffer>;

    /// As [`Self::upload`], bound to a NUMA node or to none, whatever the home node is.
    fn upload_to_node(&self, node: Option<u32>, bytes: &[u8]) -> Result<Buffer> {
        self.set_home_node(node).and_then(|()| self.upload(bytes))
    }

    /// Binds new memory to a NUMA node, and pins the workers there; `None` undoes it. A back end that has nodes
    /// implements [`Self::upload_to_node`] too.
    fn set_home_node(&self, node: Option<u32>) -> Result<()> {
        let refusal = |node| format!("a tensor is to be bound to NUMA node {node}, which only the CPU back end can do");
        node.map_or(Ok(()), |node| Err(BackendError::Unsupported(refusal(node))))
    }

    /// Waits for the launches that use the memory, and copies out of it from a byte offset.
    fn download(&self, memory: &dyn Memory, offset: usize, into: &mut [u8]) -> Result<()>;

    /// Whether the launches that use the memory have finished.
    fn is_ready(&self, memory: &dyn Memory) -> Result<bool>;

    /// A clear fault cell.
    fn fault_cell(&self) -> Result<Box<dyn FaultCell>>;

    /// Builds what the plan needs, so that launching it compiles nothing. If one of its kernels fails a check, that is an
    /// error, and the capabilities lose what the kernel needs, so that the next plan does without.
    fn prepare(&self, plan: &Plan, sizes: SizeMode) -> Result<Program>;

    /// As [`Self::prepare`], if that would have to compile nothing.
    fn prepare_if_built(&self, _: &Plan, _: SizeMode) -> Result<Option<Program>> {
        Ok(None)
    }

    /// The shared memory that a custom kernel in this step declares, which only compiling it can tell; otherwise 0.
    fn custom_shared_bytes(&self, _step: &Step) -> Result<u64> {
        Ok(0)
    }

    /// Starts a plan, and waits only if too many are in flight. After any error but a lost device, no binding has been
    /// written, so the launch can be tried again.
    fn launch(&self, launch: &Launch<'_>) -> Result<()>;

    /// As [`Self::launch`], for a program with these `sizes`, and with a sample for each step if the back end can take
    /// any. `sites` is empty, or has the site of each step for its markers.
    fn launch_instrumented(
        &self,
        launch: &Launch<'_>,
        _: SizeMode,
        _sites: &[Site],
        _: &ProbeRequest,
    ) -> Result<Vec<Sample>> {
        self.launch(launch).map(|()| Vec::new())
    }

    /// The clock that in-kernel timers read, if there is one that works. The first call calibrates it.
    fn shader_clock(&self) -> Result<Option<ShaderClock>> {
        Ok(None)
    }

    /// The metrics that come from the driver or from inside kernels.
    fn metrics(&self) -> Result<Vec<Metric>> {
        Ok(Vec::new())
    }

    /// Why the device has no metric from a source.
    fn why_no_metrics(&self, _: Source) -> &'static str {
        "the CPU back end runs no shaders"
    }

    /// The number of passes needed to collect these hardware counters.
    fn counter_passes(&self, _counters: &[u32]) -> u32 {
        1
    }

    /// Opens a label for other tools, or without a name closes the last.
    fn mark(&self, _name: Option<&str>) {}

    /// Waits for every launch and upload, and publishes their intervals.
    fn synchronize(&self) -> Result<()>;

    /// Returns pooled memory that nothing uses to the system.
    fn release_memory(&self);

    /// Whether timestamps are supported, and really advance.
    fn clock_advances(&self) -> bool;

    /// The compiler's figures for each pipeline, where the driver gives them.
    fn pipeline_statistics(&self) -> Vec<PipelineStatistics> {
        Vec::new()
    }

    /// The [`PipelineStatistics::spills`] of a program's step, or 0 if they are not known.
    fn spills(&self, _: &Program, _step: usize) -> u64 {
        0
    }

    /// Pins the width of subgroups in programs prepared from now on; `None` undoes it.
    fn set_subgroup_width(&self, width: Option<usize>) -> Result<()> {
        match width {
            Some(_) => Err(BackendError::Unsupported("this device has no subgroups".into())),
            None => Ok(()),
        }
    }
}
