//! What a computation is: dtypes, shapes, the primitive operations, their invariants, and where in the user's source
//! each came from. This crate knows nothing of scheduling, devices or gradients.

mod attention;
mod custom;
mod dispatch_id;
mod dtype;
mod elementwise;
mod encoding;
mod geometry;
mod graph;
mod invariants;
mod op;
pub mod random;
mod recurrence;
mod shape;
mod site;

pub use attention::{Attention, AttentionOperands, AttentionResult};
pub use custom::{CustomKernel, KernelSource};
pub use dispatch_id::{DispatchId, DispatchIds};
pub use dtype::DType;
pub use elementwise::{Binary, Compare, Cost, Reduction, Unary};
pub use encoding::Encoded;
pub use geometry::{Conv, ConvPass, SlidingWindow, Start, Window};
pub use graph::{Graph, Node, NodeId, Slot, Violation};
pub use invariants::{GROUP_UNIT, MAX_FFT};
pub use op::Op;
pub use recurrence::{Cell, Recurrence};
pub use shape::{AxisSet, MAX_RANK, Shape, broadcast, broadcasts_to, element_count, same_items, shape_of};
pub use site::{Phase, Scope, ScopeName, Site, SiteInfo, name_cell};
