//! The kernel for tensor cores, with the matrices of GPUs that the tests may never meet.

use tefra_graph::{Conv, ConvPass, DType, SlidingWindow, Slot};
use tefra_plan::{
    Access, ConvShape, Gemm, GpuLimits, KernelKind, Kind, MatrixShape, MatrixShapes, MatrixTile, MmaKind, Reg,
    SizeMode, Step, Tile, Ty,
};

use super::validity::valid_code;
use super::{GENEROUS, bare, dense, loose_operations, step};
use crate::shader;

fn gemms(dtype: DType, tile: Tile) -> Vec<Step> {
    let matmul = |[m, n, k]: [usize; 3], transposed: bool| {
        let operand = |buffer, rows, columns| {
            let Access { mut axes, offset, buffer, dtype } =
                dense(buffer, dtype, &if transposed { [2, columns, rows] } else { [2, rows, columns] });
            axes.swap(1, if transposed { 2 } else { 1 });
            Access { axes, offset, buffer, dtype }
        };
        Gemm { a: operand(1, m, k), b: operand(2, k, n), batch: 2, k, chunk: k, tile: Some(tile), conv: None }
    };
    // The memory model of cooperative matrices also governs the atomics of a fault.
    let checked = vec![
        (Ty::F32, Kind::KernelOutput),
        (Ty::I32, Kind::Convert(Reg(0))),
        (Ty::I32, Kind::Check { index: Reg(1), size: 5, tag: Slot(0) }),
    ];
    let mut steps = vec![
        bare(KernelKind::Gemm(matmul([256, 256, 256], false)), &[2, 256, 256], dtype),
        step(KernelKind::Gemm(matmul([132, 77, 50], true)), &[2, 132, 77], checked, DType::I32),
    ];
    let sliding = SlidingWindow { kernel: [3, 3], stride: [2, 2], padding: [1, 1], dilation: [1, 1] };
    for pass in [ConvPass::Forward, ConvPass::InputGrad, ConvPass::WeightGrad] {
        let shape =
            ConvShape { conv: Conv { pass, sliding, groups: 2 }, images: 1, input: [8, 8, 64], output: [4, 4, 128] };
        let ([m, n, k], whole) = (shape.gemm_sizes(), |buffer| dense(buffer, dtype, &[4096]));
        let gemm = Gemm { a: whole(1), b: whole(2), conv: Some(shape), ..matmul([m, n, k], false) };
        steps.push(bare(KernelKind::Gemm(gemm), &[2, m, n], dtype));
    }
    steps
}

#[test]
fn gemms_compile_to_valid_code_for_the_matrices_of_each_vendor() {
    for (dtype, matrix, subgroup, stages, sizes) in [
        (DType::BF16, [16, 16, 16], 32, 1, SizeMode::Specialized),
        (DType::BF16, [16, 16, 16], 32, 2, SizeMode::RunTime),
        (DType::F16, [16, 16, 16], 32, 1, SizeMode::RunTime),
        (DType::F16, [16, 16, 16], 64, 2, SizeMode::Specialized),
        (DType::F16, [8, 16, 16], 16, 1, SizeMode::Specialized),
    ] {
        let shape = MatrixShape::new(dtype, matrix);
        let limits = GpuLimits { matrices: MatrixShapes::NONE.with(shape), subgroup_width: Some(subgroup), ..GENEROUS };
        let mma = MmaKind::Matrices(MatrixTile { shape, subgroup, stages });
        for step in gemms(dtype, Tile { m: 128, n: 128, k: 64 / stages, subtile: [64, 32], mma }) {
            assert_eq!(loose_operations(&valid_code(&step, &limits, sizes)), 0, "{step:?}");
        }
    }
}

#[test]
fn a_tile_is_refused_without_its_matrices_and_on_other_operands() {
    let shape = MatrixShape::new(DType::F16, [16; 3]);
    let mma = MmaKind::Matrices(MatrixTile { shape, subgroup: 32, stages: 1 });
    let tile = Tile { m: 64, n: 64, k: 32, subtile: [32, 32], mma };
    let refusal = |dtype, limits| shader(&gemms(dtype, tile)[0], &limits, SizeMode::RunTime).unwrap_err().to_string();
    assert!(refusal(DType::F16, GENEROUS).contains("the device's matrices"));
    let limits = GpuLimits { matrices: MatrixShapes::NONE.with(shape), ..GENEROUS };
    assert!(refusal(DType::F32, limits).contains("f32 and f32 cannot run on matrices of f16"));
}
