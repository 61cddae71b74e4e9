//! Instructions and tiles for int8 GEMMs. Their sums are exact, so neither can change a result.

use tefra_graph::DType;
use tefra_plan::{Capabilities, GpuLimits, Int8Gemm, Int8Path, Int8Tile};

/// The path for operands of these dtypes and a result of `m` by `n`, and what decided it.
pub fn int8_path(capabilities: &Capabilities, dtypes: [DType; 2], [m, n]: [usize; 2]) -> (Int8Path, String) {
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
        Some(_) if Int8Gemm::is_gemv(m, n) => format!("{m}x{n} results would not fill a cooperative matrix"),
        Some(shape) => return (Int8Path::Matrices, format!("VkCooperativeMatrixPropertiesKHR lists {shape}")),
        None => format!("there are no cooperative matrices of {} to use", dtypes[1]),
    };
    match (units.dot, units.accelerated.packed(dtypes)) {
        (Some(_), (property, true)) => (Int8Path::Dot, format!("{property} is true, and {passed_over}")),
        (Some(_), (property, false)) => (Int8Path::Plain, format!("{property} is false, and {passed_over}")),
        (None, _) => (Int8Path::Plain, format!("shaderIntegerDotProduct is absent, and {passed_over}")),
    }
}

/// A GEMM's tile on a GPU, unless it is GEMV-like: a large one if that fits and gives each multiprocessor a workgroup.
pub fn int8_tile(gpu: &GpuLimits, gemm: &Int8Gemm, [batch, m, n]: [usize; 3]) -> Option<Int8Tile> {
    let fits = |tile: &Int8Tile| tile.threads <= gpu.workgroup_invocations && tile.shared_bytes <= gpu.shared_bytes;
    let fills = |tile: &Int8Tile| fits(tile) && tile.count([batch, m, n]) >= gpu.compute_units;
    // Scaled results take a second set of registers.
    let sets = 1 + usize::from(gemm.scales.is_some());
    if gemm.path == Int8Path::Matrices {
        let (shape, subgroup) = gpu.int8_matrices(gemm.b.dtype).zip(gpu.subgroup_width)?;
        let tile = |(subgroups_n, subtile), k| Int8Tile::matrices(shape, subgroup, subgroups_n, subtile, k);
        if gpu.is_short_of_registers() {
            return Some(tile((4, [2 / sets, 1]), 32)).filter(fits).or(Some(tile((2, [1, 1]), 32)));
        }
        let layout = Some((4, [4 / sets, 2])).filter(|&layout| fills(&tile(layout, 32))).unwrap_or((2, [2, 2]));
        let is_whole = |k: usize| gemm.group().map_or(k <= gemm.k, |group| group.is_multiple_of(k));
        let deeper = [128, 64].into_iter().filter(|&k| is_whole(k) && k <= 4 * shape.k);
        return deeper.map(|k| tile(layout, k)).find(fits).or(Some(tile(layout, 32)));
    }
    if Int8Gemm::is_gemv(m, n) {
        return None;
    }
    // Plain arithmetic needs its registers for unpacked bytes.
    let large = Some(Int8Tile::words(128, [8 / sets, 8]))
        .filter(|_| gemm.path == Int8Path::Dot && n > 64 && !gpu.is_short_of_registers());
    let usual = Some(Int8Tile::words(256, [4, 4])).filter(fits);
    large.filter(fills).or(usual).or(Some(Int8Tile::words(128, [4, 4])))
}

#[cfg(test)]
mod tests {
    use tefra_graph::DType::{F16, I8, U8};
    use tefra_plan::{Access, BufferId, DotProperties, IntegerUnits, MatrixShape, MatrixShapes, Offset};

    use super::*;
    use crate::tiling::large::LARGE;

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
            let (chosen, because) = int8_path(&device, dtypes, [rows, 64]);
            assert!(chosen == path && because.contains(words), "{chosen}: {because}");
        }
    }

    #[test]
    fn a_tile_is_large_only_where_it_fits_and_fills_the_device() {
        let matrices = LARGE.matrices.with(MatrixShape::new(F16, [16; 3])).with(MatrixShape::new(I8, [16, 16, 32]));
        let chosen = |path, size: usize, shared_bytes| {
            let a = Access { buffer: BufferId(0), dtype: I8, offset: Offset::default(), axes: Default::default() };
            let gemm = Int8Gemm { b: a.clone(), a, k: size, scales: None, path, tile: None };
            let tile = int8_tile(&GpuLimits { matrices, shared_bytes, ..LARGE }, &gemm, [1, size, size])?;
            assert!(tile.shared_bytes <= shared_bytes);
            Some([tile.m, tile.n, tile.k])
        };
        assert_eq!(chosen(Int8Path::Matrices, 4096, 49_152), Some([128, 128, 128]));
        assert_eq!(chosen(Int8Path::Matrices, 4096, 16_384), Some([64, 64, 64]));
        assert_eq!(chosen(Int8Path::Matrices, 256, 49_152), Some([64, 64, 128]));
        assert_eq!(chosen(Int8Path::Dot, 4096, 49_152), Some([64, 128, 32]));
        assert_eq!(chosen(Int8Path::Dot, 4096, 12_288), Some([64, 64, 32]));
        assert_eq!(chosen(Int8Path::Plain, 4096, 8192), Some([32, 64, 32]));
        assert_eq!(chosen(Int8Path::Dot, 4, 49_152), None);
    }
}
