//! The tiles and splits of GEMMs in PTX.

use tefra_graph::DType;
use tefra_plan::{ConvShape, GpuLimits, Tile, hopper};

use super::split_k::{by_phases, cheapest, tiles};

/// A GEMM's expected cycles. The rates are an H100's; the other constants are fitted to timings on an H200.
pub fn cycles(units: usize, [batch, m, n, k]: [usize; 4], tile: Tile, chunk: usize) -> f64 {
    const MULTIPLICATIONS_PER_CYCLE: f64 = 2048.0;
    const LOADED_ELEMENTS_PER_CYCLE: f64 = 26.0;
    const PER_K_STEP: f64 = 30.0;
    const PER_TILE: f64 = 300.0;
    const PER_RESULT: f64 = 0.02;
    const PER_LAST_RESULT: f64 = 0.15;
    const SECOND_KERNEL: f64 = 6000.0;
    const PER_PARTIAL_SUM: f64 = 0.45;

    let (splits, results) = (k.div_ceil(chunk), (tile.m * tile.n) as f64);
    let multiplying = results * tile.k as f64 / MULTIPLICATIONS_PER_CYCLE;
    let loading = ((tile.m + tile.n) * tile.k) as f64 / LOADED_ELEMENTS_PER_CYCLE;
    let one_tile = chunk.min(k).div_ceil(tile.k) as f64 * (multiplying.max(loading) + PER_K_STEP);
    let waves = (tiles(tile, [batch, m, n]) * splits).div_ceil(units) as f64;
    let summing = SECOND_KERNEL + PER_PARTIAL_SUM * (splits * batch * m * n) as f64 / units as f64;
    // Each epilogue but the last runs beside the next tile.
    waves * (one_tile + PER_TILE + PER_RESULT * results)
        + PER_LAST_RESULT * results
        + if splits > 1 { summing } else { 0.0 }
}

/// The cheapest tile and split-K partition size, if these kernels support the GEMM.
pub fn gemm(gpu: &GpuLimits, sizes: [usize; 4], dtype: DType, conv: Option<&ConvShape>) -> Option<(Tile, usize)> {
    hopper::supports_gemm(gpu, sizes, dtype, conv).ok()?;
    cheapest(gpu, (sizes, by_phases(sizes, conv)), hopper::gemm_tiles(), &[0, 1, 2, 3], cycles)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tiling::large::{HOPPER, LARGE};

    #[test]
    fn a_large_gemm_gets_a_largest_tile_and_no_split() {
        let (tile, chunk) = gemm(&HOPPER, [1, 4096, 4096, 4096], DType::BF16, None).unwrap();
        assert_eq!((tile.m * tile.n, chunk), (128 * 256, 4096));
    }

    #[test]
    fn a_gemm_with_a_large_k_and_few_results_is_split_at_whole_k_steps_until_the_device_is_full() {
        let (tile, chunk) = gemm(&HOPPER, [1, 384, 384, 16_385], DType::F16, None).unwrap();
        assert!(tiles(tile, [1, 384, 384]) * 16_385_usize.div_ceil(chunk) > HOPPER.compute_units * 8 / 10);
        assert!(chunk.is_multiple_of(hopper::ATOM));
    }

    #[test]
    fn small_thin_and_f32_gemms_stay_in_spirv_as_do_all_on_other_gpus() {
        for (gpu, sizes, dtype) in [
            (HOPPER, [1, 128, 128, 128], DType::BF16),
            (HOPPER, [1, 8, 50_000, 768], DType::BF16),
            (HOPPER, [1, 4096, 4096, 4096], DType::F32),
            (LARGE, [1, 4096, 4096, 4096], DType::BF16),
        ] {
            assert_eq!(gemm(&gpu, sizes, dtype, None), None, "{sizes:?} in {dtype}");
        }
    }
}
