//! Updating many parameters as one.
//!
//! Where a step needs the norm of all gradients, none of them can be fused into its update. They are then written end to
//! end, in *bundles*, each of which takes one sum and one update. Bundles follow from the model alone, since they set the
//! order of that sum. After a step, a bundle's weights and state are laid end to end too, in a *pack*; that changes no bit.

use std::sync::Arc;

use smallvec::SmallVec;
use tefra_tensor::internal::{evaluate_apart, flatten_tensors};
use tefra_tensor::{DType, Result, Tensor};

use super::engine::{Engine, State};
use super::rule::Rule;
use crate::nn::cell::{Cell, Content};
use crate::nn::flat::{FlatParams, Part, computed_part};

/// A bundle's gradients hold their memory from the first to the last, so it should not span a whole large model.
const MOST_ELEMENTS: usize = 1 << 24;
/// Every part starts on a cache line.
const ALIGNMENT: usize = 16;
/// A script that has taken packs apart this often assigns to its parameters as a habit, and gets no more.
const MAX_REPACKS: usize = 8;

pub type Cells = SmallVec<[Arc<Cell>; 1]>;

/// Parameters on their way through a step.
pub struct Bundle {
    pub cells: Cells,
    /// In `f32`: that of the one parameter, or else all of them end to end.
    pub gradient: Tensor,
}

/// The weights and the state of a bundle.
pub struct Pack {
    cells: Cells,
    pub weights: FlatParams,
    pub state: State,
}

#[derive(Default)]
pub struct Packs {
    pub all: Vec<Pack>,
    repacks: usize,
}

/// Each cell with the place of its first element.
pub fn places(cells: &[Arc<Cell>]) -> impl Iterator<Item = (&Arc<Cell>, usize)> {
    cells.iter().scan(0, |end, cell| {
        let start = *end;
        *end += cell.form().shape.iter().product::<usize>();
        Some((cell, start))
    })
}

impl Pack {
    pub fn serves(&self, cells: &[Arc<Cell>]) -> bool {
        self.cells.iter().map(Arc::as_ptr).eq(cells.iter().map(Arc::as_ptr))
    }

    /// The state of each parameter, by its id.
    #[track_caller]
    pub fn states(&self) -> Result<Vec<(u64, State)>> {
        let state_of = |(cell, start): (&Arc<Cell>, usize)| {
            let parts = self.state.iter().map(|whole| computed_part(whole, start, &cell.form().shape));
            Ok((cell.id, parts.map(|(part, result)| result.map(|()| part)).collect::<Result<_>>()?))
        };
        places(&self.cells).map(state_of).collect()
    }
}

impl Engine {
    /// Sorts parameters, each with its gradient, into bundles.
    #[track_caller]
    pub(super) fn bundle(&self, rule: &dyn Rule, paired: Vec<(Arc<Cell>, Tensor)>) -> Vec<Bundle> {
        // With gradients that come and go, each step would have other bundles.
        let joins = self.needs_gradient_norm() && !self.allows_missing;
        let mut sorted = Vec::<(Cells, SmallVec<[Tensor; 1]>)>::with_capacity(paired.len());
        // The bundles that can still grow: what their members share, their place, and their elements.
        let mut open = SmallVec::<[_; 4]>::new();
        for (cell, gradient) in paired {
            let (membership, count) = (self.slots[&cell.id].membership, gradient.numel());
            // A convolution's weight lies in an order of its own, which a vector would not keep.
            let fits = joins
                && gradient.rank() <= 2
                && count.is_multiple_of(ALIGNMENT)
                && (1..=MOST_ELEMENTS).contains(&count)
                && cell.form().dtype == DType::F32
                && self.group_of(rule, membership).0.is_elementwise();
            let mut place = sorted.len();
            if fits {
                let kind = (membership, gradient.device());
                open.retain(|&mut (other, _, elements)| other != kind || elements + count <= MOST_ELEMENTS);
                match open.iter_mut().find(|(other, ..)| *other == kind) {
                    Some((_, known, elements)) => (place, *elements) = (*known, *elements + count),
                    None => open.push((kind, place, count)),
                }
            }
            sorted.resize_with(sorted.len().max(place + 1), Default::default);
            sorted[place].0.push(cell);
            sorted[place].1.push(gradient);
        }
        let bundle = |(cells, gradients): (Cells, SmallVec<[Tensor; 1]>)| match &gradients[..] {
            [only] => Bundle { cells, gradient: only.clone() },
            several => Bundle { cells, gradient: flatten_tensors(several.iter()) },
        };
        sorted.into_iter().map(bundle).collect()
    }

    fn share_factors(&self, cells: &[Arc<Cell>]) -> bool {
        let key = |cell: &Arc<Cell>| self.slots[&cell.id].key();
        cells.iter().all(|cell| key(cell) == key(&cells[0]))
    }

    /// Takes apart each pack that cannot serve this step, as when one of its parameters was frozen, assigned or moved.
    #[track_caller]
    pub(super) fn review_packs(&mut self, bundles: &[Bundle]) -> Result<()> {
        for number in (0..self.packs.all.len()).rev() {
            let pack = &self.packs.all[number];
            let is_whole = pack.cells.iter().all(|cell| cell.is_part_of(&pack.weights));
            if is_whole && bundles.iter().any(|bundle| pack.serves(&bundle.cells)) && self.share_factors(&pack.cells) {
                continue;
            }
            for (id, state) in pack.states()? {
                self.slots.get_mut(&id).expect("a packed parameter has a slot").state = state;
            }
            self.packs.all.remove(number);
            self.packs.repacks += 1;
        }
        Ok(())
    }

    /// Packs a bundle that has just been updated one parameter at a time. Without the memory for that, it stays as it is.
    #[track_caller]
    pub(super) fn pack(&mut self, cells: Cells) {
        if self.packs.repacks >= MAX_REPACKS || !self.share_factors(&cells) {
            return;
        }
        let join = |tensors: Vec<Tensor>| {
            let (whole, result) = evaluate_apart(&tensors[0].device(), || flatten_tensors(tensors.iter()));
            result.map(|()| whole)
        };
        let state_of = |cell: &Arc<Cell>| &self.slots[&cell.id].state;
        let kinds = 0..state_of(&cells[0]).len();
        let state = kinds.map(|kind| join(cells.iter().map(|cell| state_of(cell)[kind].clone()).collect()));
        let whole = state.collect::<Result<State>>().and_then(|state| {
            Ok((FlatParams::new(join(cells.iter().map(|cell| cell.value()).collect())?.into()), state))
        });
        let Ok((weights, state)) = whole else {
            self.packs.repacks += 1;
            return;
        };
        for (cell, start) in places(&cells) {
            let like = cell.value().zeros_like();
            cell.store(Content::Part(Part { flat: weights.clone(), start, like }));
            self.slot(cell).state.clear();
        }
        self.packs.all.push(Pack { cells, weights, state });
    }
}
