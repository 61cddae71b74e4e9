//! Applies a machine file's limits to a plan: its dtypes, its kernels' shared memory, its tiles and its submissions.
//!
//! This comes after all that sets the order of a sum, so a machine file cannot reach a result's bits.

use std::ops::Range;
use std::sync::Arc;

use tefra_decisions::{Decision, MemoryRole, PlanDecision, Topic};
use tefra_graph::{Graph, NodeId};
use tefra_machine::{Bytes, Machine, Picoseconds, Space};
use tefra_plan::{Capabilities, GpuLimits, Implementation, KernelKind};

use crate::explain::int8_decision;
use crate::{Pricing, Schedule, tiling};

/// Desktop drivers reset a GPU after about two seconds in one submission, and a prediction may be far too low.
const LONGEST_SUBMISSION: Picoseconds = Picoseconds(250_000_000_000);

/// Why a machine cannot run a plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The operation at fault.
    pub node: NodeId,
    /// In words.
    pub reason: String,
}

/// The limits within which tiles are ranked. Shared memory can only shrink.
pub fn narrowed(capabilities: &Capabilities, machine: &Machine) -> Capabilities {
    let size = |figure: u64| usize::try_from(figure).unwrap_or(usize::MAX);
    let declared = machine.shared_memory().filter(|space| !space.overcommit).and_then(|space| {
        let granule = space.granule.map_or(1, |granule| granule.0);
        Some(size(space.capacity?.0 / granule * granule))
    });
    let gpu = capabilities.gpu.clone().map(|gpu| GpuLimits {
        shared_bytes: gpu.shared_bytes.min(declared.unwrap_or(usize::MAX)),
        compute_units: machine.multiprocessors().map_or(gpu.compute_units, |count| size(count.min(1 << 20))),
        ..gpu
    });
    Capabilities { gpu, ..capabilities.clone() }
}

/// The cheapest way to cut some steps into submissions, none of which is too long unless it is one step.
fn cheapest_cuts(
    steps: Range<usize>,
    time: impl Fn(usize) -> Picoseconds,
    cut_before: impl Fn(usize) -> Picoseconds,
) -> Vec<Range<usize>> {
    // For each end: the least cost and number of submissions that reach it, and the start of the last.
    let mut best = vec![((Picoseconds(0), 0), steps.start)];
    for end in steps.start + 1..=steps.end {
        let mut length = Picoseconds(0);
        let starts = (steps.start..end).rev().take_while(|&start| {
            length += time(start);
            start + 1 == end || length <= LONGEST_SUBMISSION
        });
        let through = |start: usize| {
            let ((cost, count), _) = best[start - steps.start];
            ((cost + cut_before(start), count + 1), start)
        };
        best.push(starts.map(through).min_by_key(|(cost, _)| *cost).expect("one step is always allowed"));
    }
    let ending_at = |end: usize| (end > steps.start).then(|| best[end - steps.start].1..end);
    let mut cuts: Vec<_> = std::iter::successors(ending_at(steps.end), |last| ending_at(last.start)).collect();
    cuts.reverse();
    cuts
}

impl Schedule {
    fn decide(&mut self, step: Option<usize>, decision: Decision) {
        let explanation = Arc::make_mut(&mut self.explanation);
        let node = step.map(|step| explanation.steps[step].main);
        explanation.choices.push(PlanDecision { decision, step, node });
    }

    /// Fits the plan to a declared machine, ending with [`Self::admit`], and returns its predicted times.
    pub fn tailor(
        &mut self,
        graph: &Graph,
        capabilities: &Capabilities,
        machine: &Machine,
        custom_shared_bytes: &[u64],
    ) -> Result<Pricing, Refusal> {
        if let Some(node) = graph.nodes().iter().position(|node| !machine.allows(node.dtype.name())) {
            let reason = format!("{} does not list {} in its `dtypes`", machine.name(), graph.nodes()[node].dtype);
            return Err(Refusal { node: NodeId(node as u32), reason });
        }
        let pricing = Pricing::new(machine, graph, &self.explanation.steps);
        self.rank_tiles(&narrowed(capabilities, machine), machine, &pricing);
        if capabilities.gpu.is_some() {
            self.split(machine, &pricing);
        }
        self.admit(capabilities, machine, custom_shared_bytes)?;
        Arc::make_mut(&mut self.explanation).forecast = Some(pricing.forecast(machine));
        Ok(pricing)
    }

