//! From kernels to the steps of a plan, and from steps to submissions.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use tefra_decisions::{Decision, Explanation, PlanDecision, StepInfo, Topic};
use tefra_plan::{Access, Capabilities, Implementation, KernelKind, Kind, Plan, Step, Strides};

use crate::kernel::{KernelIr, PendingKernel};
use crate::layout::{Reorder, contiguous};
use crate::memory::MemoryPlan;
use crate::{Output, Request, Schedule, explain};

/// The cost of moving a byte and of starting a dispatch, in the units of [`Capabilities::submission_flops`].
const FLOPS_PER_BYTE: u64 = 20;
const FLOPS_PER_DISPATCH: u64 = 1_000_000;

/// Takes a kernel's instructions and stores, and makes a step of them.
fn step(kernel: &mut PendingKernel) -> Step {
    // An element-wise kernel may visit its positions in any order; that of its first result's memory is the fastest.
    let in_memory_order = |stored: &Strides| {
        let reorder = Reorder::between(&crate::layout::dense_like(stored), &contiguous(kernel.count()))?;
        kernel.reordered(&reorder, 1, &kernel.axes).map(Cow::into_owned)
    };
    let stored = &kernel.stores[0].to.axes[0];
    if let Some(reordered) =
        (kernel.kind == KernelKind::Elementwise && stored.dims().len() > 1).then(|| in_memory_order(stored)).flatten()
    {
        *kernel = reordered;
    }
    let axes = kernel.axes.clone();
    // The results of an attention or a loop have axes of their own already.
    let is_flat = !matches!(kernel.kind, KernelKind::Attention(_) | KernelKind::Loop(_));
    for axis_strides in kernel.axis_strides_mut().filter(|_| is_flat && axes.len() > 1) {
        *axis_strides =
            axis_strides[0].split(&axes).expect("lowering and fusion keep all strides divisible at the axes");
    }
    let mut sums_columns = false;
    for store in kernel.stores.iter_mut().filter(|store| store.is_column_sum(&kernel.expr.instrs)) {
        let rows = &mut store.to.axes[axes.len() - 2];
        *rows = rows.dims().iter().copied().filter(|dim| dim.stride != 0).collect();
        sums_columns = true;
    }
    if let KernelKind::Reduce(rows) = &mut kernel.kind {
        for store in kernel.stores.iter_mut().filter(|store| store.per_row) {
            store.to.axes[1] = contiguous(axes[1].div_ceil(rows.chunk));
        }
        let nearness = |strides: &Strides| strides.dims().last().map_or(0, |dim| dim.stride.unsigned_abs());
        let of_access = |access: &Access| [nearness(&access.axes[0]), nearness(&access.axes[1])];
        let loads = kernel.expr.instrs.iter().filter_map(|instr| match &instr.kind {
            // Along an axis where nothing else moves, the index does.
            Kind::Gather { from, stride, .. } => {
                Some(of_access(from).map(|near| if near == 0 { stride.unsigned_abs() } else { near }))
            }
            kind => kind.access().map(of_access),
        });
        let strides =
            loads.chain(kernel.stores.iter().filter(|store| !store.per_row).map(|store| of_access(&store.to)));
        let votes =
            strides.filter(|strides| !strides.contains(&0)).map(|[row, along]| if row < along { 1 } else { -1 });
        rows.across = !sums_columns && votes.sum::<i32>() > 0;
    }
    let (expr, stores) = (std::mem::take(&mut kernel.expr.instrs), std::mem::take(&mut kernel.stores));
    Step { kind: kernel.kind.clone(), axes, expr, stores, level: kernel.level, stable_sizes: None, parts: 1 }
}

/// A PTX kernel shares out its tiles itself, on a GPU that has no watchdog. A custom kernel's work is not known.
fn can_split(step: &Step, capabilities: &Capabilities) -> bool {
    let implementation = step.kind.implementation(capabilities.gpu.as_ref());
    matches!(implementation, Implementation::Simt | Implementation::CooperativeMatrices)
        && !matches!(step.kind, KernelKind::Custom { .. })
}

