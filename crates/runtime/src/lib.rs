//! Devices, the values on them, and the running of a graph on inputs. This crate knows nothing of gradients or traces.

mod device;
mod error;
mod execute;
mod faults;
mod inspect;
pub mod log;
pub mod machine;
mod observer;
mod peaks;
mod rank;
mod recent;
mod select;
mod tune;
mod value;

pub use device::Device;
pub use error::{Error, ErrorKind, Result};
pub use execute::Flush;
pub use faults::{Faults, Receipt};
pub use inspect::{Listening, Marking, read_metrics_variable};
pub use observer::{Identity, Launched, Observer, observe, stop_observing};
pub use peaks::PeakWatch;
pub use rank::{Rank, path_of_rank};
pub use select::{all_reports, best, choose, is_any_device_open, vulkan_reports, vulkan_unavailable};
pub use tefra_plan::{
    DeviceReport, DeviceType, DotProperties, Feature, Heap, Int8Path, MatrixShape, Native, PipelineStatistics,
    ROW_GROUP, Subgroups, Tally, Unavailable, settings,
};
pub use tefra_profiler::{HostActivity, Profiler};
pub use tefra_vulkan::at_exit;
pub use value::Value;
