//! GEMMs of half operands on cooperative matrices. Their operands are read through the same hooks as the SIMT kernel's.

use tefra_plan::{BackendError, Gemm, MatrixTile, Tile, Ty};

use crate::expr;
use crate::gemm::{OperandLoader, groups_in_flight};
use crate::source::{LaunchConfig, ShaderBuilder};
use crate::template::{fill, glsl};

/// Continues from [`crate::gemm::declare`].
pub(crate) fn gemm(
    source: &mut ShaderBuilder<'_>,
    gemm: &Gemm,
    (tile, matrix): (Tile, MatrixTile),
    [mut a, mut b]: [OperandLoader; 2],
) -> Result<LaunchConfig, BackendError> {
    let (step, shape) = (source.step, matrix.shape);
    if [gemm.a.dtype, gemm.b.dtype] != [shape.operands; 2] {
        return Err(BackendError::Unsupported(format!(
            "a GEMM of {} and {} cannot run on matrices of {}",
            gemm.a.dtype, gemm.b.dtype, shape.operands
        )));
    }
    source.matrices(shape);
    source.require("GL_EXT_shader_16bit_storage");
    source.define_each_step();

    let width = expr::width(step);
    let turns = (shape.m * tile.subtile[1] / width).div_ceil(matrix.subgroup);
    let batch = groups_in_flight(source, width, turns.min(4));
    let [a_vectors, b_vectors] = [tile.m, tile.n].map(|mn_size| tile.operand_tile_bytes(mn_size) / Tile::VECTOR_BYTES);
    source.constants([
        ("TILE_M", tile.m),
        ("TILE_N", tile.n),
        ("TILE_K", tile.k),
        ("WARP_M", tile.subtile[0]),
        ("WARP_N", tile.subtile[1]),
        ("STAGES", matrix.stages),
        ("STAGE", a_vectors + b_vectors),
        ("SMEM_VECTORS", tile.shared_bytes() / Tile::VECTOR_BYTES),
        ("IN_FLIGHT", batch),
    ]);

    let phased = gemm.conv.and_then(|conv| Some((conv.phases()?, conv.output[2] / gemm.batch)));
    // Every K at which a sum may end is a multiple of `grain`, or of the split-K partition.
    let ([phases, mn_size, _], grain) = phased.unwrap_or(([1, step.axes[1], 0], gemm.k));
    if phased.is_some() {
        a.hooks = ["y_cell", "y_phase_tap", "y_phase_locate"].map(String::from);
        b.hooks[1] = "w_phase_tap".into();
    }
    source.define("PHASED", u8::from(phased.is_some()));
    source.size("PHASE_ROWS", mn_size);
    let chunk = gemm.chunk.min(gemm.k);
    let even_k = chunk.is_multiple_of(tile.k) && grain.is_multiple_of(tile.k);
    source.define("EVEN_K", even_k && source.knows(gemm.k));
    let even_mn = phased.is_none() && mn_size.is_multiple_of(tile.m) && step.axes[2].is_multiple_of(tile.n);
    let whole_batches = (shape.m * tile.subtile[1] / width).is_multiple_of(batch * matrix.subgroup);
    source.define("EVEN_MN", even_mn && whole_batches && source.knows(mn_size) && source.knows(step.axes[2]));
    source.push(glsl!("include/phases.glsl"));
    source.push(glsl!("include/cooperative_smem.glsl"));

    for (name, access, loader, [tile_mn, mn_size, is_a], base) in
        [("a", &gemm.a, a, ["TILE_M", "PHASE_ROWS", "true"], 0), ("b", &gemm.b, b, ["TILE_N", "N", "false"], a_vectors)]
    {
        let hooks = [
            ("name", name),
            ("tilemn", tile_mn),
            ("mnsize", mn_size),
            ("isa", is_a),
            ("base", &format!("{base}u")),
            ("vector", &loader.vector_width(8, chunk).to_string()),
            ("kmajor", if loader.k_major { "true" } else { "false" }),
            ("bymn", &loader.hooks[0]),
            ("byk", &loader.hooks[1]),
            ("locate", &loader.hooks[2]),
            ("buffer", &source.address(access.buffer)),
        ];
        source.push(&fill(glsl!("include/cooperative_operand.glsl"), &hooks));
    }
    source.emit_epilogue(width, Some(Ty::F32));
    source.push(glsl!("gemm_cooperative.comp"));
    let workgroups = step.axes[0] * phases * mn_size.div_ceil(tile.m) * step.axes[2].div_ceil(tile.n);
    Ok(LaunchConfig { workgroups, threads: tile.threads(), subgroup: Some(matrix.subgroup) })
}
