//! Reductions and SIMT GEMMs on a GPU.

use tefra_plan::{ConvShape, GpuLimits, MmaKind, Tile};

use super::split_k::{cheapest, tiles};

/// The threads that one multiprocessor keeps resident.
const RESIDENT: usize = 2048;

/// The partial sums of a row that is cut into chunks, and of the longest rows that are not.
const CHUNK_PARTIALS: usize = 128;
const MAX_PARTIALS: usize = 1024;

/// The longest sum that is left in one piece. A bound on the length is also one on the rounding error.
const MAX_CHUNK: usize = 65_536;

/// A GEMM that needs shorter split-K partitions to fill the device is so small that the host bounds its step. A second
/// dispatch and its memory then gain nothing.
const MIN_PARTITION: usize = 96;

/// The length of the chunks of a scan.
pub const SCAN_CHUNK: usize = 1024;

/// Rows are cut only if they are too few to fill the device, and so long that a second kernel pays.
pub fn row_chunk(gpu: &GpuLimits, rows: usize, length: usize) -> usize {
    let resident = gpu.compute_units * RESIDENT;
    if length <= 4 * MAX_PARTIALS || length <= MAX_CHUNK && rows * MAX_PARTIALS >= resident {
        return length;
    }
    let splits = (2 * resident).div_ceil(rows * CHUNK_PARTIALS);
    length.div_ceil(splits).next_multiple_of(CHUNK_PARTIALS).clamp(8 * CHUNK_PARTIALS, MAX_CHUNK)
}

/// Long columns are always cut: to read whole cache lines a workgroup takes many, with few threads for each.
pub fn column_chunk(length: usize) -> Option<usize> {
    (length > 4 * MAX_PARTIALS).then_some(256)
}

/// About eight elements to a partial sum, so that the rows in flight stay in the cache between passes, or one where the
/// rows are too few to fill the device. There are few choices, since each is a pipeline.
pub fn partials(gpu: &GpuLimits, rows: usize, length: usize, chunk: usize) -> usize {
    let few = 4 * rows * length <= gpu.compute_units * RESIDENT;
    match chunk {
        0..=8 => 4,
        9..=32 => 16,
        33..=256 if !few => 32,
        // A chunk is read once, and needs only enough partial sums to be read in whole cache lines.
        _ if chunk <= 8 * CHUNK_PARTIALS || chunk < length => CHUNK_PARTIALS,
        _ if chunk <= 2048 => 256,
        _ => MAX_PARTIALS,
    }
}

const fn tile(m: usize, n: usize, k: usize, subtile: [usize; 2]) -> Tile {
    Tile::simt([m, n, k], subtile, 1)
}

/// Each is the fastest, or nearly, for some kind of GEMM.
const TILES: [Tile; 17] = [
    tile(128, 64, 8, [8, 8]),
    tile(64, 64, 16, [8, 4]),
    tile(128, 32, 8, [8, 4]),
    Tile::simt([64, 64, 32], [8, 4], 2),
    Tile::simt([64, 32, 32], [8, 4], 2),
    Tile::simt([32, 64, 32], [8, 4], 4),
    tile(64, 64, 32, [4, 4]),
    tile(128, 32, 32, [4, 4]),
    tile(64, 32, 16, [4, 4]),
    tile(32, 64, 16, [4, 4]),
    Tile::simt([32, 32, 32], [4, 4], 4),
    tile(32, 32, 32, [2, 4]),
    tile(32, 32, 16, [2, 4]),
    tile(8, 16, 64, [1, 1]),
    tile(4, 32, 64, [1, 1]),
    tile(128, 4, 8, [4, 1]),
    tile(8, 8, 8, [1, 1]),
];

/// These are used only where the autotuner finds them faster, or registers are too few for the larger ones above.
const TUNED_TILES: [Tile; 4] =
    [tile(128, 128, 8, [8, 8]), tile(128, 64, 16, [8, 8]), tile(128, 64, 16, [8, 4]), tile(64, 64, 16, [4, 4])];

/// About the registers of a thread: its sums, two fragments of each operand, and each prefetched element with its address.
/// The factors are fitted to the counts of Mesa's compiler for Intel, with operands that are not read in vectors.
fn registers(tile: Tile) -> usize {
    let ([rows, columns], staged) = (tile.subtile, ((tile.m + tile.n) * tile.k).div_ceil(tile.threads()));
    rows * columns + 2 * (rows + columns) + 5 * staged + 40
}

