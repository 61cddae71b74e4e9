//! A step that runs other steps over and over.

use tefra_graph::Slot;

use crate::{Access, Step, Strides};

/// A few steps that run in turn, `count` times, each after a barrier. They may read what they wrote in earlier turns.
/// So a recurrence takes one step of a plan, and the same kernels, at any length.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Loop {
    /// The steps of one turn. None can fault, is a loop, or is in PTX.
    pub body: Vec<Step>,
    /// The number of turns.
    pub count: usize,
    /// The scalar that has the number of the turn, from 0. Only offsets use it, and outside the loop it is 0.
    pub counter: Slot,
    /// What all turns together read of the buffers that they do not write.
    pub inputs: Vec<Access>,
    /// What all turns together read and write of the others.
    pub state: Vec<Access>,
}

impl Loop {
    /// A loop, with the memory that its turns sweep.
    pub fn new(body: Vec<Step>, count: usize, counter: Slot) -> Self {
        let swept = |access: &Access| {
            let mut swept = access.clone();
            swept.axes.push(Strides::strided(count, access.offset.stride_of(counter)));
            swept.offset.moving.retain(|(slot, _)| *slot != counter);
            swept
        };
        let stores = || body.iter().flat_map(|step| &step.stores).map(|store| &store.to);
        let accesses = body.iter().flat_map(Step::reads).chain(stores()).map(swept);
        let (state, inputs) = accesses.partition(|access| stores().any(|to| to.buffer == access.buffer));
        Self { body, count, counter, inputs, state }
    }
}
