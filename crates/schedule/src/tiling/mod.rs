//! Tiles, lanes and splits.
//!
//! Lanes and splits set the order of sums. So these functions see sizes, dtypes and capabilities alone: a layout, or
//! what is fused nearby, depends on where a flush fell, and must not reach a result's bits.

mod attention;
mod cpu;
mod gpu;
mod int8;
mod matrices;

pub use attention::attention;
pub use int8::int8_tile;
use tefra_graph::DType;
use tefra_plan::{Capabilities, ConvShape, Core, GpuLimits, Rows, Step, Tile};

/// How to reduce rows of at least two elements; in parts of a given length, or else of the best one, which is at least 2.
pub fn rows(capabilities: &Capabilities, rows: usize, length: usize, chunk: Option<usize>) -> Rows {
    let (lanes, chunk) = match &capabilities.gpu {
        Some(gpu) => {
            let chunk = chunk.unwrap_or_else(|| gpu::row_chunk(gpu, rows, length)).min(length);
            (gpu::lanes(gpu, rows, length, chunk), chunk)
        }
        None => {
            let chunk = chunk.unwrap_or_else(|| cpu::row_chunk(rows, length)).min(length);
            (cpu::lanes(chunk), chunk)
        }
    };
    Rows { lanes, chunk, across: false }
}

/// The parts for a reduction that keeps an axis behind one that it reduces. Its rows usually lie side by side in memory,
/// though only the axes may count here.
pub fn column_chunk(capabilities: &Capabilities, length: usize) -> Option<usize> {
    capabilities.gpu.as_ref().and_then(|_| gpu::column_chunk(length))
}

/// The tile, and the depth of each part, for sizes `[batch, m, n, k]` and operands of a dtype.
pub fn product(
    capabilities: &Capabilities,
    sizes: [usize; 4],
    dtype: DType,
    conv: Option<&ConvShape>,
) -> (Option<Tile>, usize) {
    let (tile, chunk) = match &capabilities.gpu {
        Some(gpu) => {
            let (tile, chunk) = matrices::product(gpu, sizes, dtype, conv).unwrap_or_else(|| gpu::product(gpu, sizes));
            (Some(tile), chunk)
        }
        None => (None, cpu::product_chunk(sizes)),
    };
    (tile, chunk.min(sizes[3]))
}

/// The tiles that give a product's step the bits that it has, each with its expected cycles, the cheapest first. Any
/// other step has none.
pub fn alternatives(gpu: &GpuLimits, step: &Step) -> Vec<(Tile, f64)> {
    let Core::Product(product) = &step.core else { return Vec::new() };
    let sizes = [product.batch, step.axes[1], step.axes[2], product.k];
    let mut costs: Vec<_> = match product.tile.and_then(|tile| tile.matrix) {
        Some(matrix) => matrices::costs(gpu, sizes, matrix.shape, product.conv.as_ref(), product.chunk),
        None => gpu::costs(gpu, sizes, product.chunk),
    };
    costs.sort_by(|a, b| a.1.total_cmp(&b.1));
    costs
}

/// The same without the cycles.
pub fn tile_candidates(gpu: &GpuLimits, step: &Step) -> Vec<Tile> {
    alternatives(gpu, step).into_iter().map(|(tile, _)| tile).collect()
}

/// The length of the parts of a scan.
pub fn scan_chunk(capabilities: &Capabilities, rows: usize, length: usize) -> usize {
    length.min(if capabilities.gpu.is_some() { gpu::SCAN_CHUNK } else { cpu::scan_chunk(rows) })
}

/// A GPU like an H100.
#[cfg(test)]
mod large {
    use tefra_graph::DType;
    use tefra_plan::{GpuLimits, MatrixShape, MatrixShapes};

    pub const SHAPE: MatrixShape = MatrixShape::new(DType::BF16, [16; 3]);
    pub const LARGE: GpuLimits = GpuLimits {
        workgroup_invocations: 1024,
        shared_bytes: 49_152,
        compute_units: 132,
        subgroup_width: Some(32),
        matrices: MatrixShapes::NONE.with(SHAPE),
        ..GpuLimits::MINIMUM
    };
}
