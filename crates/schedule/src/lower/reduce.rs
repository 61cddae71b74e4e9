//! Reductions, in as many stages as their lengths need.

use tefra_graph::{AxisSet, DType, Node, NodeId, Reduction};
use tefra_plan::{Access, KernelKind, Kind, ROW_GROUP, RowReduction, Strides, Ty};

use super::Lowering;
use crate::expr::Term;
use crate::layout::{Reorder, contiguous, join, repeated};
use crate::tiling;

impl Lowering<'_> {
    /// Reduces each `chunk` of each row of a term, into memory `[rows, chunks]`.
    pub(super) fn reduce_chunks(
        &mut self,
        id: NodeId,
        term: Term,
        op: Reduction,
        [rows, length]: [usize; 2],
        chunk: usize,
        dtype: DType,
    ) -> Access {
        let chunks = length.div_ceil(chunk);
        let totals = self.allocate(id, dtype, contiguous(rows * chunks));
        let to = Access {
            axes: [join(&[Strides::strided(rows, chunks as isize), repeated(length)])].into(),
            ..totals.clone()
        };
        let kind = KernelKind::Reduce(tiling::rows(self.capabilities, rows, length, Some(chunk)));
        self.add_kernel(id, kind, vec![rows, length], term.then(dtype.into(), |x| Kind::Reduce(op, x)), to);
        totals
    }

    /// Reduces each row of a term whose strides split at `[rows, length]`, in as many stages as its length needs. The
    /// first stage takes chunks of `first_chunk`, if that is given.
    pub(super) fn reduce_rows(
        &mut self,
        id: NodeId,
        mut term: Term,
        op: Reduction,
        [rows, mut length]: [usize; 2],
        mut first_chunk: Option<usize>,
        dtype: DType,
    ) -> Term {
        while length > 1 {
            let chunk = first_chunk.take().unwrap_or_else(|| tiling::rows(self.capabilities, rows, length, None).chunk);
            term = Term::load(self.reduce_chunks(id, term, op, [rows, length], chunk, dtype));
            length = length.div_ceil(chunk);
        }
        term
    }

    pub(super) fn reduce(&mut self, id: NodeId, node: &Node, op: Reduction, axes: AxisSet) -> Term {
        let (operand, source) = (node.inputs[0], self.node(node.inputs[0]));
        let sizes = [node.count(), source.count() / node.count()];
        if sizes[1] == 0 {
            return self.constant(node.dtype.into(), op.identity(node.dtype));
        }
        let order = (0..source.shape.len()).filter(|&axis| !axes.contains(axis)).chain(axes.iter()).collect();
        let reorder = Reorder { shape: source.shape.to_vec(), order };
        let spread = (0..source.shape.len()).filter(|&axis| source.shape[axis] > 1);
        let is_reduced: Vec<_> = spread.map(|axis| axes.contains(axis)).collect();
        let (of_columns, columns_are_last) = (!is_reduced.is_sorted(), is_reduced.iter().rev().is_sorted());

        let by_groups = Reorder { shape: vec![sizes[0], sizes[1] / ROW_GROUP, ROW_GROUP], order: vec![1, 0, 2] };
        let grouped = |strides: &Strides| {
            let strides = reorder.apply(strides)?;
            strides.split(&by_groups.shape).and_then(|_| by_groups.apply(&strides))
        };
        if of_columns
            && (op, node.dtype) == (Reduction::Sum, DType::F32)
            && tiling::sums_row_groups(self.capabilities, sizes, columns_are_last)
            && grouped(&contiguous(source.count())).is_some()
        {
            let term = self.with_strides(operand, |_, strides| grouped(strides));
            return self.sum_by_row_groups(id, term, sizes);
        }
        let term =
            self.with_strides(operand, |_, strides| reorder.apply(strides).filter(|strides| strides.splits_at(&sizes)));
        let chunk = tiling::column_chunk(self.capabilities, sizes[1]).filter(|_| of_columns);
        self.reduce_rows(id, term, op, sizes, chunk, node.dtype)
    }

    /// The sums of columns, from a term over `[groups, columns, ROW_GROUP]`. One accumulator adds up each group, which
    /// is the order of a [`Kind::ColumnSum`].
    fn sum_by_row_groups(&mut self, id: NodeId, term: Term, [columns, rows]: [usize; 2]) -> Term {
        const CHUNK: usize = 256;
        let groups = rows / ROW_GROUP;
        let sums = self.allocate(id, DType::F32, contiguous(groups * columns));
        let to = Access { axes: [join(&[contiguous(groups * columns), repeated(ROW_GROUP)])].into(), ..sums.clone() };
        let kind = KernelKind::Reduce(RowReduction { partials: 1, chunk: ROW_GROUP, across: false });
        let summed = term.then(Ty::F32, |terms| Kind::Reduce(Reduction::Sum, terms));
        self.add_kernel(id, kind, vec![groups * columns, ROW_GROUP], summed, to);
        let by_column = [join(&[contiguous(columns), Strides::strided(groups, columns as isize)])].into();
        let term = Term::load(Access { axes: by_column, ..sums });
        self.reduce_rows(id, term, Reduction::Sum, [columns, groups], (groups > 4 * CHUNK).then_some(CHUNK), DType::F32)
    }
}
