//! Windows on a text, each paired with the tokens that come next.

use tefra::{Device, Result, Tensor};

use crate::shuffle::below;
use crate::{Dataset, Text};

/// Windows of one length on a [`Text`].
///
/// A batch is a pair of `i64` `[batch, context]`: the tokens, and the token that follows each of them.
#[derive(Clone, Debug)]
pub struct Windows {
    pub(super) text: Text,
    pub(super) context: usize,
    pub(super) count: usize,
    /// Without one, the windows lie end to end.
    pub(super) seed: Option<u64>,
}

impl Windows {
    /// The number of windows.
    pub fn len(&self) -> usize {
        self.count
    }

    /// Whether there is no window.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The number of tokens in a window.
    pub fn context(&self) -> usize {
        self.context
    }

    fn start(&self, window: usize) -> usize {
        match self.seed {
            Some(seed) => below(self.text.len() - self.context, seed, window as u64),
            None => window * self.context,
        }
    }
}

impl Dataset for Windows {
    type Batch = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.count
    }

    #[track_caller]
    fn batch(&self, indices: &[usize], device: &Device) -> Result<(Tensor, Tensor)> {
        crate::dataset::check_indices("window", indices, self.count);
        let (ids, shape) = (self.text.ids(), [indices.len(), self.context]);
        let [tokens, next] = [0, 1].map(|shift| {
            let windows = indices.iter().flat_map(|&window| &ids[self.start(window) + shift..][..self.context]);
            Vec::from_iter(windows.map(|&id| i64::from(id)))
        });
        Ok((Tensor::from_slice(&tokens, shape, device), Tensor::from_slice(&next, shape, device)))
    }
}
