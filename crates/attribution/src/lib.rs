//! The join of timings and decisions, and its reports. [`Report::new`] is a pure function of a [`ProfileWindow`], which comes
//! from a live device or from a file. This crate knows no back end.

mod advice;
mod catalog;
mod host;
mod intervals;
mod location;
mod measurements;
mod memory;
mod merged;
mod output;
mod predictions;
mod report;
mod rows;
mod timeline;
mod timers;
mod tree;
mod units;
mod window;

pub use advice::{Advice, AdviceKind};
pub use catalog::{CountedDecision, Operation};
pub use host::HostRow;
pub use measurements::{DispatchMetrics, KernelMetrics, Measurements, MetricsPass};
pub use memory::{MemoryOwner, MemoryPeak};
pub use merged::{Merged, RankRow};
pub use output::Format;
pub use output::text::printable;
pub use predictions::Gap;
pub use report::Report;
pub use rows::Row;
pub use tefra_decisions::MemoryRole;
pub use timers::TimerReport;
pub use tree::{Node, Reading, Tree};
pub use window::{Capture, DeviceInfo, ProfileWindow};

#[cfg(test)]
mod tests;