/// Cuts the steps into batches that are short enough for the device's watchdog, and splits each that is too long alone.
fn batches(
    steps: &mut [Step],
    facts: &[StepInfo],
    capabilities: &Capabilities,
    choices: &mut Vec<PlanDecision>,
) -> Vec<Range<usize>> {
    let (mut batches, mut start, mut load) = (Vec::new(), 0, 0_u64);
    for (number, step) in facts.iter().enumerate() {
        let starts = FLOPS_PER_DISPATCH * steps[number].turns() as u64;
        let cost = step.flops.saturating_add(step.bytes.saturating_mul(FLOPS_PER_BYTE)).saturating_add(starts);
        load = load.saturating_add(cost);
        if number > start && load > capabilities.submission_flops {
            let because = "so many operations in one submission could set off the driver's watchdog";
            let decision = Decision::new(Topic::Batch, "start another submission", "a longer one", because);
            let decision = decision.with_figures(load as usize, capabilities.submission_flops as usize);
            choices.push(PlanDecision { decision, step: Some(number), node: Some(step.main) });
            batches.push(start..number);
            (start, load) = (number, cost);
        }
        if cost > capabilities.submission_flops && can_split(&steps[number], capabilities) {
            steps[number].split(cost.div_ceil(capabilities.submission_flops) as usize);
            let chosen = format!("spread the dispatch over {} submissions", steps[number].parts);
            let because = "so many operations in one dispatch could set off the driver's watchdog";
            let decision = Decision::new(Topic::Batch, chosen, "running it whole", because);
            let decision = decision.with_figures(cost as usize, capabilities.submission_flops as usize);
            choices.push(PlanDecision { decision, step: Some(number), node: Some(step.main) });
        }
    }
    batches.extend((start < facts.len()).then_some(start..facts.len()));
    batches
}

pub fn emit(mut ir: KernelIr, memory: MemoryPlan, request: Request<'_>, capabilities: &Capabilities) -> Schedule {
    let mut steps: Vec<_> = ir.kernels.iter_mut().map(step).collect();
    let mut choices: Vec<_> = ir
        .notes
        .iter()
        .cloned()
        .map(|(node, decision)| PlanDecision { decision, step: None, node: Some(node) })
        .collect();
    let mut facts = Vec::new();
    for (number, (kernel, step)) in ir.kernels.iter().zip(&steps).enumerate() {
        facts.push(explain::facts(&ir, kernel, step, request.graph));
        if !ir.explains {
            continue;
        }
        let notes = explain::notes(&ir, kernel, step, &facts[number], (request.graph, capabilities));
        let of_step = |(node, decision)| PlanDecision { decision, step: Some(number), node: Some(node) };
        choices.extend(notes.into_iter().map(of_step));
    }
    let batches = batches(&mut steps, &facts, capabilities, &mut choices);
    let outputs = ir.outputs.iter().map(|access| Output {
        binding: memory.places[access.buffer.0 as usize].binding,
        offset: access.offset.clone(),
        strides: access.axes[0].clone(),
    });
    let labels = facts.iter().map(|step| step.label.clone()).collect();
    Schedule {
        outputs: outputs.collect(),
        plan: Plan { steps, labels, batches, buffers: memory.places },
        allocations: memory.allocations,
        first_scratch: memory.first_scratch,
        explanation: Arc::new(Explanation { choices, steps: facts, peak: memory.peak, forecast: None }),
        buffer_bytes: ir.buffers.iter().map(|buffer| buffer.input.is_none().then_some(buffer.bytes)).collect(),
        extras: ir.extras,
        bounds: Vec::new(),
        is_explained: ir.explains,
        tuned_tiles: Vec::new(),
    }
}
