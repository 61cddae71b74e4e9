//! Attention. One kernel gives several of its results, so the nodes that ask for them share it.

use smallvec::SmallVec;
use tefra_graph::{AttentionOperands, AttentionResult, Binary, DType, Node, NodeId, Reduction, Unary};
use tefra_plan::{
    Access, Attention, AttentionBackward, AttentionDropout, AttentionKernel, AttentionPass, AttentionSizes, Instr,
    KernelKind, Kind, Reg, Run, Setting, Store, Strides, Ty, hopper,
};

use super::Lowering;

use super::elementwise::narrowed;
use super::views::stretch;
use crate::expr::Term;
use crate::layout::{contiguous, join, repeated, with_axes};
use crate::tiling;

/// What nodes that share a kernel have in common: their pass, their flags and their operands.
pub(super) type SharedKernel = (AttentionPass, tefra_graph::Attention, SmallVec<[NodeId; 4]>);

const READ: &str = "attention reads it from memory";

/// Dense, with axes `[heads, rows, width]`. It lies as `[batch, rows, heads of one, width]`, as projections want it.
fn heads_inside(leading: &[usize], rows: usize, width: usize) -> Vec<Strides> {
    let (all, heads) = (leading.iter().product::<usize>(), if let [_, .., heads] = leading { *heads } else { 1 });
    let runs = [(all / heads, rows * heads * width), (heads, width)];
    let by_head = runs.into_iter().map(|(size, stride)| Run { size, stride: stride as isize }).collect();
    vec![by_head, Strides::strided(rows, (heads * width) as isize), contiguous(width)]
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
        let kernel = &mut self.work.kernels[self.attentions[&key]];
        if !kernel.body.nodes.contains(&id) {
            kernel.body.nodes.push(id);
        }
        let flat = |store: &Store| Access { axes: vec![join(&store.to.axes)], ..store.to.clone() };
        let results: Vec<_> = kernel.stores.iter().map(flat).collect();
        self.work.buffers[results[number].buffer.0 as usize].node = id;
        match results[number].axes[0].count() / node.count() {
            1 => Term::load(results[number].clone()),
            parts => self.join_parts(id, op.result, &results, parts),
        }
    }

    /// An operand with axes `[heads, rows, columns]`. For a kernel that reads by TMA, it is copied unless that can.
    fn by_head(&mut self, id: NodeId, kernel: AttentionKernel) -> Access {
        let sizes = head_axes(&self.node(id).shape);
        let by_tma = matches!(kernel, AttentionKernel::Wgmma(_));
        if by_tma && self.view_of(id).is_some_and(|view| !view.offset.is_multiple_of(hopper::VECTOR as isize)) {
            return with_axes(self.copied(id, contiguous(self.node(id).count()), READ), &sizes);
        }
        let is_readable = |axes: &Vec<Strides>| !by_tma || hopper::tma_addresses([&axes[0], &axes[1], &axes[2]]);
        self.arranged(id, READ, |walk| walk.split(&sizes).filter(is_readable))
    }

    fn dense(&mut self, id: NodeId) -> Access {
        self.in_order(id, contiguous(self.node(id).count()), READ)
    }

    fn setting(&mut self, id: NodeId) -> Setting {
        match self.term(id).body.instrs[..] {
            [Instr { kind: Kind::Scalar(slot), .. }] => Setting::Scalar(slot),
            _ => Setting::Memory(self.in_memory(id, READ)),
        }
    }

    fn attention_core(&mut self, id: NodeId, op: tefra_graph::Attention, pass: AttentionPass) -> Attention {
        let AttentionOperands { query, key, value, scale, valid, dropout, mask, backward } =
            op.operands(&self.node(id).inputs).expect("the graph is valid");
        let mut scores = self.node(query).shape.clone();
        let [[heads, queries, width], [shared_heads, keys, _], [.., value_width]] =
            [query, key, value].map(|operand| head_axes(&self.node(operand).shape));
        let sizes = AttentionSizes { heads, group: heads / shared_heads, queries, keys, width, value_width };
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
            scale: self.setting(scale),
            causal: op.causal,
            valid: valid.map(|valid| self.setting(valid)),
            dropout: dropout.map(|[seeds, threshold, boost]| AttentionDropout {
                seeds: self.dense(seeds),
                threshold: self.setting(threshold),
                boost: self.setting(boost),
            }),
            mask: mask.map(|mask| {
                let (shape, axes) = (&self.node(mask).shape, [sizes.heads, sizes.queries, sizes.keys]);
                self.arranged(mask, READ, |walk| stretch(walk, shape, &scores)?.split(&axes))
            }),
            backward: backward.map(|[gradient, peaks, totals, deltas]| AttentionBackward {
                gradient: self.by_head(gradient, kernel),
                peaks: self.dense(peaks),
                totals: self.dense(totals),
                deltas: self.dense(deltas),
            }),
        }
    }

    /// Adds the kernel of a pass, with a store for each of its results, and returns its number.
    fn attention_kernel(&mut self, id: NodeId, op: tefra_graph::Attention, pass: AttentionPass) -> usize {
        let core = self.attention_core(id, op, pass);
        let (AttentionSizes { heads, queries, keys, value_width, .. }, dtype) = (core.sizes, core.query.dtype);
        let like = |operand: usize, width: Option<usize>| {
            let shape = &self.node(self.node(id).inputs[operand]).shape;
            let (leading, matrix) = shape.split_at(shape.len() - 2);
            (dtype, heads_inside(leading, matrix[0], width.unwrap_or(matrix[1])))
        };
        let parts = if let AttentionKernel::Decode { chunk, .. } = core.kernel { keys.div_ceil(chunk) } else { 1 };
        let each_query = (DType::F32, vec![contiguous(parts * heads * queries)]);
        let results = match pass {
            AttentionPass::Forward if parts > 1 => {
                let outputs = heads_inside(&[parts * heads], queries, value_width);
                vec![(DType::F32, outputs), each_query.clone(), each_query]
            }
            AttentionPass::Forward => vec![like(0, Some(value_width)), each_query.clone(), each_query],
            AttentionPass::QueryGrad => vec![like(0, None)],
            AttentionPass::KeyValueGrad => vec![like(1, None), like(2, None)],
            AttentionPass::Grads => vec![like(0, None), like(1, None), like(2, None)],
        };
        let mut results = results
            .into_iter()
            .map(|(dtype, axes)| Access { axes: axes.clone(), ..self.allocate(id, dtype, join(&axes)) });
        let (first, others) = (results.next().expect("a pass has a result"), results.collect::<Vec<_>>());

        let (number, axes) = (self.work.kernels.len(), first.axes.iter().map(Strides::count).collect());
        others.iter().for_each(|to| self.work.buffers[to.buffer.0 as usize].writers.push(number));
        let kernel =
            self.add_kernel(id, KernelKind::Attention(Box::new(core)), axes, Term::leaf(Ty::F32, Kind::Core), first);
        for to in others {
            kernel.stores.push(Store { value: Reg(kernel.body.instrs.len() as u32), to, per_row: false });
            kernel.body.instrs.push(Instr { ty: Ty::F32, kind: Kind::Core });
        }
        number
    }

    /// A result over all keys, from the outputs, peaks and totals over each part of them.
    fn join_parts(&mut self, id: NodeId, result: AttentionResult, results: &[Access], parts: usize) -> Term {
        let (node, heads) = (self.node(id), results[1].axes[0].count() / parts);
        let count = node.count();
        let load = |number: usize, each: usize, repeats: usize| {
            let walk = join(&[contiguous(each), repeated(repeats), Strides::strided(parts, each as isize)]);
            Kind::Load(Access { axes: vec![walk], ..results[number].clone() })
        };
        let mut term = self.constant(Ty::F32, DType::F32.encode_float(1.0));
        let (one, body) = (term.root, &mut term.body);
        let mut push = |kind| body.push(Ty::F32, kind);
        let [peaks, totals] = [1, 2].map(|number| push(load(number, heads, count / heads)));
        let peak = push(Kind::Reduce(Reduction::Max, peaks));
        let below = push(Kind::Binary(Binary::Sub, peaks, peak));
        let shrunk = push(Kind::Unary(Unary::Exp, below));
        let shares = push(Kind::Binary(Binary::Mul, shrunk, totals));
        let total = push(Kind::Reduce(Reduction::Sum, shares));
        term.root = match result {
            AttentionResult::Peak => peak,
            AttentionResult::Total => total,
            _ => {
                let outputs = push(load(0, count, 1));
                let weighted = push(Kind::Binary(Binary::Mul, shares, outputs));
                let sum = push(Kind::Reduce(Reduction::Sum, weighted));
                // A total that is not zero holds a power of exactly 1.
                let divisor = push(Kind::Binary(Binary::Max, total, one));
                push(Kind::Binary(Binary::Div, sum, divisor))
            }
        };
        term.body.retain([&mut term.root]);
        let joined = self.allocate(id, node.dtype, contiguous(count));
        let to = Access { axes: vec![join(&[contiguous(count), repeated(parts)])], ..joined.clone() };
        let core = KernelKind::Rows(tiling::rows(self.capabilities, count, parts, Some(parts)));
        self.add_kernel(id, core, vec![count, parts], narrowed(term, node.dtype), to);
        Term::load(joined)
    }
}
