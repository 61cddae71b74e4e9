//! Kernels whose invocations do not cooperate: element-wise work and pooling.

use tefra_graph::Sliding;
use tefra_plan::{Access, Pool, Sizes, Step, Ty};

use crate::access::{VECTOR, moves_as_vector};
use crate::body;
use crate::source::{Dispatch, Source};
use crate::template::glsl;

/// The bytes of its widest operand that an invocation needs in flight for memory to run at full speed.
const BYTES_IN_FLIGHT: usize = 16;

/// The invocations that one multiprocessor keeps resident, at most.
const RESIDENT: usize = 2048;

pub(crate) fn map(source: &mut Source<'_>) -> Dispatch {
    let step = source.step;
    let (count, invocations) = (step.axes[0], source.usual_invocations());
    let width = if source.is_small() { 1 } else { body::width(step) };
    let fills_device = count / width >= 2 * RESIDENT * source.limits.compute_units;
    let (batch, spacing) = match source.sizes {
        Sizes::Specialized if fills_device => batch(step, width, invocations * width),
        _ => (1, 1),
    };
    source.size("COUNT", count);
    source.constants([("BATCH", batch), ("SPACING", spacing)]);
    source.period = (batch > 1).then_some(spacing * invocations * width);
    source.push("uvec3 in_period;");
    source.body(width, None);
    source.push(glsl!("map.comp"));
    let workgroups = count.div_ceil(batch * spacing * invocations * width) * spacing;
    Dispatch { workgroups, invocations, subgroup: None }
}

/// The groups of positions that an invocation takes, and by how many workgroups' spans they lie apart. That is a
/// multiple of the period of any short operand, such as one value for each channel, which is then loaded once for all.
fn batch(step: &Step, width: usize, span: usize) -> (usize, usize) {
    const MOST_SPACING: usize = 16;
    let period = |access: &Access| access.axes[0].period();
    let repeats = |spacing: &usize| step.reads().filter(|load| (spacing * span).is_multiple_of(period(load))).count();
    let spacing = (1..=MOST_SPACING).rev().max_by_key(repeats).unwrap_or(1);
    let is_short = |access: &Access| {
        let period = period(access);
        period > 1 && ((spacing * span).is_multiple_of(period) || width > 1 && access.is_repeated(0, width))
    };
    let accesses = step.reads().chain(step.stores.iter().map(|store| &store.to));
    let widest = accesses.map(|access| access.dtype.size()).max().unwrap_or(1);
    // Short operands take registers, and so leave room for fewer invocations.
    (if step.reads().any(is_short) { 4 } else { (BYTES_IN_FLIGHT / (widest * width)).clamp(1, 4) }, spacing)
}

/// Ends a kernel that has declared a `core` of `width` values for each position of two axes.
pub(crate) fn each_position(source: &mut Source<'_>, width: usize, core: Ty) -> Dispatch {
    let (axes, invocations) = (&source.step.axes, source.usual_invocations());
    source.size("ROWS", axes[0]);
    source.size("COLUMNS", axes[1]);
    source.body(width, Some(core));
    source.push(glsl!("parts/each_position.glsl"));
    Dispatch::covering(axes[0] * axes[1], invocations * width, invocations)
}

/// Defines the geometry that pooling and convolution share.
pub(crate) fn geometry(source: &mut Source<'_>, sliding: &Sliding, input: [usize; 2], output: [usize; 2]) {
    let Sliding { kernel, stride, padding, dilation } = *sliding;
    for (name, pair) in [("KERNEL", kernel), ("STRIDE", stride), ("PADDING", padding), ("DILATION", dilation)] {
        source.size_pair(name, pair.map(|size| size as usize));
    }
    source.size_pair("INPUT", input);
    source.size_pair("OUTPUT", output);
}

pub(crate) fn max_pool(source: &mut Source<'_>, pool: &Pool) -> Dispatch {
    source.define("VALUES_ARE_X", u8::from(pool.values == pool.x));
    pooling(source, pool, glsl!("max_pool.comp"))
}

pub(crate) fn max_pool_grad(source: &mut Source<'_>, pool: &Pool) -> Dispatch {
    pooling(source, pool, glsl!("max_pool_grad.comp"))
}

fn pooling(source: &mut Source<'_>, pool: &Pool, kernel: &str) -> Dispatch {
    let width = if source.step.axes[1].is_multiple_of(VECTOR) && moves_as_vector(&pool.x, 0) { VECTOR } else { 1 };
    geometry(source, &pool.sliding, pool.input, pool.output);
    source.loader("load_x", &pool.x, width);
    source.loader("load_values", &pool.values, width);
    source.push(glsl!("parts/window.glsl"));
    source.push(kernel);
    each_position(source, width, Ty::F32)
}
