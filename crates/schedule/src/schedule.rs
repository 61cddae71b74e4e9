//! A plan, with all that the runtime needs in order to launch it.

use std::fmt;
use std::sync::Arc;

use tefra_decisions::{Explanation, PlanDecision, StepInfo};
use tefra_graph::{Graph, NodeId, Violation};
use tefra_plan::{Instr, Offset, Plan, Step, Strides};

use crate::TunedTile;

/// A scalar that a plan needs beyond its graph's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ExtraScalar {
    /// Constants reach kernels as scalars too, so that no shader compiler folds one with other rounding.
    Constant(u64),
    /// The tag of a node's site, for its faults.
    Site(NodeId),
    /// The turn of a loop, which the back end counts.
    LoopCounter,
    /// An input's offset, in units of so many elements.
    Start { input: usize, unit: usize },
}

/// Where an output lies after a launch.
#[derive(Clone, Debug)]
pub struct Output {
    /// The binding that holds it.
    pub binding: usize,
    /// Its first element.
    pub offset: Offset,
    /// Maps its row-major positions to element offsets.
    pub strides: Strides,
}

/// A range of elements, around an offset, that must lie within a buffer; known only at launch.
#[derive(Clone, Debug)]
pub(crate) struct LaunchBound {
    pub binding: usize,
    /// `None` for the whole binding.
    pub bytes: Option<usize>,
    pub element_bytes: usize,
    pub offset: Offset,
    pub reach: (isize, isize),
}

impl LaunchBound {
    pub fn check(&self, scalars: &[u64], binding_bytes: &impl Fn(usize) -> usize) -> Result<(), String> {
        let (start, bytes) = (self.offset.resolve(scalars), self.bytes.unwrap_or_else(|| binding_bytes(self.binding)));
        let (low, high) = (start + self.reach.0, start + self.reach.1);
        if low < 0 || (high as usize + 1) * self.element_bytes > bytes {
            return Err(format!("elements {low} to {high} lie outside a buffer of {bytes} bytes"));
        }
        Ok(())
    }
}

/// The scheduler's result.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// What the back end runs. Its bindings are the inputs, and then the allocations.
    pub plan: Plan,
    /// The size of each buffer that a launch must allocate: outputs, and scratch memory.
    pub allocations: Vec<usize>,
    /// The number of the first of those that is scratch memory, as all after it are.
    pub first_scratch: usize,
    /// One for each requested output.
    pub outputs: Vec<Output>,
    /// Why the plan is as it is.
    pub explanation: Arc<Explanation>,
    /// Whether that has its decisions; see [`crate::schedule_unexplained`].
    pub is_explained: bool,
    /// All that [`Self::retile`] has been given.
    pub tuned_tiles: Vec<(usize, TunedTile)>,
    pub(crate) extras: Vec<ExtraScalar>,
    /// The size of each buffer of the plan; `None` for an input's, which only a launch knows.
    pub(crate) buffer_bytes: Vec<Option<usize>>,
    pub(crate) bounds: Vec<LaunchBound>,
}

impl Schedule {
    /// The scalars of a launch, given the offset in elements of each input.
    pub fn scalars(&self, graph: &Graph, input_offset: impl Fn(usize) -> usize) -> Vec<u64> {
        let extras = self.extras.iter().map(|extra| match *extra {
            ExtraScalar::Constant(bits) => bits,
            ExtraScalar::Site(node) => graph.sites()[node.index()].tag().into(),
            ExtraScalar::LoopCounter => 0,
            ExtraScalar::Start { input, unit } => (input_offset(input) / unit) as u64,
        });
        graph.scalars().iter().copied().chain(extras).collect()
    }

    /// The bytes that a launch allocates.
    pub fn allocated_bytes(&self) -> usize {
        self.allocations.iter().copied().fold(0, usize::saturating_add)
    }

    /// About how much of the host's memory it takes, with the program that a back end makes of it.
    pub fn host_bytes(&self) -> usize {
        let of_step = |step: &Step| {
            let accesses = step.reads().chain(step.stores.iter().map(|store| &store.to));
            let strides = accesses
                .filter(|access| access.axes.spilled())
                .map(|access| size_of_val(&access.axes[..]))
                .sum::<usize>();
            size_of::<Step>() + step.expr.capacity() * size_of::<Instr>() + size_of_val(&step.stores[..]) + strides
        };
        let of_choice = |PlanDecision { decision, .. }: &PlanDecision| {
            size_of::<PlanDecision>() + decision.chosen.len() + decision.instead_of.len() + decision.because.len()
        };
        let of_info = |info: &StepInfo| size_of::<StepInfo>() + info.label.len() + size_of_val(&info.operations[..]);
        // A program says the same as its steps, in other words.
        2 * self.plan.steps.iter().flat_map(Step::body).map(of_step).sum::<usize>()
            + self.explanation.steps.iter().map(of_info).sum::<usize>()
            + self.explanation.choices.iter().map(of_choice).sum::<usize>()
            + size_of_val(&self.explanation.steps[..])
    }

    /// Checks the bounds that depend on a launch's scalars, or on the sizes of its bindings.
    pub fn check_launch(&self, scalars: &[u64], binding_bytes: impl Fn(usize) -> usize) -> Result<(), ScheduleError> {
        self.bounds.iter().try_for_each(|bound| bound.check(scalars, &binding_bytes)).map_err(ScheduleError::Unsound)
    }
}

/// Why there is no plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScheduleError {
    /// The graph breaks an invariant.
    Invalid(Violation),
    /// An operation is beyond a limit of the device.
    TooLarge {
        /// The operation.
        node: NodeId,
        /// What is counted.
        unit: &'static str,
        /// How many it needs.
        required: usize,
        /// The limit.
        available: usize,
    },
    /// The checker refused the plan.
    Unsound(String),
}

impl fmt::Display for ScheduleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(violation) => violation.fmt(f),
            Self::TooLarge { unit, required, available, .. } => {
                write!(
                    f,
                    "an operation needs {required} {unit}, but the device's limit is {available}; split the tensor"
                )
            }
            Self::Unsound(what) => write!(f, "the plan was not run, because {what}; this is a bug in Tefra"),
        }
    }
}

impl std::error::Error for ScheduleError {}
