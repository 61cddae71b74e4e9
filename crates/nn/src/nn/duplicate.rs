//! Copying a module.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::cell::Cell;

/// A module that can be copied. `#[derive(Module)]` implements this where every skipped field is `Clone`.
#[diagnostic::on_unimplemented(note = "`#[derive(Module)]` implements it for a type whose skipped fields are `Clone`")]
pub trait Duplicate: Sized {
    /// Copies each field, passing `copies` on to those that are modules.
    fn duplicate_with(&self, copies: &mut Copies) -> Self;

    /// A copy with the same values and parameters of its own, as for a target network. Weights that are tied within the
    /// original are tied within the copy. The two share memory until one of them changes.
    #[must_use]
    fn duplicate(&self) -> Self {
        self.duplicate_with(&mut Copies(FxHashMap::default()))
    }
}

/// The cells that one [`Duplicate::duplicate`] has copied so far.
pub struct Copies(FxHashMap<u64, Arc<Cell>>);

impl Copies {
    pub(super) fn of(&mut self, cell: &Cell) -> Arc<Cell> {
        self.0.entry(cell.id).or_insert_with(|| cell.duplicate()).clone()
    }
}
