//! Int8 GEMMs: a kernel for cooperative matrices, a SIMT one, and one for GEMV-like shapes.

use tefra_graph::DType;
use tefra_plan::{Access, BackendError, Int8Gemm, Int8Path, Offset, Ty};

use crate::source::{LaunchConfig, ShaderBuilder};
use crate::template::{fill, glsl};

pub(crate) fn gemm(source: &mut ShaderBuilder<'_>, gemm: &Int8Gemm) -> Result<LaunchConfig, BackendError> {
    let sizes @ [batch, m, n] = [0, 1, 2].map(|axis| source.step.axes[axis]);
    for (name, size) in [("BATCH_COUNT", batch), ("M", m), ("N", n), ("K", gemm.k)] {
        source.size(name, size);
    }
    let [a_signed, b_signed] = [&gemm.a, &gemm.b].map(|operand| operand.dtype == DType::I8);
    source.define_each_step();
    source.define("A_SIGNED", a_signed);
    source.define("B_SIGNED", b_signed);
    source.define("SCALED", u8::from(gemm.scales.is_some()));
    if let Some(group) = gemm.group() {
        source.define("GROUP", group);
    }
    let scales = |at: usize| gemm.scales.as_ref().map(|scales| &scales[at]);
    operand(source, ["a", "M"], &gemm.a, scales(0), [1, 2]);
    operand(source, ["b", "N"], &gemm.b, scales(1), [2, 1]);
    source.emit_epilogue(1, Some(if gemm.scales.is_some() { Ty::F32 } else { Ty::I32 }));

    if gemm.path == Int8Path::Matrices {
        let lacking = || BackendError::Unsupported(format!("there are no cooperative matrices of {}", gemm.b.dtype));
        let (shape, tile) = source.limits.int8_matrices(gemm.b.dtype).zip(gemm.tile).ok_or_else(lacking)?;
        source.constants([("TILE_M", tile.m), ("TILE_N", tile.n), ("TILE_K", tile.k)]);
        source.constants([("MATRICES_M", tile.subtile[0]), ("MATRICES_N", tile.subtile[1])]);
        source.matrices(shape);
        source.push(glsl!("int8_cooperative.comp"));
        let subgroup = source.limits.subgroup_width;
        return Ok(LaunchConfig { workgroups: tile.count(sizes), threads: tile.threads, subgroup });
    }
    source.define("DOT_INSTRUCTION", u8::from(gemm.path == Int8Path::Dot));
    if gemm.path == Int8Path::Dot {
        source.require("GL_EXT_spirv_intrinsics");
    }
    let opcode = match (a_signed, b_signed) {
        (true, true) => spirv::Op::SDot,
        (false, false) => spirv::Op::UDot,
        _ => spirv::Op::SUDot,
    };
    source.define("DOT_OPCODE", opcode as usize);
    source.push(glsl!("include/int8_dot.glsl"));
    let Some(tile) = gemm.tile else { return Ok(gemv(source, gemm, sizes)) };
    let [thread_m, thread_n] = tile.subtile;
    source.constants([("TILE_M", tile.m), ("TILE_N", tile.n), ("THREAD_M", thread_m), ("THREAD_N", thread_n)]);
    source.push(glsl!("int8_gemm.comp"));
    Ok(LaunchConfig { workgroups: tile.count(sizes), threads: tile.threads, subgroup: None })
}

/// Declares an operand's functions, given which of its axes are M or N, and K.
fn operand(
    source: &mut ShaderBuilder<'_>,
    names: [&str; 2],
    access: &Access,
    scales: Option<&Access>,
    axes: [usize; 2],
) {
    let [mn_axis, k_axis] = axes;
    let by_mn = source.offset_expr(&access.offset, [(&access.axes[0], "batch"), (&access.axes[mn_axis], "mn")]);
    let by_k = source.offset_expr(&Offset::default(), [(&access.axes[k_axis], "k")]);
    let (scales, scale) = scales.map_or_else(Default::default, |Access { buffer, offset, axes, .. }| {
        let axis_strides = [(&axes[0], "batch"), (&axes[mn_axis], "mn"), (&axes[k_axis], "group")];
        (source.address(*buffer), source.offset_expr(offset, axis_strides))
    });
    let width = [16, 4].into_iter().find(|&width| access.is_vector(k_axis, width)).unwrap_or(1);
    let hooks = [
        ("name", names[0]),
        ("mnsize", names[1]),
        ("vector", &width.to_string()),
        ("bymn", &by_mn),
        ("byk", &by_k),
        ("buffer", &source.address(access.buffer)),
        ("scales", &scales),
        ("scale", &scale),
    ];
    source.push(&fill(glsl!("include/int8_operand.glsl"), &hooks));
}

fn gemv(source: &mut ShaderBuilder<'_>, gemm: &Int8Gemm, sizes: [usize; 3]) -> LaunchConfig {
    let slice = gemm.group().unwrap_or(if gemm.k <= 256 { 16 } else { 64 });
    let (row_threads, threads) = (if gemm.k <= 4 * slice { 1 } else { 16 }, source.default_threads());
    source.constants([("SLICE", slice), ("ROW_THREADS", row_threads)]);
    source.push(glsl!("int8_gemv.comp"));
    LaunchConfig::covering(sizes.iter().product(), threads / row_threads, threads)
}
