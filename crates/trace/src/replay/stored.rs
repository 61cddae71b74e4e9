//! Comparing a whole flush with the values that its recording stored.
//!
//! Only its inputs and results are known, and between them a rounding can flip a ReLU, or be divided by one of Adam's
//! tiny moments. How far that can move each result is measured: the flush is run again on inputs that are perturbed by
//! far more than any rounding, once in each direction, so that whatever could have flipped does.

use tefra_graph::{DType, NodeId, random};
use tefra_runtime::{Device, Result};

use super::fused::run_whole;
use super::mismatch::{Mismatch, MismatchKind};
use crate::format::{Id, Stored};
use crate::host_tensor::{HostTensor, euclidean, relative};
use crate::read::{RecordedFlush, TensorReader};

/// The relative size of a perturbation: about a hundred roundings of `f32`.
const PERTURBATION: f64 = 1e-5;
/// A result may be off by this many times what the perturbations move it.
const SLACK: f64 = 4.0;

/// The tolerance on the norm of the error, if this is the coarsest dtype of a flush.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 5e-2,
        DType::F16 => 1e-2,
        _ => 1e-3,
    }
}

fn perturbed(inputs: &[HostTensor], direction: f64) -> Vec<HostTensor> {
    let mut drawn = 0;
    let mut perturb = |number: f64| {
        drawn += 1;
        let sign = if random::threefry(0, drawn) & 1 == 0 { direction } else { -direction };
        number * (1.0 + sign * PERTURBATION)
    };
    inputs.iter().map(|input| input.map_floats(&mut perturb)).collect()
}

pub fn compare(
    flush: &RecordedFlush<'_>,
    device: Device,
    stored: &Stored,
    tensors: &mut TensorReader<'_>,
) -> Result<Option<Mismatch>> {
    let mut load = |ids: &[Id], nodes: &[NodeId]| -> Result<Vec<HostTensor>> {
        ids.iter().zip(nodes).map(|(&id, &node)| tensors.read(id, flush.graph[node].dtype)).collect()
    };
    let (inputs, expected) = (load(&stored.inputs, &flush.inputs)?, load(&stored.outputs, &flush.outputs)?);
    let (results, _) = run_whole(flush, device, &inputs, &flush.outputs)?;
    let tolerance = flush.graph.nodes().iter().map(|node| tolerance(node.dtype)).fold(0.0, f64::max);

    let mut perturbed_results = Vec::new();
    for (index, (got, expected)) in results.iter().zip(&expected).enumerate().filter(|(_, (a, b))| !a.same_bits(b)) {
        let (error, norm) = (euclidean(got.numbers(), expected.numbers()), expected.digest().norm);
        if error <= tolerance * norm {
            continue;
        }
        if perturbed_results.is_empty() {
            for direction in [1.0, -1.0] {
                perturbed_results.push(run_whole(flush, device, &perturbed(&inputs, direction), &flush.outputs)?.0);
            }
        }
        let moved =
            perturbed_results.iter().map(|other| euclidean(other[index].numbers(), got.numbers())).fold(0.0, f64::max);
        let allowed = tolerance * norm + SLACK * moved;
        if error > allowed {
            let mismatch = Mismatch::new(flush, flush.outputs[index], MismatchKind::StoredValues);
            let (error, tolerance) = (relative(error, norm), relative(allowed, norm));
            return Ok(mismatch.at_worst(got, expected).map(|mismatch| Mismatch { error, tolerance, ..mismatch }));
        }
    }
    Ok(None)
}
