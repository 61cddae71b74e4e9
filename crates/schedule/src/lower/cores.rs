//! Reductions, scans, sorts, scatters and pooling.

use tefra_graph::{AxisSet, DType, Node, NodeId, Op, Reduction, Sliding};
use tefra_plan::{Access, KernelKind, Kind, Pool, ROW_GROUP, Rows, Strides, Ty};

use super::Lowering;
use crate::body::Term;
use crate::layout::{Reorder, channels_last, contiguous, join, repeated, split};
use crate::tiling;

/// The same memory, with one walk for each of these axes.
pub(super) fn with_axes(access: Access, axes: &[usize]) -> Access {
    Access { axes: split(&access.axes[0], axes).expect("dense memory has any shape"), ..access }
}

impl Lowering<'_> {
    /// Adds a kernel that stores what its core yields, in the order of its positions.
    fn store_core(&mut self, id: NodeId, core: KernelKind, axes: [usize; 2], dtype: DType) -> Access {
        let to = self.allocate(id, dtype, contiguous(axes[0] * axes[1]));
        self.add_kernel(id, core, axes.to_vec(), Term::leaf(dtype.into(), Kind::Core), to.clone());
        to
    }

    /// Reduces each `chunk` of each row of a term, into memory `[rows, parts]`.
    fn reduce_parts(
        &mut self,
        id: NodeId,
        term: Term,
        op: Reduction,
        [rows, length]: [usize; 2],
        chunk: usize,
        dtype: DType,
    ) -> Access {
        let parts = length.div_ceil(chunk);
        let totals = self.allocate(id, dtype, contiguous(rows * parts));
        let to =
            Access { axes: vec![join(&[Strides::strided(rows, parts as isize), repeated(length)])], ..totals.clone() };
        let core = KernelKind::Rows(tiling::rows(self.capabilities, rows, length, Some(chunk)));
        self.add_kernel(id, core, vec![rows, length], term.then(dtype.into(), |x| Kind::Reduce(op, x)), to);
        totals
    }

    /// Reduces each row of a term whose walks split at `[rows, length]`, in as many rounds as its length needs.
    pub(super) fn reduce_rows(
        &mut self,
        id: NodeId,
        mut term: Term,
        op: Reduction,
        [rows, mut length]: [usize; 2],
        dtype: DType,
    ) -> Term {
        while length > 1 {
            let chunk = tiling::rows(self.capabilities, rows, length, None).chunk;
            term = Term::load(self.reduce_parts(id, term, op, [rows, length], chunk, dtype));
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
        let grouped = |walk: &Strides| {
            let walk = reorder.apply(walk)?;
            split(&walk, &by_groups.shape).and_then(|_| by_groups.apply(&walk))
        };
        if of_columns
            && (op, node.dtype) == (Reduction::Sum, DType::F32)
            && tiling::sums_row_groups(self.capabilities, sizes, columns_are_last)
            && grouped(&contiguous(source.count())).is_some()
        {
            let term = self.rearranged(operand, |_, walk| grouped(walk));
            return self.sum_by_row_groups(id, term, sizes);
        }
        let term = self.rearranged(operand, |_, walk| reorder.apply(walk).filter(|walk| split(walk, &sizes).is_some()));
        let chunk = tiling::column_chunk(self.capabilities, sizes[1]).filter(|_| of_columns);
        self.reduce_from_parts(id, term, op, sizes, chunk)
    }

    /// As [`Self::reduce_rows`], starting with parts of a given length, if one is.
    fn reduce_from_parts(
        &mut self,
        id: NodeId,
        term: Term,
        op: Reduction,
        sizes: [usize; 2],
        chunk: Option<usize>,
    ) -> Term {
        let dtype = self.node(id).dtype;
        let Some(chunk) = chunk else { return self.reduce_rows(id, term, op, sizes, dtype) };
        let parts = Term::load(self.reduce_parts(id, term, op, sizes, chunk, dtype));
        self.reduce_rows(id, parts, op, [sizes[0], sizes[1].div_ceil(chunk)], dtype)
    }

    /// The sums of columns, from a term over `[groups, columns, ROW_GROUP]`. One lane adds up each group, which is the
    /// order of a [`Kind::ColumnSum`].
    fn sum_by_row_groups(&mut self, id: NodeId, term: Term, [columns, rows]: [usize; 2]) -> Term {
        const PART: usize = 256;
        let groups = rows / ROW_GROUP;
        let sums = self.allocate(id, DType::F32, contiguous(groups * columns));
        let to = Access { axes: vec![join(&[contiguous(groups * columns), repeated(ROW_GROUP)])], ..sums.clone() };
        let core = KernelKind::Rows(Rows { lanes: 1, chunk: ROW_GROUP, across: false });
        let summed = term.then(Ty::F32, |terms| Kind::Reduce(Reduction::Sum, terms));
        self.add_kernel(id, core, vec![groups * columns, ROW_GROUP], summed, to);
        let by_column = vec![join(&[contiguous(columns), Strides::strided(groups, columns as isize)])];
        let term = Term::load(Access { axes: by_column, ..sums });
        self.reduce_from_parts(id, term, Reduction::Sum, [columns, groups], (groups > 4 * PART).then_some(PART))
    }

    /// A node in memory with axes `[rows, length]`, the latter its last axis.
    fn rows_of(&mut self, id: NodeId, because: &str) -> (Access, [usize; 2]) {
        let node = self.node(id);
        let length = node.shape[node.shape.len() - 1];
        let sizes = [node.count() / length, length];
        (self.arranged(id, because, |walk| split(walk, &sizes)), sizes)
    }

    fn scan(&mut self, id: NodeId, source: Access, [rows, length]: [usize; 2]) -> Access {
        let (chunk, dtype) = (tiling::scan_chunk(self.capabilities, rows, length), source.dtype);
        let sizes = [rows, length.div_ceil(chunk)];
        let carry = (sizes[1] > 1).then(|| {
            let term = Term::load(Access { axes: vec![join(&source.axes)], ..source.clone() });
            let totals = self.reduce_parts(id, term, Reduction::Sum, [rows, length], chunk, dtype);
            with_axes(self.scan(id, with_axes(totals, &sizes), sizes), &sizes)
        });
        self.store_core(id, KernelKind::Scan { source, chunk, carry }, [rows, length], dtype)
    }

    pub(super) fn cumsum(&mut self, id: NodeId, node: &Node) -> Term {
        let (source, sizes) = self.rows_of(node.inputs[0], "a scan reads it from memory");
        Term::load(self.scan(id, source, sizes))
    }

    fn sort(&mut self, id: NodeId, keys: Access, sizes: [usize; 2], descending: bool) -> Access {
        let mut run = self.capabilities.gpu.as_ref().map_or(sizes[1], |gpu| gpu.sort_run().min(sizes[1]));
        let mut halves = None;
        loop {
            let order = self.store_core(
                id,
                KernelKind::Sort { keys: keys.clone(), descending, run, halves },
                sizes,
                DType::I32,
            );
            if run >= sizes[1] {
                return order;
            }
            (run, halves) = (2 * run, Some(with_axes(order, &sizes)));
        }
    }

    pub(super) fn argsort(&mut self, id: NodeId, node: &Node, descending: bool) -> Term {
        let (keys, sizes) = self.rows_of(node.inputs[0], "a sort reads it from memory");
        Term::load(self.sort(id, keys, sizes, descending))
    }

    /// Sorting the indices gives each result its rows in order, so no two invocations add into one element.
    pub(super) fn scatter(&mut self, id: NodeId, node: &Node, op: Reduction) -> Term {
        let (count, [rows, width]) = (self.node(node.inputs[0]).count(), [node.shape[0], node.shape[1]]);
        if count == 0 {
            return self.constant(node.dtype.into(), op.identity(node.dtype));
        }
        let checked = self.checked(id, self.term(node.inputs[0]).clone(), rows);
        let index = self.allocate(id, DType::I32, contiguous(count));
        self.add_kernel(id, KernelKind::Map, vec![count], checked, index.clone());
        let order = self.sort(id, with_axes(index.clone(), &[1, count]), [1, count], false);
        let source =
            self.arranged(node.inputs[1], "a scatter reads it from memory", |walk| split(walk, &[count, width]));
        Term::load(self.store_core(id, KernelKind::Scatter { op, index, order, source }, [rows, width], node.dtype))
    }

    /// An image in memory with its channels last, as one axis.
    pub(super) fn image(&mut self, id: NodeId) -> Access {
        let node = self.node(id);
        let access =
            self.in_order(id, channels_last(&node.shape), "convolutions and pooling read memory, with channels last");
        Access { axes: vec![contiguous(node.count())], ..access }
    }

    pub(super) fn pool(&mut self, id: NodeId, node: &Node, sliding: Sliding) -> Term {
        let [x, values] = [0, 1].map(|operand| self.node(node.inputs[operand]));
        if values.count() == 0 {
            return self.constant(Ty::F32, 0);
        }
        let forward = matches!(node.op, Op::MaxPool(_));
        let pooled = if forward { node } else { values };
        let (input, output) = ([x.shape[2], x.shape[3]], [pooled.shape[2], pooled.shape[3]]);
        let pool = Pool { x: self.image(node.inputs[0]), values: self.image(node.inputs[1]), sliding, input, output };
        let core = if forward { KernelKind::MaxPool(pool) } else { KernelKind::MaxPoolGrad(pool) };
        let to = self.allocate(id, node.dtype, contiguous(node.count()));
        let term = super::elementwise::narrowed(Term::leaf(Ty::F32, Kind::Core), node.dtype);
        self.add_kernel(id, core, vec![node.count() / node.shape[1], node.shape[1]], term, to.clone());
        Term::load(Access { axes: vec![channels_last(&node.shape)], ..to })
    }
}
