//! GEMMs and implicit-GEMM convolutions: one kernel, whose operands are read through hooks.

use tefra_graph::ConvPass;
use tefra_plan::{Access, BackendError, ConvShape, Gemm, Offset, SizeMode, Tile, Ty};

use crate::access::{VECTOR, fill_typed};
use crate::expr;
use crate::source::{LaunchConfig, ShaderBuilder};
use crate::template::{fill, glsl};

/// The most accumulators that leave a thread enough registers to hold the epilogue's loads during the main loop.
const MAX_SUMS_BESIDE_LOADS: [usize; 2] = [16, 4];

/// How an operand is read. See `include/gemm_operand.glsl`.
pub(crate) struct OperandLoader {
    /// The functions `by_mn`, `by_k` and `locate`.
    pub hooks: [String; 3],
    /// Whether it is contiguous along K.
    pub k_major: bool,
    /// The widest aligned vector along its contiguous axis.
    vector: usize,
}

/// The numbers of elements that one load may take, longest first.
const VECTORS: [usize; 2] = [8, 4];

fn widest_vector(allowed: impl Fn(usize) -> bool) -> usize {
    VECTORS.into_iter().find(|&width| allowed(width)).unwrap_or(1)
}

impl OperandLoader {
    /// The elements, up to `most`, that one load takes in split-K partitions of this size.
    pub fn vector_width(&self, most: usize, chunk: usize) -> usize {
        widest_vector(|width| width <= most.min(self.vector) && (!self.k_major || chunk.is_multiple_of(width)))
    }
}

/// Declares the sizes and the operands' hooks, which the SIMT and the cooperative-matrix kernel share.
pub(crate) fn declare(source: &mut ShaderBuilder<'_>, gemm: &Gemm) -> Result<(Tile, [OperandLoader; 2]), BackendError> {
    let (step, limits) = (source.step, source.limits);
    let tile = gemm.tile.filter(|tile| tile.fits(limits)).ok_or_else(|| {
        BackendError::Unsupported(format!(
            "a GEMM needs a tile that fits {} threads, {} bytes of shared memory and the device's matrices, but \
             the plan has {:?}",
            limits.workgroup_invocations, limits.shared_bytes, gemm.tile
        ))
    })?;
    let (m, n) = (step.axes[1], step.axes[2]);
    let chunk = gemm.chunk.min(gemm.k);
    for (name, size) in [("BATCH_COUNT", gemm.batch), ("M", m), ("N", n), ("K", gemm.k), ("CHUNK", chunk)] {
        source.size(name, size);
    }
    let operands = match &gemm.conv {
        Some(shape) => convolution(source, gemm, shape),
        None => [matrix(source, "a", &gemm.a, [1, 2]), matrix(source, "b", &gemm.b, [2, 1])],
    };
    Ok((tile, operands))
}

pub(crate) fn simt(
    source: &mut ShaderBuilder<'_>,
    gemm: &Gemm,
    tile: Tile,
    [a, b]: [OperandLoader; 2],
) -> LaunchConfig {
    let (step, chunk) = (source.step, gemm.chunk.min(gemm.k));
    let [thread_m, thread_n] = tile.subtile;
    let slices = tile.slices();
    let (rows, batch) = (thread_m / slices, groups_in_flight(source, thread_n, thread_m / slices));
    source.constants([("TILE_M", tile.m), ("TILE_N", tile.n), ("TILE_K", tile.k)]);
    source.constants([("THREAD_M", thread_m), ("THREAD_N", thread_n), ("SLICES", slices), ("IN_FLIGHT", batch)]);
    // A kernel for all sizes is needed at once, so the driver unrolls it only as far as it likes.
    source.define("UNROLL_K", if source.sizes == SizeMode::Specialized { "[[unroll]]" } else { "" });
    source.define("FETCHES_EARLY", batch == rows && rows * thread_n <= source.by_registers(MAX_SUMS_BESIDE_LOADS));
    // With no loop around them, a compiler hoists all the reads of shared memory, which takes many registers.
    source.define("ONE_K_STEP", chunk <= tile.k && source.knows(gemm.k) && !source.limits.is_short_of_registers());
    let even_k = chunk.is_multiple_of(tile.k) && gemm.k.is_multiple_of(tile.k);
    source.define("EVEN_K", even_k && source.knows(gemm.k));

    // Padding multiplies to negative zero, the one number that changes no sum: so the K step cannot affect the bits.
    let negative_zero = format!("encode_{}(uintBitsToFloat(SIGN))", gemm.a.dtype);
    source.push(&format!("shared vec4 tiles[{}];", tile.shared_bytes() / Tile::VECTOR_BYTES));
    for (name, access, loader, [tile_mn, thread_mn, mn_size], padding, first_float) in [
        ("a", &gemm.a, a, ["TILE_M", "THREAD_M", "M"], &*negative_zero, 0),
        ("b", &gemm.b, b, ["TILE_N", "THREAD_N", "N"], "0u", tile.simt_operand_floats(tile.m)),
    ] {
        let hooks = [
            ("name", name),
            ("tilemn", tile_mn),
            ("threadmn", thread_mn),
            ("mnsize", mn_size),
            ("padding", padding),
            ("first", &format!("{}u", first_float / 4)),
            ("vector", &loader.vector_width(VECTOR, chunk).to_string()),
            ("kmajor", if loader.k_major { "true" } else { "false" }),
            ("bymn", &loader.hooks[0]),
            ("byk", &loader.hooks[1]),
            ("locate", &loader.hooks[2]),
            ("buffer", &source.address(access.buffer)),
        ];
        source.push(&fill_typed(glsl!("include/gemm_operand.glsl"), access.dtype, &hooks));
    }
    source.emit_epilogue(if thread_n >= VECTOR { expr::width(step) } else { 1 }, Some(Ty::F32));
    source.push(glsl!("gemm.comp"));
    let workgroups = step.axes[0] * step.axes[1].div_ceil(tile.m) * step.axes[2].div_ceil(tile.n);
    LaunchConfig { workgroups, threads: tile.threads(), subgroup: None }
}

