//! The tiles and splits of GEMMs on cooperative matrices.

use tefra_graph::DType;
use tefra_plan::{ConvShape, GpuLimits, MatrixShape, MatrixTile, MmaKind, Tile};

use super::split_k::{by_phases, cheapest, tiles};

/// A tile's `[m, n, k]` and its warp tile, all counted in matrices; then its stages.
type TileSpec = ([usize; 3], [usize; 2], usize);

/// With matrices of 16 x 16 x 16, the first is 128 x 128 x 64.
const TILES: [TileSpec; 10] = [
    ([8, 8, 4], [4, 4], 1),
    ([8, 8, 4], [4, 2], 1),
    ([8, 4, 4], [4, 2], 1),
    ([4, 8, 4], [2, 4], 1),
    ([4, 4, 4], [2, 2], 1),
    ([8, 2, 2], [2, 2], 2),
    ([4, 4, 2], [2, 2], 2),
    ([2, 4, 4], [1, 2], 1),
    ([2, 2, 4], [1, 1], 2),
    ([1, 1, 2], [1, 1], 2),
];

/// Used only where the autotuner finds them faster: their speed depends on how many registers a driver gives them.
const TUNED_TILES: [TileSpec; 6] = [
    ([8, 8, 2], [4, 4], 2),
    ([8, 8, 2], [4, 2], 2),
    ([16, 8, 2], [4, 4], 1),
    ([8, 16, 2], [4, 4], 1),
    ([16, 4, 4], [4, 2], 1),
    ([8, 4, 4], [2, 2], 1),
];

/// In place of both, where a thread has 128 registers. On Xe2 each fragment costs about 30 of them, since Mesa loads its
/// elements one at a time and keeps their addresses. So a warp tile has at most three.
const NARROW_TILES: [TileSpec; 4] =
    [([8, 4, 2], [2, 1], 1), ([4, 4, 2], [1, 1], 1), ([4, 2, 1], [1, 1], 2), ([2, 2, 1], [1, 1], 2)];

/// The tiles that a plan may start with, and those that only the autotuner tries.
fn specs(gpu: &GpuLimits) -> [&'static [TileSpec]; 2] {
    if gpu.is_short_of_registers() { [&NARROW_TILES, &[]] } else { [&TILES, &TUNED_TILES] }
}

fn fitting<'a>(gpu: &'a GpuLimits, shape: MatrixShape, specs: &'a [TileSpec]) -> impl Iterator<Item = Tile> + 'a {
    let tile = move |&([m, n, k], [subtile_m, subtile_n], stages): &TileSpec| {
        let mma = MmaKind::Matrices(MatrixTile { shape, subgroup: gpu.subgroup_width?, stages });
        let subtile = [subtile_m * shape.m, subtile_n * shape.n];
        Some(Tile { m: m * shape.m, n: n * shape.n, k: k * shape.k, subtile, mma })
    };
    specs.iter().filter_map(tile).filter(|tile| tile.fits(gpu))
}

/// The cycles that a GEMM is expected to take. The rates are an H100's: that of its matrix instruction alone, and that
/// of its shared memory. The other constants are estimates, which `tile_sweep` bears out.
pub fn cycles(units: usize, [batch, m, n, k]: [usize; 4], tile: Tile, chunk: usize) -> f64 {
    const MULTIPLICATIONS_PER_CYCLE: f64 = 1270.0;
    const SHARED_ELEMENTS_PER_CYCLE: f64 = 64.0;
    const PER_BARRIER: f64 = 40.0;
    const PER_RESULT: f64 = 0.1;
    const LOAD_LATENCY: f64 = 500.0;
    const SECOND_KERNEL: f64 = 9000.0;
    const PER_PARTIAL_SUM: f64 = 0.5;

    let (splits, k_steps) = (k.div_ceil(chunk), chunk.min(k).div_ceil(tile.k) as f64);
    let moved = (tile.m + tile.n + tile.subtiles() * (tile.subtile[0] + tile.subtile[1])) * tile.k;
    let barriers = if matches!(tile.mma, MmaKind::Matrices(MatrixTile { stages: 1, .. })) { 2.0 } else { 1.0 };
    let k_step = (tile.m * tile.n * tile.k) as f64 / MULTIPLICATIONS_PER_CYCLE
        + moved as f64 / SHARED_ELEMENTS_PER_CYCLE
        + barriers * PER_BARRIER;
    let workgroups = (tiles(tile, [batch, m, n]) * splits).div_ceil(units) as f64;
    let busiest_unit = workgroups * (k_steps * k_step + PER_RESULT * (tile.m * tile.n) as f64);
    let summing = SECOND_KERNEL + PER_PARTIAL_SUM * (splits * batch * m * n) as f64 / units as f64;
    // A lone workgroup waits for its own loads; many hide each other's waits.
    (busiest_unit.powi(2) + (k_steps * LOAD_LATENCY).powi(2)).sqrt() + if splits > 1 { summing } else { 0.0 }
}

/// The cheapest tile and split-K partition size, unless the device has no matrices of the dtype, or the GEMM would
/// leave more than half of one empty along some axis.
pub fn gemm(gpu: &GpuLimits, sizes: [usize; 4], dtype: DType, conv: Option<&ConvShape>) -> Option<(Tile, usize)> {
    let [_, m, n, k] = sizes;
    let shape = gpu.matrices.get(dtype).filter(|shape| 2 * m >= shape.m && 2 * n >= shape.n && 2 * k >= shape.k)?;
    cheapest(gpu, (sizes, by_phases(sizes, conv)), fitting(gpu, shape, specs(gpu)[0]), &[0, 1, 2, 4, 6], cycles)
}

/// Every tile that fits.
pub fn all_tiles(gpu: &GpuLimits, shape: MatrixShape) -> Vec<Tile> {
    specs(gpu).into_iter().flat_map(|specs| fitting(gpu, shape, specs)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tiling::large::{LARGE, SHAPE};

    #[test]
    fn a_large_gemm_gets_the_largest_tile_and_every_tile_fits_its_device() {
        let (tile, chunk) = gemm(&LARGE, [1, 4096, 4096, 4096], DType::BF16, None).unwrap();
        assert_eq!(([tile.m, tile.n, tile.k], tile.threads(), chunk), ([128, 128, 64], 128, 4096));
        assert_eq!(all_tiles(&LARGE, SHAPE).len(), TILES.len() + TUNED_TILES.len());
    }

    #[test]
    fn thin_gemms_and_other_dtypes_stay_off_the_tensor_cores() {
        assert_eq!(gemm(&LARGE, [1, 1, 50_000, 768], DType::BF16, None), None);
        for dtype in [DType::F32, DType::F16] {
            assert_eq!(gemm(&LARGE, [1, 512, 512, 512], dtype, None), None);
        }
    }

    #[test]
    fn a_gemm_with_a_few_more_tiles_than_multiprocessors_is_split() {
        assert!(gemm(&LARGE, [1, 768, 3072, 8192], DType::BF16, None).unwrap().1 <= 8192 / 3 + 64);
    }

    #[test]
    fn a_gemm_with_a_large_k_and_few_results_is_split_at_whole_matrices() {
        let (tile, chunk) = gemm(&LARGE, [1, 64, 576, 200_704], DType::BF16, None).unwrap();
        assert!(tiles(tile, [1, 64, 576]) * 200_704_usize.div_ceil(chunk) > LARGE.compute_units * 9 / 10);
        assert!(chunk.is_multiple_of(SHAPE.k));
    }
}
