//! From a graph to a plan, by pure passes: simplify, lower to kernels, fuse, order, plan memory, batch, check. Under a memory
//! budget, recomputation comes first. The plan cache wraps them.
//!
//! This crate knows no back end and no profiler, and never looks at a scalar's value.

mod cache;
mod check;
mod emit;
mod explain;
mod expr;
mod fuse;
mod kernel;
mod layout;
mod lower;
mod machine_limits;
mod memory;
mod order;
mod pricing;
mod recompute;
mod request;
mod retile;
mod schedule;
mod shape_history;
mod simplify;
#[cfg(test)]
mod tests;
mod tiling;

pub use cache::PlanCache;
use kernel::KernelIr;
pub use lower::DIVISOR_CHECK_SIZE;
pub use machine_limits::{Refusal, narrowed};
use order::Lookahead;
pub use pricing::Pricing;
pub use recompute::schedule_within;
pub use request::{InputLayout, InputStart, Request};
pub use retile::TunedTile;
pub use schedule::{Output, Schedule, ScheduleError};
pub use shape_history::ShapeHistory;
use simplify::Simplified;
use tefra_plan::Capabilities;
pub use tiling::tile_candidates;

/// Makes a plan, and checks it for hazards and bounds.
pub fn schedule(request: Request<'_>, capabilities: &Capabilities) -> Result<Schedule, ScheduleError> {
    run_passes(request, capabilities, true)
}

/// The same plan, sooner and in less memory: its explanation lacks the decisions, and each step's operations.
pub fn schedule_unexplained(request: Request<'_>, capabilities: &Capabilities) -> Result<Schedule, ScheduleError> {
    run_passes(request, capabilities, false)
}

fn run_passes(request: Request<'_>, capabilities: &Capabilities, explains: bool) -> Result<Schedule, ScheduleError> {
    request.graph.validate().map_err(ScheduleError::Invalid)?;
    let ir = lower_and_fuse(request, &simplify::simplify(request), capabilities, explains)?;
    plan_memory_and_emit(ir, request, capabilities, Lookahead::Wide)
}

fn lower_and_fuse(
    request: Request<'_>,
    simplified: &Simplified,
    capabilities: &Capabilities,
    explains: bool,
) -> Result<KernelIr, ScheduleError> {
    let mut ir = lower::lower(request, simplified, capabilities)?;
    ir.explains = explains;
    fuse::fuse(&mut ir, request.graph, capabilities.gpu.as_ref()).map(|()| ir)
}

fn plan_memory_and_emit(
    mut ir: KernelIr,
    request: Request<'_>,
    capabilities: &Capabilities,
    lookahead: Lookahead,
) -> Result<Schedule, ScheduleError> {
    order::order(&mut ir, capabilities.gpu.is_some().then_some(lookahead));
    let memory = memory::plan(&mut ir, request, capabilities);
    let mut schedule = emit::emit(ir, memory, request, capabilities);
    schedule.bounds = check::check(&schedule, request.inputs.len()).map_err(ScheduleError::Unsound)?;
    Ok(schedule)
}
