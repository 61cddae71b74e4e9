//! The element-wise kernel.

use tefra_plan::{Access, SizeMode, Step};

use crate::expr;
use crate::source::{LaunchConfig, ShaderBuilder};
use crate::template::glsl;

/// The bytes of its widest operand that a thread needs in flight for memory to run at full speed.
const BYTES_IN_FLIGHT: usize = 16;

/// The threads that one multiprocessor keeps resident, at most.
const RESIDENT: usize = 2048;

pub(crate) fn map(source: &mut ShaderBuilder<'_>) -> LaunchConfig {
    let step = source.step;
    let (count, threads) = (step.axes[0], source.default_threads());
    let width = if source.is_small() { 1 } else { expr::width(step) };
    let fills_device = count / width >= 2 * RESIDENT * source.limits.compute_units;
    let (batch, spacing) = match source.sizes {
        SizeMode::Specialized if fills_device => batch(step, width, threads * width),
        _ => (1, 1),
    };
    source.size("COUNT", count);
    source.constants([("IN_FLIGHT", batch), ("SPACING", spacing)]);
    source.period = (batch > 1).then_some(spacing * threads * width);
    source.push("uvec3 in_period;");
    source.emit_epilogue(width, None);
    source.push(glsl!("elementwise.comp"));
    let workgroups = count.div_ceil(batch * spacing * threads * width) * spacing;
    LaunchConfig { workgroups, threads, subgroup: None }
}

/// The groups of positions that a thread takes, and their spacing in workgroup spans. That is a multiple of the period
/// of any broadcast operand, such as one value for each channel, which is then loaded once for all.
fn batch(step: &Step, width: usize, span: usize) -> (usize, usize) {
    const MAX_SPACING: usize = 16;
    let period = |access: &Access| access.axes[0].period();
    let repeats = |spacing: &usize| step.reads().filter(|load| (spacing * span).is_multiple_of(period(load))).count();
    let spacing = (1..=MAX_SPACING).rev().max_by_key(repeats).unwrap_or(1);
    let is_short = |access: &Access| {
        let period = period(access);
        period > 1 && ((spacing * span).is_multiple_of(period) || width > 1 && access.is_repeated(0, width))
    };
    let accesses = step.reads().chain(step.stores.iter().map(|store| &store.to));
    let widest = accesses.map(|access| access.dtype.size()).max().unwrap_or(1);
    // Broadcast operands take registers, and so leave room for fewer threads.
    (if step.reads().any(is_short) { 4 } else { (BYTES_IN_FLIGHT / (widest * width)).clamp(1, 4) }, spacing)
}
