//! Fitting a step into a memory budget by recomputing activations in its backward pass.
//!
//! This is a pass from graph to graph, and the other passes then run as ever. Every operation repeats to the bit, so only
//! time and memory change. Each remedy is tried only if those before it fall short:
//!
//! 1. Kernels run in the order that holds least, with none running ahead.
//! 2. Activations that follow from other saved ones without a matmul are dropped, the cheapest per byte first.
//! 3. Whole segments of the forward pass are dropped, the earliest first, and only the values between them are kept.

mod activations;
mod choose;
mod rewrite;

use std::sync::Arc;

use tefra_decisions::{Decision, PlanDecision, RECOMPUTED, Topic};
use tefra_graph::NodeId;
use tefra_plan::Capabilities;

use self::activations::Activations;
use self::rewrite::Rewritten;
use crate::order::Lookahead;
use crate::schedule::ExtraScalar;
use crate::{Request, Schedule, ScheduleError, lower_and_fuse, plan_memory_and_emit, simplify};

/// Each is a whole run of the passes, since only they know what a graph needs.
const MAX_SEGMENT_TRIALS: usize = 6;

/// A rewritten graph with its plan.
struct Trial {
    rewritten: Rewritten,
    schedule: Schedule,
    activations: Activations,
}

impl Trial {
    fn run(rewritten: Rewritten, request: Request<'_>, capabilities: &Capabilities) -> Result<Self, ScheduleError> {
        let request = Request { graph: &rewritten.graph, outputs: &rewritten.outputs, ..request };
        let mut simplified = simplify::simplify(request);
        rewritten.checkpoints.iter().for_each(|node| simplified.usage[node.index()].kept = true);
        let ir = lower_and_fuse(request, &simplified, capabilities, true)?;
        let activations = Activations::of(&ir, &rewritten);
        let schedule = plan_memory_and_emit(ir, request, capabilities, Lookahead::Least)?;
        Ok(Self { rewritten, schedule, activations })
    }

    /// Its plan, in terms of the recorded graph.
    fn into_schedule(self, request: Request<'_>, budget: usize) -> Schedule {
        let Self { rewritten, mut schedule, .. } = self;
        let origin = |node: &mut NodeId| *node = rewritten.origins[node.index()];
        for extra in &mut schedule.extras {
            if let ExtraScalar::Site(node) = extra {
                origin(node);
            }
        }
        let (required, explanation) = (schedule.allocated_bytes(), Arc::make_mut(&mut schedule.explanation));
        explanation.choices.iter_mut().filter_map(|choice| choice.node.as_mut()).for_each(origin);
        explanation.peak.iter_mut().for_each(|buffer| origin(&mut buffer.node));
        for (number, (step, label)) in explanation.steps.iter_mut().zip(&mut schedule.plan.labels).enumerate() {
            let is_repeat = rewritten.is_repeat[step.main.index()];
            step.operations.iter_mut().map(|(_, node)| node).chain([&mut step.main]).for_each(origin);
            if is_repeat {
                step.label = format!("{} {RECOMPUTED}", step.label).into();
                *label = step.label.clone();
                let node = &request.graph[step.main];
                let chosen = format!(
                    "recompute {} {}{:?}, for {} FLOPs and {} bytes of traffic",
                    node.op.name(),
                    node.dtype,
                    node.shape,
                    step.flops,
                    step.bytes
                );
                let because = "the step would not fit in memory otherwise";
                let decision = Decision::new(Topic::Reuse, chosen, "keeping it from the forward pass", because);
                let decision = decision.with_figures(node.count() * node.dtype.size(), budget);
                explanation.choices.push(PlanDecision { decision, step: Some(number), node: Some(step.main) });
            }
        }
        let because = "that needs more memory than is left";
        let decision = Decision::new(Topic::Reuse, "schedule for the least memory", "the fastest plan", because);
        explanation.choices.push(PlanDecision {
            decision: decision.with_figures(required, budget),
            step: None,
            node: None,
        });
        schedule
    }
}

/// A plan that allocates at most `budget` bytes, or failing that the smallest that was found.
pub fn schedule_within(
    request: Request<'_>,
    capabilities: &Capabilities,
    budget: usize,
) -> Result<Schedule, ScheduleError> {
    let run = |rewritten| Trial::run(rewritten, request, capabilities);
    let excess = |trial: &Trial| trial.schedule.allocated_bytes().saturating_sub(budget);
    let lesser = |a: Trial, b: Trial| if excess(&b) < excess(&a) { b } else { a };
    let mut best = run(Rewritten::of(request))?;
    if excess(&best) > 0 {
        let without_cheap = |bytes| {
            let region = choose::cheap_values(&best.rewritten, &best.activations, bytes);
            run(best.rewritten.recomputing(&[region], &best.activations))
        };
        // Not all that is dropped was alive at the peak.
        let some = without_cheap(excess(&best).saturating_mul(2))?;
        let cheap = if excess(&some) == 0 { some } else { lesser(some, without_cheap(usize::MAX)?) };
        best = lesser(best, cheap);
    }

    let (mut held, mut over, mut segmented) = (best.activations.peak(), excess(&best), None);
    for _ in 0..MAX_SEGMENT_TRIALS {
        if over == 0 {
            break;
        }
        let wanted = held.saturating_sub(over.max(held / 32));
        let Some((regions, reached)) = choose::segments_near(&best.rewritten, &best.activations, wanted..held) else {
            break;
        };
        let trial = run(best.rewritten.recomputing(&regions, &best.activations))?;
        (held, over) = (reached, excess(&trial));
        segmented = Some(segmented.into_iter().fold(trial, lesser));
    }
    Ok(segmented.into_iter().fold(best, lesser).into_schedule(request, budget))
}
