//! The element-wise kernel.

use tefra_plan::{Access, Sizes, Step};

use crate::expr;
use crate::source::{Dispatch, Source};
use crate::template::glsl;

/// The bytes of its widest operand that an invocation needs in flight for memory to run at full speed.
const BYTES_IN_FLIGHT: usize = 16;

/// The invocations that one multiprocessor keeps resident, at most.
const RESIDENT: usize = 2048;

pub(crate) fn map(source: &mut Source<'_>) -> Dispatch {
    let step = source.step;
    let (count, invocations) = (step.axes[0], source.usual_invocations());
    let width = if source.is_small() { 1 } else { expr::width(step) };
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
