//! Matrix products and convolutions: one kernel, whose operands come through hooks.

use tefra_graph::ConvPass;
use tefra_plan::{Access, BackendError, ConvShape, Gemm, GpuLimits, Offset, Sizes, Tile, Ty};

use crate::access::{VECTOR, bits};

use crate::expr;
use crate::source::{Dispatch, Source};
use crate::template::{fill, glsl};

/// The most results of an invocation that leave it registers to hold the body's loads while it multiplies.
const MOST_SUMS_BESIDE_LOADS: usize = 16;

/// How an operand is read. See `parts/operand.glsl`.
pub(crate) struct Reading {
    /// The functions `by_line`, `by_depth` and `locate`.
    pub hooks: [String; 3],
    /// Whether neighbours in memory are neighbours in depth.
    pub deep: bool,
    /// The longest aligned vectors that those neighbours make.
    vector: usize,
}

/// The numbers of elements that one load may take, longest first.
const RUNS: [usize; 2] = [8, 4];

fn longest_run(allowed: impl Fn(usize) -> bool) -> usize {
    RUNS.into_iter().find(|&run| allowed(run)).unwrap_or(1)
}

impl Reading {
    /// The elements, up to `most`, that one load takes in parts of this depth.
    pub fn run(&self, most: usize, chunk: usize) -> usize {
        longest_run(|run| run <= most.min(self.vector) && (!self.deep || chunk.is_multiple_of(run)))
    }
}

/// Declares the sizes and the operands' hooks, which the SIMT and the cooperative-matrix kernel share.
pub(crate) fn declare(source: &mut Source<'_>, product: &Gemm) -> Result<(Tile, [Reading; 2]), BackendError> {
    let step = source.step;
    let tile = checked_tile(product, source.limits)?;
    let (m, n) = (step.axes[1], step.axes[2]);
    let chunk = product.chunk.min(product.k);
    for (name, size) in [("PRODUCTS", product.batch), ("M", m), ("N", n), ("K", product.k), ("CHUNK", chunk)] {
        source.size(name, size);
    }
    let operands = match &product.conv {
        Some(shape) => convolution(source, product, shape),
        None => [matrix(source, "a", &product.a, [1, 2]), matrix(source, "b", &product.b, [2, 1])],
    };
    Ok((tile, operands))
}

pub(crate) fn simt(source: &mut Source<'_>, product: &Gemm, tile: Tile, [a, b]: [Reading; 2]) -> Dispatch {
    let (step, chunk) = (source.step, product.chunk.min(product.k));
    let [thread_m, thread_n] = tile.per_thread;
    let batch = groups_in_flight(source, thread_n, thread_m);
    source.constants([("TILE_M", tile.m), ("TILE_N", tile.n), ("TILE_K", tile.k)]);
    source.constants([("THREAD_M", thread_m), ("THREAD_N", thread_n), ("BATCH", batch)]);
    // A kernel for all sizes is needed at once, so the driver unrolls it only as far as it likes.
    source.define("UNROLL_DEPTHS", if source.sizes == Sizes::Specialized { "[[unroll]]" } else { "" });
    source.define("FETCHES_EARLY", batch == thread_m && thread_m * thread_n <= MOST_SUMS_BESIDE_LOADS);
    source.define("ONE_ROUND", chunk <= tile.k && source.sizes == Sizes::Specialized);
    let whole_rounds = chunk.is_multiple_of(tile.k) && product.k.is_multiple_of(tile.k);
    source.define("WHOLE_ROUNDS", whole_rounds && source.sizes == Sizes::Specialized);

    // Padding multiplies to negative zero, the one number that changes no sum: so the depth of the tile cannot show.
    let negative_zero = format!("encode_{}(uintBitsToFloat(SIGN))", product.a.dtype);
    for (name, access, reading, [side, held, lines], padding) in [
        ("a", &product.a, a, ["TILE_M", "THREAD_M", "M"], &*negative_zero),
        ("b", &product.b, b, ["TILE_N", "THREAD_N", "N"], "0u"),
    ] {
        let hooks = [
            ("name", name),
            ("side", side),
            ("held", held),
            ("lines", lines),
            ("padding", padding),
            ("run", &reading.run(VECTOR, chunk).to_string()),
            ("deep", if reading.deep { "true" } else { "false" }),
            ("byline", &reading.hooks[0]),
            ("bydepth", &reading.hooks[1]),
            ("locate", &reading.hooks[2]),
            ("buffer", &source.address(access.buffer)),
            ("dtype", access.dtype.name()),
            ("bits", &bits(access.dtype)),
        ];
        source.push(&fill(glsl!("parts/operand.glsl"), &hooks));
    }
    source.body(if thread_n >= VECTOR { expr::width(step) } else { 1 }, Some(Ty::F32));
    source.push(glsl!("product.comp"));
    let workgroups = step.axes[0] * step.axes[1].div_ceil(tile.m) * step.axes[2].div_ceil(tile.n);
    Dispatch { workgroups, invocations: tile.invocations(), subgroup: None }
}