    /// Gives each GEMM the cheapest of the tiles that fit and that leave its bits unchanged.
    fn rank_tiles(&mut self, narrowed: &Capabilities, machine: &Machine, pricing: &Pricing) {
        let Some(gpu) = &narrowed.gpu else { return };
        let choices = Arc::make_mut(&mut self.explanation).choices.iter_mut();
        for choice in choices.filter(|choice| choice.decision.topic == Topic::Kernel) {
            let Some(number) = choice.step else { continue };
            let step = &mut self.plan.steps[number];
            if let KernelKind::Int8Gemm(gemm) = &mut step.kind {
                gemm.tile = tiling::int8_tile(gpu, gemm, [0, 1, 2].map(|axis| step.axes[axis]));
                choice.decision = int8_decision(gemm, &step.axes, narrowed);
                continue;
            }
            if let KernelKind::Loop(repeated) = &mut step.kind {
                let tile = tiling::tile_candidates(gpu, &repeated.body[0]).first().copied();
                if let KernelKind::Gemm(gemm) = &mut repeated.body[0].kind {
                    gemm.tile = gemm.tile.filter(|tile| tile.fits(gpu)).or(tile).or(gemm.tile);
                }
                continue;
            }
            // A machine file describes the shared memory of SPIR-V kernels, and does not bound these.
            if step.kind.implementation(Some(gpu)) == Implementation::Hopper {
                continue;
            }
            let tiles = tiling::alternatives(gpu, step);
            let (Some(&(tile, cycles)), KernelKind::Gemm(gemm)) = (tiles.first(), &mut step.kind) else { continue };
            let chosen = match gemm.tile.replace(tile) == Some(tile) {
                true => choice.decision.chosen.clone(),
                false => format!("{} on {tile}, with its sums split as for the device", step.kernel_name()),
            };
            let (time, bound) = pricing.steps[number];
            let because = format!(
                "at {cycles:.0} cycles on {} multiprocessors it is the cheapest of the {} that fit {} of shared memory \
                 and give the same bits; {} predicts {time}, bound by {bound}",
                gpu.compute_units,
                tiles.len(),
                Bytes(gpu.shared_bytes as u64),
                machine.name(),
            );
            let next = tiles.get(1).map_or("larger tiles".into(), |(next, cycles)| format!("{next} at {cycles:.0}"));
            choice.decision =
                Decision::new(Topic::Kernel, chosen, next, because).with_figures(tile.shared_bytes(), gpu.shared_bytes);
        }
    }

    /// Cuts submissions that are predicted to take too long. The device's own cuts all stay.
    fn split(&mut self, machine: &Machine, pricing: &Pricing) {
        let latency = |field| machine.latency(field).map_or(Picoseconds(0), |(time, _)| time);
        let (submission, dispatch) = (latency("submission"), latency("dispatch"));
        let levels: Vec<_> = self.plan.steps.iter().map(|step| step.level).collect();
        // A cut within a level makes its second part wait for the first.
        let cut_before =
            |step: usize| submission + dispatch.times((step > 0 && levels[step - 1] == levels[step]).into());
        let time_of =
            |steps: &Range<usize>| pricing.steps[steps.clone()].iter().map(|step| step.0).sum::<Picoseconds>();
        for batch in std::mem::take(&mut self.plan.batches) {
            let whole = time_of(&batch);
            if whole <= LONGEST_SUBMISSION {
                self.plan.batches.push(batch);
                continue;
            }
            let cuts = cheapest_cuts(batch, |step| pricing.steps[step].0, cut_before);
            for cut in &cuts[1..] {
                let because = format!(
                    "{} predicts {whole} for the whole, and of the cuts into parts of at most {LONGEST_SUBMISSION} this \
                     costs least: {}, before a part of {}",
                    machine.name(),
                    cut_before(cut.start),
                    time_of(cut),
                );
                let decision = Decision::new(Topic::Batch, "start another submission", "other cuts", because);
                self.decide(Some(cut.start), decision);
            }
            self.plan.batches.extend(cuts);
        }
    }

    /// Admits each kernel's shared memory, and notes what the plan asks of the main space. That is admitted at each
    /// launch, together with whatever else is alive then. `custom_shared_bytes` has the shared memory that a custom
    /// kernel declares in each step, or is empty.
    pub fn admit(
        &mut self,
        capabilities: &Capabilities,
        machine: &Machine,
        custom_shared_bytes: &[u64],
    ) -> Result<(), Refusal> {
        let footprint = |space: &Space, bytes: u64| space.footprint(Bytes(bytes)).map_or(u64::MAX, |size| size.0);
        let decision = |space: &Space, what: &str, required: u64| {
            let because = format!("{} says how many bytes it has", machine.name());
            let chosen = format!("hold {what} against {}", space.name);
            let mut decision = Decision::new(Topic::Admission, chosen, "allocating first", because);
            (decision.required, decision.available) = (Some(required), Some(space.capacity?.0));
            Some(decision)
        };
        let needs = capabilities.gpu.iter().flat_map(|gpu| self.plan.steps.iter().map(|step| step.shared_bytes(gpu)));
        let needs = needs
            .enumerate()
            .map(|(step, own)| (custom_shared_bytes.get(step).map_or(0, |&bytes| bytes).max(own as u64), step));
        let neediest = needs.max().filter(|(bytes, _)| *bytes > 0);
        if let Some((space, (bytes, step))) = machine.shared_memory().zip(neediest) {
            let admission = space.admit_total(Bytes(footprint(space, bytes)));
            let facts = &self.explanation.steps[step];
            if !admission.admitted {
                let reason = format!("on {}, for the kernel `{}`, {admission}", machine.name(), facts.label);
                return Err(Refusal { node: facts.main, reason });
            }
            let admitted = decision(space, "the most shared memory that a kernel takes", admission.required.0);
            admitted.into_iter().for_each(|decision| self.decide(Some(step), decision));
        }
        let inputs = self.explanation.peak.iter().filter(|held| held.role == MemoryRole::Input).map(|held| held.bytes);
        let sizes = inputs.chain(self.allocations.iter().map(|&bytes| bytes as u64));
        let peak = sizes.map(|bytes| footprint(machine.main(), bytes)).fold(0, u64::saturating_add);
        decision(machine.main(), "the plan's peak", peak).into_iter().for_each(|decision| self.decide(None, decision));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_submission_is_cut_where_that_costs_least() {
        let tenth = Picoseconds(LONGEST_SUBMISSION.0 / 10);
        let cut_before = |step: usize| Picoseconds(if step == 9 { 1 } else { 5 });
        assert_eq!(cheapest_cuts(2..17, |_| tenth, cut_before), [2..9, 9..17]);
        assert_eq!(cheapest_cuts(0..3, |_| tenth.times(11), cut_before), [0..1, 1..2, 2..3]);
    }
}
