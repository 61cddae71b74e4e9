//! Statistics of a layer's inputs.

use parking_lot::Mutex;
use tefra_tensor::{DType, Tensor, keepdim, no_grad};

use super::weights::TINY;

/// What a layer has been given. Vectors have an element for each channel.
#[derive(Clone, Debug)]
pub struct InputStats {
    pub first: Tensor,
    /// The largest magnitudes.
    pub largest: Tensor,
    /// Sums of squares, with each row scaled to a sum of 1: a few tokens of a language model are a thousand times the rest.
    pub energy: Tensor,
}

#[derive(Debug, Default)]
pub struct Observer(Mutex<Option<InputStats>>);

impl Clone for Observer {
    fn clone(&self) -> Self {
        Self(self.stats().into())
    }
}

impl Observer {
    pub fn stats(&self) -> Option<InputStats> {
        self.0.lock().clone()
    }

    /// Takes in an input whose channels lie along an axis.
    #[track_caller]
    pub fn observe(&self, input: &Tensor, axis: isize) {
        if input.numel() == 0 {
            return;
        }
        let rows = input.detach().to_dtype(DType::F32).movedim(axis, -1).reshape([-1, input.size(axis) as isize]);
        let squares = rows.square();
        let (largest, energy) = (rows.abs().amax(0), (&squares / squares.sum(keepdim(1)).clamp_min(TINY)).sum(0));
        let mut stats = self.0.lock();
        *stats = Some(no_grad(|| match stats.take() {
            Some(old) => {
                InputStats { first: old.first, largest: largest.maximum(old.largest), energy: energy + old.energy }
            }
            None => InputStats { first: input.detach(), largest, energy },
        }));
    }
}