/// The tiles that a plan may start with.
fn planned_tiles(gpu: &GpuLimits) -> impl Iterator<Item = Tile> {
    let all = TILES.into_iter().chain(TUNED_TILES.into_iter().filter(|_| gpu.is_short_of_registers()));
    all.filter(|&tile| suits(tile, gpu))
}

/// Whether a tile fits, and is not expected to spill. No tile is smaller than what 128 registers hold.
fn suits(tile: Tile, gpu: &GpuLimits) -> bool {
    tile.fits(gpu) && registers(tile) <= gpu.registers.max(128)
}

/// The cycles that a GEMM of sizes `[batch, m, n, k]` is expected to take among other kernels, with the one that adds up
/// its split-K partitions.
pub fn cycles(units: usize, sizes @ [batch, m, n, k]: [usize; 4], tile: Tile, chunk: usize) -> f64 {
    const SECOND_KERNEL: f64 = 6000.0;
    const PER_PARTIAL_SUM: f64 = 0.25;
    // The first K step misses the instruction cache.
    const COLD_SLOWDOWN: f64 = 6.0;

    let splits = k.div_ceil(chunk);
    let summing = SECOND_KERNEL + PER_PARTIAL_SUM * (splits * batch * m * n) as f64 / units as f64;
    warm_cycles(units, sizes, tile, chunk)
        + COLD_SLOWDOWN * multiply_cycles(tile)
        + if splits > 1 { summing } else { 0.0 }
}

/// The cycles in which a thread multiplies one K step.
fn multiply_cycles(tile: Tile) -> f64 {
    const PER_SHARED_READ: f64 = 2.2;
    let [rows, columns] = tile.subtile.map(|size| size as f64);
    (tile.k / tile.slices()) as f64 * (rows * columns).max(PER_SHARED_READ * (rows + columns))
}

/// The cycles of a GEMM's own kernel, when it runs again and again. The constants are fitted to the output of the
/// Vulkan back end's `tile_sweep` example.
fn warm_cycles(units: usize, [batch, m, n, k]: [usize; 4], tile: Tile, chunk: usize) -> f64 {
    const LANES_PER_UNIT: f64 = 128.0;
    const PER_STAGED_ELEMENT: f64 = 13.0;
    const PER_K_STEP: f64 = 55.0;
    const PER_EXCHANGED_SUM: f64 = 6.0;
    const PER_WORKGROUP: f64 = 600.0;

    let (threads, slices) = (tile.threads() as f64, tile.slices() as f64);
    let staged = ((tile.m + tile.n) * tile.k) as f64 / threads;
    let exchanged = if tile.slices() > 1 { (tile.subtile[0] * tile.subtile[1]) as f64 } else { 0.0 };
    let k_step = multiply_cycles(tile) + PER_STAGED_ELEMENT * staged + PER_K_STEP;
    let one_thread = chunk.div_ceil(tile.k) as f64 * k_step + PER_EXCHANGED_SUM * exchanged;

    let workgroups = (tiles(tile, [batch, m, n]) * k.div_ceil(chunk)).div_ceil(units) as f64;
    let busiest_unit = workgroups * threads / LANES_PER_UNIT * (one_thread + PER_WORKGROUP / slices);
    // A lone workgroup waits for its own loads and barriers; many hide each other's waits.
    (busiest_unit.powi(2) + one_thread.powi(2)).sqrt()
}

/// The cheapest tile and split-K partition size.
pub fn gemm(gpu: &GpuLimits, sizes: [usize; 4]) -> (Tile, usize) {
    let cost = |units, sizes: [usize; 4], tile, chunk| {
        if chunk < sizes[3].min(MIN_PARTITION) { f64::INFINITY } else { cycles(units, sizes, tile, chunk) }
    };
    cheapest(gpu, (sizes, None), planned_tiles(gpu), &[0, 1, 2, 4], cost).expect("the smallest tile fits every device")
}

/// The same in a loop whose next kernel adds up the partitions, of which there may be so many. They then cost less than
/// slices.
pub fn gemm_in_loop(gpu: &GpuLimits, sizes: [usize; 4], max_splits: usize) -> (Tile, usize) {
    let (k, fitting) = (sizes[3], planned_tiles(gpu).filter(|tile| tile.slices() == 1));
    let split = |tile: Tile, splits: usize| (tile, k.div_ceil(splits).next_multiple_of(tile.k).min(k));
    let all = fitting.flat_map(|tile| (0..=max_splits.ilog2()).map(move |power| split(tile, 1 << power)));
    let cost = |&(tile, chunk): &(Tile, usize)| warm_cycles(gpu.compute_units, sizes, tile, chunk);
    all.min_by(|a, b| cost(a).total_cmp(&cost(b))).expect("the smallest tile fits every device")
}

