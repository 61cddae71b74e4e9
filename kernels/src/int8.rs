//! Products of 8-bit integers: a kernel for cooperative matrices, one for tiles of words, and one for thin results.

use tefra_graph::DType;
use tefra_plan::{Access, BackendError, Int8Path, Int8Product, Offset, Ty};

use crate::source::{Dispatch, Source};
use crate::template::{fill, glsl};

pub(crate) fn product(source: &mut Source<'_>, product: &Int8Product) -> Result<Dispatch, BackendError> {
    let sizes @ [batch, m, n] = [0, 1, 2].map(|axis| source.step.axes[axis]);
    for (name, size) in [("PRODUCTS", batch), ("M", m), ("N", n), ("K", product.k)] {
        source.size(name, size);
    }
    let [a_signed, b_signed] = [&product.a, &product.b].map(|operand| operand.dtype == DType::I8);
    source.define_each_step();
    source.define("A_SIGNED", a_signed);
    source.define("B_SIGNED", b_signed);
    source.constant("SCALED", product.scales.is_some().into());
    if let Some(group) = product.group() {
        source.constant("GROUP", group);
    }
    let scales = |at: usize| product.scales.as_ref().map(|scales| &scales[at]);
    operand(source, ["a", "M"], &product.a, scales(0), [1, 2]);
    operand(source, ["b", "N"], &product.b, scales(1), [2, 1]);
    source.body(1, Some(if product.scales.is_some() { Ty::F32 } else { Ty::I32 }));

    if product.path == Int8Path::Matrices {
        let lacking = || BackendError::Unsupported(format!("there are no cooperative matrices of {}", product.b.dtype));
        let (shape, tile) = source.limits.int8_matrices(product.b.dtype).zip(product.tile).ok_or_else(lacking)?;
        source.constants([("TILE_M", tile.m), ("TILE_N", tile.n), ("TILE_K", tile.k)]);
        source.constants([("HELD_M", tile.held[0]), ("HELD_N", tile.held[1])]);
        source.matrices(shape);
        source.push(glsl!("int8_matrices.comp"));
        let subgroup = source.limits.subgroup_width;
        return Ok(Dispatch { workgroups: tile.count(sizes), invocations: tile.invocations, subgroup });
    }
    source.constant("DOT_INSTRUCTION", (product.path == Int8Path::Dot).into());
    if product.path == Int8Path::Dot {
        source.require("GL_EXT_spirv_intrinsics");
    }
    let opcode = match (a_signed, b_signed) {
        (true, true) => spirv::Op::SDot,
        (false, false) => spirv::Op::UDot,
        _ => spirv::Op::SUDot,
    };
    source.constant("DOT_OPCODE", opcode as usize);
    source.push(glsl!("parts/int8_dot.glsl"));
    let Some(tile) = product.tile else { return Ok(thin(source, product, sizes)) };
    source.constants([("TILE_M", tile.m), ("TILE_N", tile.n), ("THREAD_M", tile.held[0]), ("THREAD_N", tile.held[1])]);
    source.push(glsl!("int8_tiled.comp"));
    Ok(Dispatch { workgroups: tile.count(sizes), invocations: tile.invocations, subgroup: None })
}

/// Declares an operand's functions, given which of its axes are its lines and its depth.
fn operand(source: &mut Source<'_>, names: [&str; 2], access: &Access, scales: Option<&Access>, axes: [usize; 2]) {
    let [line, depth] = axes;
    let by_line = source.distance(&access.offset, [(&access.axes[0], "product"), (&access.axes[line], "line")]);
    let by_depth = source.distance(&Offset::default(), [(&access.axes[depth], "depth")]);
    let (scales, scale) = scales.map_or_else(Default::default, |Access { buffer, offset, axes, .. }| {
        let walks = [(&axes[0], "product"), (&axes[line], "line"), (&axes[depth], "group")];
        (source.address(*buffer), source.distance(offset, walks))
    });
    let run = [16, 4].into_iter().find(|&run| access.is_vector(depth, run)).unwrap_or(1);
    let hooks = [
        ("name", names[0]),
        ("lines", names[1]),
        ("run", &run.to_string()),
        ("byline", &by_line),
        ("bydepth", &by_depth),
        ("buffer", &source.address(access.buffer)),
        ("scales", &scales),
        ("scale", &scale),
    ];
    source.push(&fill(glsl!("parts/int8_operand.glsl"), &hooks));
}

fn thin(source: &mut Source<'_>, product: &Int8Product, sizes: [usize; 3]) -> Dispatch {
    let slice = product.group().unwrap_or(if product.k <= 256 { 16 } else { 64 });
    let (team, invocations) = (if product.k <= 4 * slice { 1 } else { 16 }, source.usual_invocations());
    source.constants([("SLICE", slice), ("TEAM", team)]);
    source.push(glsl!("int8_thin.comp"));
    Dispatch::covering(sizes.iter().product(), invocations / team, invocations)
}
