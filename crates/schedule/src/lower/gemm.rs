//! Matmuls and convolutions, as GEMMs.

use tefra_graph::{Conv, ConvPass, DType, Node, NodeId, Reduction};
use tefra_plan::{Access, ConvShape, Gemm, KernelKind, Kind, Strides, Ty};

use super::Lowering;
use super::elementwise::narrowed;
use super::views::broadcast_strides;
use crate::expr::Term;
use crate::layout::{channels_last, contiguous, join};
use crate::tiling;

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
        let ([batch, m, n, k], dtype) = (sizes, self.node(id).dtype);
        let (tile, chunk) = tiling::gemm(self.capabilities, sizes, a.dtype, conv.as_ref());
        let kind = KernelKind::Gemm(Gemm { a, b, batch, k, chunk, tile, conv });
        let (splits, count, value) = (k.div_ceil(chunk), batch * m * n, Term::leaf(Ty::F32, Kind::KernelOutput));
        let to = self.allocate(id, dtype, strides);
        if splits == 1 {
            self.add_kernel(id, kind, vec![batch, m, n], narrowed(value, dtype), to.clone());
        } else {
            let partial = self.allocate(id, DType::F32, contiguous(splits * count));
            self.add_kernel(id, kind, vec![splits * batch, m, n], value, partial.clone());
            let by_result =
                Access { axes: vec![join(&[contiguous(count), Strides::strided(splits, count as isize)])], ..partial };
            let total = self.reduce_rows(id, Term::load(by_result), Reduction::Sum, [count, splits], None, DType::F32);
            self.write(id, narrowed(total, dtype), to.clone());
        }
        to
    }

    /// An operand with axes `[batch, rows, columns]`.
    fn matrices(&mut self, id: NodeId, batch: &[usize]) -> Access {
        let shape = &self.node(id).shape;
        let (own_batch, matrix) = shape.split_at(shape.len() - 2);
        self.materialize_with(id, "a GEMM reads memory, with one stride along rows and one along columns", |strides| {
            let mut axes = strides.split(&[own_batch.iter().product(), matrix[0], matrix[1]])?;
            axes[0] = broadcast_strides(&axes[0], own_batch, batch)?;
            axes[1..].iter().all(|axis| axis.stride().is_some()).then_some(axes)
        })
    }

    pub(super) fn matmul(&mut self, id: NodeId, node: &Node) -> Term {
        let (batch, matrix) = node.shape.split_at(node.shape.len() - 2);
        let k = *self.node(node.inputs[0]).shape.last().expect("a matrix has axes");
        if k == 0 {
            return self.constant(Ty::F32, 0);
        }
        let operands = [0, 1].map(|operand| self.matrices(node.inputs[operand], batch));
        let sizes = [batch.iter().product(), matrix[0], matrix[1], k];
        Term::load(self.gemm(id, operands, sizes, None, contiguous(node.count())))
    }

    pub(super) fn convolution(&mut self, id: NodeId, node: &Node, conv: Conv) -> Term {
        let [first, second] = [0, 1].map(|operand| self.node(node.inputs[operand]));
        if first.count() == 0 || second.count() == 0 {
            return self.constant(Ty::F32, 0);
        }
        let [x, _, y] = conv.pass.roles(&first.shape, &second.shape, &node.shape);
        let shape = ConvShape { conv, images: x[0], input: [x[2], x[3], x[1]], output: [y[2], y[3], y[1]] };
        let ([m, n, k], groups) = (shape.gemm_sizes(), conv.groups as usize);
        let strides = match conv.pass {
            ConvPass::WeightGrad => contiguous(node.count()),
            _ => {
                join(&[Strides::strided(groups, n as isize), Strides::strided(m, (groups * n) as isize), contiguous(n)])
            }
        };
        let operands = [0, 1].map(|operand| self.image(node.inputs[operand]));
        let result = self.gemm(id, operands, [groups, m, n, k], Some(shape), strides);
        Term::load(Access { axes: vec![channels_last(&node.shape)], ..result })
    }
}