/// Enough partitions to fill the device, where a thread takes four channels and one row of taps. A kernel whose rows
/// would not fit a thread's registers has none.
pub fn depthwise_chunk(gpu: &GpuLimits, shape: &ConvShape) -> Option<usize> {
    let (sliding, [rows, columns, channels]) = (shape.conv.sliding, shape.output);
    let threads = channels.div_ceil(4) * sliding.kernel[0] as usize;
    let splits = (gpu.compute_units * RESIDENT / 2).div_ceil(threads);
    let chunk = (shape.images * rows * columns).div_ceil(splits).clamp(64, 4096);
    let fits = u64::from(sliding.kernel[1] - 1) * u64::from(sliding.dilation[1]) <= 32 && sliding.stride[1] <= 4;
    fits.then(|| if columns <= 256 { chunk.next_multiple_of(columns) } else { chunk.next_multiple_of(8) })
}

/// Every tile that fits, and sums in this way.
pub fn all_tiles(gpu: &GpuLimits, mma: MmaKind) -> Vec<Tile> {
    let tiles =
        Vec::from_iter(TILES.into_iter().chain(TUNED_TILES).filter(|&tile| tile.mma == mma && suits(tile, gpu)));
    // This keeps a sliced GEMM's bits on a declared machine with little shared memory.
    let smallest = Tile { m: 8, n: 8, k: 16, subtile: [4, 4], mma };
    if tiles.is_empty() { Vec::from_iter(Some(smallest).filter(|tile| tile.fits(gpu))) } else { tiles }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tiling::large::LARGE;

    #[test]
    fn a_large_gemm_gets_the_largest_tile_and_no_split_even_at_the_minimum_limits() {
        for gpu in [LARGE, GpuLimits::MINIMUM] {
            assert_eq!(gemm(&gpu, [1, 4096, 4096, 4096]), (TILES[0], 4096));
        }
    }

    #[test]
    fn a_gemm_with_a_large_k_and_few_results_is_split_until_the_device_is_full() {
        let (tile, chunk) = gemm(&LARGE, [1, 32, 27, 65_536]);
        assert!(tiles(tile, [1, 32, 27]) * 65_536_usize.div_ceil(chunk) > LARGE.compute_units * 9 / 10);
    }

    #[test]
    fn a_small_gemm_is_sliced_and_a_large_one_is_not() {
        assert_eq!(gemm(&LARGE, [1, 768, 128, 512]), (Tile::simt([32, 32, 32], [4, 4], 4), 512));
        assert_eq!(gemm(&LARGE, [1, 8192, 2048, 512]).0.slices(), 1);
    }

    #[test]
    fn tiles_follow_from_the_registers() {
        assert!(TILES.into_iter().chain(TUNED_TILES).all(|tile| suits(tile, &LARGE)));
        let intel = GpuLimits { registers: 128, compute_units: 32, ..LARGE };
        assert_eq!(gemm(&intel, [1, 4096, 4096, 4096]).0, tile(64, 64, 16, [4, 4]));
        assert!(all_tiles(&intel, MmaKind::Fma { slices: 1 }).iter().all(|tile| tile.subtile[0] <= 4));
    }

    #[test]
    fn a_tiny_gemm_is_not_split() {
        assert_eq!(gemm(&LARGE, [1, 64, 128, 784]).1, 784);
    }

    #[test]
    fn every_tile_has_one_with_its_bits_that_fits_4_kib_of_shared_memory() {
        for tile in TILES {
            assert_ne!(all_tiles(&GpuLimits { shared_bytes: 4096, ..LARGE }, tile.mma), [], "{tile}");
        }
    }

    #[test]
    fn a_thin_gemm_gets_a_thin_tile() {
        assert_eq!(gemm(&LARGE, [1, 1, 50_000, 768]).0.m, 4);
        assert_eq!(gemm(&LARGE, [256, 10_000, 1, 9]).0.n, 4);
    }

    #[test]
    fn long_rows_are_cut_only_when_they_are_few() {
        assert_eq!(row_chunk(&LARGE, 8192, 50_000), 50_000);
        assert!(row_chunk(&LARGE, 2, 50_000) <= 2048);
        assert_eq!(row_chunk(&LARGE, 2, 4000), 4000);
    }
}
