//! Int8 matmuls.

use tefra_graph::{Node, NodeId};
use tefra_plan::{Access, Int8Gemm, KernelKind, Kind};

use super::Lowering;
use super::views::broadcast_strides;
use crate::expr::Term;
use crate::layout::contiguous;
use crate::tiling::{int8_path, int8_tile};

impl Lowering<'_> {
    /// An operand with axes `[batch, rows, columns]`.
    fn int8_operand(&mut self, id: NodeId, batch: &[usize]) -> Access {
        let node = self.node(id);
        let (own_batch, matrix) = node.shape.split_at(node.shape.len() - 2);
        self.materialize_with(id, "a GEMM reads memory", |strides| {
            let mut axes = strides.split(&[own_batch.iter().product(), matrix[0], matrix[1]])?;
            axes[0] = broadcast_strides(&axes[0], own_batch, batch)?;
            (node.dtype.is_integer() || axes[1..].iter().all(|axis| axis.stride().is_some())).then_some(axes)
        })
    }

    pub(super) fn int8_matmul(&mut self, id: NodeId, node: &Node) -> Term {
        let (batch, matrix) = node.shape.split_at(node.shape.len() - 2);
        let k = *self.node(node.inputs[0]).shape.last().expect("a matrix has axes");
        if k == 0 {
            return self.constant(node.dtype.into(), 0);
        }
        let [a, b] = [0, 1].map(|operand| self.int8_operand(node.inputs[operand], batch));
        let scales = (node.inputs.len() == 4).then(|| [2, 3].map(|at| self.int8_operand(node.inputs[at], batch)));
        let (path, _) = int8_path(self.capabilities, [a.dtype, b.dtype], [matrix[0], matrix[1]]);
        let sizes = [batch.iter().product(), matrix[0], matrix[1]];
        let mut gemm = Int8Gemm { a, b, k, scales, path, tile: None };
        gemm.tile = self.capabilities.gpu.as_ref().and_then(|gpu| int8_tile(gpu, &gemm, sizes));
        let to = self.allocate(id, node.dtype, contiguous(node.count()));
        let expr = Term::leaf(node.dtype.into(), Kind::KernelOutput);
        self.add_kernel(id, KernelKind::Int8Gemm(gemm), sizes.into(), expr, to.clone());
        Term::load(to)
    }
}
