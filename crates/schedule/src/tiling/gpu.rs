//! A GPU's choices.

use tefra_plan::{GpuLimits, Multiplier, Tile};

/// The invocations that one multiprocessor keeps resident.
const RESIDENT: usize = 2048;

/// The lanes of a row that is cut into parts, and of the longest rows that are not.
const PART_LANES: usize = 128;
const MOST_LANES: usize = 1024;

/// The longest sum that is left in one piece. A bound on the length is also one on the rounding error.
const LONGEST_PART: usize = 65_536;

/// The same for a product, where one invocation walks the whole depth. Lavapipe ends its loops after 65,535 turns.
const DEEPEST_PART: usize = 32_768;

/// The length of the parts of a scan.
pub const SCAN_CHUNK: usize = 1024;

/// Rows are cut only if they are too few to fill the device, and so long that a second kernel pays.
pub fn row_chunk(gpu: &GpuLimits, rows: usize, length: usize) -> usize {
    let resident = gpu.compute_units * RESIDENT;
    if length <= 4 * MOST_LANES || length <= LONGEST_PART && rows * MOST_LANES >= resident {
        return length;
    }
    let parts = (2 * resident).div_ceil(rows * PART_LANES);
    length.div_ceil(parts).next_multiple_of(PART_LANES).clamp(8 * PART_LANES, LONGEST_PART)
}

/// Long columns are always cut: a workgroup must take many side by side to read whole cache lines, and so has few
/// invocations for each.
pub fn column_chunk(length: usize) -> Option<usize> {
    (length > 4 * MOST_LANES).then_some(256)
}

/// About eight elements to a lane, so that the rows in flight stay in the cache between passes, or one where the rows
/// are too few to fill the device. There are few choices, since each is a pipeline.
pub fn lanes(gpu: &GpuLimits, rows: usize, length: usize, chunk: usize) -> usize {
    let few = 4 * rows * length <= gpu.compute_units * RESIDENT;
    match chunk {
        0..=8 => 4,
        9..=32 => 16,
        33..=256 if !few => 32,
        // A part is read once, and needs only enough lanes to be read in whole cache lines.
        _ if chunk <= 8 * PART_LANES || chunk < length => PART_LANES,
        _ if chunk <= 2048 => 256,
        _ => MOST_LANES,
    }
}

const fn tile(m: usize, n: usize, k: usize, per_thread: [usize; 2]) -> Tile {
    Tile { m, n, k, per_thread, multiplier: Multiplier::Fma }
}

/// Each is the fastest, or nearly, for some kind of product.
const TILES: [Tile; 12] = [
    tile(128, 64, 8, [8, 8]),
    tile(64, 64, 16, [8, 4]),
    tile(64, 64, 32, [4, 4]),
    tile(128, 32, 32, [4, 4]),
    tile(64, 32, 16, [4, 4]),
    tile(32, 64, 16, [4, 4]),
    tile(32, 32, 32, [2, 4]),
    tile(32, 32, 16, [2, 4]),
    tile(8, 16, 64, [1, 1]),
    tile(4, 32, 64, [1, 1]),
    tile(128, 4, 8, [4, 1]),
    tile(8, 8, 8, [1, 1]),
];

/// These are taken only where the tuner finds them faster.
const TUNED_TILES: [Tile; 4] =
    [tile(128, 128, 8, [8, 8]), tile(128, 64, 16, [8, 8]), tile(128, 64, 16, [8, 4]), tile(64, 64, 16, [4, 4])];

