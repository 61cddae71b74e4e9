//! Tiles, partial sums and splits.
//!
//! Partial sums and splits set the order of sums. So these functions see sizes, dtypes and capabilities alone: a
//! layout, or what is fused nearby, depends on where a flush fell, and must not reach a result's bits.

mod attention;
mod cooperative;
mod cpu;
mod gpu;
mod hopper;
mod int8;
mod split_k;

pub use attention::attention;
pub use int8::{int8_path, int8_tile};
use tefra_graph::{ConvPass, DType};
use tefra_plan::{
    Capabilities, ConvShape, GpuLimits, KernelKind, MmaKind, Native, ROW_GROUP, RowReduction, Step, Tile,
};

/// How to reduce rows of at least two elements: in chunks of the given length, or else the best, which is at least 2.
pub fn rows(capabilities: &Capabilities, rows: usize, length: usize, chunk: Option<usize>) -> RowReduction {
    let (partials, chunk) = match &capabilities.gpu {
        Some(gpu) => {
            let chunk = chunk.unwrap_or_else(|| gpu::row_chunk(gpu, rows, length)).min(length);
            (gpu::partials(gpu, rows, length, chunk), chunk)
        }
        None => {
            let chunk = chunk.unwrap_or_else(|| cpu::row_chunk(rows, length)).min(length);
            (cpu::partials(chunk), chunk)
        }
    };
    RowReduction { partials, chunk, across: false }
}

/// The chunk length for a reduction over columns: one that keeps an axis after one that it reduces. Its rows are
/// usually adjacent in memory, though only the axes may count here.
pub fn column_chunk(capabilities: &Capabilities, length: usize) -> Option<usize> {
    capabilities.gpu.as_ref().and_then(|_| gpu::column_chunk(length))
}

/// Whether the `f32` sums of some columns start with one over each [`ROW_GROUP`] rows, which a neighbouring kernel can
/// take over. `are_last` says whether the columns are the last axes, as a row reduction's are.
pub fn sums_row_groups(capabilities: &Capabilities, [columns, rows]: [usize; 2], are_last: bool) -> bool {
    let Some(gpu) = &capabilities.gpu else { return false };
    let may_find_host = gpu.native == Native::Hopper || are_last && columns <= 1024;
    let is_large = columns >= 64 && columns * rows >= 1 << 21;
    is_large && (rows == ROW_GROUP || rows >= 1024 && rows.is_multiple_of(ROW_GROUP) && may_find_host)
}

/// Whether a matmul of sizes `[batch, m, n, k]` runs as a row reduction.
pub fn is_gemv(capabilities: &Capabilities, [_, m, n, k]: [usize; 4]) -> bool {
    capabilities.gpu.is_some() && m.min(n) == 1 && k >= 64
}

/// The tile, and the split-K partition size, for sizes `[batch, m, n, k]` and operands of a dtype.
pub fn select_gemm_kernel(
    capabilities: &Capabilities,
    sizes: [usize; 4],
    dtype: DType,
    conv: Option<&ConvShape>,
) -> (Option<Tile>, usize) {
    let (tile, chunk) = match &capabilities.gpu {
        Some(gpu) => {
            let (tile, chunk) = hopper::gemm(gpu, sizes, dtype, conv)
                .or_else(|| cooperative::gemm(gpu, sizes, dtype, conv))
                .unwrap_or_else(|| gpu::gemm(gpu, sizes));
            (Some(tile), chunk)
        }
        None => (None, cpu::gemm_chunk(sizes)),
    };
    (tile, chunk.min(sizes[3]))
}

/// The same for the `f32` GEMM of a recurrence. Its cell adds up the partitions itself, for each of `planes` results.
pub fn recurrent_gemm(capabilities: &Capabilities, sizes: [usize; 4], planes: usize) -> (Option<Tile>, usize) {
    const MAX_PARTIALS: usize = 16;
    capabilities.gpu.as_ref().map_or((None, sizes[3]), |gpu| {
        let (tile, chunk) = gpu::gemm_in_loop(gpu, sizes, MAX_PARTIALS / planes);
        (Some(tile), chunk)
    })
}

/// The pixels in each partition of a depthwise convolution's weight gradient, or `None` if it runs as a GEMM.
pub fn depthwise_chunk(capabilities: &Capabilities, shape: &ConvShape) -> Option<usize> {
    let (groups, [m, n, k]) = (shape.conv.groups as usize, shape.gemm_sizes());
    if groups == 1 || shape.input[2] != groups || shape.output[2] != groups {
        return None;
    }
    let chunk = match &capabilities.gpu {
        Some(gpu) => gpu::depthwise_chunk(gpu, shape)?,
        None => cpu::gemm_chunk([groups, m, n, k]),
    };
    Some(if shape.conv.pass == ConvPass::WeightGrad { chunk.min(k) } else { k })
}

/// The tiles that leave a GEMM step's bits unchanged, with their expected cycles, cheapest first. Other steps have
/// none.
pub fn alternatives(gpu: &GpuLimits, step: &Step) -> Vec<(Tile, f64)> {
    let KernelKind::Gemm(gemm) = &step.kind else { return Vec::new() };
    let sizes = [gemm.batch, step.axes[1], step.axes[2], gemm.k];
    let phased = split_k::by_phases(sizes, gemm.conv.as_ref()).unwrap_or(sizes);
    let (tiles, sizes, cycles): (_, _, split_k::CostModel) = match gemm.tile.map(|tile| tile.mma) {
        Some(MmaKind::Wgmma) => (tefra_plan::hopper::gemm_tiles().collect(), phased, hopper::cycles),
        Some(MmaKind::Matrices(matrix)) => (cooperative::all_tiles(gpu, matrix.shape), phased, cooperative::cycles),
        Some(mma) => (gpu::all_tiles(gpu, mma), sizes, gpu::cycles),
        None => return Vec::new(),
    };
    let mut costs: Vec<_> =
        tiles.into_iter().map(|tile| (tile, cycles(gpu.compute_units, sizes, tile, gemm.chunk))).collect();
    costs.sort_by(|a, b| a.1.total_cmp(&b.1));
    costs
}

/// The same without the cycles.
pub fn tile_candidates(gpu: &GpuLimits, step: &Step) -> Vec<Tile> {
    alternatives(gpu, step).into_iter().map(|(tile, _)| tile).collect()
}

/// Whether a scatter of so many rows leaves its indices unsorted. On the CPU, both ways give the same bits.
pub fn scatters_in_one_pass(capabilities: &Capabilities, sources: usize, width: usize) -> bool {
    capabilities.gpu.is_none() && width <= 16 && sources >= 256
}

/// The length of the chunks of a scan.
pub fn scan_chunk(capabilities: &Capabilities, rows: usize, length: usize) -> usize {
    length.min(if capabilities.gpu.is_some() { gpu::SCAN_CHUNK } else { cpu::scan_chunk(rows) })
}

/// A GPU like an H100.
#[cfg(test)]
pub mod large {
    use tefra_graph::DType;
    use tefra_plan::{GpuLimits, MatrixShape, MatrixShapes, Native};

    pub const SHAPE: MatrixShape = MatrixShape::new(DType::BF16, [16; 3]);
    pub const LARGE: GpuLimits = GpuLimits {
        workgroup_invocations: 1024,
        shared_bytes: 49_152,
        compute_units: 132,
        subgroup_width: Some(32),
        matrices: MatrixShapes::NONE.with(SHAPE),
        ..GpuLimits::MINIMUM
    };
    pub const HOPPER: GpuLimits = GpuLimits { native: Native::Hopper, ..LARGE };
}
