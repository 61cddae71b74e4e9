//! Products of half operands on tensor cores. Their operands come through the hooks of the plain kernel.

use tefra_plan::{BackendError, Gemm, MatrixTile, Sizes, Tile, Ty};

use crate::expr;
use crate::gemm::{Reading, groups_in_flight};
use crate::source::{Dispatch, Source};
use crate::template::{fill, glsl};

/// Goes on from the sizes and hooks that all products have.
pub(crate) fn product(
    source: &mut Source<'_>,
    product: &Gemm,
    (tile, matrix): (Tile, MatrixTile),
    [mut a, mut b]: [Reading; 2],
) -> Result<Dispatch, BackendError> {
    let (step, shape) = (source.step, matrix.shape);
    if [product.a.dtype, product.b.dtype] != [shape.operands; 2] {
        return Err(BackendError::Unsupported(format!(
            "a product of {} and {} cannot run on matrices of {}",
            product.a.dtype, product.b.dtype, shape.operands
        )));
    }
    source.matrices(shape);
    source.require("GL_EXT_shader_16bit_storage");
    source.define_each_step();

    let width = expr::width(step);
    let turns = (shape.m * tile.per_thread[1] / width).div_ceil(matrix.subgroup);
    let batch = groups_in_flight(source, width, turns.min(4));
    let [panel_a, panel_b] = [tile.m, tile.n].map(|lines| tile.panel_bytes(lines) / Tile::VECTOR_BYTES);
    source.constants([
        ("TILE_M", tile.m),
        ("TILE_N", tile.n),
        ("TILE_K", tile.k),
        ("SHARE_M", tile.per_thread[0]),
        ("SHARE_N", tile.per_thread[1]),
        ("STAGES", matrix.stages),
        ("STAGE", panel_a + panel_b),
        ("POOL", tile.shared_bytes() / Tile::VECTOR_BYTES),
        ("BATCH", batch),
    ]);

    let phased = product.conv.and_then(|conv| Some((conv.phases()?, conv.output[2] / product.batch)));
    // Every depth at which a sum may end is a multiple of `grain`, or of the chunk.
    let ([phases, lines, _], grain) = phased.unwrap_or(([1, step.axes[1], 0], product.k));
    if phased.is_some() {
        a.hooks = ["y_cell", "y_phase_tap", "y_phase_locate"].map(String::from);
        b.hooks[1] = "w_phase_tap".into();
    }
    source.define("PHASED", u8::from(phased.is_some()));
    source.size("LINES", lines);
    let chunk = product.chunk.min(product.k);
    let whole_rounds = chunk.is_multiple_of(tile.k) && grain.is_multiple_of(tile.k);
    source.define("WHOLE_ROUNDS", whole_rounds && source.sizes == Sizes::Specialized);
    let whole_tiles = phased.is_none() && lines.is_multiple_of(tile.m) && step.axes[2].is_multiple_of(tile.n);
    let whole_batches = (shape.m * tile.per_thread[1] / width).is_multiple_of(batch * matrix.subgroup);
    source.define("WHOLE_TILES", whole_tiles && whole_batches && source.sizes == Sizes::Specialized);
    source.push(glsl!("parts/phases.glsl"));
    source.push(glsl!("parts/pool.glsl"));

    for (name, access, reading, [side, lines, rows_are_deep], base) in
        [("a", &product.a, a, ["TILE_M", "LINES", "true"], 0), ("b", &product.b, b, ["TILE_N", "N", "false"], panel_a)]
    {
        let hooks = [
            ("name", name),
            ("side", side),
            ("lines", lines),
            ("rowsaredeep", rows_are_deep),
            ("base", &format!("{base}u")),
            ("run", &reading.run(8, chunk).to_string()),
            ("deep", if reading.deep { "true" } else { "false" }),
            ("byline", &reading.hooks[0]),
            ("bydepth", &reading.hooks[1]),
            ("locate", &reading.hooks[2]),
            ("buffer", &source.address(access.buffer)),
        ];
        source.push(&fill(glsl!("parts/panel.glsl"), &hooks));
    }
    source.body(width, Some(Ty::F32));
    source.push(glsl!("matrix_product.comp"));
    let workgroups = step.axes[0] * phases * lines.div_ceil(tile.m) * step.axes[2].div_ceil(tile.n);
    Ok(Dispatch { workgroups, invocations: tile.invocations(), subgroup: Some(matrix.subgroup) })
}
