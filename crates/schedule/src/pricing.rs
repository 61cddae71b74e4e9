//! What a plan's dispatches cost on a machine. It needs only what a trace keeps of a plan.

use std::collections::BTreeSet;

use tefra_decisions::{Forecast, Predicted, StepInfo};
use tefra_graph::{Graph, Op};
use tefra_machine::{Bound, Kernel, Machine, Picoseconds, Work};

/// The predicted times of a plan's steps.
#[derive(Clone, Debug, Default)]
pub struct Pricing {
    /// For each step, its time with its share of the wait before its level, and what bounds that.
    pub steps: Vec<(Picoseconds, Bound)>,
    /// The names of the figures that were used.
    pub figures: BTreeSet<String>,
    /// What the file lacks.
    pub gaps: BTreeSet<String>,
}

/// The turns of a recurrence's loop. Each is a GEMM and a cell.
fn turns(graph: &Graph, step: &StepInfo) -> Option<u64> {
    let main = &graph[step.main];
    let is_loop =
        matches!(main.op, Op::Recurrence(_) | Op::RecurrenceGrad(_)) && step.label.starts_with(main.op.name());
    is_loop.then(|| main.shape[0] as u64 - 1)
}

fn work(graph: &Graph, step: &StepInfo) -> Work {
    // A copy or a split-K reduction has a matmul as its main operation too, so the label must say which kernel this is.
    let name = step.label.split(['+', ' ']).next().unwrap_or_default();
    let kernel = match name {
        _ if name.contains("conv") => Kernel::Convolution,
        _ if name.contains("attention") => Kernel::Attention,
        _ if name.contains("matmul") || turns(graph, step).is_some() => Kernel::Gemm,
        _ => Kernel::Other,
    };
    let main = &graph[step.main];
    let dtype = main.inputs.first().map_or(main.dtype, |&operand| graph[operand].dtype);
    let flops = match main.op {
        Op::Matmul if kernel == Kernel::Gemm => {
            let sizes = main.shape.iter().chain(graph[main.inputs[0]].shape.last());
            sizes.fold(2, |flops: u64, &size| flops.saturating_mul(size as u64)).min(step.flops)
        }
        _ => step.flops,
    };
    Work { kernel, dtype: dtype.name(), flops, epilogue: step.flops - flops, bytes: step.bytes }
}

impl Pricing {
    /// On a GPU the dispatches of a level start together, and wait once; on a CPU each waits for itself.
    pub fn new(machine: &Machine, graph: &Graph, steps: &[StepInfo]) -> Self {
        let mut pricing = Self::default();
        let dispatch = pricing.latency(machine, "dispatch");
        let overlap = machine.shared_memory().is_some();
        for together in steps.chunk_by(|a, b| overlap && a.level == b.level) {
            for step in together {
                let price = machine.price(work(graph, step));
                let wait = match turns(graph, step) {
                    Some(turns) => (dispatch.times(2) + price.start).times(turns),
                    None => Picoseconds(dispatch.0 / together.len() as u64) + price.start,
                };
                pricing.steps.push((wait + price.time, if wait > price.time { Bound::Latency } else { price.bound }));
                pricing.figures.extend(price.figures);
                pricing.gaps.extend(price.gaps);
            }
        }
        pricing
    }

    /// One of the machine's latencies, noted as used; or nothing, noted as missing.
    pub fn latency(&mut self, machine: &Machine, field: &str) -> Picoseconds {
        let Some((time, name)) = machine.latency(field) else {
            let all = ["dispatch", "product", "submission", "record", "launch"].into_iter();
            let missing = all.filter(|field| machine.latency(field).is_none()).collect::<Vec<_>>().join(", ");
            self.gaps.extend(machine.compute().map(|_| format!("Compute lacks times, which count nothing: {missing}")));
            return Picoseconds(0);
        };
        self.figures.insert(name);
        time
    }

    /// The same, for reports.
    pub fn forecast(&self, machine: &Machine) -> Forecast {
        let steps = self.steps.iter().map(|(time, bound)| Predicted { picoseconds: time.0, bound: bound.name() });
        Forecast {
            machine: machine.name().into(),
            steps: steps.collect(),
            unverified: machine.unverified(self.figures.iter().map(String::as_str)),
            gaps: self.gaps.iter().cloned().collect(),
        }
    }
}
