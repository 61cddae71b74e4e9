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
use tefra_graph::{Binary, Compare, Cost};
use tefra_plan::{Kind, Offset, Ty};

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

    /// Whether its register holds fewer values than its user's.
    fn is_narrower_than(self, user: Self) -> bool {
        self != user && self != Self::FULL
    }

    /// The positions of a block whose values a register holds.
    #[inline]
    fn of(self, block: Tile) -> Tile {
        Tile { size: [0, 1].map(|axis| if self.0[axis] { block.size[axis] } else { 1 }), ..block }
    }
}

/// What an operation does. Instructions that depend on their position have their strides laid out as a matrix.
#[derive(Debug)]
enum Opcode {
    /// Any other instruction. Its operands are the operation's inputs.
    Instr(Kind),
    Load {
        from: View,
        may_borrow: bool,
    },
    Position(Offset, MatrixStrides),
    Gather {
        from: View,
        stride: isize,
    },
    /// Selects by one condition for the whole block, as every update of state does.
    UniformSelect,
    /// `(a, b, yes, no)`: a comparison of floats and a choice by it, in one loop.
    CompareSelect(Compare),
    /// Broadcasts its operand along rows or columns.
    Broadcast,
    Store {
        to: View,
        per_row: bool,
    },
}

#[derive(Debug)]
struct Op {
    opcode: Opcode,
    ty: Ty,
    variation: Variation,
    /// Earlier operations.
    inputs: SmallVec<[usize; 4]>,
    /// Whether it may write straight to the memory of the one store, which follows it.
    feeds_store: bool,
    /// Where its register lies, in bytes from the start of the interpreter's memory.
    offset: usize,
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

/// A compiled fused expression. The default is empty, for a kernel that makes its own stores.
#[derive(Debug, Default)]
pub struct CompiledExpr {
    ops: Vec<Op>,
    /// The leading operations, whose values are the same in every block: each worker runs them once.
    setup: usize,
    /// One, unless rows are reduced that are longer than a block.
    passes: Vec<Pass>,
    reducing: Option<ReduceSpec>,
    /// The largest block.
    block: [usize; 2],
    /// Whether its tensors are too large for the caches.
    prefetches: bool,
    /// The memory that an interpreter needs.
    pub bytes: usize,
}

impl CompiledExpr {
    /// Where the kernel's outputs go, if the expression does nothing but store them.
    pub fn plain_store(&self) -> Option<&View> {
        match &self.ops[..] {
            [Op { opcode: Opcode::Instr(Kind::KernelOutput), .. }, Op { opcode: Opcode::Store { to, .. }, .. }] => {
                Some(to)
            }
            _ => None,
        }
    }

    /// A rough count of the cycles that a number of positions takes, for deciding how many threads are worth waking.
    pub fn cycles(&self, positions: usize) -> usize {
        let sixteenths = self.ops[self.setup..].iter().map(|op| match op.opcode {
            _ if op.variation != Variation::FULL => 1,
            Opcode::Instr(Kind::Unary(op, _)) if op.cost() == Cost::Scalar => 300,
            Opcode::Instr(Kind::Binary(op, ..)) if op.cost() == Cost::Scalar => 500,
            Opcode::Instr(Kind::Random(..)) | Opcode::Gather { .. } => 30,
            Opcode::Instr(Kind::Unary(..) | Kind::Binary(Binary::Div, ..)) => 10,
            Opcode::Load { .. } | Opcode::Store { .. } => 4,
            _ => 2,
        });
        positions.saturating_mul(sixteenths.sum()) / 16
    }
}
