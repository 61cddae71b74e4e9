//! A step's body as a register program. Each register holds a block of positions, and each operation is one loop over
//! such blocks, so the cost of interpreting is spread over hundreds of elements that never leave the cache.

mod compile;
mod indexing;
mod interpreter;
mod loops;
mod reduce;

use std::ops::Range;

pub use interpreter::Machine;
use smallvec::SmallVec;
use tefra_graph::{Binary, Compare, Cost, DType, Reduction, Slot, Unary};
use tefra_plan::{Offset, Ty};

use crate::tile::Tile;
use crate::view::{Grid, View};

/// The positions in a block: few enough that a body's registers fit the first-level cache.
pub const BLOCK: usize = 1024;

/// Whether a value differs from row to row, and from column to column. Its register holds only what differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Extent([bool; 2]);

impl Extent {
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
enum Action {
    Core,
    Load {
        from: View,
        may_borrow: bool,
    },
    Scalar(Slot),
    Position(Offset, Grid),
    Random(Slot),
    Healthy,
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
    /// Takes in one block. After the last block of a part, the start of its register holds the results.
    Reduce(Reduction),
    /// Repeats its operand to a wider extent.
    Spread,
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
    single: bool,
}

#[derive(Debug)]
struct Op {
    action: Action,
    ty: Ty,
    extent: Extent,
    inputs: SmallVec<[Input; 3]>,
    /// Where its register lies, in bytes from the start of the machine's memory.
    home: usize,
}

impl Op {
    /// Whether it selects by one condition for the whole block, as every update of state does.
    fn is_choice(&self) -> bool {
        matches!(self.action, Action::Select) && self.inputs[0].single
    }
}

/// How a body reduces.
#[derive(Clone, Copy, Debug)]
pub struct Reducing {
    /// The axis of the matrix along which the step's rows lie.
    pub axis: usize,
    /// As in [`tefra_plan::Rows`].
    pub lanes: usize,
    /// As in [`tefra_plan::Rows`].
    pub chunk: usize,
}

/// One run through the blocks of a tile.
#[derive(Debug)]
struct Pass {
    ops: Range<usize>,
    /// False if nothing in it changes along the reduced axis, so that one block is enough.
    sweeps: bool,
}

/// A compiled body.
#[derive(Debug)]
pub struct Code {
    ops: Vec<Op>,
    /// The leading operations, whose values are the same in every block: each worker runs them once.
    setup: usize,
    /// One, unless rows are reduced that are longer than a block.
    passes: Vec<Pass>,
    reducing: Option<Reducing>,
    /// The largest block.
    block: [usize; 2],
    /// The memory that a machine needs.
    pub bytes: usize,
}

impl Code {
    /// For a kernel that makes its own stores.
    pub fn empty() -> Self {
        Self { ops: Vec::new(), setup: 0, passes: Vec::new(), reducing: None, block: [1, 1], bytes: 0 }
    }

    /// Where the core's values go, if the body does nothing but store them.
    pub fn plain_store(&self) -> Option<&View> {
        match &self.ops[..] {
            [Op { action: Action::Core, .. }, Op { action: Action::Store { to, .. }, .. }] => Some(to),
            _ => None,
        }
    }

    /// A rough count of the cycles that a number of positions takes, for deciding how many threads are worth waking.
    pub fn cycles(&self, positions: usize) -> usize {
        let sixteenths = self.ops[self.setup..].iter().map(|op| match op.action {
            _ if op.extent != Extent::FULL => 1,
            Action::Unary(op) if op.cost() == Cost::Scalar => 300,
            Action::Binary(op) if op.cost() == Cost::Scalar => 500,
            Action::Random(_) | Action::Gather { .. } => 30,
            Action::Unary(_) | Action::Binary(Binary::Div) => 10,
            Action::Load { .. } | Action::Store { .. } => 4,
            _ => 2,
        });
        positions.saturating_mul(sixteenths.sum()) / 16
    }
}
