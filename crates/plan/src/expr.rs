//! The fused-expression form: straight-line code in single-assignment form, run at each position of a step.
//!
//! Each instruction rounds on its own: none may be contracted with its neighbour, reassociated or simplified. It must
//! give the same bits in every kernel, at every position and vector width, so that fusion never changes an answer.

use smallvec::SmallVec;
use tefra_graph::{Binary, Compare, DType, Reduction, Slot, Unary};

use crate::{Access, AxisStrides, Offset, Strides};

/// The type of a register. Narrower dtypes exist only in memory, and through [`Kind::Narrow`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Ty {
    Bool,
    I32,
    I64,
    F32,
}

impl From<DType> for Ty {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool,
            DType::I64 | DType::U32 | DType::U64 => Self::I64,
            _ if dtype.is_float() => Self::F32,
            _ => Self::I32,
        }
    }
}

/// The result of the instruction at this index of the same expression, which comes earlier than its users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Reg(pub u32);

impl Reg {
    /// The instruction's index.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The rows of a [`Kind::ColumnSum`].
pub const ROW_GROUP: usize = 16;

/// What an instruction computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The value that the step's kernel computes at this position, such as a GEMM's accumulator.
    KernelOutput,
    /// An element of memory.
    Load(Access),
    /// One of [`crate::Launch::scalars`].
    Scalar(Slot),
    /// As `I32`, the element index of an access with this offset and these strides.
    Position(Offset, AxisStrides),
    /// [`tefra_graph::random::bits`] of an `I32` position under the key in a slot: raw as `I32`, uniform as `F32`.
    Random(Slot, Reg),
    /// Whether the launch's fault cell is clear. No step of the same level can raise a fault.
    NoFault,
    /// A function of one register of the same type.
    Unary(Unary, Reg),
    /// A function of two registers of the same type.
    Binary(Binary, Reg, Reg),
    /// A comparison of two registers of one type, `Bool` included.
    Compare(Compare, Reg, Reg),
    /// The second register where the first holds, and the third elsewhere.
    Select(Reg, Reg, Reg),
    /// A register of another type, converted as [`tefra_graph::Op::Cast`] says.
    Convert(Reg),
    /// An `F32` rounded to `f16` or `bf16` (nearest, ties to even), or an integer wrapped to a narrower dtype.
    Narrow(DType, Reg),
    /// An `I32` or `I64` register as `I32`. Outside `0..size` it gives -1, and raises a [`crate::Fault`].
    Check {
        /// The index.
        index: Reg,
        /// The number of valid indices, below 2^31.
        size: usize,
        /// The scalar whose low word is the fault's tag.
        tag: Slot,
    },
    /// The element `index * stride` beyond the one that `from` would load; zero, without a load, if `index` is -1.
    Gather {
        /// The element for index 0.
        from: Access,
        /// The result of a [`Kind::Check`].
        index: Reg,
        /// Elements per index.
        stride: isize,
    },
    /// Only under [`crate::KernelKind::Reduce`]: a register of the same type, never `Bool`, combined over the row.
    Reduce(Reduction, Reg),
    /// Only where [`crate::KernelKind::sums_columns`]: an `F32` register summed over each [`ROW_GROUP`] positions of
    /// the last axis but one, in ascending order from zero. Only a store reads it, which has the groups for that axis.
    ColumnSum(Reg),
}

/// Calls a closure with a shared or a mutable reference to each operand of a [`Kind`].
macro_rules! visit_operands {
    ($kind:expr, $visit:expr) => {
        match $kind {
            Kind::KernelOutput | Kind::Load(_) | Kind::Scalar(_) | Kind::Position(..) | Kind::NoFault => {}
            Kind::Random(_, a) | Kind::Unary(_, a) | Kind::Convert(a) | Kind::Narrow(_, a) => {
                [a].into_iter().for_each($visit)
            }
            Kind::Reduce(_, terms) | Kind::ColumnSum(terms) => [terms].into_iter().for_each($visit),
            Kind::Check { index, .. } | Kind::Gather { index, .. } => [index].into_iter().for_each($visit),
            Kind::Binary(_, a, b) | Kind::Compare(_, a, b) => [a, b].into_iter().for_each($visit),
            Kind::Select(a, b, c) => [a, b, c].into_iter().for_each($visit),
        }
    };
}

impl Kind {
    /// The registers that it reads.
    #[inline]
    pub fn operands(&self) -> SmallVec<[Reg; 3]> {
        let mut operands = SmallVec::new();
        visit_operands!(self, |reg: &Reg| operands.push(*reg));
        operands
    }

    /// Replaces each register that it reads by that register's entry in a table.
    #[inline]
    pub fn renumber(&mut self, moved: &[Reg]) {
        visit_operands!(self, |reg: &mut Reg| *reg = moved[reg.index()]);
    }

    /// The memory that it reads.
    #[inline]
    pub fn access(&self) -> Option<&Access> {
        match self {
            Self::Load(access) | Self::Gather { from: access, .. } => Some(access),
            _ => None,
        }
    }

    /// The strides of each axis, if it depends on its position.
    #[inline]
    pub fn axis_strides(&self) -> Option<&[Strides]> {
        match self {
            Self::Position(_, axis_strides) => Some(axis_strides),
            _ => self.access().map(|access| &access.axes[..]),
        }
    }
}

/// One instruction.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Instr {
    /// The type of its result.
    pub ty: Ty,
    /// What it computes.
    pub kind: Kind,
}

/// A register written to memory. No two positions write one element.
///
/// An in-place store goes to the elements that a load of the same expression reads, position for position. So at each
/// position every load comes before any store, and under [`crate::KernelKind::Reduce`] stores follow the last
/// reduction. Neighbouring elements, even within one 32-bit word, may belong to another step of the same level.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    /// The register, already representable in the access's dtype.
    pub value: Reg,
    /// Where it goes.
    pub to: Access,
    /// Only under [`crate::KernelKind::Reduce`]: the register is constant along the row, and is written once per chunk.
    /// The access's axes are then `[rows, chunks]`. Such a store is in place only if all the step's are per row.
    pub per_row: bool,
}

impl Store {
    /// Whether it is made at every position.
    pub fn is_by_element(&self, expr: &[Instr]) -> bool {
        !self.per_row && !self.is_column_sum(expr)
    }

    /// Whether it stores a [`Kind::ColumnSum`] of the expression.
    pub fn is_column_sum(&self, expr: &[Instr]) -> bool {
        matches!(expr[self.value.index()].kind, Kind::ColumnSum(_))
    }
}
