//! What is to be scheduled.

use tefra_graph::{Graph, NodeId};
use tefra_plan::Strides;

/// As much as a plan may know about where an input begins in its buffer. The offset itself is a run-time scalar.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InputStart {
    /// At the buffer's start.
    Zero,
    /// At a multiple of this many elements.
    MultipleOf(usize),
}

impl InputStart {
    /// The class of an offset in elements.
    pub fn of(offset: usize) -> Self {
        const WIDEST_VECTOR: usize = 8;
        match offset {
            0 => Self::Zero,
            _ => Self::MultipleOf(if offset.is_multiple_of(WIDEST_VECTOR) { WIDEST_VECTOR } else { 1 }),
        }
    }
}

/// How an input lies in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InputLayout {
    /// Maps its row-major positions to element offsets.
    pub strides: Strides,
    /// Where it begins.
    pub start: InputStart,
    /// Whether the plan may overwrite its buffer, which is then exactly its size.
    pub donated: bool,
}

/// A graph, its inputs' layouts and its outputs. With the device's capabilities, all that a plan depends on.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The operations.
    pub graph: &'a Graph,
    /// One for each input.
    pub inputs: &'a [InputLayout],
    /// The nodes whose values are wanted.
    pub outputs: &'a [NodeId],
}
