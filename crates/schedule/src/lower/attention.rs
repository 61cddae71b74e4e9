//! Attention. One kernel gives several of its results, so the nodes that ask for them share it.

use smallvec::SmallVec;
use tefra_graph::{AttentionOperands, AttentionResult, Binary, DType, Node, NodeId, Reduction, Unary};
use tefra_plan::{
    Access, Attention, AttentionBackward, AttentionDropout, AttentionKernel, AttentionPass, AttentionSizes,
    AxisStrides, Dim, Instr, KernelKind, Kind, Reg, ScalarOperand, Store, Strides, Ty, hopper,
};

use super::Lowering;

use super::elementwise::narrowed;
use super::views::broadcast_strides;
use crate::expr::Term;
use crate::layout::{contiguous, join, repeated, with_axes};
use crate::tiling;

/// What nodes that share a kernel have in common: their pass, their flags and their operands.
pub(super) type PassKey = (AttentionPass, tefra_graph::Attention, SmallVec<[NodeId; 4]>);

const READ: &str = "attention reads it from memory";

/// Axes `[heads, rows, head dim]`, stored densely as `[batch, rows, heads, head dim]` for the projections.
fn heads_inside(leading: &[usize], rows: usize, head_dim: usize) -> AxisStrides {
    let (all, heads) = (leading.iter().product::<usize>(), if let [_, .., heads] = leading { *heads } else { 1 });
    let dims = [(all / heads, rows * heads * head_dim), (heads, head_dim)];
    let by_head = dims.into_iter().map(|(size, stride)| Dim { size, stride: stride as isize }).collect();
    [by_head, Strides::strided(rows, (heads * head_dim) as isize), contiguous(head_dim)].into()
}

