//! Half-precision copies of the weights that autocast casts. An update writes the copy in the kernel that writes the
//! weight, so the next forward pass casts nothing. The optimizer owns the copies, and each step replaces them all.

use std::sync::Arc;

use tefra_tensor::internal::{evaluate_eagerly, replaceable_half_copy, with_half_copy};
use tefra_tensor::{DType, Device, Tensor};

use super::base::OptimizerBase;
use super::param_state::{Cells, state_mut};
use crate::nn::cell::{Cell, Content};
use crate::nn::flat::FlatParams;

/// Stop making a weight's copy after this many in a row were lost before the next update, as to an assignment.
const MAX_LOST_COPIES: u8 = 2;

/// A weight, or a flat bucket of them, that needs its first copy.
struct CopyCandidate {
    /// The parameter, or the bucket's first.
    cell: Arc<Cell>,
    flat: Option<FlatParams>,
    weight: Tensor,
    dtype: DType,
}

impl OptimizerBase {
    /// The dtype in which one copy of these parameters would save memory traffic.
    ///
    /// An update moves 4 bytes more for each element of a copy, and a cast moves 6, so two thirds must have been cast.
    pub(super) fn copy_dtype(&self, cells: &[Arc<Cell>]) -> Option<DType> {
        let cast_of = |cell: &Arc<Cell>| self.states[&cell.id].cast;
        let dtype = cells.iter().find_map(cast_of)?;
        let cast: usize = cells.iter().filter(|cell| cast_of(cell) == Some(dtype)).map(|cell| cell.numel()).sum();
        (3 * cast >= 2 * cells.iter().map(|cell| cell.numel()).sum::<usize>()).then_some(dtype)
    }

    /// The copy that this step's update of a weight is to overwrite.
    pub(super) fn copy_to_update(&self, cells: &[Arc<Cell>], weight: &Tensor) -> Option<Tensor> {
        replaceable_half_copy(weight).filter(|copy| self.copy_dtype(cells) == Some(copy.dtype()))
    }

    /// Gives a copy to each weight of these buckets that lacks one. This follows the step, because within it the copies
    /// would take memory beside the forward pass's own casts.
    ///
    /// Casts are freed as the backward pass goes, but copies are still there at its end, beside `gradient_bytes` of
    /// gradients. So they are made only if the device's peak so far has room for both.
    #[track_caller]
    pub(super) fn add_half_copies(&mut self, buckets: &[Cells], gradient_bytes: usize) {
        let mut candidates = self.candidates(buckets);
        while let Some(device) = candidates.first().map(|candidate| candidate.weight.device()) {
            let here: Vec<_> = candidates.extract_if(.., |candidate| candidate.weight.device() == device).collect();
            let bytes: usize = here.iter().map(|candidate| candidate.weight.numel() * candidate.dtype.size()).sum();
            let counters = device.counters();
            if counters.live_bytes + (bytes + gradient_bytes) as u64 <= counters.peak_bytes {
                self.make_copies(&device, here);
            }
        }
    }

    #[track_caller]
    fn candidates(&self, buckets: &[Cells]) -> Vec<CopyCandidate> {
        let candidate = |cells: &[Arc<Cell>], flat: Option<&FlatParams>| {
            let cell = &cells[0];
            let dtype = self.copy_dtype(cells).filter(|_| self.states[&cell.id].lost_copies < MAX_LOST_COPIES)?;
            let weight = flat.map_or_else(|| cell.value(), |flat| flat.lock().clone());
            let lacks_one = replaceable_half_copy(&weight).is_none();
            lacks_one.then(|| CopyCandidate { cell: cell.clone(), flat: flat.cloned(), weight, dtype })
        };
        let mut candidates = Vec::new();
        for cells in buckets {
            match self.flat_buckets.find(cells) {
                Some(index) => candidates.extend(candidate(cells, Some(&self.flat_buckets.all[index].weights))),
                None => candidates.extend(cells.chunks(1).filter_map(|cell| candidate(cell, None))),
            }
        }
        candidates
    }

    /// Computes them in one flush. If that fails, the copies carry the error, and autocast ignores them.
    #[track_caller]
    fn make_copies(&mut self, device: &Device, candidates: Vec<CopyCandidate>) {
        let mut made = Vec::new();
        drop(evaluate_eagerly(device, || {
            made.extend(candidates.iter().map(|candidate| with_half_copy(&candidate.weight, candidate.dtype, None)));
            made[0].1.clone()
        }));
        for (CopyCandidate { cell, flat, .. }, (weight, copy)) in candidates.into_iter().zip(made) {
            match flat {
                Some(flat) => *flat.lock() = weight,
                None => cell.store(Content::Ready(weight)),
            }
            state_mut(&mut self.states, &cell).lost_copies += 1;
            self.half_copies.push(copy);
        }
    }
}
