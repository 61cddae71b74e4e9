//! Kernels that users wrote. Each reads dense memory and writes dense memory, and nothing is fused into it.

use std::sync::Arc;

use tefra_graph::{CustomKernel, Node, NodeId};
use tefra_plan::{KernelKind, Kind};

use super::Lowering;
use crate::expr::Term;
use crate::layout::contiguous;
use crate::schedule::ExtraScalar;

impl Lowering<'_> {
    pub(super) fn custom(&mut self, id: NodeId, node: &Node, kernel: &Arc<CustomKernel>) -> Term {
        let mut inputs = Vec::new();
        for &operand in &node.inputs {
            let count = self.node(operand).count();
            let because = "a custom kernel reads it from memory, in row-major order";
            inputs.push((count > 0).then(|| self.materialize_as(operand, contiguous(count), because)));
        }
        let tensors = node.inputs.iter().map(|&operand| self.node(operand)).chain([node]);
        let tensors = tensors.map(|tensor| (tensor.dtype, tensor.shape.clone())).collect();
        let kind =
            KernelKind::Custom { kernel: kernel.clone(), inputs, tensors, tag: self.slot(ExtraScalar::Site(id)) };
        let to = self.allocate(id, node.dtype, contiguous(node.count()));

        // Its accesses are checked, so it is ordered against commits as any check is.
        let commit_kernels = self.commit_kernels.clone();
        self.fault_raisers.push(self.ir.kernels.len());
        let term = Term::leaf(node.dtype.into(), Kind::KernelOutput);
        self.add_kernel(id, kind, vec![node.count()], term, to.clone()).after.extend(commit_kernels);
        Term::load(to)
    }
}
