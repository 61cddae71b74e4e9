//! A step's fused expression as a register program. Each register holds a block of positions, and each operation is one
//! loop over such blocks, so the cost of interpreting is spread over hundreds of elements that never leave the cache.

mod compile;
mod indexing;
mod interpreter;
mod loops;
mod reduce;

use std::ops::Range;

pub use interpreter::Interpreter;
use smallvec::SmallVec;
use tefra_graph::{Binary, Compare, Cost, DType, Reduction, Slot, Unary};
use tefra_plan::{Offset, Ty};

use crate::tile::Tile;
use crate::view::{MatrixStrides, View};

/// The positions in a block: few enough that an expression's registers fit the first-level cache.
pub const BLOCK: usize = 1024;

/// Whether a value differs from row to row, and from column to column. Its register holds only what differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Variation([bool; 2]);

impl Variation {
    const UNIFORM: Self = Self([false; 2]);
    const FULL: Self = Self([true; 2]);

    fn union(self, other: Self) -> Self {
        Self([self.0[0] | other.0[0], self.0[1] | other.0[1]])
    }

    /// The positions of a block whose values a register holds.
    #[inline]
    fn of(self, block: Tile) -> Tile {
        Tile { size: [0, 1].map(|axis| if self.0[axis] { block.size[axis] } else { 1 }), ..block }
    }
}

/// What an operation does. Most are the [`tefra_plan::Kind`] of the same name.
#[derive(Debug)]
enum Opcode {
    KernelOutput,
    Load {
        from: View,
        may_borrow: bool,
    },
    Scalar(Slot),
    Position(Offset, MatrixStrides),
    Random(Slot),
    NoFault,
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    Select,
    Convert,
    Narrow(DType),
    Check {
        size: usize,
        tag: Slot,
    },
    Gather {
        from: View,
        stride: isize,
    },
    /// Accumulates one block. After the last block of a chunk, the start of its register holds the results.
    Reduce(Reduction),
    /// Broadcasts its operand along rows or columns.
    Broadcast,
    Store {
        to: View,
        per_row: bool,
    },
}

/// The result of an earlier operation.
#[derive(Clone, Copy, Debug)]
struct Input {
    op: usize,
    ty: Ty,
    /// Whether it is one number, where its user has many.
    is_scalar: bool,
}

#[derive(Debug)]
struct Op {
    opcode: Opcode,
    ty: Ty,
    variation: Variation,
    inputs: SmallVec<[Input; 3]>,
    /// Where its register lies, in bytes from the start of the interpreter's memory.
    offset: usize,
}

impl Op {
    /// Whether it selects by one condition for the whole block, as every update of state does.
    fn is_uniform_select(&self) -> bool {
        matches!(self.opcode, Opcode::Select) && self.inputs[0].is_scalar
    }
}

/// How an expression reduces.
#[derive(Clone, Copy, Debug)]
pub struct ReduceSpec {
    /// The axis of the matrix along which the step's rows lie.
    pub axis: usize,
    /// As in [`tefra_plan::RowReduction`].
    pub partials: usize,
    /// As in [`tefra_plan::RowReduction`].
    pub chunk: usize,
}

/// One pass over the blocks of a tile.
#[derive(Debug)]
struct Pass {
    ops: Range<usize>,
    /// False if nothing in it changes along the reduced axis, so that one block is enough.
    visits_all_blocks: bool,
}

/// A compiled fused expression.
#[derive(Debug)]
pub struct CompiledExpr {
    ops: Vec<Op>,
    /// The leading operations, whose values are the same in every block: each worker runs them once.
    setup: usize,
    /// One, unless rows are reduced that are longer than a block.
    passes: Vec<Pass>,
    reducing: Option<ReduceSpec>,
    /// The largest block.
    block: [usize; 2],
    /// The memory that an interpreter needs.
    pub bytes: usize,
}

impl CompiledExpr {
    /// For a kernel that makes its own stores.
    pub fn empty() -> Self {
        Self { ops: Vec::new(), setup: 0, passes: Vec::new(), reducing: None, block: [1, 1], bytes: 0 }
    }

    /// Where the kernel's outputs go, if the expression does nothing but store them.
    pub fn plain_store(&self) -> Option<&View> {
        match &self.ops[..] {
            [Op { opcode: Opcode::KernelOutput, .. }, Op { opcode: Opcode::Store { to, .. }, .. }] => Some(to),
            _ => None,
        }
    }

    /// A rough count of the cycles that a number of positions takes, for deciding how many threads are worth waking.
    pub fn cycles(&self, positions: usize) -> usize {
        let sixteenths = self.ops[self.setup..].iter().map(|op| match op.opcode {
            _ if op.variation != Variation::FULL => 1,
            Opcode::Unary(op) if op.cost() == Cost::Scalar => 300,
            Opcode::Binary(op) if op.cost() == Cost::Scalar => 500,
            Opcode::Random(_) | Opcode::Gather { .. } => 30,
            Opcode::Unary(_) | Opcode::Binary(Binary::Div) => 10,
            Opcode::Load { .. } | Opcode::Store { .. } => 4,
            _ => 2,
        });
        positions.saturating_mul(sixteenths.sum()) / 16
    }
}
