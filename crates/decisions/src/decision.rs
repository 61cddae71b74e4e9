//! One decision, as a user reads it.

use std::fmt;

use serde::Serialize;
use tefra_graph::{DispatchId, Site};

/// Where in Tefra a decision is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Topic {
    /// Which device runs.
    Device,
    /// Why the recorded operations ran when they did.
    Flush,
    /// A plan that was not in the cache, or one whose kernels were specialized.
    Cache,
    /// Operations removed as unused or repeated.
    Simplify,
    /// A fusion made or refused.
    Fusion,
    /// A kernel and its tiling.
    Kernel,
    /// The order of a tensor in memory, or a copy into another order.
    Layout,
    /// A buffer used again.
    Reuse,
    /// A flush cut into several submissions.
    Batch,
    /// A collective among the ranks of a job, such as an all-reduce.
    Collective,
    /// Memory held against a machine's space.
    Admission,
    /// The route of a tensor between a machine's spaces.
    Transfer,
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What made a stream of recorded operations run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FlushReason {
    /// A pending tensor was read.
    Read,
    /// The script called `flush` or `synchronize`.
    Requested,
    /// An optimizer step ended.
    OptimizerStep,
    /// A loader was asked for its next batch.
    NextBatch,
    /// Too many operations were pending.
    NodeBudget,
    /// The pending operations held on to too much memory.
    ByteBudget,
    /// Another thread used a pending tensor.
    OtherThread,
    /// A parameter, or an optimizer's state, got its first value.
    Initializer,
    /// A trace was replayed.
    Replay,
    /// A bucket of gradients was ready for its all-reduce.
    Bucket,
    /// A loop waits for each step's result, so the GPU starts on a step while the host records the rest.
    HeadStart,
    /// Shapes keep changing, so the gradients run apart from an optimizer's update, which then keeps its plan.
    Gradients,
}

impl FlushReason {
    /// Whether such a flush is the last of a step. Without an optimizer, as in evaluation, nearly every flush is a step.
    pub fn ends_step(self, has_optimizer: bool) -> bool {
        if has_optimizer { self == Self::OptimizerStep } else { !matches!(self, Self::Initializer | Self::HeadStart) }
    }
}

impl fmt::Display for FlushReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Read => "a pending tensor was read",
            Self::Requested => "the script asked for it",
            Self::OptimizerStep => "an optimizer step ended",
            Self::NextBatch => "a loader was asked for its next batch",
            Self::HeadStart => "the GPU would idle until the whole step was recorded",
            Self::Gradients => "shapes keep changing, and the update that follows can keep its plan",
            Self::NodeBudget => "the pending operations reached their budget",
            Self::ByteBudget => "the memory held by pending operations reached its budget",
            Self::OtherThread => "another thread used a pending tensor",
            Self::Initializer => "a parameter or an optimizer's state got its first value",
            Self::Replay => "a trace was replayed",
            Self::Bucket => "a bucket of gradients was complete",
        })
    }
}

/// One choice.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Decision {
    /// Where in Tefra it was made.
    pub topic: Topic,
    /// What was chosen.
    pub chosen: String,
    /// What was not.
    pub instead_of: String,
    /// Why.
    pub because: String,
    /// The figure that was needed, where one decided; `because` gives its unit.
    pub required: Option<u64>,
    /// The figure that it was held against.
    pub available: Option<u64>,
    /// The dispatch that it shaped.
    pub dispatch: Option<DispatchId>,
    /// The line of the script that it concerns.
    pub source: Option<Site>,
}

impl Decision {
    #[doc(hidden)]
    pub fn new(
        topic: Topic,
        chosen: impl Into<String>,
        instead_of: impl Into<String>,
        because: impl Into<String>,
    ) -> Self {
        let (chosen, instead_of, because) = (chosen.into(), instead_of.into(), because.into());
        Self { topic, chosen, instead_of, because, required: None, available: None, dispatch: None, source: None }
    }

    #[doc(hidden)]
    pub fn with_figures(self, required: usize, available: usize) -> Self {
        Self { required: Some(required as u64), available: Some(available as u64), ..self }
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}, instead of {}, because {}", self.topic, self.chosen, self.instead_of, self.because)?;
        if let (Some(required), Some(available)) = (self.required, self.available) {
            write!(f, " (required {required}, available {available})")?;
        }
        self.source.map_or(Ok(()), |source| write!(f, ", at {source}"))
    }
}