/// The cycles that a product of sizes `[batch, m, n, k]` is expected to take. The constants are fitted to the output of
/// the Vulkan back end's `tile_sweep` example.
fn cycles(units: usize, [batch, m, n, k]: [usize; 4], tile: Tile, chunk: usize) -> f64 {
    const LANES_PER_UNIT: f64 = 128.0;
    const PER_SHARED_READ: f64 = 2.2;
    const PER_STAGED_ELEMENT: f64 = 13.0;
    const PER_ROUND: f64 = 55.0;
    const PER_WORKGROUP: f64 = 600.0;
    const SECOND_KERNEL: f64 = 9000.0;
    const PER_PARTIAL_SUM: f64 = 0.25;

    let (parts, invocations) = (k.div_ceil(chunk), tile.invocations() as f64);
    let [down, along] = tile.per_thread.map(|size| size as f64);
    let depth = (down * along).max(PER_SHARED_READ * (down + along));
    let staged = ((tile.m + tile.n) * tile.k) as f64 / invocations;
    let one_invocation =
        chunk.div_ceil(tile.k) as f64 * (tile.k as f64 * depth + PER_STAGED_ELEMENT * staged + PER_ROUND);

    let workgroups = (tiles(tile, [batch, m, n]) * parts).div_ceil(units) as f64;
    let busiest_unit = workgroups * invocations / LANES_PER_UNIT * (one_invocation + PER_WORKGROUP);
    let summing = SECOND_KERNEL + PER_PARTIAL_SUM * (parts * batch * m * n) as f64 / units as f64;
    // A lone workgroup waits for its own loads and barriers; many hide each other's waits.
    (busiest_unit.powi(2) + one_invocation.powi(2)).sqrt() + if parts > 1 { summing } else { 0.0 }
}

pub fn tiles(tile: Tile, [batch, m, n]: [usize; 3]) -> usize {
    batch * m.div_ceil(tile.m) * n.div_ceil(tile.n)
}

/// The depth of parts that gives each multiprocessor so many workgroups, or with 0 the fewest parts.
pub fn split(gpu: &GpuLimits, [batch, m, n, k]: [usize; 4], tile: Tile, waves: usize) -> usize {
    let parts = (waves * gpu.compute_units / tiles(tile, [batch, m, n])).max(k.div_ceil(DEEPEST_PART));
    k.div_ceil(parts).next_multiple_of(tile.k).min(k)
}

/// The cheapest tile and depth of parts, among the splits that give each multiprocessor a whole number of workgroups.
pub fn product(gpu: &GpuLimits, sizes: [usize; 4]) -> (Tile, usize) {
    let splits = |tile: Tile| [0, 1, 2, 4].map(|waves| (tile, split(gpu, sizes, tile, waves)));
    let cost = |&(tile, chunk): &(Tile, usize)| cycles(gpu.compute_units, sizes, tile, chunk);
    let candidates = TILES.into_iter().filter(|tile| tile.fits(gpu)).flat_map(splits);
    candidates.min_by(|a, b| cost(a).total_cmp(&cost(b))).expect("the smallest tile fits every device")
}

/// Every tile that fits, with its cycles in parts of this depth.
pub fn costs(gpu: &GpuLimits, sizes: [usize; 4], chunk: usize) -> Vec<(Tile, f64)> {
    let fitting = TILES.into_iter().chain(TUNED_TILES).filter(|tile| tile.fits(gpu));
    fitting.map(|tile| (tile, cycles(gpu.compute_units, sizes, tile, chunk))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tiling::large::LARGE;

    #[test]
    fn a_large_product_gets_the_largest_tile_and_no_split_even_at_the_minimum_limits() {
        for gpu in [LARGE, GpuLimits::MINIMUM] {
            assert_eq!(product(&gpu, [1, 4096, 4096, 4096]), (TILES[0], 4096));
        }
    }

    #[test]
    fn a_deep_product_with_few_results_is_split_until_the_device_is_full() {
        let (tile, chunk) = product(&LARGE, [1, 32, 27, 65_536]);
        assert!(tiles(tile, [1, 32, 27]) * 65_536_usize.div_ceil(chunk) > LARGE.compute_units * 9 / 10);
    }

    #[test]
    fn a_thin_product_gets_a_thin_tile() {
        assert_eq!(product(&LARGE, [1, 1, 50_000, 768]).0.m, 4);
        assert_eq!(product(&LARGE, [256, 10_000, 1, 9]).0.n, 4);
    }

    #[test]
    fn long_rows_are_cut_only_when_they_are_few() {
        assert_eq!(row_chunk(&LARGE, 8192, 50_000), 50_000);
        assert!(row_chunk(&LARGE, 2, 50_000) <= 2048);
        assert_eq!(row_chunk(&LARGE, 2, 4000), 4000);
    }
}
