//! The search for a GEMM's tile and split-K partition size, which the three kinds of GEMM kernel share.

use tefra_plan::{ConvShape, GpuLimits, MmaKind, Tile};

/// The cycles that a GEMM of sizes `[batch, m, n, k]` takes on so many multiprocessors, by tile and partition size.
pub type CostModel = fn(usize, [usize; 4], Tile, usize) -> f64;

pub fn tiles(tile: Tile, [batch, m, n]: [usize; 3]) -> usize {
    batch * m.div_ceil(tile.m) * n.div_ceil(tile.n)
}

/// The sizes of what a kernel on tensor cores multiplies, if it goes by phases.
pub fn by_phases([batch, _, n, _]: [usize; 4], conv: Option<&ConvShape>) -> Option<[usize; 4]> {
    conv?.phases().map(|[phases, rows, depth]| [batch * phases, rows, n, depth])
}

/// The cheapest tile and partition size. Each of `waves` stands for the split that gives each multiprocessor so many
/// workgroups, and 0 for the fewest partitions. `phased` has the sizes of a GEMM that goes by phases.
pub fn cheapest(
    gpu: &GpuLimits,
    (sizes @ [batch, m, n, k], phased): ([usize; 4], Option<[usize; 4]>),
    candidates: impl Iterator<Item = Tile>,
    waves: &[usize],
    cycles: CostModel,
) -> Option<(Tile, usize)> {
    // Phases differ in K, so split-K would leave workgroups without work.
    let waves = if phased.is_some() { &[0] } else { waves };
    let split = |tile: Tile, waves: usize| {
        // The longest sum in one piece bounds the rounding error. Lavapipe ends a loop after 65,535 iterations.
        let longest = if tile.mma == MmaKind::Wgmma { 65_536 } else { 32_768 };
        let splits = (waves * gpu.compute_units / tiles(tile, [batch, m, n])).max(k.div_ceil(longest));
        (tile, k.div_ceil(splits).next_multiple_of(tile.k).min(k))
    };
    let cost = |&(tile, chunk): &(Tile, usize)| cycles(gpu.compute_units, phased.unwrap_or(sizes), tile, chunk);
    let all = candidates.flat_map(|tile| waves.iter().map(move |&waves| split(tile, waves)));
    all.min_by(|a, b| cost(a).total_cmp(&cost(b)))
}
