//! Which kernel runs a pass of an attention.

use tefra_graph::DType;
use tefra_plan::hopper::{self, FlashTile};
use tefra_plan::{AttentionKernel, AttentionPass, AttentionSizes, Capabilities, GpuLimits, ScoreTile, SoftmaxLayout};

/// The most keys that one workgroup takes for a single query. A bound on the length is also one on the rounding error.
const MAX_CHUNK: usize = 8192;

pub fn attention(
    capabilities: &Capabilities,
    pass: AttentionPass,
    sizes: &AttentionSizes,
    dtype: DType,
    op: tefra_graph::Attention,
) -> AttentionKernel {
    match &capabilities.gpu {
        None => AttentionKernel::Blocked,
        Some(gpu) if sizes.queries == 1 && pass == AttentionPass::Forward => decode(gpu, sizes),
        Some(gpu) if hopper::supports_attention(gpu, sizes, dtype).is_ok() => {
            AttentionKernel::Wgmma(FlashTile::of(pass, sizes, op))
        }
        Some(gpu) => {
            cooperative(gpu, pass, sizes, dtype).unwrap_or_else(|| AttentionKernel::Tiles(tile(gpu, pass, sizes)))
        }
    }
}

/// The keys are split only if the heads are too few to fill the device, and so long that a second kernel pays.
fn decode(gpu: &GpuLimits, sizes: &AttentionSizes) -> AttentionKernel {
    let threads = if gpu.workgroup_invocations >= 256 { 256 } else { 128 };
    let splits = if sizes.keys <= 2 * threads { 1 } else { (2 * gpu.compute_units).div_ceil(sizes.heads) };
    let chunk = sizes.keys.div_ceil(splits).next_multiple_of(threads).min(MAX_CHUNK).min(sizes.keys);
    AttentionKernel::Decode { threads, chunk }
}

/// The largest tile that still gives each multiprocessor two workgroups, and whose accumulators fit in registers.
fn tile(gpu: &GpuLimits, pass: AttentionPass, sizes: &AttentionSizes) -> ScoreTile {
    const SMALLEST: ScoreTile = ScoreTile { m: 16, n: 32 };
    // Less work than this does not repay compiling a large tile, on any device.
    const FEW_WORKGROUPS: usize = 128;
    // A quarter of the registers hold results, and an eighth scores. Where they are few, scores get half of that share.
    let max_sums = gpu.registers / 4 * ScoreTile::THREADS;
    let max_scores = if gpu.is_short_of_registers() { 32 * 32 } else { 64 * 64 };
    let [heads, rows] = sizes.resident_rows(pass);
    let (results, streamed) = if pass == AttentionPass::KeyValueGrad { (2, sizes.queries) } else { (1, sizes.keys) };
    let columns = results * sizes.max_head_dim().min(ScoreTile::MAX_SLICE);
    let suits = |tile: &ScoreTile| {
        let fills = rows > tile.m / 2 && heads * rows.div_ceil(tile.m) >= (2 * gpu.compute_units).max(FEW_WORKGROUPS);
        let is_used = streamed > tile.n / 2 && (fills || tile.m == SMALLEST.m);
        is_used && tile.fits(gpu) && tile.m * columns <= max_sums && tile.m * tile.n <= max_scores
    };
    let tiles = [(64, 64), (32, 64), (32, 32), (16, 64)].map(|(m, n)| ScoreTile { m, n });
    tiles.into_iter().find(suits).unwrap_or(SMALLEST)
}

/// Four subgroups to a workgroup, and as many streamed rows in a block as registers and shared memory allow.
fn cooperative(gpu: &GpuLimits, pass: AttentionPass, sizes: &AttentionSizes, dtype: DType) -> Option<AttentionKernel> {
    // Gradients must recompute the scores of the forward pass, which for a single query has no matrices.
    // Its resident rows and its results stay in registers as matrices, and on Xe2 that takes two to four times as many as there are.
    let shape = gpu.matrices.get(dtype).filter(|_| sizes.queries > 1 && !gpu.is_short_of_registers())?;
    let scores = SoftmaxLayout::best(gpu, shape);
    let is_crowded =
        pass == AttentionPass::KeyValueGrad && scores == SoftmaxLayout::PerThread || sizes.max_head_dim() > 64;
    let most = if is_crowded { 2 } else { 4 };
    let tiles = [4, 2].into_iter().filter(|&count| count <= most);
    let mut tiles = tiles.map(|count| ScoreTile { m: 4 * shape.m, n: count * shape.n });
    let tile = tiles.find(|tile| tile.fits_matrices(gpu, shape, sizes))?;
    Some(AttentionKernel::Matrices(tile, shape, scores))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tiling::large::LARGE;

    const PASSES: [AttentionPass; 3] = [AttentionPass::Forward, AttentionPass::QueryGrad, AttentionPass::KeyValueGrad];

    fn sizes(heads: usize, queries: usize, keys: usize, head_dim: usize) -> AttentionSizes {
        AttentionSizes { heads, group: 1, queries, keys, head_dim, value_dim: head_dim }
    }

    #[test]
    fn all_passes_use_tensor_cores_up_to_a_head_dim_of_128_and_only_in_their_dtype() {
        for pass in PASSES {
            for head_dim in 1..=130 {
                let kernel = cooperative(&LARGE, pass, &sizes(96, 1024, 1024, head_dim), DType::BF16);
                assert_eq!(kernel.is_some(), head_dim <= 128, "{pass:?} at head dim {head_dim}");
            }
            assert_eq!(cooperative(&LARGE, pass, &sizes(96, 1024, 1024, 64), DType::F32), None);
        }
    }

    #[test]
    fn a_small_attention_gets_small_tiles_and_every_tile_fits_the_minimum_limits() {
        for pass in PASSES {
            assert_eq!(tile(&LARGE, pass, &sizes(48, 64, 64, 32)), ScoreTile { m: 16, n: 64 });
            assert_eq!(tile(&LARGE, pass, &sizes(96, 1024, 1024, 64)), ScoreTile { m: 64, n: 64 });
            for sizes in [sizes(1, 2, 2, 1), sizes(96, 1024, 1024, 64), sizes(4, 4096, 4096, 512)] {
                assert!(tile(&GpuLimits::MINIMUM, pass, &sizes).fits(&GpuLimits::MINIMUM));
            }
        }
    }

    #[test]
    fn a_long_cache_is_split_only_among_few_heads() {
        let chunked = |chunk| AttentionKernel::Decode { threads: 256, chunk };
        assert_eq!(decode(&LARGE, &sizes(12, 1, 512, 64)), chunked(512));
        assert_eq!(decode(&LARGE, &sizes(12, 1, 4096, 64)), chunked(256));
        assert_eq!(decode(&LARGE, &sizes(768, 1, 4096, 64)), chunked(4096));
    }
}
