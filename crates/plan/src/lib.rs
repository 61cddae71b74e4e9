//! What back ends run, and what they must offer: steps, the fused-expression form, capabilities, and the [`Backend`]
//! trait. This crate does not know how plans are made.

mod access;
mod attention;
mod backend;
mod capabilities;
mod counters;
mod disk_cache;
mod error;
mod expr;
mod gemm;
pub mod hopper;
mod implementation;
mod int8;
mod kernel;
mod looping;
mod matrices;
mod plan;
mod report;
mod routine;
pub mod settings;
mod step;

pub use access::{Access, AxisStrides, BufferId, Dim, Offset, Strides};
pub use attention::{
    Attention, AttentionBackward, AttentionDropout, AttentionKernel, AttentionPass, AttentionSizes, ScalarOperand,
    ScoreTile, SoftmaxLayout,
};
pub use backend::{BACKGROUND_THREAD, Backend, Buffer, Fault, FaultCell, Launch, Memory, Program, SizeMode};
pub use capabilities::{Capabilities, GpuLimits, Native};
pub use counters::{Counter, Counters, Tally};
pub use disk_cache::DiskCache;
pub use error::BackendError;
pub use expr::{Instr, Kind, ROW_GROUP, Reg, Store, Ty};
pub use gemm::{ConvShape, Gemm, MatrixTile, MmaKind, Tile};
pub use implementation::Implementation;
pub use int8::{DotProperties, Int8Gemm, Int8Path, Int8Tile, IntegerUnits};
pub use kernel::{Depthwise, KernelKind, LongestSum, Pooling, RowReduction, SCATTER_FAN_IN};
pub use looping::Loop;
pub use matrices::{MatrixShape, MatrixShapes};
pub use plan::{ALIGNMENT, Place, Plan};
pub use report::{DeviceReport, DeviceType, Feature, Heap, PipelineStatistics, Subgroups, Unavailable};
pub use routine::{Fft, FftStage, ROUTINE_THREADS, Routine, RoutineKind, SPARSE_UNROLL};
pub use step::{Piece, Step};
