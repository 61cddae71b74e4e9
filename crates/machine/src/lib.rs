//! Machine files: parsing and validation, memory admission, routes, and the cost of a transfer or a kernel. This crate
//! knows no real device, and has no figures of its own.

mod admit;
mod blocks;
mod builder;
mod error;
mod figures;
mod lexer;
mod model;
mod parser;
mod price;
mod print;
mod route;
mod syntax;
#[cfg(test)]
mod tests;
mod units;
mod validate;

pub use admit::Admission;
pub use blocks::{Bound, Compute, Cost, Crossing, Figure, Link, Managed, Measured, Scope, Space, Topology};
pub use builder::MachineBuilder;
pub use error::{Location, MachineError, printable};
pub use model::Machine;
pub use price::{Kernel, Price, Work};
pub use print::quoted;
pub use route::{Hop, Route};
pub use units::{Bandwidth, Bytes, Picoseconds, Quantity};

/// The most bytes in a machine file.
const MAX_FILE_BYTES: usize = 1 << 20;
/// The most blocks in a machine file.
const MAX_BLOCKS: usize = 256;
/// The most transfers in a machine file.
const MAX_TRANSFERS: usize = 4096;
/// The deepest nesting, of brackets and of spaces within spaces.
const MAX_DEPTH: usize = 16;
