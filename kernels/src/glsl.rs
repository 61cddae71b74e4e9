//! Dispatches each kind of kernel to its GLSL generator, and generates scans, sorts, scatters and pooling.

use tefra_graph::Reduction;
use tefra_plan::{Access, BackendError, GpuLimits, KernelKind, MmaKind, Pooling, SCATTER_FAN_IN, SizeMode, Step, Ty};

use crate::access::{VECTOR, moves_as_vector, type_name};
use crate::expr::monoid;
use crate::source::{LaunchConfig, ShaderBuilder};
use crate::template::{fill, glsl};
use crate::{attention, custom, depthwise, elementwise, gemm, gemm_cooperative, int8, reduce, routine};

/// The neighbouring elements that one thread of a scan sums in each step.
const SCAN_SPAN: usize = 4;

/// The elements that one thread of a scatter loads before it combines any.
const SCATTER_IN_FLIGHT: usize = 16;

/// Prints the GLSL of any step.
pub(crate) fn print<'a>(
    step: &'a Step,
    limits: &'a GpuLimits,
    sizes: SizeMode,
) -> Result<(ShaderBuilder<'a>, LaunchConfig), BackendError> {
    let mut source = ShaderBuilder::new(step, limits, sizes);
    let dispatch = match &step.kind {
        KernelKind::Elementwise => elementwise::map(&mut source),
        KernelKind::Reduce(rows) => reduce::rows(&mut source, rows),
        KernelKind::Gemm(gemm) => {
            let (tile, operands) = gemm::declare(&mut source, gemm)?;
            match tile.mma {
                MmaKind::Matrices(matrix) => gemm_cooperative::gemm(&mut source, gemm, (tile, matrix), operands)?,
                _ => gemm::simt(&mut source, gemm, tile, operands),
            }
        }
        KernelKind::Int8Gemm(gemm) => int8::gemm(&mut source, gemm)?,
        KernelKind::Attention(kind) => attention::attention(&mut source, kind)?,
        KernelKind::MaxPool(pool) => {
            source.define("VALUES_ARE_X", u8::from(pool.values == pool.x));
            let width = pooling(&mut source, pool);
            source.push(glsl!("max_pool.comp"));
            each_position(&mut source, width, Ty::F32)
        }
        KernelKind::MaxPoolGrad(pool) => max_pool_grad(&mut source, pool),
        KernelKind::Depthwise(conv) => depthwise::depthwise(&mut source, conv),
        KernelKind::Loop(_) => unreachable!("only a loop's body has kernels"),
        KernelKind::Scan { op, source: summed, factors, chunk, carry } => {
            scan(&mut source, *op, summed, [factors, carry].map(Option::as_ref), *chunk)
        }
        KernelKind::Routine(call) => routine::routine(&mut source, call),
        KernelKind::Sort { keys, descending, run, halves, only: _ } => {
            sort(&mut source, keys, *descending, *run, halves.as_ref())?
        }
        KernelKind::Custom { kernel, inputs, tensors, tag } => {
            custom::custom(&mut source, kernel, inputs, tensors, *tag)?
        }
        KernelKind::Scatter { op, index, order, source: rows, levels, makes_level } => {
            scatter(&mut source, *op, [index, order, rows], levels, *makes_level)
        }
    };
    Ok((source, dispatch))
}

fn scan(
    source: &mut ShaderBuilder<'_>,
    op: Reduction,
    summed: &Access,
    [factors, carry]: [Option<&Access>; 2],
    chunk: usize,
) -> LaunchConfig {
    let (rows, columns) = (source.step.axes[0], source.step.axes[1]);
    let (chunk, ty, threads) = (chunk.min(columns), Ty::from(summed.dtype), source.default_threads());
    let chunks = columns.div_ceil(chunk);
    let row_threads = match chunk {
        ..=8 => 1,
        9..=128 => 16,
        _ => 128,
    };
    for (name, size) in [("ROWS", rows), ("COLUMNS", columns), ("CHUNK", chunk), ("CHUNKS", chunks)] {
        source.size(name, size);
    }
    source.define("ROW_THREADS", row_threads);
    source.define("SPAN", SCAN_SPAN);
    source.define("CARRIES", u8::from(carry.is_some()));
    source.loader("load_source", summed, 1);
    if let Some(carry) = carry {
        source.loader("load_carry", carry, 1);
    }
    source.emit_epilogue(1, Some(ty));
    source.define("LINEAR", u8::from(factors.is_some()));
    if let Some(factors) = factors {
        source.loader("load_factors", factors, 1);
    }
    let (combine, identity) = monoid(op, ty);
    source.push(&fill(glsl!("scan.comp"), &[("type", type_name(ty)), ("combine", &combine), ("identity", &identity)]));
    LaunchConfig::covering(rows * chunks, threads / row_threads, threads)
}

