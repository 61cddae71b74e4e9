//! Dispatches each primitive to its lowering, and lowers sorts, scatters and pooling.

use tefra_graph::{DType, Node, NodeId, Op, Reduction, SlidingWindow};
use tefra_plan::{Access, KernelKind, Kind, Pooling, Routine, RoutineKind, SCATTER_FAN_IN, Strides, Ty};

use super::Lowering;
use crate::expr::Term;
use crate::layout::{channels_last, contiguous, with_axes};
use crate::tiling;

impl Lowering<'_> {
    /// Lowers one node, whose operands have been lowered.
    pub(super) fn lower_op(&mut self, id: NodeId, node: &Node) -> Term {
        if node.count() == 0 {
            return Term::load(self.allocate(id, node.dtype, contiguous(0)));
        }
        match node.op {
            Op::Input(number) => self.input(id, node, number as usize),
            Op::Scalar(slot) => Term::leaf(node.dtype.into(), Kind::Scalar(slot)),
            Op::Constant(bits) => self.constant(node.dtype.into(), bits),
            Op::Iota
            | Op::Random(_)
            | Op::Unary(_)
            | Op::Binary(_)
            | Op::Compare(_)
            | Op::Select
            | Op::Cast
            | Op::CheckIndex(_)
            | Op::CheckDivisor
            | Op::Gather(_)
            | Op::Commit => self.elementwise(id, node),
            Op::Reshape | Op::Permute(_) | Op::Expand | Op::Slice(_) | Op::Unfold { .. } => self.view(node),
            Op::Opaque => self.opaque(id, node),
            Op::Concat(axis) => self.concat(id, node, axis),
            Op::Overwrite(window) => self.overwrite(id, node, window),
            Op::Reduce(op, axes) => self.reduce(id, node, op, axes),
            Op::Cumsum => self.scan(id, node, Reduction::Sum),
            Op::Scan(op) => self.scan(id, node, op),
            Op::LinearScan => self.linear_scan(id, node),
            Op::Argselect(position) => self.argselect(id, node, position),
            Op::Rfft | Op::Irfft | Op::CtcLattice | Op::Lu { .. } | Op::SolveTriangular { .. } | Op::SparseMatmul => {
                self.routine(id, node)
            }
            Op::Argsort { descending } => self.argsort(id, node, descending),
            Op::Scatter(op) => self.scatter(id, node, op),
            Op::MaxPool(sliding) | Op::MaxPoolGrad(sliding) => self.pool(id, node, sliding),
            Op::Custom(ref kernel) => self.custom(id, node, kernel),
            Op::Matmul => self.matmul(id, node),
            Op::Int8Matmul => self.int8_matmul(id, node),
            Op::Attention(op) => self.attention(id, node, op),
            Op::Recurrence(op) => self.recurrence(id, node, op),
            Op::RecurrenceGrad(op) => self.recurrence_gradient(id, node, op),
            Op::Conv(conv) => self.convolution(id, node, conv),
        }
    }

    /// Adds a kernel that stores its output, in the order of its positions.
    pub(super) fn store_output(&mut self, id: NodeId, kind: KernelKind, axes: [usize; 2], dtype: DType) -> Access {
        let to = self.allocate(id, dtype, contiguous(axes[0] * axes[1]));
        self.add_kernel(id, kind, axes.to_vec(), Term::leaf(dtype.into(), Kind::KernelOutput), to.clone());
        to
    }

    /// A node in memory with axes `[rows, length]`, the latter its last axis.
    pub(super) fn rows_of(&mut self, id: NodeId, because: &'static str) -> (Access, [usize; 2]) {
        let node = self.node(id);
        let length = node.shape[node.shape.len() - 1];
        let sizes = [node.count() / length, length];
        (self.materialize_with(id, because, |strides| strides.split(&sizes)), sizes)
    }

    fn sort(&mut self, id: NodeId, keys: Access, sizes: [usize; 2], descending: bool) -> Access {
        let mut run = self.capabilities.gpu.as_ref().map_or(sizes[1], |gpu| gpu.sort_run().min(sizes[1]));
        let mut halves = None;
        loop {
            let kind = KernelKind::Sort { keys: keys.clone(), descending, run, halves, only: None };
            let order = self.store_output(id, kind, sizes, DType::I32);
            if run >= sizes[1] {
                return order;
            }
            (run, halves) = (2 * run, Some(with_axes(order, &sizes)));
        }
    }

    fn argsort(&mut self, id: NodeId, node: &Node, descending: bool) -> Term {
        let (keys, sizes) = self.rows_of(node.inputs[0], "a sort reads it from memory");
        Term::load(self.sort(id, keys, sizes, descending))
    }

    /// The CPU selects, in linear time. A GPU sorts.
    fn argselect(&mut self, id: NodeId, node: &Node, position: usize) -> Term {
        let (keys, sizes) = self.rows_of(node.inputs[0], "a sort reads it from memory");
        let mut order = if self.capabilities.gpu.is_some() {
            self.sort(id, keys, sizes, false)
        } else {
            let kind = KernelKind::Sort { keys, descending: false, run: sizes[1], halves: None, only: Some(position) };
            self.store_output(id, kind, sizes, DType::I32)
        };
        order.offset.fixed += position as isize;
        Term::load(Access { axes: [Strides::strided(sizes[0], sizes[1] as isize)].into(), ..order })
    }

    /// Sorting the indices gives each output row its sources in order, so no two threads add into one element.
    fn scatter(&mut self, id: NodeId, node: &Node, op: Reduction) -> Term {
        let (count, [rows, width]) = (self.node(node.inputs[0]).count(), [node.shape[0], node.shape[1]]);
        if count == 0 {
            return self.constant(node.dtype.into(), op.identity(node.dtype));
        }
        if tiling::scatters_in_one_pass(self.capabilities, count, width) {
            let inputs = vec![self.checked_indices(id, node.inputs[0], rows), self.routine_operand(node.inputs[1])];
            let routine = Routine { kind: RoutineKind::Scatter { op, width }, inputs };
            return Term::load(self.call(id, routine, node.dtype, node.count()));
        }
        let [index, order] = self.sorted_indices(id, node.inputs[0], rows);
        let source = self.materialize_with(node.inputs[1], "a scatter reads it from memory", |strides| {
            strides.split(&[count, width])
        });
        let (mut levels, mut blocks) = (Vec::new(), count);
        loop {
            let makes_level = self.capabilities.gpu.is_some() && blocks > if levels.is_empty() { 1024 } else { 128 };
            blocks /= SCATTER_FAN_IN;
            let (index, order, source) = (index.clone(), order.clone(), source.clone());
            let kind = KernelKind::Scatter { op, index, order, source, levels: levels.clone(), makes_level };
            let axes = [if makes_level { blocks } else { rows }, width];
            let result = self.store_output(id, kind, axes, node.dtype);
            if !makes_level {
                return Term::load(result);
            }
            levels.push(with_axes(result, &axes));
        }
    }

    /// The indices as `i32` in memory, with -1 for one that is no row.
    fn checked_indices(&mut self, id: NodeId, indices: NodeId, rows: usize) -> Access {
        let (count, checked) = (self.node(indices).count(), self.checked(id, self.term(indices).clone(), rows));
        let index = self.allocate(id, DType::I32, contiguous(count));
        self.add_kernel(id, KernelKind::Elementwise, vec![count], checked, index.clone());
        index
    }

    /// The indices, checked, and their argsort. Scatters through the same indices share both.
    fn sorted_indices(&mut self, id: NodeId, indices: NodeId, rows: usize) -> [Access; 2] {
        if let Some(sorted) = self.sorted_indices.get(&(indices, rows)) {
            return sorted.clone();
        }
        let (count, index) = (self.node(indices).count(), self.checked_indices(id, indices, rows));
        let sorted = [index.clone(), self.sort(id, with_axes(index, &[1, count]), [1, count], false)];
        self.sorted_indices.insert((indices, rows), sorted.clone());
        sorted
    }

    /// An image in memory with its channels last, as one axis.
    pub(super) fn image(&mut self, id: NodeId) -> Access {
        let node = self.node(id);
        let because = "convolutions and pooling read memory, with channels last";
        let access = self.materialize_as(id, channels_last(&node.shape), because);
        Access { axes: [contiguous(node.count())].into(), ..access }
    }

    fn pool(&mut self, id: NodeId, node: &Node, sliding: SlidingWindow) -> Term {
        let [x, values] = [0, 1].map(|operand| self.node(node.inputs[operand]));
        if values.count() == 0 {
            return self.constant(Ty::F32, 0);
        }
        let forward = matches!(node.op, Op::MaxPool(_));
        let pooled = if forward { node } else { values };
        let (input, output) = ([x.shape[2], x.shape[3]], [pooled.shape[2], pooled.shape[3]]);
        let pool =
            Pooling { x: self.image(node.inputs[0]), values: self.image(node.inputs[1]), sliding, input, output };
        let kind = if forward { KernelKind::MaxPool(pool) } else { KernelKind::MaxPoolGrad(pool) };
        let to = self.allocate(id, node.dtype, contiguous(node.count()));
        let term = super::elementwise::narrowed(Term::leaf(Ty::F32, Kind::KernelOutput), node.dtype);
        self.add_kernel(id, kind, vec![node.count() / node.shape[1], node.shape[1]], term, to.clone());
        Term::load(Access { axes: [channels_last(&node.shape)].into(), ..to })
    }
}
