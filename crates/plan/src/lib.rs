//! What back ends run, and what they must offer: steps, the fused-expression form, capabilities, and the [`Backend`]
//! trait. This crate does not know how plans are made.

mod access;
mod attention;
mod backend;
mod capabilities;
mod counters;
mod error;
mod expr;
pub mod hopper;
mod implementation;
mod integers;
mod matrices;
mod plan;
mod report;
pub mod settings;
mod step;
mod tile;

pub use access::{Access, BufferId, Offset, Run, Strides};
pub use attention::{
    Attention, AttentionBackward, AttentionDropout, AttentionKernel, AttentionPass, AttentionSizes, ScoreTile, Scores,
    Setting,
};
pub use backend::{Backend, Buffer, Fault, FaultCell, Launch, Memory, Program, Sizes};
pub use capabilities::{Capabilities, GpuLimits};
pub use counters::{Counter, Counters, Tally};
pub use error::BackendError;
pub use expr::{Instr, Kind, ROW_GROUP, Reg, Store, Ty};
pub use hopper::Native;
pub use implementation::{Implementation, LongestSum};
pub use integers::{DotProperties, Int8Path, Int8Product, Int8Tile, IntegerUnits};
pub use matrices::{MatrixShape, MatrixShapes};
pub use plan::{ALIGNMENT, Place, Plan};
pub use report::{DeviceReport, DeviceType, Feature, Heap, PipelineStatistics, Subgroups, Unavailable};
pub use step::{ConvShape, Gemm, KernelKind, Pool, Rows, Step};
pub use tile::{MatrixTile, Multiplier, Tile};
