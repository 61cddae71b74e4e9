//! A whole flush, ready to run.

use std::ops::Range;
use std::sync::Arc;

use crate::{BufferId, Step};

/// Every buffer starts at a multiple of this many bytes, and may be read up to the next multiple of 16.
pub const ALIGNMENT: usize = 256;

/// Where a buffer lies. Two buffers may share memory if their uses do not overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    /// An index into [`crate::Launch::bindings`].
    pub binding: usize,
    /// Bytes from the start of the binding: a multiple of [`ALIGNMENT`].
    pub offset: usize,
}

/// The steps of one flush. It holds no address and no scalar, so it can be launched again on other data.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// In ascending order of level.
    pub steps: Vec<Step>,
    /// For each step, the label of its intervals.
    pub labels: Vec<Arc<str>>,
    /// The steps that are submitted together; in order, they cover all steps. See [`Self::submissions`].
    pub batches: Vec<Range<usize>>,
    /// Indexed by [`BufferId`].
    pub buffers: Vec<Place>,
}

impl Plan {
    /// One submission that runs the steps in turn, in which buffer `n` is binding `n`.
    pub fn sequential(steps: Vec<Step>, bindings: usize, label: impl Fn(&Step) -> String) -> Self {
        Self {
            labels: steps.iter().map(|step| label(step).into()).collect(),
            batches: std::iter::once(0..steps.len()).collect(),
            buffers: (0..bindings).map(|binding| Place { binding, offset: 0 }).collect(),
            steps: steps.into_iter().zip(0..).map(|(step, level)| Step { level, ..step }).collect(),
        }
    }

    /// The steps of each submission, and which of their [`Step::parts`]. A step of several is alone in its submissions.
    pub fn submissions(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let runs =
            self.batches.iter().flat_map(|batch| self.steps[batch.clone()].chunk_by(|a, b| a.parts * b.parts == 1));
        let mut end = 0;
        runs.flat_map(move |run| {
            let steps = end..end + run.len();
            end = steps.end;
            (0..run[0].parts).map(move |part| (steps.clone(), part))
        })
    }

    /// The number of kernels that one launch runs.
    pub fn dispatches(&self) -> usize {
        self.steps.iter().map(|step| step.turns() * step.body().len()).sum()
    }

    /// Where a buffer lies.
    pub fn place(&self, buffer: BufferId) -> Place {
        self.buffers[buffer.0 as usize]
    }
}
