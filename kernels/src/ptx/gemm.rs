//! The hooks of `gemm.ptx`: its grid, its shared memory, and the registers of each role.

use minijinja::{Value, context};
use tefra_plan::hopper::{PANEL, SHARED_BYTES};
use tefra_plan::{BackendError, Gemm, GpuLimits, Implementation, Step};

use super::epilogue::Staging;
use super::operand::Operand;
use super::roles::WarpRoles;
use super::{BARRIER_BYTES, Hooks, KernelSpec, convolution, epilogue, unsupported};

const MOST_STAGES: usize = 8;

/// The rows of a band of tiles.
const BAND_ROWS: usize = 2048;

pub(super) fn gemm(
    hooks: &mut Hooks,
    step: &Step,
    product: &Gemm,
    limits: &GpuLimits,
) -> Result<KernelSpec, BackendError> {
    let tile = product.tile.filter(|tile| tile.fits(limits)).ok_or_else(|| unsupported(step, "that tile"))?;
    if product.chunk < product.k && !product.chunk.is_multiple_of(PANEL) {
        return Err(unsupported(step, "a split within a K step"));
    }
    let sums_columns = step.column_sums() == 0 || step.core.sums_columns(&step.axes, &step.body, limits);
    if !sums_columns || !Implementation::Hopper.accepts_epilogue(&step.body, &step.stores) {
        return Err(unsupported(step, "that epilogue"));
    }
    let [a, b] = match &product.conv {
        Some(shape) => convolution::operands(hooks, product, shape, tile),
        None => {
            [Operand::matrices(hooks, &product.a, [1, 2], tile.m), Operand::matrices(hooks, &product.b, [2, 1], tile.n)]
        }
    };
    let gathers = a.map.is_none() || b.map.is_none();
    let copied_bytes: usize = [&a, &b].into_iter().filter(|operand| operand.map.is_some()).map(Operand::bytes).sum();
    let (roles, staging) = (WarpRoles::new(tile, gathers), Staging::of(step, product.a.dtype));

    // The stages come first, then the buffers of the epilogue, and then the barriers.
    let (a_bytes, stage_bytes, buffer_bytes) = (a.bytes(), a.bytes() + b.bytes(), 2 * staging.bytes(tile));
    let stages = ((SHARED_BYTES - buffer_bytes) / (stage_bytes + 2 * BARRIER_BYTES)).min(MOST_STAGES);
    let full = stages * stage_bytes + buffer_bytes;

    let phased = product.conv.and_then(|shape| Some((shape, shape.phases()?)));
    let [phase_count, m, _] = phased.map_or([1, step.axes[1], 0], |(_, sizes)| sizes);
    let (row_tiles, column_tiles, band) = (m.div_ceil(tile.m), step.axes[2].div_ceil(tile.n), BAND_ROWS / tile.m);
    let tile_count = step.axes[0] * phase_count * row_tiles * column_tiles;
    let own: Value = context! {
        dtype => product.a.dtype.name(),
        tile_m => tile.m,
        tile_n => tile.n,
        down => tile.per_thread[0],
        along => tile.per_thread[1],
        roles => roles.hooks(),
        gathers,
        copied_bytes,
        stages,
        stage_bytes,
        full,
        empty => full + stages * BARRIER_BYTES,
        m => hooks.size(m),
        n => hooks.size(step.axes[2]),
        k => hooks.size(product.k),
        chunk => hooks.size(product.chunk),
        batch => hooks.divisor(product.batch),
        band,
        row_tiles => hooks.size(row_tiles),
        band_tiles => hooks.divisor(band.min(row_tiles) * column_tiles),
        slab_tiles => hooks.divisor(row_tiles * column_tiles),
        tile_count => hooks.size(tile_count),
        phases => phased.map(|(shape, _)| convolution::phases(hooks, &shape)),
        a => a.hooks(hooks, 0),
        b => b.hooks(hooks, a_bytes),
        epilogue => epilogue::epilogue(hooks, step, staging, tile, &roles),
    };
    Ok(KernelSpec {
        file: "gemm.ptx",
        hooks: own,
        blocks: tile_count.min(limits.compute_units),
        threads: roles.threads,
        shared_bytes: full + 2 * stages * BARRIER_BYTES,
    })
}
