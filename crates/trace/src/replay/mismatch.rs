//! What a check finds.

use std::fmt;

use serde::Serialize;
use tefra_graph::NodeId;

use crate::display::{Operation, counted, short_number, write_kernel};
use crate::host_tensor::{HostTensor, distance, relative};
use crate::read::RecordedFlush;

/// What a result failed to agree with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MismatchKind {
    /// The recording's checksum, on the same device and driver. The operation is the first whose result was kept.
    Checksum,
    /// The CPU back end's result for the same operands.
    Operation,
    /// The device's own results for the same operations, run one at a time.
    FusedKernel,
    /// The recording's stored values. The operation is the first whose result was kept.
    StoredValues,
}

/// The element of a result that is furthest out.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Element {
    /// Its index along each axis.
    pub index: Vec<usize>,
    /// What the replay gave.
    pub got: f64,
    /// What it should have given.
    pub expected: f64,
}

/// The first operation that diverges.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Mismatch {
    /// Its step.
    pub step: u64,
    /// What it failed to agree with.
    pub kind: MismatchKind,
    /// The operation.
    pub operation: Operation,
    /// The relative error: that of `element` for an operation or a kernel, and else that of the whole result.
    pub error: f64,
    /// The relative error that was allowed.
    pub tolerance: f64,
    /// The worst element, unless only a checksum is known.
    pub element: Option<Element>,
    /// For a fused kernel, all its operations.
    pub kernel: Vec<Operation>,
}

/// A row-major position, as an index along each axis.
pub fn index_of(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (coordinate, &size) in index.iter_mut().zip(shape).rev() {
        (*coordinate, position) = (position % size, position / size);
    }
    index
}

impl Mismatch {
    /// Of a node's whole result, with no error yet and no tolerance.
    pub(super) fn new(flush: &RecordedFlush<'_>, node: NodeId, kind: MismatchKind) -> Self {
        let (step, operation) = (flush.step, flush.operation(node));
        Self { step, kind, operation, error: 0.0, tolerance: 0.0, element: None, kernel: Vec::new() }
    }

    /// At one element.
    pub(super) fn at(self, got: &HostTensor, expected: &HostTensor, at: usize) -> Self {
        let (got, expected) = (got.get(at), expected.get(at));
        let element = Some(Element { index: index_of(at, &self.operation.shape), got, expected });
        Self { error: relative(distance(got, expected), expected), element, ..self }
    }

    /// At the element that differs most; `None` if the bits are the same.
    pub(super) fn at_worst(self, got: &HostTensor, expected: &HostTensor) -> Option<Self> {
        let gap = |&at: &usize| distance(got.get(at), expected.get(at));
        let worst = (0..got.len()).filter(|&at| !got.same_at(expected, at)).max_by(|a, b| gap(a).total_cmp(&gap(b)))?;
        Some(self.at(got, expected, worst))
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (against, about) = match self.kind {
            MismatchKind::Checksum => ("the recording, and is the first kept result that does", "about "),
            MismatchKind::Operation => ("the CPU back end's result for the same operands", ""),
            MismatchKind::FusedKernel => ("its own result outside the fused kernel", ""),
            MismatchKind::StoredValues => ("the stored values, and is the first kept result that does", ""),
        };
        write!(f, "In step {}, {}\ndiffers from {against}.", self.step, self.operation)?;
        write!(f, "\nThe relative error is {about}{:.2e}, where ", self.error)?;
        if self.tolerance > 0.0 {
            write!(f, "{:.2e} is allowed.", self.tolerance)?;
        } else {
            write!(f, "the bits must be identical.")?;
        }
        if let Some(Element { index, got, expected }) = &self.element {
            write!(f, "\nElement {index:?} is {}, and should be {}.", short_number(*got), short_number(*expected))?;
        }
        write_kernel(f, &self.kernel)
    }
}

/// The result of a checked replay, which stops at the first mismatch.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Checked {
    /// The device that was checked.
    pub device: String,
    /// Whether nothing diverged.
    pub passed: bool,
    /// The steps that ran without a mismatch.
    pub steps: u64,
    /// The flushes that did.
    pub flushes: u64,
    /// Those whose results have the recording's bits.
    pub identical: u64,
    /// Those whose every operation was compared with the CPU back end.
    pub compared_with_cpu: u64,
    /// Those whose results were compared with stored values.
    pub compared_with_stored: u64,
    /// Those for which there was nothing to compare with.
    pub unchecked: u64,
    /// What diverged.
    pub mismatch: Option<Mismatch>,
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = counted(self.steps, "step");
        if let Some(mismatch) = &self.mismatch {
            return write!(f, "The check failed on {}, after {steps} that passed.\n{mismatch}", self.device);
        }
        write!(f, "The check passed on {}: {steps}, in {}.", self.device, counted(self.flushes, "flush"))?;
        let lines = [
            (self.identical, "gave identical bits"),
            (self.compared_with_cpu, "agreed with the CPU back end in every operation"),
            (self.compared_with_stored, "agreed with the stored values"),
            (self.unchecked, "had nothing to be compared with; to store more values, record with a larger budget"),
        ];
        lines.iter().filter(|(count, _)| *count > 0).try_for_each(|(count, what)| write!(f, "\n  {count} {what}"))
    }
}