/// Of a thread's `rows` of `columns` results, those whose epilogues are unrolled together. More hide the latency of the
/// epilogue's loads; fewer need fewer registers and compile sooner.
pub(crate) fn groups_in_flight(source: &ShaderBuilder<'_>, columns: usize, rows: usize) -> usize {
    const INSTRUCTIONS: usize = 640;
    let expr = &source.step.expr;
    let loads = expr.iter().filter(|instr| instr.kind.access().is_some()).count().max(1);
    let most = (source.by_registers([48, 8]) / loads).min(INSTRUCTIONS / expr.len()) / columns;
    match source.sizes {
        SizeMode::RunTime => 1,
        SizeMode::Specialized => 1 << most.clamp(1, rows).ilog2(),
    }
}

/// Declares the hooks of a strided operand, given which of its axes are M or N, and K.
fn matrix(source: &mut ShaderBuilder<'_>, name: &str, access: &Access, [mn_axis, k_axis]: [usize; 2]) -> OperandLoader {
    let by_mn = source.offset_expr(&access.offset, [(&access.axes[0], "batch"), (&access.axes[mn_axis], "mn")]);
    let by_k = source.offset_expr(&Offset::default(), [(&access.axes[k_axis], "k")]);
    source.push(&fill(glsl!("include/strided_operand.glsl"), &[("name", name), ("mn", &by_mn), ("k", &by_k)]));
    let gap =
        |axis: usize| access.axes[axis].stride().filter(|&stride| stride != 0).map_or(usize::MAX, isize::unsigned_abs);
    let k_major = gap(k_axis) < gap(mn_axis);
    let hooks = ["by_mn", "by_k", "locate"].map(|hook| format!("{name}_{hook}"));
    let vector = widest_vector(|width| access.is_vector(if k_major { k_axis } else { mn_axis }, width));
    OperandLoader { hooks, k_major, vector }
}

/// Declares the hooks of a convolution's operands.
fn convolution(source: &mut ShaderBuilder<'_>, gemm: &Gemm, shape: &ConvShape) -> [OperandLoader; 2] {
    let ([h, w, channels_in], [oh, ow, channels_out]) = (shape.input, shape.output);
    let (pass, groups) = (shape.conv.pass, shape.conv.groups as usize);
    let (group_in, group_out) = (channels_in / groups, channels_out / groups);
    source.geometry(&shape.conv.sliding, [h, w], [oh, ow]);
    source.size("GROUP_IN", group_in);
    source.size("GROUP_OUT", group_out);
    source.define("CHANNELS_IN", "(BATCH_COUNT * GROUP_IN)");
    source.define("CHANNELS_OUT", "(BATCH_COUNT * GROUP_OUT)");
    let unused = Offset::default();
    let offsets = pass.roles(&gemm.a.offset, &gemm.b.offset, &unused);
    for (name, offset) in ["X_OFFSET", "W_OFFSET", "Y_OFFSET"].into_iter().zip(offsets) {
        let offset = source.offset(offset);
        source.define(name, offset);
    }
    source.push(glsl!("include/implicit_gemm.glsl"));

    let loader = |access: &Access, hooks: [&str; 3], k_major, neighbours: usize| OperandLoader {
        hooks: hooks.map(String::from),
        k_major,
        vector: widest_vector(|width| neighbours.is_multiple_of(width) && access.offset.is_multiple_of(width as isize)),
    };
    let Gemm { a, b, k, .. } = gemm;
    match pass {
        ConvPass::Forward => [
            loader(a, ["x_group_window", "x_tap", "x_locate"], true, group_in),
            loader(b, ["w_filter", "w_within_filter", "dense"], true, *k),
        ],
        ConvPass::InputGrad => [
            loader(a, ["y_reader", "y_tap", "y_locate"], true, group_out),
            loader(b, ["w_channel", "w_tap", "dense"], false, group_in),
        ],
        ConvPass::WeightGrad => [
            loader(a, ["y_channel", "y_pixel", "dense"], false, group_out),
            loader(b, ["x_group_tap", "x_window", "x_locate"], false, group_in),
        ],
    }
}