fn checked_tile(product: &Gemm, limits: &GpuLimits) -> Result<Tile, BackendError> {
    product.tile.filter(|tile| tile.fits(limits)).ok_or_else(|| {
        BackendError::Unsupported(format!(
            "a product needs a tile that fits {} invocations, {} bytes of shared memory and the device's matrices, but \
             the plan has {:?}",
            limits.workgroup_invocations, limits.shared_bytes, product.tile
        ))
    })
}

/// Of an invocation's `rows` of `columns` results, those whose bodies are printed side by side. More hide the latency of
/// the body's loads; fewer need fewer registers and compile sooner.
pub(crate) fn groups_in_flight(source: &Source<'_>, columns: usize, rows: usize) -> usize {
    const LOADED: usize = 48;
    const INSTRUCTIONS: usize = 640;
    let body = &source.step.body;
    let loads = body.iter().filter(|instr| instr.kind.access().is_some()).count().max(1);
    let most = (LOADED / loads).min(INSTRUCTIONS / body.len()) / columns;
    match source.sizes {
        Sizes::RunTime => 1,
        Sizes::Specialized => 1 << most.clamp(1, rows).ilog2(),
    }
}

/// Declares the hooks of a strided operand, given which of its axes are its lines and its depth.
fn matrix(source: &mut Source<'_>, name: &str, access: &Access, [line, depth]: [usize; 2]) -> Reading {
    let by_line = source.distance(&access.offset, [(&access.axes[0], "product"), (&access.axes[line], "line")]);
    let by_depth = source.distance(&Offset::default(), [(&access.axes[depth], "depth")]);
    source.push(&fill(glsl!("parts/matrix.glsl"), &[("name", name), ("line", &by_line), ("depth", &by_depth)]));
    let gap =
        |axis: usize| access.axes[axis].stride().filter(|&stride| stride != 0).map_or(usize::MAX, isize::unsigned_abs);
    let deep = gap(depth) < gap(line);
    let hooks = ["by_line", "by_depth", "locate"].map(|hook| format!("{name}_{hook}"));
    Reading { hooks, deep, vector: longest_run(|run| access.is_vector(if deep { depth } else { line }, run)) }
}

/// Declares the hooks of a convolution's operands.
fn convolution(source: &mut Source<'_>, product: &Gemm, shape: &ConvShape) -> [Reading; 2] {
    let ([h, w, channels_in], [oh, ow, channels_out]) = (shape.input, shape.output);
    let (pass, groups) = (shape.conv.pass, shape.conv.groups as usize);
    let (group_in, group_out) = (channels_in / groups, channels_out / groups);
    source.geometry(&shape.conv.sliding, [h, w], [oh, ow]);
    source.size("GROUP_IN", group_in);
    source.size("GROUP_OUT", group_out);
    source.define("CHANNELS_IN", "(PRODUCTS * GROUP_IN)");
    source.define("CHANNELS_OUT", "(PRODUCTS * GROUP_OUT)");
    let unused = Offset::default();
    let offsets = pass.roles(&product.a.offset, &product.b.offset, &unused);
    for (name, offset) in ["X_OFFSET", "W_OFFSET", "Y_OFFSET"].into_iter().zip(offsets) {
        let offset = source.offset(offset);
        source.define(name, offset);
    }
    source.push(glsl!("parts/conv.glsl"));

    let reading = |access: &Access, hooks: [&str; 3], deep, neighbours: usize| Reading {
        hooks: hooks.map(String::from),
        deep,
        vector: longest_run(|run| neighbours.is_multiple_of(run) && access.offset.is_multiple_of(run as isize)),
    };
    let Gemm { a, b, k, .. } = product;
    match pass {
        ConvPass::Forward => [
            reading(a, ["x_group_window", "x_tap", "x_locate"], true, group_in),
            reading(b, ["w_filter", "w_within_filter", "dense"], true, *k),
        ],
        ConvPass::InputGrad => [
            reading(a, ["y_reader", "y_tap", "y_locate"], true, group_out),
            reading(b, ["w_channel", "w_tap", "dense"], false, group_in),
        ],
        ConvPass::WeightGrad => [
            reading(a, ["y_channel", "y_pixel", "dense"], false, group_out),
            reading(b, ["x_group_tap", "x_window", "x_locate"], false, group_in),
        ],
    }
}
