//! Products of 8-bit integers, and the choice of instructions for them.

use tefra_decisions::{Decision, Topic};
use tefra_graph::{DType, Node, NodeId};
use tefra_plan::{Access, Capabilities, Int8Path, Int8Product, KernelKind, Kind};

use super::Lowering;
use super::views::stretch;
use crate::body::Term;
use crate::layout::{contiguous, split};
use crate::tiling::int8_tile;

/// The path for operands of these dtypes and a result of `m` by `n`, and what decided it.
fn choose(capabilities: &Capabilities, dtypes: [DType; 2], [m, n]: [usize; 2]) -> (Int8Path, String) {
    let units = &capabilities.integers;
    if let Some(path) = units.forced {
        return (path, "force_int8_path demands it".into());
    }
    let Some(gpu) = &capabilities.gpu else {
        return match (units.dot, units.vectors) {
            (Some(feature), _) => (Int8Path::Dot, format!("the processor has {feature}")),
            (_, Some(feature)) => (Int8Path::Vectors, format!("the processor has {feature}, and no dot product")),
            _ => (Int8Path::Plain, "the processor has neither AVX2 nor NEON".into()),
        };
    };
    let passed_over = match gpu.int8_matrices(dtypes[1]) {
        Some(_) if Int8Product::is_thin(m, n) => format!("{m}x{n} results would not fill a cooperative matrix"),
        Some(shape) => return (Int8Path::Matrices, format!("VkCooperativeMatrixPropertiesKHR lists {shape}")),
        None => format!("there are no cooperative matrices of {} to use", dtypes[1]),
    };
    match (units.dot, units.accelerated.packed(dtypes)) {
        (Some(_), (property, true)) => (Int8Path::Dot, format!("{property} is true, and {passed_over}")),
        (Some(_), (property, false)) => (Int8Path::Plain, format!("{property} is false, and {passed_over}")),
        (None, _) => (Int8Path::Plain, format!("shaderIntegerDotProduct is absent, and {passed_over}")),
    }
}

/// The decision behind a step with these axes.
pub fn choice_of_int8_path(product: &Int8Product, axes: &[usize], capabilities: &Capabilities) -> Decision {
    let dtypes @ [a, b] = [product.a.dtype, product.b.dtype];
    let (path, because) = choose(capabilities, dtypes, [axes[1], axes[2]]);
    let others = Int8Path::ALL.iter().filter(|&&other| other != path && capabilities.has_int8_path(other));
    let others: Vec<_> = others.map(Int8Path::to_string).collect();
    let instead_of = if others.is_empty() { "instructions that the device lacks".into() } else { others.join(" or ") };
    let tiles = product.tile.map_or(String::new(), |tile| format!(", on {tile}"));
    Decision::new(Topic::Kernel, format!("multiply {a} by {b} with {path}{tiles}"), instead_of, because)
}

impl Lowering<'_> {
    /// An operand with axes `[batch, rows, columns]`.
    fn int8_operand(&mut self, id: NodeId, batch: &[usize]) -> Access {
        let node = self.node(id);
        let (own_batch, matrix) = node.shape.split_at(node.shape.len() - 2);
        self.arranged(id, "a product reads memory", |walk| {
            let mut axes = split(walk, &[own_batch.iter().product(), matrix[0], matrix[1]])?;
            axes[0] = stretch(&axes[0], own_batch, batch)?;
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
        let (path, _) = choose(self.capabilities, [a.dtype, b.dtype], [matrix[0], matrix[1]]);
        let sizes = [batch.iter().product(), matrix[0], matrix[1]];
        let mut product = Int8Product { a, b, k, scales, path, tile: None };
        product.tile = self.capabilities.gpu.as_ref().and_then(|gpu| int8_tile(gpu, &product, sizes));
        let to = self.allocate(id, node.dtype, contiguous(node.count()));
        let body = Term::leaf(node.dtype.into(), Kind::Core);
        self.add_kernel(id, KernelKind::Int8Product(product), sizes.into(), body, to.clone());
        Term::load(to)
    }
}

#[cfg(test)]
mod tests {
    use tefra_graph::DType::{F16, I8, U8};
    use tefra_plan::{DotProperties, GpuLimits, IntegerUnits, MatrixShape, MatrixShapes};

    use super::*;

    #[test]
    fn a_gpu_takes_the_fastest_path_that_it_reports_for_the_signedness() {
        let matrices = MatrixShapes::NONE.with(MatrixShape::new(F16, [16; 3])).with(MatrixShape::new(I8, [16, 16, 32]));
        let accelerated = DotProperties::new(std::array::from_fn(|number| number == 4));
        let device = Capabilities {
            max_buffer_bytes: 0,
            max_elements: 0,
            submission_flops: 0,
            gpu: Some(GpuLimits { matrices, subgroup_width: Some(32), ..GpuLimits::MINIMUM }),
            integers: IntegerUnits { dot: Some("shaderIntegerDotProduct"), accelerated, ..IntegerUnits::NONE },
        };
        for (dtypes, rows, path, words) in [
            ([U8, I8], 64, Int8Path::Matrices, "lists i8 16x16x32"),
            ([I8, I8], 1, Int8Path::Dot, "integerDotProduct4x8BitPackedSignedAccelerated is true"),
            ([U8, I8], 1, Int8Path::Plain, "integerDotProduct4x8BitPackedMixedSignednessAccelerated is false"),
            ([U8, U8], 64, Int8Path::Plain, "no cooperative matrices of u8"),
        ] {
            let (chosen, because) = choose(&device, dtypes, [rows, 64]);
            assert!(chosen == path && because.contains(words), "{chosen}: {because}");
        }
    }
}
