//! What devices are and have done. The functions are those of [`Device`](crate::Device).
//!
//! ```
//! use tefra::Device;
//!
//! for report in Device::available() {
//!     println!("{}: {} ({})", report.selector(), report.name, report.device_type);
//! }
//! if let Err(why) = Device::vulkan_usable() {
//!     println!("no GPU: {why}");
//! }
//! ```

pub use tefra_runtime::{
    DeviceReport, DeviceType, DotProperties, Feature, Heap, Int8Path, MatrixShape, Native, PipelineStatistics,
    Subgroups, Tally, Unavailable, WaitForKernels,
};