fn sort(
    source: &mut ShaderBuilder<'_>,
    keys: &Access,
    descending: bool,
    run: usize,
    halves: Option<&Access>,
) -> Result<LaunchConfig, BackendError> {
    source.needs_i64 = true;
    source.define("DESCENDING", descending);
    source.loader("load_keys", keys, 1);
    source.push(glsl!("include/sort_key.glsl"));
    if let Some(halves) = halves {
        source.size("RUN", run);
        source.loader("load_halves", halves, 1);
        source.push(glsl!("merge.comp"));
        return Ok(each_position(source, 1, Ty::I32));
    }

    let (rows, columns) = (source.step.axes[0], source.step.axes[1]);
    let (run, capacity) = (run.min(columns), source.limits.sort_run());
    if run > capacity {
        let problem =
            format!("a workgroup sorts at most {capacity} elements without merging, but the plan asks for {run}");
        return Err(BackendError::Unsupported(problem));
    }
    for (name, size) in [("ROWS", rows), ("COLUMNS", columns), ("RUN", run)] {
        source.size(name, size);
    }
    source.define("CAPACITY", capacity);
    source.emit_epilogue(1, Some(Ty::I32));
    source.push(glsl!("sort.comp"));
    Ok(LaunchConfig::covering(rows * columns.div_ceil(run), capacity / run, source.default_threads()))
}

fn scatter(
    source: &mut ShaderBuilder<'_>,
    op: Reduction,
    [index, order, rows]: [&Access; 3],
    levels: &[Access],
    makes_level: bool,
) -> LaunchConfig {
    let width = if moves_as_vector(rows, 1) { VECTOR } else { 1 };
    let ty = Ty::from(rows.dtype);
    let (combine, identity) = monoid(op, ty);
    source.define("IN_FLIGHT", SCATTER_IN_FLIGHT / width);
    source.size("SOURCES", order.axes[0].count());
    source.loader("load_index", index, 1);
    source.loader("load_order", order, 1);
    source.loader("load_source", rows, width);
    let block = if makes_level { SCATTER_FAN_IN.pow(levels.len() as u32 + 1) } else { 0 };
    source.constants([("FAN_IN", SCATTER_FAN_IN), ("LEVELS", levels.len()), ("BLOCK", block)]);
    let mut loads = Vec::new();
    for (number, level) in (1..).zip(levels) {
        source.loader(&format!("load_level{number}"), level, width);
        loads.push(format!("if (level == {number}u) return load_level{number}(uvec3(number, column, 0u));"));
    }
    let hooks =
        [("type", type_name(ty)), ("combine", &combine), ("identity", &identity), ("levels", &loads.join("\n"))];
    source.push(&fill(glsl!("scatter.comp"), &hooks));
    each_position(source, width, ty)
}

/// Declares what both pooling kernels use, and returns the channels that a thread takes.
fn pooling(source: &mut ShaderBuilder<'_>, pool: &Pooling) -> usize {
    let width = if source.step.axes[1].is_multiple_of(VECTOR) && moves_as_vector(&pool.x, 0) { VECTOR } else { 1 };
    source.geometry(&pool.sliding, pool.input, pool.output);
    source.loader("load_x", &pool.x, width);
    source.loader("load_values", &pool.values, width);
    source.push(glsl!("include/pool_window.glsl"));
    width
}

fn max_pool_grad(source: &mut ShaderBuilder<'_>, pool: &Pooling) -> LaunchConfig {
    let (width, threads, axes) = (pooling(source, pool), source.default_threads(), &source.step.axes);
    // Neighbouring inputs share their windows, so a block searches them once for all.
    let (block, images) = (if source.is_small() { 1 } else { 2 }, axes[0] / (pool.input[0] * pool.input[1]));
    source.define("BLOCK", format!("{block}u"));
    source.size("IMAGES", images);
    source.size("COLUMNS", axes[1]);
    source.emit_epilogue(width, Some(Ty::F32));
    source.push(glsl!("max_pool_grad.comp"));
    let [rows, columns] =
        [0, 1].map(|axis| (pool.input[axis] + pool.sliding.padding[axis] as usize % block).div_ceil(block));
    LaunchConfig::covering(images * rows * columns * axes[1], threads * width, threads)
}

/// Ends a kernel that has declared a `compute_output` of `width` values for each position of two axes.
fn each_position(source: &mut ShaderBuilder<'_>, width: usize, output: Ty) -> LaunchConfig {
    let (axes, threads) = (&source.step.axes, source.default_threads());
    source.size("ROWS", axes[0]);
    source.size("COLUMNS", axes[1]);
    source.emit_epilogue(width, Some(output));
    source.push(glsl!("include/each_position.glsl"));
    LaunchConfig::covering(axes[0] * axes[1], threads * width, threads)
}
