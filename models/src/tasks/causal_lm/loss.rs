//! A language model's head and its loss, in chunks of rows, so that the logits never exist whole.

use tefra::prelude::*;
use tefra::{Grad, custom_gradient};

use crate::families::Model;

/// The most logits in a chunk. Far fewer would leave a large GPU's matmuls short of rows.
const MAX_LOGITS: usize = 1 << 27;
/// A chunk's rows are a multiple of this, to fill the matmuls' tiles.
const ROW_MULTIPLE: usize = 128;

impl dyn Model {
    /// The mean cross-entropy of [`Model::logits`] against these targets, of which -100 is ignored. `states` are
    /// hidden states `[.., width]`, and the targets have their leading axes.
    ///
    /// A large head runs in chunks of rows that follow from the sizes alone. If it is frozen, each chunk's gradient is taken
    /// at once; if not, its logits are computed again in the backward pass.
    #[track_caller]
    pub fn cross_entropy(&self, states: &Tensor, targets: &Tensor) -> Tensor {
        match targets.numel() <= self.chunk_rows() {
            true => self.logits(states).flatten(0, -2).cross_entropy(&targets.flatten(0, -1)),
            false => self.summed_cross_entropy(states, targets) / targets.ne(-100).sum(..),
        }
    }

    fn chunk_rows(&self) -> usize {
        (MAX_LOGITS / self.outputs().unwrap_or(1) / ROW_MULTIPLE).max(1) * ROW_MULTIPLE
    }

    #[track_caller]
    pub(crate) fn summed_cross_entropy(&self, states: &Tensor, targets: &Tensor) -> Tensor {
        let (states, targets) = (states.flatten(0, -2), targets.flatten(0, -1));
        let loss = |states: &Tensor, targets: &Tensor| {
            self.logits(states)
                .cross_entropy_with(targets, CrossEntropy::new().reduction(Reduction::Sum))
                .to_dtype(DType::F32)
        };
        let rows = self.chunk_rows();
        if states.size(0) <= rows {
            return loss(&states, &targets);
        }
        let is_frozen =
            self.head().is_some_and(|head| head.named_parameters().iter().all(|(_, param)| !param.is_trainable()));
        // In `f16`, a gradient needs the loss scale from the start.
        let is_eager = is_frozen && states.requires_grad() && tefra::autocast_dtype() != DType::F16;
        let of_chunk = |(states, targets): (Tensor, Tensor)| {
            if !is_eager {
                return states.checkpoint(|states| loss(states, &targets));
            }
            let leaf = states.detach().with_grad();
            let loss = loss(&leaf, &targets);
            let [gradient] = Grad::of(&loss).wrt([&leaf]);
            custom_gradient([&states], |_| loss.detach(), move |g, _, _| [&gradient * g])
        };
        states.split(rows, 0).into_iter().zip(targets.split(rows, 0)).map(of_chunk).sum()
    }
}
