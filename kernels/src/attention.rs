//! Attention: three kernels, which share how they read operands, compute scores and store results.

use tefra_graph::DType;
use tefra_plan::{
    Access, Attention, AttentionKernel, AttentionPass, AttentionSizes, BackendError, MatrixShape, ScalarOperand,
    ScoreTile, SizeMode, SoftmaxLayout, Store,
};

use crate::access::{VECTOR, fill_typed};
use crate::source::{LaunchConfig, ShaderBuilder};
use crate::template::{fill, glsl};
use crate::{MATRIX_ELEMENTS, Parameter};

/// The streamed operands of heads that run together should take at most this many bytes, to stay in the L2 cache.
const CACHED_BYTES: usize = 16 << 20;

/// The two operands of one head dim: Q and K, or V and the output's gradient.
struct OperandPair {
    name: &'static str,
    /// The macro of its head dim.
    macro_name: &'static str,
    head_dim: usize,
    /// The resident operand, and the streamed one.
    operands: [&'static str; 2],
    /// The pass's result of this head dim, if it has one.
    result: Option<usize>,
}

fn pairs(attention: &Attention) -> Result<[OperandPair; 2], BackendError> {
    let (operands, results) = match attention.pass {
        // The forward pass has no gradient, and never calls what would read it.
        AttentionPass::Forward => ([["query", "key"], ["value", "value"]], [None, Some(0)]),
        AttentionPass::QueryGrad => ([["query", "key"], ["gradient", "value"]], [Some(0), None]),
        AttentionPass::KeyValueGrad => ([["key", "query"], ["value", "gradient"]], [Some(0), Some(1)]),
        AttentionPass::Grads => return Err(unsupported(attention)),
    };
    let AttentionSizes { head_dim, value_dim, .. } = attention.sizes;
    Ok([0, 1].map(|pair| {
        let (name, macro_name, head_dim) = [("qk", "HEAD_DIM_QK", head_dim), ("vo", "HEAD_DIM_VO", value_dim)][pair];
        OperandPair { name, macro_name, head_dim, operands: operands[pair], result: results[pair] }
    }))
}

fn unsupported(attention: &Attention) -> BackendError {
    BackendError::Unsupported(format!("this device cannot run {} as {:?}", attention.name(), attention.kernel))
}

pub(crate) fn attention(source: &mut ShaderBuilder<'_>, attention: &Attention) -> Result<LaunchConfig, BackendError> {
    let (pairs, limits) = (pairs(attention)?, source.limits);
    define_sizes(source, attention);
    operands(source, attention);
    results(source, attention, &pairs);
    source.push(glsl!("attention/scores.glsl"));
    match attention.kernel {
        AttentionKernel::Tiles(tile) if tile.fits(limits) => Ok(simt(source, attention, tile, &pairs)),
        AttentionKernel::Matrices(tile, shape, scores)
            if limits.matrices.get(attention.query.dtype) == Some(shape)
                && tile.fits_matrices(limits, shape, &attention.sizes)
                && (scores == SoftmaxLayout::PerThread || SoftmaxLayout::best(limits, shape) == scores) =>
        {
            Ok(cooperative(source, attention, tile, (shape, scores), &pairs))
        }
        AttentionKernel::Decode { threads, chunk } if attention.pass == AttentionPass::Forward => {
            Ok(decode(source, attention, threads, chunk))
        }
        _ => Err(unsupported(attention)),
    }
}

/// Defines the sizes, the flags and the run-time numbers.
fn define_sizes(source: &mut ShaderBuilder<'_>, attention: &Attention) {
    let sizes = attention.sizes;
    let counts = [("HEADS", sizes.heads), ("GROUP", sizes.group), ("QUERIES", sizes.queries), ("KEYS", sizes.keys)];
    for (name, size) in counts.into_iter().chain([("HEAD_DIM_QK", sizes.head_dim), ("HEAD_DIM_VO", sizes.value_dim)]) {
        source.size(name, size);
    }
    let passes = [
        ("FORWARD", AttentionPass::Forward),
        ("QUERY_GRAD", AttentionPass::QueryGrad),
        ("KEY_VALUE_GRAD", AttentionPass::KeyValueGrad),
        ("PASS", attention.pass),
    ];
    passes.into_iter().for_each(|(name, pass)| source.define(name, pass as usize));
    let mask = attention.mask.as_ref().map_or(0, |mask| if mask.dtype == DType::Bool { 1 } else { 2 });
    let dropout = attention.dropout.is_some().into();
    source.constants([("BOOLEAN", 1), ("ADDITIVE", 2), ("MASK", mask), ("DROPOUT", dropout)]);
    source.define("CAUSAL", attention.causal);
    // A kernel for all sizes is needed at once, so its loops stay loops wherever they can. Unrolled ones take
    // more registers too.
    let unrolls = source.sizes == SizeMode::Specialized && !source.limits.is_short_of_registers();
    let hints = if unrolls { ["[[unroll]]", ""] } else { ["[[dont_unroll]]"; 2] };
    for (name, hint) in ["LOOP(counter, count)", "K_LOOP(counter, count)"].into_iter().zip(hints) {
        source.define(name, format!("{hint} for (uint counter = 0u; counter < (count); ++counter)"));
    }
    source.define("HAS_KEY_COUNT", attention.valid.is_some());

    let dropout = attention.dropout.as_ref();
    for (name, dtype, setting, otherwise) in [
        ("SCALE", DType::F32, Some(&attention.scale), ""),
        ("VALID", DType::I32, attention.valid.as_ref(), "int(KEYS)"),
        ("THRESHOLD", DType::I32, dropout.map(|dropout| &dropout.threshold), ""),
        ("KEEP_SCALE", DType::F32, dropout.map(|dropout| &dropout.keep_scale), "1.0"),
    ] {
        let value = match setting {
            Some(ScalarOperand::Scalar(slot)) => {
                format!("decode_{dtype}({})", source.parameter(Parameter::Scalar32(*slot)))
            }
            Some(ScalarOperand::Memory(access)) => {
                format!("decode_{dtype}(load32({}, {}))", source.address(access.buffer), source.offset(&access.offset))
            }
            None => otherwise.into(),
        };
        source.define(name, value);
    }
}

fn operands(source: &mut ShaderBuilder<'_>, attention: &Attention) {
    let back = attention.backward.as_ref();
    for (name, head_dim, access) in [
        ("query", "HEAD_DIM_QK", Some(&attention.query)),
        ("key", "HEAD_DIM_QK", Some(&attention.key)),
        ("value", "HEAD_DIM_VO", Some(&attention.value)),
        ("gradient", "HEAD_DIM_VO", back.map(|back| &back.gradient)),
    ] {
        let Some(access) = access else { continue };
        let vectors =
            if matches!(attention.kernel, AttentionKernel::Matrices(..)) { &[8, VECTOR][..] } else { &[VECTOR] };
        let vector = vectors.iter().find(|&&vector| access.is_vector(2, vector)).unwrap_or(&1);
        let hooks = [
            ("name", name),
            ("headdim", head_dim),
            ("vector", &vector.to_string()),
            ("buffer", &source.address(access.buffer)),
            ("index", &source.indexer(&access.offset, &access.axes)),
        ];
        source.push(&fill_typed(glsl!("attention/operand.glsl"), access.dtype, &hooks));
    }
    let lists: [(_, Option<&Access>); 5] = [
        ("load_mask", attention.mask.as_ref()),
        ("load_seed", attention.dropout.as_ref().map(|dropout| &dropout.seeds)),
        ("load_row_max", back.map(|back| &back.row_maxes)),
        ("load_row_sum", back.map(|back| &back.row_sums)),
        ("load_delta", back.map(|back| &back.deltas)),
    ];
    for (name, access) in lists {
        access.into_iter().for_each(|access| source.loader(name, access, 1));
    }
}

/// Declares a function for each store of a result, and returns the statements that call them with `at` and `values`.
fn store_calls(source: &mut ShaderBuilder<'_>, result: usize, vector: usize, values: &str) -> String {
    let (step, mut calls) = (source.step, Vec::new());
    for (number, Store { to, .. }) in step.stores.iter().enumerate().filter(|(_, store)| store.value.index() == result)
    {
        source.storer(&format!("store_result{number}"), to, vector);
        calls.push(format!("store_result{number}(at, {values});"));
    }
    calls.join("\n")
}

fn results(source: &mut ShaderBuilder<'_>, attention: &Attention, pairs: &[OperandPair]) {
    // The partial outputs of split keys are `f32`, whatever the operands are.
    let first = source.step.stores.iter().find(|store| store.value.index() == 0);
    let dtype = first.expect("every result is stored").to.dtype;
    let narrow = if dtype == DType::F32 { String::new() } else { format!("narrow_{dtype}") };
    for pair in pairs {
        let Some(result) = pair.result else { continue };
        let vector = if pair.head_dim.is_multiple_of(VECTOR) { VECTOR } else { 1 };
        let hooks = [
            ("name", pair.name),
            ("headdim", pair.macro_name),
            ("vector", &format!("{vector}u")),
            ("narrow", &narrow),
            ("stores", &store_calls(source, result, vector, "elements")),
        ];
        source.push(&fill(glsl!("attention/result.glsl"), &hooks));
    }
    if attention.pass == AttentionPass::Forward {
        let stores = [(1, "float[1](row_max)"), (2, "float[1](row_sum)")];
        let stores = stores.map(|(result, value)| store_calls(source, result, 1, value));
        source.push(&fill(glsl!("attention/row_stats.glsl"), &[("stores", &stores.join("\n"))]));
    }
}

/// Declares the main loop, then `shared`, then each pair of operands with `size` in its hook. Returns the number of row
/// blocks over all heads.
fn mainloop(
    source: &mut ShaderBuilder<'_>,
    attention: &Attention,
    tile: ScoreTile,
    [shared, template]: [&str; 2],
    pairs: &[OperandPair],
    size: impl Fn(usize) -> (&'static str, usize),
) -> usize {
    source.define("BLOCK_M", tile.m);
    source.define("BLOCK_N", tile.n);
    source.push(glsl!("attention/mainloop.glsl"));
    source.push(shared);
    for pair in pairs {
        let (hook, size) = size(pair.head_dim);
        let hooks = [
            ("name", pair.name),
            ("headdim", pair.macro_name),
            ("resident", pair.operands[0]),
            ("streamed", pair.operands[1]),
            ("stored", if pair.result.is_some() { "1" } else { "0" }),
            (hook, &format!("{size}u")),
        ];
        source.push(&fill(template, &hooks));
    }
    let ([heads, rows], sizes) = (attention.sizes.resident_rows(attention.pass), attention.sizes);
    let per_head =
        sizes.streamed_rows(attention.pass) * (sizes.head_dim + sizes.value_dim) * attention.query.dtype.size();
    let bands = heads.div_ceil((CACHED_BYTES / per_head.max(1)).max(1));
    source.size("HEAD_GROUP", heads.div_ceil(bands));
    heads * rows.div_ceil(tile.m)
}

fn simt(source: &mut ShaderBuilder<'_>, attention: &Attention, tile: ScoreTile, pairs: &[OperandPair]) -> LaunchConfig {
    let stored = pairs.iter().filter(|pair| pair.result.is_some());
    let slices = stored.map(|pair| pair.head_dim.div_ceil(ScoreTile::MAX_SLICE)).max().unwrap_or(1);
    source.size("SLICES", slices);
    source
        .constants([("MAX_SLICE", ScoreTile::MAX_SLICE), ("IN_F32", usize::from(attention.query.dtype == DType::F32))]);
    let files = [glsl!("attention/simt_layout.glsl"), glsl!("attention/simt_operands.glsl")];
    let chunks = |head_dim: usize| ("chunks", head_dim.min(ScoreTile::MAX_SLICE).div_ceil(ScoreTile::DEPTH));
    let blocks = mainloop(source, attention, tile, files, pairs, chunks);
    source.push(glsl!("attention/simt.comp"));
    LaunchConfig { workgroups: blocks * slices, threads: ScoreTile::THREADS, subgroup: None }
}

fn cooperative(
    source: &mut ShaderBuilder<'_>,
    attention: &Attention,
    tile: ScoreTile,
    (shape, scores): (MatrixShape, SoftmaxLayout),
    pairs: &[OperandPair],
) -> LaunchConfig {
    let subgroup = source.limits.subgroup_width.expect("the tile fits");
    let fraction = if shape.operands == DType::F16 { 10 } else { 7 };
    source.constants([("ROW_THREADS", ScoreTile::row_threads(subgroup, shape)), ("MANTISSA_BITS", fraction)]);
    source.matrices(shape);
    let files = [glsl!("attention/cooperative_layout.glsl"), glsl!("attention/cooperative_operands.glsl")];
    let padded = |head_dim: usize| ("padded", head_dim.next_multiple_of(shape.n.max(shape.k)));
    let workgroups = mainloop(source, attention, tile, files, pairs, padded);
    let scores = match scores {
        SoftmaxLayout::PerThread => glsl!("attention/softmax_per_thread.glsl"),
        SoftmaxLayout::InMatrices => {
            source.require(MATRIX_ELEMENTS);
            glsl!("attention/softmax_in_matrices.glsl")
        }
    };
    source.push(&fill(glsl!("attention/cooperative.comp"), &[("scores", scores)]));
    LaunchConfig { workgroups, threads: tile.m / shape.m * subgroup, subgroup: Some(subgroup) }
}

fn decode(source: &mut ShaderBuilder<'_>, attention: &Attention, threads: usize, chunk: usize) -> LaunchConfig {
    let row_threads = if attention.sizes.value_dim <= 16 * VECTOR { 16 } else { 32 };
    let slices = attention.sizes.value_dim.div_ceil(row_threads * VECTOR);
    source.define("ROW_THREADS", row_threads);
    source.size("SLICES", slices);
    source.size("CHUNK", chunk);
    source.push(glsl!("attention/decode.comp"));
    LaunchConfig { workgroups: source.step.axes[0] * slices, threads, subgroup: None }
}
