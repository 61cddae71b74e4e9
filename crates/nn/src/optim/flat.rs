//! Flat updates: many parameters updated by one kernel, as with PyTorch's `foreach` optimizers.
//!
//! When a step needs the norm of all gradients, no update can be fused into the kernel that computes its gradient. The
//! gradients are then concatenated into buckets, each of which takes one reduction and one update. Buckets depend on
//! the model alone, since they set the order of that reduction. After the first step, a bucket's weights and state are
//! flattened too, which changes no bit.

use std::sync::Arc;

use smallvec::SmallVec;
use tefra_tensor::internal::{evaluate_eagerly, flatten_tensors};
use tefra_tensor::{DType, Result, Tensor};

use super::groups::Membership;
use super::param_state::{CellValues, Cells, ParamStates, StateTensors, state_mut};
use crate::nn::cell::{Cell, Content};
use crate::nn::flat::{FlatParams, FlatSlice, computed_slice};

/// A bucket holds its memory from its first gradient to its last, so it should not span a whole large model.
const MAX_BUCKET_ELEMENTS: usize = 1 << 24;
/// Every parameter in a bucket starts on a cache line.
const ALIGNMENT: usize = 16;
/// Stop flattening after this many invalidations, as by a script that keeps assigning to its parameters.
const MAX_REPACKS: usize = 8;

/// Parameters that one step updates together.
pub struct GradBucket {
    pub cells: Cells,
    /// In `f32`: the gradient of a single parameter, or those of several concatenated.
    pub gradient: Tensor,
}

/// The flattened weights and state of a bucket.
pub struct FlatBucket {
    cells: Cells,
    pub weights: FlatParams,
    pub state: StateTensors,
}

#[derive(Default)]
pub struct FlatBuckets {
    pub all: Vec<FlatBucket>,
    repacks: usize,
}

/// Each parameter with its offset in the flat buffer.
pub fn offsets(cells: &[Arc<Cell>]) -> impl Iterator<Item = (&Arc<Cell>, usize)> {
    cells.iter().scan(0, |end, cell| {
        let offset = *end;
        *end += cell.numel();
        Some((cell, offset))
    })
}

impl FlatBucket {
    fn matches(&self, cells: &[Arc<Cell>]) -> bool {
        self.cells.iter().map(Arc::as_ptr).eq(cells.iter().map(Arc::as_ptr))
    }

    /// The state of each parameter, by its id.
    #[track_caller]
    pub fn states(&self) -> Result<Vec<(u64, StateTensors)>> {
        let state_of = |(cell, offset): (&Arc<Cell>, usize)| {
            let parts = self.state.iter().map(|flat| computed_slice(flat, offset, &cell.spec().shape));
            Ok((cell.id, parts.map(Tensor::into_result).collect::<Result<_>>()?))
        };
        offsets(&self.cells).map(state_of).collect()
    }
}

/// Sorts parameters and their gradients into buckets. Those for which `group` gives the same answer may share one; one
/// for which it gives `None` has its own.
#[track_caller]
pub fn bucket_gradients(paired: CellValues, group: impl Fn(&Cell) -> Option<Membership>) -> Vec<GradBucket> {
    let mut sorted = Vec::<(Cells, SmallVec<[Tensor; 1]>)>::with_capacity(paired.len());
    // The buckets that can still grow: their group and device, their index, and their number of elements.
    let mut open = SmallVec::<[_; 4]>::new();
    for (cell, gradient) in paired {
        let (membership, count) = (group(&cell), gradient.numel());
        // A convolution's weight has its own memory layout, which a flat buffer would not keep.
        let fits = membership.is_some()
            && gradient.rank() <= 2
            && count.is_multiple_of(ALIGNMENT)
            && (1..=MAX_BUCKET_ELEMENTS).contains(&count)
            && cell.spec().dtype == DType::F32;
        let mut index = sorted.len();
        if fits {
            let kind = (membership, gradient.device());
            open.retain(|&mut (other, _, elements)| other != kind || elements + count <= MAX_BUCKET_ELEMENTS);
            match open.iter_mut().find(|(other, ..)| *other == kind) {
                Some((_, known, elements)) => (index, *elements) = (*known, *elements + count),
                None => open.push((kind, index, count)),
            }
        }
        sorted.resize_with(sorted.len().max(index + 1), Default::default);
        sorted[index].0.push(cell);
        sorted[index].1.push(gradient);
    }
    let bucket = |(cells, gradients): (Cells, SmallVec<[Tensor; 1]>)| match &gradients[..] {
        [only] => GradBucket { cells, gradient: only.clone() },
        several => GradBucket { cells, gradient: flatten_tensors(several.iter()) },
    };
    sorted.into_iter().map(bucket).collect()
}

fn share_one_update(cells: &[Arc<Cell>], states: &ParamStates) -> bool {
    cells.iter().all(|cell| states[&cell.id].key() == states[&cells[0].id].key())
}

impl FlatBuckets {
    /// The index of the flat bucket of exactly these parameters.
    pub fn find(&self, cells: &[Arc<Cell>]) -> Option<usize> {
        self.all.iter().position(|flat| flat.matches(cells))
    }

    /// Unflattens each bucket that no longer matches, as when one of its parameters was frozen, assigned or moved.
    #[track_caller]
    pub fn unflatten_stale(&mut self, buckets: &[GradBucket], states: &mut ParamStates) -> Result<()> {
        for index in (0..self.all.len()).rev() {
            let flat = &self.all[index];
            let is_intact = flat.cells.iter().all(|cell| cell.is_part_of(&flat.weights));
            if is_intact
                && buckets.iter().any(|bucket| flat.matches(&bucket.cells))
                && share_one_update(&flat.cells, states)
            {
                continue;
            }
            for (cell, (_, state)) in flat.cells.iter().zip(flat.states()?) {
                state_mut(states, cell).state = state;
            }
            self.all.remove(index);
            self.repacks += 1;
        }
        Ok(())
    }

    /// Flattens a bucket that has just been updated one parameter at a time. If memory is short, it stays as it is.
    #[track_caller]
    pub fn flatten(&mut self, cells: Cells, states: &mut ParamStates) {
        if self.repacks >= MAX_REPACKS || !share_one_update(&cells, states) {
            return;
        }
        let join = |tensors: Vec<Tensor>| {
            evaluate_eagerly(&tensors[0].device(), || flatten_tensors(tensors.iter())).into_result()
        };
        let kinds = 0..states[&cells[0].id].state.len();
        let state = kinds.map(|kind| join(cells.iter().map(|cell| states[&cell.id].state[kind].clone()).collect()));
        let flat = state.collect::<Result<StateTensors>>().and_then(|state| {
            Ok((FlatParams::new(join(cells.iter().map(|cell| cell.value()).collect())?.into()), state))
        });
        let Ok((weights, state)) = flat else {
            self.repacks += 1;
            return;
        };
        for (cell, offset) in offsets(&cells) {
            let like = cell.value().zeros_like();
            cell.store(Content::FlatSlice(FlatSlice { flat: weights.clone(), start: offset, like }));
            state_mut(states, cell).state.clear();
        }
        self.all.push(FlatBucket { cells, weights, state });
    }
}
