//! Attention kernels for devices that the tests do not have.

use tefra_graph::{DType, Slot};
use tefra_plan::{
    Attention, AttentionBackward, AttentionDropout, AttentionKernel, AttentionPass, AttentionSizes, GpuLimits, Instr,
    KernelKind, Kind, MatrixShape, MatrixShapes, Reg, ScalarOperand, ScoreTile, SizeMode, SoftmaxLayout, Step, Store,
    Ty,
};

use super::validity::valid_code;
use super::{GENEROUS, compile, dense, loose_operations};
use crate::shader;

const PASSES: [AttentionPass; 3] = [AttentionPass::Forward, AttentionPass::QueryGrad, AttentionPass::KeyValueGrad];

/// Causal attention of two heads, with dropout and a mask.
fn step(pass: AttentionPass, kernel: AttentionKernel, dtype: DType, [length, head_dim]: [usize; 2]) -> Step {
    let (axes, scalar) = ([2, length, head_dim], |slot| ScalarOperand::Scalar(Slot(slot)));
    let (matrices, list) = (|buffer| dense(buffer, dtype, &axes), |buffer| dense(buffer, DType::F32, &[2 * length]));
    let backward =
        AttentionBackward { gradient: matrices(8), row_maxes: list(9), row_sums: list(10), deltas: list(11) };
    let seeds = dense(6, DType::I32, &[3 * length]);
    let attention = Attention {
        pass,
        kernel,
        sizes: AttentionSizes { heads: 2, group: 1, queries: length, keys: length, head_dim, value_dim: head_dim },
        query: matrices(3),
        key: matrices(4),
        value: matrices(5),
        scale: scalar(0),
        causal: true,
        valid: Some(ScalarOperand::Memory(dense(12, DType::I32, &[1]))),
        dropout: Some(AttentionDropout { seeds, threshold: scalar(1), keep_scale: scalar(2) }),
        mask: Some(dense(7, DType::Bool, &[2, length, length])),
        backward: (pass != AttentionPass::Forward).then_some(backward),
    };
    let results = match pass {
        AttentionPass::Forward => vec![matrices(0), list(1), list(2)],
        AttentionPass::QueryGrad => vec![matrices(0)],
        _ => vec![matrices(0), matrices(1)],
    };
    let expr = vec![Instr { ty: Ty::F32, kind: Kind::KernelOutput }; results.len()];
    let stores = results.into_iter().zip(0..).map(|(to, result)| Store { value: Reg(result), to, per_row: false });
    Step {
        kind: KernelKind::Attention(Box::new(attention)),
        axes: axes.into(),
        expr,
        stores: stores.collect(),
        level: 0,
        stable_sizes: None,
        parts: 1,
    }
}

#[test]
fn attention_compiles_to_valid_code_for_the_matrices_of_each_vendor() {
    for (dtype, shape, subgroup, matrix_elements) in [
        (DType::BF16, [16, 16, 16], 32, true),
        (DType::BF16, [16, 16, 16], 32, false),
        (DType::F16, [16, 16, 16], 64, false),
        (DType::BF16, [8, 16, 16], 16, false),
    ] {
        let shape = MatrixShape::new(dtype, shape);
        let limits = GpuLimits {
            matrices: MatrixShapes::NONE.with(shape),
            matrix_elements,
            subgroup_width: Some(subgroup),
            ..GENEROUS
        };
        let kernel =
            AttentionKernel::Matrices(ScoreTile { m: 4 * shape.m, n: 64 }, shape, SoftmaxLayout::best(&limits, shape));
        for pass in PASSES {
            valid_code(&step(pass, kernel, dtype, [1024, 64]), &limits, SizeMode::Specialized);
            let error = shader(&step(pass, kernel, dtype, [1024, 64]), &GENEROUS, SizeMode::RunTime).unwrap_err();
            assert!(error.to_string().contains("cannot run attention"), "{error}");
        }
    }
}

#[test]
fn plain_attention_leaves_nothing_open_to_contraction_and_has_one_source_for_all_lengths() {
    let tiles = PASSES.map(|pass| (pass, AttentionKernel::Tiles(ScoreTile { m: 32, n: 32 })));
    let decode = (AttentionPass::Forward, AttentionKernel::Decode { threads: 128, chunk: 128 });
    for (pass, kernel) in tiles.into_iter().chain([decode]) {
        let source = |length| {
            shader(&step(pass, kernel, DType::F32, [length, 64]), &GpuLimits::MINIMUM, SizeMode::RunTime)
                .unwrap()
                .source
        };
        assert_eq!(source(7), source(4096));
        assert_eq!(loose_operations(&compile(&source(7))), 0, "{pass:?} as {kernel:?}");
    }
}
