//! The 8-bit kernels, at the sizes of real GPUs, which the software driver does not have.

use tefra_plan::{Int8Gemm, Int8Path, Int8Tile, MatrixShape, MatrixShapes};

use super::validity::valid_code;
use super::*;

#[test]
fn int8_kernels_compile_to_valid_code_for_large_matrices_and_leave_no_scale_open_to_contraction() {
    let shapes = [(DType::F16, 16), (DType::I8, 32), (DType::U8, 32)];
    let with = |shapes: MatrixShapes, (dtype, k)| shapes.with(MatrixShape::new(dtype, [16, 16, k]));
    let limits = GpuLimits { matrices: shapes.into_iter().fold(MatrixShapes::NONE, with), ..GENEROUS };
    for (path, m) in [(Int8Path::Matrices, 256), (Int8Path::Dot, 256), (Int8Path::Dot, 1)] {
        for (dtype, is_scaled) in [(DType::I8, false), (DType::U8, true)] {
            let mut b = dense(2, dtype, &[1, 256, 512]);
            b.axes.swap(1, 2);
            let scales = is_scaled.then(|| [dense(3, DType::F32, &[1, m, 8]), dense(4, DType::F32, &[1, 8, 256])]);
            let rows = if is_scaled { 2 } else { 4 };
            let tile = match path {
                Int8Path::Matrices => Int8Tile::matrices(limits.int8_matrices(dtype).unwrap(), 32, 4, [rows, 2], 64),
                _ => Int8Tile::words(256, [2 * rows, 8]),
            };
            let (a, tile) = (dense(1, DType::I8, &[1, m, 512]), (m > 1).then_some(tile));
            let kind = KernelKind::Int8Gemm(Int8Gemm { a, b, k: 512, scales, path, tile });
            let step = bare(kind, &[1, m, 256], if is_scaled { DType::F32 } else { DType::I32 });
            let spirv = valid_code(&step, &limits, SizeMode::Specialized);
            assert_eq!(loose_operations(&spirv), 0, "{step:?}");
        }
    }
}
