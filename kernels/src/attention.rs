//! Attention: three kernels, which share how they read operands, find scores and store results.

use tefra_graph::DType;
use tefra_plan::{
    Access, Attention, AttentionKernel, AttentionPass, BackendError, MatrixShape, ScoreTile, Scores, Setting, Sizes,
    Store,
};

use crate::access::{VECTOR, bits};
use crate::source::{Dispatch, Source};
use crate::template::{fill, glsl};
use crate::{MATRIX_ELEMENTS, Parameter};

/// The bytes of the others that heads which run together may have between them, so that those stay in the cache.
const CACHED_BYTES: usize = 16 << 20;

/// The operands of one width: the queries and keys, or the values and the output's gradient.
struct Side {
    name: &'static str,
    /// The macro of its width.
    macro_name: &'static str,
    width: usize,
    /// The operand whose rows a workgroup owns, and the one that it sweeps over.
    operands: [&'static str; 2],
    /// The pass's result of this width, if it has one.
    result: Option<usize>,
}

fn sides(core: &Attention) -> Result<[Side; 2], BackendError> {
    let (operands, results) = match core.pass {
        // The forward pass has no gradient, and never calls what would read it.
        AttentionPass::Forward => ([["query", "key"], ["value", "value"]], [None, Some(0)]),
        AttentionPass::QueryGrad => ([["query", "key"], ["gradient", "value"]], [Some(0), None]),
        AttentionPass::KeyValueGrad => ([["key", "query"], ["value", "gradient"]], [Some(0), Some(1)]),
        AttentionPass::Grads => return Err(unsupported(core)),
    };
    let side = |number: usize, name, macro_name, width| Side {
        name,
        macro_name,
        width,
        operands: operands[number],
        result: results[number],
    };
    Ok([
        side(0, "key_side", "KEY_WIDTH", core.sizes.width),
        side(1, "value_side", "VALUE_WIDTH", core.sizes.value_width),
    ])
}

fn unsupported(core: &Attention) -> BackendError {
    BackendError::Unsupported(format!("this device cannot run {} as {:?}", core.name(), core.kernel))
}

pub(crate) fn attention(source: &mut Source<'_>, core: &Attention) -> Result<Dispatch, BackendError> {
    let (sides, limits) = (sides(core)?, source.limits);
    settings(source, core);
    operands(source, core);
    results(source, core, &sides);
    source.push(glsl!("attention/scores.glsl"));
    match core.kernel {
        AttentionKernel::Tiles(tile) if tile.fits(limits) => Ok(tiles(source, core, tile, &sides)),
        AttentionKernel::Matrices(tile, shape, scores)
            if limits.matrices.get(core.query.dtype) == Some(shape)
                && tile.fits_matrices(limits, shape, &core.sizes)
                && (scores == Scores::Seated || Scores::best(limits, shape) == scores) =>
        {
            Ok(matrices(source, core, tile, (shape, scores), &sides))
        }
        AttentionKernel::Decode { invocations, chunk } if core.pass == AttentionPass::Forward => {
            Ok(decode(source, core, invocations, chunk))
        }
        _ => Err(unsupported(core)),
    }
}

/// Defines the sizes, the flags and the run-time numbers.
fn settings(source: &mut Source<'_>, core: &Attention) {
    let sizes = core.sizes;
    let counts = [("HEADS", sizes.heads), ("GROUP", sizes.group), ("QUERIES", sizes.queries), ("KEYS", sizes.keys)];
    for (name, size) in counts.into_iter().chain([("KEY_WIDTH", sizes.width), ("VALUE_WIDTH", sizes.value_width)]) {
        source.size(name, size);
    }
    let passes = [
        ("FORWARD", AttentionPass::Forward),
        ("QUERY_GRAD", AttentionPass::QueryGrad),
        ("KEY_VALUE_GRAD", AttentionPass::KeyValueGrad),
        ("PASS", core.pass),
    ];
    passes.into_iter().for_each(|(name, pass)| source.constant(name, pass as usize));
    let mask = core.mask.as_ref().map_or(0, |mask| if mask.dtype == DType::Bool { 1 } else { 2 });
    source.constants([("BOOLS", 1), ("ADDENDS", 2), ("MASK", mask), ("DROPOUT", core.dropout.is_some().into())]);
    source.define("CAUSAL", core.causal);
    // A kernel for all sizes is needed at once, so its loops stay loops wherever they can.
    let hints = if source.sizes == Sizes::Specialized { ["[[unroll]]", ""] } else { ["[[dont_unroll]]"; 2] };
    for (name, hint) in ["LOOP(counter, count)", "DEEP(counter, count)"].into_iter().zip(hints) {
        source.define(name, format!("{hint} for (uint counter = 0u; counter < (count); ++counter)"));
    }
    source.define("COUNTED", core.valid.is_some());

    let dropout = core.dropout.as_ref();
    for (name, dtype, setting, otherwise) in [
        ("SCALE", DType::F32, Some(&core.scale), ""),
        ("VALID", DType::I32, core.valid.as_ref(), "int(KEYS)"),
        ("THRESHOLD", DType::I32, dropout.map(|dropout| &dropout.threshold), ""),
        ("BOOST", DType::F32, dropout.map(|dropout| &dropout.boost), "1.0"),
    ] {
        let value = match setting {
            Some(Setting::Scalar(slot)) => format!("decode_{dtype}({})", source.parameter(Parameter::Scalar32(*slot))),
            Some(Setting::Memory(access)) => {
                format!("decode_{dtype}(load32({}, {}))", source.address(access.buffer), source.offset(&access.offset))
            }
            None => otherwise.into(),
        };
        source.define(name, value);
    }
}

fn operands(source: &mut Source<'_>, core: &Attention) {
    let back = core.backward.as_ref();
    for (name, width, access) in [
        ("query", "KEY_WIDTH", Some(&core.query)),
        ("key", "KEY_WIDTH", Some(&core.key)),
        ("value", "VALUE_WIDTH", Some(&core.value)),
        ("gradient", "VALUE_WIDTH", back.map(|back| &back.gradient)),
    ] {
        let Some(access) = access else { continue };
        let runs = if matches!(core.kernel, AttentionKernel::Matrices(..)) { &[8, VECTOR][..] } else { &[VECTOR] };
        let run = runs.iter().find(|&&run| access.is_vector(2, run)).unwrap_or(&1);
        let hooks = [
            ("name", name),
            ("width", width),
            ("run", &run.to_string()),
            ("bits", &bits(access.dtype)),
            ("dtype", access.dtype.name()),
            ("buffer", &source.address(access.buffer)),
            ("index", &source.indexer(&access.offset, &access.axes)),
        ];
        source.push(&fill(glsl!("attention/operand.glsl"), &hooks));
    }
    let lists: [(_, Option<&Access>); 5] = [
        ("load_mask", core.mask.as_ref()),
        ("load_seed", core.dropout.as_ref().map(|dropout| &dropout.seeds)),
        ("load_peak", back.map(|back| &back.peaks)),
        ("load_total", back.map(|back| &back.totals)),
        ("load_delta", back.map(|back| &back.deltas)),
    ];
    for (name, access) in lists {
        access.into_iter().for_each(|access| source.loader(name, access, 1));
    }
}

/// Declares a function for each store of a result, and returns the statements that call them with `at` and `values`.
fn store_calls(source: &mut Source<'_>, result: usize, run: usize, values: &str) -> String {
    let (step, mut calls) = (source.step, Vec::new());
    for (number, Store { to, .. }) in step.stores.iter().enumerate().filter(|(_, store)| store.value.index() == result)
    {
        source.storer(&format!("store_result{number}"), to, run);
        calls.push(format!("store_result{number}(at, {values});"));
    }
    calls.join("\n")
}

fn results(source: &mut Source<'_>, core: &Attention, sides: &[Side]) {
    // The parts of a split output are `f32`, whatever the operands are.
    let first = source.step.stores.iter().find(|store| store.value.index() == 0);
    let dtype = first.expect("every result is stored").to.dtype;
    let narrow = if dtype == DType::F32 { String::new() } else { format!("narrow_{dtype}") };
    for side in sides {
        let Some(result) = side.result else { continue };
        let run = if side.width.is_multiple_of(VECTOR) { VECTOR } else { 1 };
        let hooks = [
            ("name", side.name),
            ("width", side.macro_name),
            ("run", &format!("{run}u")),
            ("narrow", &narrow),
            ("stores", &store_calls(source, result, run, "run")),
        ];
        source.push(&fill(glsl!("attention/result.glsl"), &hooks));
    }
    if core.pass == AttentionPass::Forward {
        let stores = [(1, "float[1](peak)"), (2, "float[1](total)")];
        let stores = stores.map(|(result, value)| store_calls(source, result, 1, value));
        source.push(&fill(glsl!("attention/found.glsl"), &[("stores", &stores.join("\n"))]));
    }
}

/// Declares the sweep, then `shared`, then each side with `size` in its hook; and returns the blocks of all heads.
fn sweep(
    source: &mut Source<'_>,
    core: &Attention,
    tile: ScoreTile,
    [shared, template]: [&str; 2],
    sides: &[Side],
    size: impl Fn(usize) -> (&'static str, usize),
) -> usize {
    source.constant("OWN", tile.own);
    source.constant("OTHER", tile.other);
    source.push(glsl!("attention/sweep.glsl"));
    source.push(shared);
    for side in sides {
        let (hook, size) = size(side.width);
        let hooks = [
            ("name", side.name),
            ("width", side.macro_name),
            ("own", side.operands[0]),
            ("other", side.operands[1]),
            ("stored", if side.result.is_some() { "1" } else { "0" }),
            (hook, &format!("{size}u")),
        ];
        source.push(&fill(template, &hooks));
    }
    let ([heads, rows], sizes) = (core.sizes.owners(core.pass), core.sizes);
    let others = if core.pass == AttentionPass::KeyValueGrad { sizes.group * sizes.queries } else { sizes.keys };
    let per_head = others * (sizes.width + sizes.value_width) * core.query.dtype.size();
    let bands = heads.div_ceil((CACHED_BYTES / per_head.max(1)).max(1));
    source.size("BAND", heads.div_ceil(bands));
    heads * rows.div_ceil(tile.own)
}

fn tiles(source: &mut Source<'_>, core: &Attention, tile: ScoreTile, sides: &[Side]) -> Dispatch {
    let stored = sides.iter().filter(|side| side.result.is_some());
    let slices = stored.map(|side| side.width.div_ceil(ScoreTile::WIDEST)).max().unwrap_or(1);
    source.size("SLICES", slices);
    source.constants([("WIDEST", ScoreTile::WIDEST), ("IN_F32", usize::from(core.query.dtype == DType::F32))]);
    let files = [glsl!("attention/tiles_shared.glsl"), glsl!("attention/tiles_side.glsl")];
    let chunks = |width: usize| ("chunks", width.min(ScoreTile::WIDEST).div_ceil(ScoreTile::DEPTH));
    let blocks = sweep(source, core, tile, files, sides, chunks);
    source.push(glsl!("attention/tiles.comp"));
    Dispatch { workgroups: blocks * slices, invocations: ScoreTile::INVOCATIONS, subgroup: None }
}

fn matrices(
    source: &mut Source<'_>,
    core: &Attention,
    tile: ScoreTile,
    (shape, scores): (MatrixShape, Scores),
    sides: &[Side],
) -> Dispatch {
    let subgroup = source.limits.subgroup_width.expect("the tile fits");
    let fraction = if shape.operands == DType::F16 { 10 } else { 7 };
    source.constants([("LANES", ScoreTile::lanes(subgroup, shape)), ("FRACTION", fraction)]);
    source.matrices(shape);
    let files = [glsl!("attention/matrices_shared.glsl"), glsl!("attention/matrices_side.glsl")];
    let padded = |width: usize| ("padded", width.next_multiple_of(shape.n.max(shape.k)));
    let workgroups = sweep(source, core, tile, files, sides, padded);
    let scores = match scores {
        Scores::Seated => glsl!("attention/seated.glsl"),
        Scores::InPlace => {
            source.require(MATRIX_ELEMENTS);
            glsl!("attention/in_place.glsl")
        }
    };
    source.push(&fill(glsl!("attention/matrices.comp"), &[("scores", scores)]));
    Dispatch { workgroups, invocations: tile.own / shape.m * subgroup, subgroup: Some(subgroup) }
}

fn decode(source: &mut Source<'_>, core: &Attention, invocations: usize, chunk: usize) -> Dispatch {
    let lanes = if core.sizes.value_width <= 16 * VECTOR { 16 } else { 32 };
    let slices = core.sizes.value_width.div_ceil(lanes * VECTOR);
    source.constant("LANES", lanes);
    source.size("SLICES", slices);
    source.size("CHUNK", chunk);
    source.push(glsl!("attention/decode.comp"));
    Dispatch { workgroups: source.step.axes[0] * slices, invocations, subgroup: None }
}
