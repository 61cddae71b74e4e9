//! Finding a kernel that is wrong only when it is fused.

use tefra_decisions::{Explanation, FlushReason, FlushRecord, StepInfo};
use tefra_graph::{Graph, NodeId};
use tefra_runtime::{Device, Faults, Flush, Result, Value};

use super::mismatch::{Mismatch, MismatchKind};
use super::op_runner::OpRunner;
use crate::host_tensor::HostTensor;
use crate::read::RecordedFlush;

/// Runs a whole flush from copies of its inputs, donating those that the program did, for these outputs.
pub fn run_whole(
    flush: &RecordedFlush<'_>,
    device: Device,
    inputs: &[HostTensor],
    outputs: &[NodeId],
) -> Result<(Vec<HostTensor>, FlushRecord)> {
    let inputs = HostTensor::upload_all(inputs, device, flush.site)?;
    let is_held = |(_, slot): &(&Value, &u32)| !flush.call.donated.contains(slot);
    let _held: Vec<_> = inputs.iter().zip(&flush.call.inputs).filter(is_held).map(|(value, _)| value.clone()).collect();
    let whole = Flush { outputs, reason: FlushReason::Replay, ..flush.on(&inputs) };
    let (values, record) = device.execute_with_record(whole, &mut Faults::default())?;
    Ok((HostTensor::read_all(&values)?, record))
}

/// The base of a chain of views.
pub fn view_base(graph: &Graph, mut node: NodeId) -> NodeId {
    while graph[node].op.is_view() {
        node = graph[node].inputs[0];
    }
    node
}

/// The operations of a kernel that no other of them uses. It stores these anyway, so wanting them changes little.
fn kernel_outputs(graph: &Graph, step: &StepInfo) -> Vec<NodeId> {
    let nodes = || step.operations.iter().map(|&(_, node)| node);
    let used: Vec<_> = nodes().flat_map(|node| &graph[node].inputs).map(|&input| view_base(graph, input)).collect();
    nodes().filter(|node| !used.contains(node)).collect()
}

/// Among a fused run's results, those that the operations do not give one at a time; of these, the one from the earliest
/// kernel, with all that the kernel holds.
fn earliest_wrong(
    flush: &RecordedFlush<'_>,
    device: Device,
    inputs: &[Value],
    (nodes, results): (&[NodeId], &[HostTensor]),
    explanation: &Explanation,
) -> Result<Option<Mismatch>> {
    let mut wrong = Vec::new();
    OpRunner::new(device).run_unfused(flush, inputs, |node, _, value| {
        if let Ok(place) = nodes.binary_search(&node) {
            let alone = HostTensor::read(value)?;
            let mismatch = Mismatch::new(flush, node, MismatchKind::FusedKernel).at_worst(&results[place], &alone);
            wrong.extend(mismatch.map(|mismatch| (view_base(&flush.graph, node), mismatch)));
        }
        Ok(())
    })?;
    // An operation may take several kernels, of which the last stores its result.
    let kernel_of =
        |node| explanation.steps.iter().rposition(|step| step.operations.iter().any(|&(_, held)| held == node));
    let earliest = wrong.into_iter().min_by_key(|&(node, _)| kernel_of(node).unwrap_or(usize::MAX));
    Ok(earliest.map(|(node, mismatch)| {
        let held = kernel_of(node).into_iter().flat_map(|step| &explanation.steps[step].operations);
        Mismatch { kernel: held.map(|&(_, node)| flush.operation(node)).collect(), ..mismatch }
    }))
}

/// Finds the kernel to blame, once a fused run is known to have given other `results` than its operations do.
pub fn locate(
    flush: &RecordedFlush<'_>,
    device: Device,
    inputs: &[HostTensor],
    results: &[HostTensor],
    explanation: &Explanation,
) -> Result<Option<Mismatch>> {
    let mut wanted: Vec<_> = explanation.steps.iter().flat_map(|step| kernel_outputs(&flush.graph, step)).collect();
    wanted.extend(&flush.outputs);
    wanted.sort_unstable();
    wanted.dedup();
    let (more, record) = run_whole(flush, device, inputs, &wanted)?;
    let values = HostTensor::upload_all(inputs, device, flush.site)?;
    match earliest_wrong(flush, device, &values, (&wanted, &more), &record.explanation)? {
        // Asking for more outputs has changed the plan, and hidden the error.
        None => earliest_wrong(flush, device, &values, (&flush.outputs, results), explanation),
        found => Ok(found),
    }
}
