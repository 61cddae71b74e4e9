//! Holding out part of data that comes in one piece. Saved runs and models depend on these rules, so none may change.

use tefra::Result;

use crate::messages::invalid;
use crate::shuffle::{shuffle, split_mix};

/// The items to train on and those held out, each in order.
pub type Parts = [Vec<usize>; 2];

#[derive(Clone, Copy, Debug)]
pub struct Split {
    /// The part to hold out.
    pub fraction: f64,
    pub seed: u64,
    /// Whether a model has been trained on the other part, so that nothing may be added to what is held out.
    pub is_for_scoring: bool,
    /// Whether to read and split as the runs and models of format 1 did: by position.
    pub is_format_1: bool,
}

impl Default for Split {
    fn default() -> Self {
        Self { fraction: 0.1, seed: 0, is_for_scoring: false, is_format_1: false }
    }
}

impl Split {
    fn check(self) -> Result<()> {
        let fraction = self.fraction;
        let refusal = || invalid(format_args!("the part to hold out is {fraction}; expected a fraction from 0 to 1"));
        (0.0..=1.0).contains(&fraction).then_some(()).ok_or_else(refusal)
    }

    /// Splits by a digest of each item's content. An item's side depends on no other item, and equal items share one.
    ///
    /// Where that would leave a training run nothing to validate on, the item that came closest is held out.
    pub fn by_content(self, digests: &[u64]) -> Result<Parts> {
        self.check()?;
        let draws = || digests.iter().map(|&digest| split_mix(self.seed, digest) >> 11);
        let mut bound = (self.fraction * (1_u64 << 53) as f64) as u64;
        if let Some(least) = draws().min().filter(|_| self.fraction > 0.0 && !self.is_for_scoring)
            && draws().any(|draw| draw != least)
        {
            bound = bound.max(least + 1);
        }
        let mut parts = Parts::default();
        draws().enumerate().for_each(|(item, draw)| parts[usize::from(draw < bound)].push(item));
        Ok(parts)
    }

    /// Splits by a shuffle of the items' positions, given each item's class. Each class gives its share. Unless the
    /// fraction is 0 or 1, a class of two or more has an item in each part, and a class of one is trained on.
    pub fn by_position(self, classes: &[usize]) -> Result<Parts> {
        self.check()?;
        let (fraction, mut items) = (self.fraction, Vec::from_iter(0..classes.len()));
        shuffle(&mut items, self.seed, 0);
        items.sort_by_key(|&item| classes[item]);
        let (mut train, mut test) = (Vec::new(), Vec::new());
        for class in items.chunk_by(|&a, &b| classes[a] == classes[b]) {
            let share = (class.len() as f64 * fraction).round() as usize;
            let held = if fraction.fract() == 0.0 { share } else { share.max(1).min(class.len() - 1) };
            test.extend(&class[..held]);
            train.extend(&class[held..]);
        }
        train.sort_unstable();
        test.sort_unstable();
        Ok([train, test])
    }
}
