//! Matmuls and convolutions, as GEMMs.

use tefra_graph::{Binary, Conv, ConvPass, DType, Node, NodeId, Reduction};
use tefra_plan::{Access, ConvShape, Depthwise, Gemm, KernelKind, Kind, Offset, Strides, Ty};

use super::Lowering;
use super::elementwise::narrowed;
use super::views::broadcast_strides;
use crate::expr::Term;
use crate::layout::{channels_last, contiguous, join, repeated};
use crate::tiling;

/// So many partitions of a sum are added by an element-wise kernel, which moves whole vectors and fuses more.
const FEW_PARTITIONS: usize = 8;

impl Lowering<'_> {
    /// Adds a GEMM, and its split-K reduction. The results `[batch, m, n]` are stored with these dense strides.
    fn gemm(
        &mut self,
        id: NodeId,
        [a, b]: [Access; 2],
        sizes: [usize; 4],
        conv: Option<ConvShape>,
        strides: Strides,
    ) -> Access {
        let [batch, m, n, k] = sizes;
        let (tile, chunk) = tiling::select_gemm_kernel(self.capabilities, sizes, a.dtype, conv.as_ref());
        let kind = KernelKind::Gemm(Gemm { a, b, batch, k, chunk, tile, conv });
        self.add_kernel_with_split_k(id, kind, vec![batch, m, n], k.div_ceil(chunk), strides)
    }

    /// Adds a kernel that computes each sum in partitions, which multiply its first axis, and then their sum.
    fn add_kernel_with_split_k(
        &mut self,
        id: NodeId,
        kind: KernelKind,
        mut axes: Vec<usize>,
        splits: usize,
        strides: Strides,
    ) -> Access {
        let (dtype, count, value) = (self.node(id).dtype, strides.count(), Term::leaf(Ty::F32, Kind::KernelOutput));
        axes[0] *= splits;
        let to = self.allocate(id, dtype, strides);
        if splits == 1 {
            self.add_kernel(id, kind, axes, narrowed(value, dtype), to.clone());
        } else {
            let partial = self.allocate(id, DType::F32, contiguous(splits * count));
            self.add_kernel(id, kind, axes, value, partial.clone());
            if splits <= FEW_PARTITIONS {
                let part = |split: usize| {
                    let offset = Offset { fixed: (split * count) as isize, ..Offset::default() };
                    Term::load(Access { offset, axes: [contiguous(count)].into(), ..partial.clone() })
                };
                let mut total = (1..splits).fold(part(0), |mut sum, split| {
                    let term = sum.include(&part(split));
                    sum.then(Ty::F32, |sum| Kind::Binary(Binary::Add, sum, term))
                });
                total.expr.nodes.push(id);
                self.write(id, narrowed(total, dtype), to.clone());
                return to;
            }
            let by_result = Access {
                axes: [join(&[contiguous(count), Strides::strided(splits, count as isize)])].into(),
                ..partial
            };
            let total = self.reduce_rows(id, Term::load(by_result), Reduction::Sum, [count, splits], None, DType::F32);
            self.write(id, narrowed(total, dtype), to.clone());
        }
        to
    }

    /// An operand, viewed in a shape, with axes `[batch, rows, columns]`.
    fn matrices(&mut self, id: NodeId, shape: &[usize], batch: &[usize]) -> Access {
        let (own_batch, matrix) = shape.split_at(shape.len() - 2);
        self.materialize_with(id, "a GEMM reads memory, with one stride along rows and one along columns", |strides| {
            let mut axes = strides.split(&[own_batch.iter().product(), matrix[0], matrix[1]])?;
            axes[0] = broadcast_strides(&axes[0], own_batch, batch)?;
            axes[1..].iter().all(|axis| axis.stride().is_some()).then_some(axes)
        })
    }

    pub(super) fn matmul(&mut self, id: NodeId, node: &Node) -> Term {
        let [a, b] = [0, 1].map(|operand| &self.node(node.inputs[operand]).shape[..]);
        let &[.., k, n] = b else { unreachable!("the graph is valid") };
        if k == 0 {
            return self.constant(Ty::F32, 0);
        }
        // Against one matrix, a batch is just more rows.
        let flat = [node.count() / n, k];
        let (a, batch) = if b.len() == 2 { (&flat[..], &[][..]) } else { (a, &node.shape[..node.shape.len() - 2]) };
        let operands = [(0, a), (1, b)].map(|(operand, shape)| self.matrices(node.inputs[operand], shape, batch));
        let sizes = [batch.iter().product(), a[a.len() - 2], n, k];
        if tiling::is_gemv(self.capabilities, sizes) {
            return self.gemv(id, operands, sizes);
        }
        Term::load(self.gemm(id, operands, sizes, None, contiguous(node.count())))
    }

    /// A matmul with one row or one column, as a row reduction. That reads the matrix at the speed of memory, and two
    /// whose results meet become one kernel.
    fn gemv(&mut self, id: NodeId, [a, b]: [Access; 2], [batch, m, n, k]: [usize; 4]) -> Term {
        let mut term =
            Term::load(Access { axes: [join([&a.axes[0], &a.axes[1], &repeated(n), &a.axes[2]])].into(), ..a });
        let b = Access { axes: [join([&b.axes[0], &repeated(m), &b.axes[2], &b.axes[1]])].into(), ..b };
        let b = term.include(&Term::load(b));
        let products = term.then(Ty::F32, |a| Kind::Binary(Binary::Mul, a, b));
        narrowed(
            self.reduce_rows(id, products, Reduction::Sum, [batch * m * n, k], None, DType::F32),
            self.node(id).dtype,
        )
    }

    /// The result, with its channels last. For the weight's gradient that is `[taps, channels]`.
    fn depthwise(&mut self, id: NodeId, node: &Node, shape: ConvShape, chunk: usize) -> Term {
        let (channels, [first, second]) = (shape.input[2], [node.inputs[0], node.inputs[1]]);
        let by_taps =
            |count: usize| join(&[contiguous(channels), Strides::strided(count / channels, channels as isize)]);
        let (image, factors, strides) = if shape.conv.pass == ConvPass::WeightGrad {
            (self.image(second), self.image(first), by_taps(node.count()))
        } else {
            let count = self.node(second).count();
            let weight = self.materialize_as(
                second,
                by_taps(count),
                "a depthwise convolution reads each tap's channels together",
            );
            (self.image(first), Access { axes: [contiguous(count)].into(), ..weight }, channels_last(&node.shape))
        };
        let (kind, splits) =
            (KernelKind::Depthwise(Depthwise { image, factors, shape, chunk }), shape.gemm_sizes()[2].div_ceil(chunk));
        let result = self.add_kernel_with_split_k(
            id,
            kind,
            vec![node.count() / channels, channels],
            splits,
            contiguous(node.count()),
        );
        Term::load(Access { axes: [strides].into(), ..result })
    }

    pub(super) fn convolution(&mut self, id: NodeId, node: &Node, conv: Conv) -> Term {
        let [first, second] = [0, 1].map(|operand| self.node(node.inputs[operand]));
        if first.count() == 0 || second.count() == 0 {
            return self.constant(Ty::F32, 0);
        }
        let [x, _, y] = conv.pass.roles(&first.shape, &second.shape, &node.shape);
        let shape = ConvShape { conv, images: x[0], input: [x[2], x[3], x[1]], output: [y[2], y[3], y[1]] };
        if let Some(chunk) = tiling::depthwise_chunk(self.capabilities, &shape) {
            return self.depthwise(id, node, shape, chunk);
        }
        let ([m, n, k], groups) = (shape.gemm_sizes(), conv.groups as usize);
        let strides = match conv.pass {
            ConvPass::WeightGrad => contiguous(node.count()),
            _ => {
                join(&[Strides::strided(groups, n as isize), Strides::strided(m, (groups * n) as isize), contiguous(n)])
            }
        };
        let operands = [0, 1].map(|operand| self.image(node.inputs[operand]));
        let result = self.gemm(id, operands, [groups, m, n, k], Some(shape), strides);
        Term::load(Access { axes: [channels_last(&node.shape)].into(), ..result })
    }
}
