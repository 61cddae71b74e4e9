//! Slot numbers for the values that the program holds.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;
use tefra_runtime::WeakId;

use crate::format::Slot;

/// The first of the slots for values that the program holds but has stopped using.
const FIRST_IDLE_SLOT: Slot = 1 << 31;
/// A value is moved there once this many steps have passed without it.
const IDLE_STEPS: u64 = 3;

/// Hands out the lowest free slot of a range.
struct FreeList {
    free: BinaryHeap<Reverse<Slot>>,
    next: Slot,
}

impl FreeList {
    fn take(&mut self) -> Slot {
        if let Some(Reverse(slot)) = self.free.pop() {
            return slot;
        }
        self.next += 1;
        self.next - 1
    }
}

/// The lowest free slot is always taken, so a recurring step uses the same slots, and its call is stored once. Values
/// that accumulate, such as a list of losses, are moved to a separate range so that this still holds.
pub struct Slots {
    /// Each with the step in which it was last made or used.
    held: FxHashMap<WeakId, (Slot, u64)>,
    /// For active values, and for idle ones.
    free_lists: [FreeList; 2],
    /// Reserved for the outputs of a flush that failed.
    abandoned: Vec<Slot>,
    step: u64,
}

impl Default for Slots {
    fn default() -> Self {
        let free_lists = [0, FIRST_IDLE_SLOT].map(|next| FreeList { free: BinaryHeap::new(), next });
        Self { held: FxHashMap::default(), free_lists, abandoned: Vec::new(), step: 0 }
    }
}

impl Slots {
    pub fn of(&self, weak_id: &WeakId) -> Option<Slot> {
        self.held.get(weak_id).map(|&(slot, _)| slot)
    }

    pub fn reserve(&mut self) -> Slot {
        self.free_lists[0].take()
    }

    fn free(&mut self, slot: Slot) {
        self.free_lists[usize::from(slot >= FIRST_IDLE_SLOT)].free.push(Reverse(slot));
    }

    pub fn fill(&mut self, slot: Slot, weak_id: WeakId) {
        self.held.insert(weak_id, (slot, self.step));
    }

    /// The slot of something that is being used, which is given one if it has none.
    pub fn hold(&mut self, weak_id: &WeakId) -> Slot {
        let slot = self.of(weak_id).unwrap_or_else(|| self.reserve());
        self.fill(slot, weak_id.clone());
        slot
    }

    /// Marks slots that were reserved, and will never be filled.
    pub fn abandon(&mut self, slots: impl Iterator<Item = Slot>) {
        self.abandoned.extend(slots);
    }

    pub fn vacate(&mut self, weak_id: &WeakId) -> Option<Slot> {
        self.held.remove(weak_id).map(|(slot, _)| slot).inspect(|&slot| self.free(slot))
    }

    /// Sets the current step, and moves values that have not been used lately to idle slots. Returns each old slot with
    /// its new one.
    pub fn move_idle(&mut self, step: u64) -> Vec<(Slot, Slot)> {
        let mut moves = Vec::new();
        if std::mem::replace(&mut self.step, step) != step {
            for (weak_id, (slot, used)) in &mut self.held {
                if *slot < FIRST_IDLE_SLOT && step.saturating_sub(*used) >= IDLE_STEPS && weak_id.is_alive() {
                    let idle = self.free_lists[1].take();
                    moves.push((std::mem::replace(slot, idle), idle));
                }
            }
        }
        moves.iter().for_each(|&(from, _)| self.free(from));
        moves
    }

    /// Frees the slots of all that the program has dropped, and returns them.
    pub fn sweep(&mut self) -> Vec<Slot> {
        let mut released = std::mem::take(&mut self.abandoned);
        released.extend(self.held.extract_if(|weak_id, _| !weak_id.is_alive()).map(|(_, (slot, _))| slot));
        released.sort_unstable();
        released.iter().for_each(|&slot| self.free(slot));
        released
    }
}
