//! Devices, the values on them, memory admission, and running a graph. This crate knows nothing of gradients, traces or
//! prediction.

mod backends;
mod cached_plan;
mod device;
mod environment;
mod error;
mod execute;
mod fallback;
mod faults;
mod flush;
mod inspect;
pub mod log;
pub mod machine;
mod observer;
mod peaks;
mod rank;
mod recent;
mod select;
mod specialize;
mod storage;
mod tune;
mod value;
mod weak_id;

pub use backends::{all_reports, vulkan_reports, vulkan_unavailable};
pub use device::Device;
pub use environment::{parse_size, read_metrics_variable};
pub use error::{Error, ErrorKind, Result};
pub use faults::{Faults, Receipt};
pub use flush::Flush;
pub use inspect::{ListenerGuard, MarkerGuard};
pub use observer::{LaunchFn, LaunchResult, Observer, observe, observe_panics, stop_observing};
pub use peaks::PeakTracker;
pub use rank::{Rank, path_of_rank};
pub use select::{choose, is_any_device_open};
pub use specialize::WaitForKernels;
pub use tefra_plan::{
    DeviceReport, DeviceType, DotProperties, Feature, Heap, Int8Path, MatrixShape, Native, PipelineStatistics,
    ROW_GROUP, Subgroups, Tally, Unavailable, settings,
};
pub use tefra_profiler::{HostActivity, Profiler};
pub use value::Value;
pub use weak_id::WeakId;
