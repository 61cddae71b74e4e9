//! Operations that become instructions of a fused expression.

use smallvec::SmallVec;
use tefra_graph::{Binary, Compare, DType, Node, NodeId, Op};
use tefra_plan::{Access, Kind, Offset, Strides, Ty};

use super::Lowering;
use crate::expr::{MAX_ACCESSES, MAX_INSTRUCTIONS, Term};
use crate::layout::{contiguous, join, repeated};
use crate::schedule::ExtraScalar;

/// A zero divisor is reported as the index `i32::MIN`, out of range for this size.
pub const DIVISOR_CHECK_SIZE: u32 = 1;

/// The most instructions that one node adds to its operands'.
const INSTRUCTIONS_PER_NODE: usize = 8;

/// Rounds or wraps a term to a dtype that is narrower than its register.
pub(super) fn narrowed(term: Term, dtype: DType) -> Term {
    if is_narrow(dtype) { term.then(dtype.into(), |value| Kind::Narrow(dtype, value)) } else { term }
}

pub(super) fn is_narrow(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::I8 | DType::U8 | DType::I16 | DType::U16 | DType::U32)
}

fn converted(term: Term, ty: Ty) -> Term {
    if term.ty() == ty { term } else { term.then(ty, Kind::Convert) }
}

impl Lowering<'_> {
    pub(super) fn elementwise(&mut self, id: NodeId, node: &Node) -> Term {
        self.split_large_operands(node);
        let mut term = self.instructions(id, node);
        term.expr.nodes.push(id);
        term
    }

    /// Materializes the largest operands until the node and the rest fit into one kernel.
    fn split_large_operands(&mut self, node: &Node) {
        let length = node.inputs.iter().map(|&operand| self.term(operand).expr.instrs.len()).sum::<usize>();
        if length + 2 <= MAX_ACCESSES && node.op != Op::Commit {
            return;
        }
        let mut operands = node.inputs.clone();
        operands.sort_by_key(|&operand| self.term(operand).expr.instrs.len());
        for &largest in operands.iter().rev() {
            let exprs = || operands.iter().map(|&operand| &self.term(operand).expr);
            let instructions = exprs().map(|expr| expr.instrs.len()).sum::<usize>() + INSTRUCTIONS_PER_NODE;
            let accesses = exprs().map(|expr| expr.accesses().count()).sum::<usize>() + 2;
            let expr = &self.term(largest).expr;
            if instructions > MAX_INSTRUCTIONS || accesses > MAX_ACCESSES {
                self.materialize(largest, "a kernel would otherwise grow too long");
            } else if node.op == Op::Commit && expr.can_fault() {
                self.materialize(largest, "its indices must be checked before state changes");
            }
        }
    }

    /// Appends a bounds check, which gives the indices as `I32`.
    pub(super) fn checked(&mut self, id: NodeId, index: Term, size: usize) -> Term {
        let tag = self.slot(ExtraScalar::Site(id));
        index.then(Ty::I32, |index| Kind::Check { index, size, tag })
    }

    fn instructions(&mut self, id: NodeId, node: &Node) -> Term {
        let ty = Ty::from(node.dtype);
        let position = || Term::leaf(Ty::I32, Kind::Position(Offset::default(), [contiguous(node.count())].into()));
        match node.op {
            Op::Iota => return converted(position(), ty),
            Op::Random(key) => return position().then(ty, |position| Kind::Random(key, position)),
            Op::Gather(axis) => return self.gather(id, node, axis),
            _ => {}
        }
        let mut term = self.broadcast(node.inputs[0], &node.shape);
        let others: SmallVec<[_; 2]> =
            node.inputs[1..].iter().map(|&operand| term.include(&self.broadcast(operand, &node.shape))).collect();
        match node.op {
            Op::Unary(op) => narrowed(term.then(ty, |x| Kind::Unary(op, x)), node.dtype),
            Op::Binary(op @ (Binary::Max | Binary::Min)) => term.then(ty, |a| Kind::Binary(op, a, others[0])),
            Op::Binary(op) => narrowed(term.then(ty, |a| Kind::Binary(op, a, others[0])), node.dtype),
            Op::Compare(op) => term.then(ty, |a| Kind::Compare(op, a, others[0])),
            Op::Select => term.then(ty, |condition| Kind::Select(condition, others[0], others[1])),
            Op::Cast => narrowed(converted(term, ty), node.dtype),
            Op::CheckIndex(size) => self.checked(id, term, size),
            Op::CheckDivisor => self.checked_divisor(id, term),
            Op::Commit => {
                let no_fault = term.expr.push(Ty::Bool, Kind::NoFault);
                // If `old` is not in memory, it is computed here as well, so there is always something to fall back on.
                term.then(ty, |new| Kind::Select(no_fault, new, others[0]))
            }
            _ => unreachable!("{} is not element-wise", node.op.name()),
        }
    }

    fn checked_divisor(&mut self, id: NodeId, mut term: Term) -> Term {
        let (divisor, ty) = (term.root, term.ty());
        let [zero, good, bad] = [(ty, 0), (Ty::I32, 0), (Ty::I32, i32::MIN as u64)]
            .map(|(ty, bits)| term.include(&self.constant(ty, bits)));
        let index = term
            .then(Ty::Bool, |x| Kind::Compare(Compare::Eq, x, zero))
            .then(Ty::I32, |is_zero| Kind::Select(is_zero, bad, good));
        // The result must depend on the check, or that would be dropped as unused.
        let passed = self
            .checked(id, index, DIVISOR_CHECK_SIZE as usize)
            .then(Ty::Bool, |check| Kind::Compare(Compare::Eq, check, good));
        passed.then(ty, |passed| Kind::Select(passed, divisor, zero))
    }

    fn gather(&mut self, id: NodeId, node: &Node, axis: usize) -> Term {
        let (source, ty) = (self.node(node.inputs[0]), Ty::from(node.dtype));
        let index = self.checked(id, self.term(node.inputs[1]).clone(), source.shape[axis]);
        if source.count() == 0 {
            // Every index is out of range, so nothing is loaded.
            let from = Access { axes: [repeated(node.count())].into(), ..self.allocate(id, node.dtype, contiguous(0)) };
            return index.then(ty, |index| Kind::Gather { from, index, stride: 0 });
        }
        let straight = |strides: &Strides| strides.split(&source.shape).filter(|axes| axes[axis].stride().is_some());
        let mut from = self.materialize_with(node.inputs[0], "a gather reads it at any index", straight);
        let stride = from.axes[axis].stride().expect("it was arranged so");
        for (other, strides) in from.axes.iter_mut().enumerate() {
            if other == axis || source.shape[other] == 1 {
                *strides = repeated(node.shape[other]);
            }
        }
        from.axes = [join(&from.axes)].into();
        index.then(ty, |index| Kind::Gather { from, index, stride })
    }
}
