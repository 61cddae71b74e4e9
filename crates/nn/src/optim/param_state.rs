//! An optimizer's state for each parameter.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tefra_tensor::{DType, Tensor};

use super::groups::Membership;
use super::step_count::UpdateCount;
use crate::nn::cell::Cell;

/// One parameter, or several that are updated as one.
pub type Cells = SmallVec<[Arc<Cell>; 1]>;
/// Parameters or buffers, each with a tensor such as its gradient.
pub type CellValues = Vec<(Arc<Cell>, Tensor)>;
/// The tensors that [`super::rule::Algorithm::state`] names, such as `exp_avg`.
pub type StateTensors = SmallVec<[Tensor; 3]>;

/// The state of one parameter.
pub struct ParamState {
    pub membership: Membership,
    /// Empty until the first update, and while a flat bucket holds it.
    pub state: StateTensors,
    pub updates: UpdateCount,
    /// See [`super::rule::Hyperparams::skipped`]. Parameters that have always been updated together share it.
    pub skipped: Option<Arc<Tensor>>,
    /// The latest call of `step` in which it had a gradient.
    pub attempt: u64,
    /// The half type to which autocast cast it before that call.
    pub cast: Option<DType>,
    /// The half copies that were made for it since an update last wrote one.
    pub lost_copies: u8,
}

/// Parameters with equal keys have the same hyperparameters in a step.
pub type UpdateKey = (Membership, u64, Option<*const Tensor>);

impl ParamState {
    pub fn new(membership: Membership) -> Self {
        let (state, updates) = (StateTensors::new(), UpdateCount::default());
        Self { membership, state, updates, skipped: None, attempt: 0, cast: None, lost_copies: 0 }
    }

    pub fn key(&self) -> UpdateKey {
        (self.membership, self.updates.total, self.skipped.as_ref().map(Arc::as_ptr))
    }
}

/// The state of each parameter that the optimizer has met, by its id.
pub type ParamStates = FxHashMap<u64, ParamState>;

pub fn state_mut<'a>(states: &'a mut ParamStates, cell: &Cell) -> &'a mut ParamState {
    states.get_mut(&cell.id).expect("a step gives each trainable parameter a state")
}
