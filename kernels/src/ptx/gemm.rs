//! The hooks of `gemm.ptx`: its grid, its shared memory, and the registers of each role.

use minijinja::{Value, context};
use tefra_plan::hopper::{ATOM, SHARED_BYTES};
use tefra_plan::{BackendError, Gemm, GpuLimits, Implementation, Step};

use super::epilogue::Staging;
use super::operand::Operand;
use super::roles::WarpRoles;
use super::{BARRIER_BYTES, Hooks, KernelSpec, convolution, epilogue, unsupported};

const MAX_STAGES: usize = 8;

/// The rows in a group of tiles, which run together in order to share the L2 cache.
const GROUP_ROWS: usize = 2048;

pub(super) fn gemm(
    hooks: &mut Hooks,
    step: &Step,
    gemm: &Gemm,
    limits: &GpuLimits,
) -> Result<KernelSpec, BackendError> {
    let tile = gemm.tile.filter(|tile| tile.fits(limits)).ok_or_else(|| unsupported(step, "that tile"))?;
    if gemm.chunk < gemm.k && !gemm.chunk.is_multiple_of(ATOM) {
        return Err(unsupported(step, "a split within a K step"));
    }
    let sums_columns = step.column_sums() == 0 || step.kind.sums_columns(&step.axes, &step.expr, limits);
    if !sums_columns || !Implementation::Hopper.accepts_epilogue(&step.expr, &step.stores) {
        return Err(unsupported(step, "that epilogue"));
    }
    let [a, b] = match &gemm.conv {
        Some(shape) => convolution::operands(hooks, gemm, shape, tile),
        None => [Operand::matrices(hooks, &gemm.a, [1, 2], tile.m), Operand::matrices(hooks, &gemm.b, [2, 1], tile.n)],
    };
    let gathers = a.map.is_none() || b.map.is_none();
    let copied_bytes: usize = [&a, &b].into_iter().filter(|operand| operand.map.is_some()).map(Operand::bytes).sum();
    let (roles, staging) = (WarpRoles::new(tile, gathers), Staging::of(step, gemm.a.dtype));

    // The stages come first, then the buffers of the epilogue, and then the barriers.
    let (a_bytes, stage_bytes, buffer_bytes) = (a.bytes(), a.bytes() + b.bytes(), 2 * staging.bytes(tile));
    let stages = ((SHARED_BYTES - buffer_bytes) / (stage_bytes + 2 * BARRIER_BYTES)).min(MAX_STAGES);
    let full = stages * stage_bytes + buffer_bytes;

    let phased = gemm.conv.and_then(|shape| Some((shape, shape.phases()?)));
    let [phase_count, m, _] = phased.map_or([1, step.axes[1], 0], |(_, sizes)| sizes);
    let (row_tiles, column_tiles, group_m) = (m.div_ceil(tile.m), step.axes[2].div_ceil(tile.n), GROUP_ROWS / tile.m);
    let tile_count = step.axes[0] * phase_count * row_tiles * column_tiles;
    let own: Value = context! {
        dtype => gemm.a.dtype.name(),
        tile_m => tile.m,
        tile_n => tile.n,
        wg_m => tile.subtile[0],
        wg_n => tile.subtile[1],
        roles => roles.hooks.clone(),
        gathers,
        copied_bytes,
        stages,
        stage_bytes,
        full,
        empty => full + stages * BARRIER_BYTES,
        m => hooks.size(m),
        n => hooks.size(step.axes[2]),
        k => hooks.size(gemm.k),
        chunk => hooks.size(gemm.chunk),
        batch => hooks.divisor(gemm.batch),
        group_m,
        row_tiles => hooks.size(row_tiles),
        group_tiles => hooks.divisor(group_m.min(row_tiles) * column_tiles),
        split_tiles => hooks.divisor(row_tiles * column_tiles),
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