/// `[heads, rows, columns]` of an operand's shape.
fn head_axes(shape: &[usize]) -> [usize; 3] {
    let (leading, matrix) = shape.split_at(shape.len() - 2);
    [leading.iter().product(), matrix[0], matrix[1]]
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, id: NodeId, node: &Node, op: tefra_graph::Attention) -> Term {
        let (pass, number) = match (op.result, self.capabilities.gpu.is_some()) {
            (AttentionResult::Output, _) => (AttentionPass::Forward, 0),
            (AttentionResult::Peak, _) => (AttentionPass::Forward, 1),
            (AttentionResult::Total, _) => (AttentionPass::Forward, 2),
            (AttentionResult::QueryGrad, true) => (AttentionPass::QueryGrad, 0),
            (AttentionResult::KeyGrad, true) => (AttentionPass::KeyValueGrad, 0),
            (AttentionResult::ValueGrad, true) => (AttentionPass::KeyValueGrad, 1),
            (AttentionResult::QueryGrad, false) => (AttentionPass::Grads, 0),
            (AttentionResult::KeyGrad, false) => (AttentionPass::Grads, 1),
            (AttentionResult::ValueGrad, false) => (AttentionPass::Grads, 2),
        };
        let key = (pass, tefra_graph::Attention { result: AttentionResult::Output, ..op }, node.inputs.clone());
        if !self.attentions.contains_key(&key) {
            let kernel = self.attention_kernel(id, op, pass);
            self.attentions.insert(key.clone(), kernel);
        }
        let kernel = &mut self.ir.kernels[self.attentions[&key]];
        if !kernel.expr.nodes.contains(&id) {
            kernel.expr.nodes.push(id);
        }
        let flat = |store: &Store| Access { axes: [join(&store.to.axes)].into(), ..store.to.clone() };
        let results: Vec<_> = kernel.stores.iter().map(flat).collect();
        self.ir.buffers[results[number].buffer.0 as usize].node = id;
        match results[number].axes[0].count() / node.count() {
            1 => Term::load(results[number].clone()),
            splits => self.combine_splits(id, op.result, &results, splits),
        }
    }

    /// An operand with axes `[heads, rows, columns]`. It is copied if the kernel uses TMA and TMA cannot address it.
    fn by_head(&mut self, id: NodeId, kernel: AttentionKernel) -> Access {
        let sizes = head_axes(&self.node(id).shape);
        let by_tma = matches!(kernel, AttentionKernel::Wgmma(_));
        if by_tma && self.view_of(id).is_some_and(|view| !view.offset.is_multiple_of(hopper::VECTOR as isize)) {
            return with_axes(self.materialize_copy(id, contiguous(self.node(id).count()), READ), &sizes);
        }
        let is_readable = |axes: &AxisStrides| !by_tma || hopper::tma_can_address([&axes[0], &axes[1], &axes[2]]);
        self.materialize_with(id, READ, |strides| strides.split(&sizes).filter(is_readable))
    }

    fn dense(&mut self, id: NodeId) -> Access {
        self.materialize_as(id, contiguous(self.node(id).count()), READ)
    }

    fn scalar_operand(&mut self, id: NodeId) -> ScalarOperand {
        match self.term(id).expr.instrs[..] {
            [Instr { kind: Kind::Scalar(slot), .. }] => ScalarOperand::Scalar(slot),
            _ => ScalarOperand::Memory(self.materialize(id, READ)),
        }
    }

    fn attention_operands(&mut self, id: NodeId, op: tefra_graph::Attention, pass: AttentionPass) -> Attention {
        let AttentionOperands { query, key, value, scale, valid, dropout, mask, backward } =
            op.operands(&self.node(id).inputs).expect("the graph is valid");
        let mut scores = self.node(query).shape.clone();
        let [[heads, queries, head_dim], [kv_heads, keys, _], [.., value_dim]] =
            [query, key, value].map(|operand| head_axes(&self.node(operand).shape));
        let sizes = AttentionSizes { heads, group: heads / kv_heads, queries, keys, head_dim, value_dim };
        let kernel = tiling::attention(self.capabilities, pass, &sizes, self.node(query).dtype, op);
        let [query, key, value] = [query, key, value].map(|operand| self.by_head(operand, kernel));
        *scores.last_mut().expect("queries have axes") = sizes.keys;
        Attention {
            pass,
            kernel,
            sizes,
            query,
            key,
            value,
            scale: self.scalar_operand(scale),
            causal: op.causal,
            valid: valid.map(|valid| self.scalar_operand(valid)),
            dropout: dropout.map(|[seeds, threshold, keep_scale]| AttentionDropout {
                seeds: self.dense(seeds),
                threshold: self.scalar_operand(threshold),
                keep_scale: self.scalar_operand(keep_scale),
            }),
            mask: mask.map(|mask| {
                let (shape, axes) = (&self.node(mask).shape, [sizes.heads, sizes.queries, sizes.keys]);
                self.materialize_with(mask, READ, |strides| broadcast_strides(strides, shape, &scores)?.split(&axes))
            }),
            backward: backward.map(|[gradient, row_maxes, row_sums, deltas]| AttentionBackward {
                gradient: self.by_head(gradient, kernel),
                row_maxes: self.dense(row_maxes),
                row_sums: self.dense(row_sums),
                deltas: self.dense(deltas),
            }),
        }
    }

    /// Adds the kernel of a pass, with a store for each of its results, and returns its number.
    fn attention_kernel(&mut self, id: NodeId, op: tefra_graph::Attention, pass: AttentionPass) -> usize {
        let attention = self.attention_operands(id, op, pass);
        let (AttentionSizes { heads, queries, keys, value_dim, .. }, dtype) = (attention.sizes, attention.query.dtype);
        let like = |operand: usize, head_dim: Option<usize>| {
            let shape = &self.node(self.node(id).inputs[operand]).shape;
            let (leading, matrix) = shape.split_at(shape.len() - 2);
            (dtype, heads_inside(leading, matrix[0], head_dim.unwrap_or(matrix[1])))
        };
        let splits =
            if let AttentionKernel::Decode { chunk, .. } = attention.kernel { keys.div_ceil(chunk) } else { 1 };
        let each_query = (DType::F32, AxisStrides::from([contiguous(splits * heads * queries)]));
        let results = match pass {
            AttentionPass::Forward if splits > 1 => {
                let outputs = heads_inside(&[splits * heads], queries, value_dim);
                vec![(DType::F32, outputs), each_query.clone(), each_query]
            }
            AttentionPass::Forward => vec![like(0, Some(value_dim)), each_query.clone(), each_query],
            AttentionPass::QueryGrad => vec![like(0, None)],
            AttentionPass::KeyValueGrad => vec![like(1, None), like(2, None)],
            AttentionPass::Grads => vec![like(0, None), like(1, None), like(2, None)],
        };
        let mut results = results
            .into_iter()
            .map(|(dtype, axes)| Access { axes: axes.clone(), ..self.allocate(id, dtype, join(&axes)) });
        let (first, others) = (results.next().expect("a pass has a result"), results.collect::<Vec<_>>());

        let (number, axes) = (self.ir.kernels.len(), first.axes.iter().map(Strides::count).collect());
        others.iter().for_each(|to| self.ir.buffers[to.buffer.0 as usize].writers.push(number));
        let kind = KernelKind::Attention(Box::new(attention));
        let kernel = self.add_kernel(id, kind, axes, Term::leaf(Ty::F32, Kind::KernelOutput), first);
        for to in others {
            kernel.stores.push(Store { value: Reg(kernel.expr.instrs.len() as u32), to, per_row: false });
            kernel.expr.instrs.push(Instr { ty: Ty::F32, kind: Kind::KernelOutput });
        }
        number
    }

    /// Combines the outputs, row maxes and row sums of each split of the keys into one result.
    fn combine_splits(&mut self, id: NodeId, result: AttentionResult, results: &[Access], splits: usize) -> Term {
        let (node, heads) = (self.node(id), results[1].axes[0].count() / splits);
        let count = node.count();
        let load = |number: usize, each: usize, repeats: usize| {
            let strides = join(&[contiguous(each), repeated(repeats), Strides::strided(splits, each as isize)]);
            Kind::Load(Access { axes: [strides].into(), ..results[number].clone() })
        };
        let mut term = self.constant(Ty::F32, DType::F32.encode_float(1.0));
        let (one, expr) = (term.root, &mut term.expr);
        let mut push = |kind| expr.push(Ty::F32, kind);
        let [row_maxes, row_sums] = [1, 2].map(|number| push(load(number, heads, count / heads)));
        let row_max = push(Kind::Reduce(Reduction::Max, row_maxes));
        let shifted = push(Kind::Binary(Binary::Sub, row_maxes, row_max));
        let rescales = push(Kind::Unary(Unary::Exp, shifted));
        let weights = push(Kind::Binary(Binary::Mul, rescales, row_sums));
        let row_sum = push(Kind::Reduce(Reduction::Sum, weights));
        term.root = match result {
            AttentionResult::Peak => row_max,
            AttentionResult::Total => row_sum,
            _ => {
                let outputs = push(load(0, count, 1));
                let weighted = push(Kind::Binary(Binary::Mul, weights, outputs));
                let sum = push(Kind::Reduce(Reduction::Sum, weighted));
                // A row sum that is not zero includes `exp(0)`, and so is at least 1.
                let divisor = push(Kind::Binary(Binary::Max, row_sum, one));
                push(Kind::Binary(Binary::Div, sum, divisor))
            }
        };
        term.expr.retain([&mut term.root]);
        let joined = self.allocate(id, node.dtype, contiguous(count));
        let to = Access { axes: [join(&[contiguous(count), repeated(splits)])].into(), ..joined.clone() };
        let attention = KernelKind::Reduce(tiling::rows(self.capabilities, count, splits, Some(splits)));
        self.add_kernel(id, attention, vec![count, splits], narrowed(term, node.dtype), to);
        Term::load(joined)
    }
}
