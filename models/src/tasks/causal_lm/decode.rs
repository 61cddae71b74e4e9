//! Decoding a batch of sequences on the device, a token of each at a time.

use tefra::Result;
use tefra::nn::KvCache;
use tefra::prelude::*;

use super::generation_config::GenerationConfig;
use super::{LanguageModel, Sampling};
use crate::error::not_finite;
use crate::families::Inputs;

/// A mask has room for a multiple of so many tokens, as a cache has, so that steps share their plans.
const MASK_BLOCK: usize = 256;

/// The state of the sequences that have not ended. They are padded on the left to one length.
pub struct Decoding<'a> {
    model: LanguageModel<'a>,
    sampling: Sampling,
    /// The tokens that the tokenizer has. A model may have been padded with more.
    known: usize,
    caches: Vec<KvCache>,
    /// For each row, the tokens of padding in the caches.
    padding: Vec<i64>,
    /// The penalty, and bools `[rows, known]` that say which tokens have occurred.
    repetition: Option<(f64, Tensor)>,
    /// Bools `[known]`.
    suppressed: Option<Tensor>,
}

/// Bools `[rows, known]`, which are true at each row's ids.
fn indicator(rows: &[&[u32]], known: usize, device: &Device) -> Tensor {
    let mut flags = vec![false; rows.len() * known];
    for (flags, ids) in flags.chunks_mut(known).zip(rows) {
        ids.iter().filter(|&&id| (id as usize) < known).for_each(|&id| flags[id as usize] = true);
    }
    Tensor::from_slice(&flags, [rows.len(), known], device)
}

impl<'a> Decoding<'a> {
    pub fn new(
        model: LanguageModel<'a>,
        known: usize,
        config: &GenerationConfig,
        sampling: &Sampling,
        prompts: &[&[u32]],
    ) -> Self {
        let (device, penalty) =
            (model.network.device(), sampling.repetition_penalty.unwrap_or(config.repetition_penalty));
        Self {
            model,
            sampling: sampling.clone(),
            known,
            caches: Vec::new(),
            padding: Vec::new(),
            repetition: (penalty != 1.0).then(|| (penalty, indicator(prompts, known, &device))),
            suppressed: (!config.suppressed.is_empty()).then(|| indicator(&[&config.suppressed], known, &device)),
        }
    }

    /// The token that follows each of these sequences. After the first call, each must have grown by what it was given.
    pub fn next_tokens(&mut self, sequences: &[&[u32]]) -> Result<Vec<u32>> {
        let (network, cached) = (self.model.network, self.caches.first().map_or(0, KvCache::len));
        let unseen = match cached {
            0 => self.restart(sequences, self.model.context),
            _ if cached == self.model.context => self.restart(sequences, cached.div_ceil(2)),
            _ => 1,
        };
        let last = |ids: &&[u32]| {
            Vec::from_iter((1..=unseen).rev().map(|back| ids.len().checked_sub(back).map_or(0, |at| ids[at])))
        };
        let ids = self.model.upload(&Vec::from_iter(sequences.iter().flat_map(last)), sequences.len())?;
        let logits = network.infer(|| {
            let padded = self.mask_and_positions(unseen);
            let inputs = Inputs::new(&ids).cache(&mut self.caches);
            let inputs = padded.iter().fold(inputs, |inputs, [mask, positions]| inputs.mask(mask).positions(positions));
            network.logits(&network.hidden_states(inputs).select(1, -1)).narrow(1, 0, self.known).to_dtype(DType::F32)
        });
        let chosen = self.choose(logits).to_vec::<i64>()?;
        chosen.into_iter().map(|id| u32::try_from(id).map_err(|_| not_finite())).collect()
    }

    /// Empties the caches, and returns how many of the last tokens they are to start from.
    fn restart(&mut self, sequences: &[&[u32]], most: usize) -> usize {
        let length = sequences.iter().map(|ids| ids.len()).max().unwrap_or(0).min(most);
        self.padding = sequences.iter().map(|ids| length.saturating_sub(ids.len()) as i64).collect();
        self.caches.clear();
        length
    }

    /// The mask and the positions of so many new tokens, if any row is padded.
    fn mask_and_positions(&self, unseen: usize) -> Option<[Tensor; 2]> {
        self.padding.iter().any(|&padding| padding > 0).then(|| {
            let (device, cached) = (self.model.network.device(), self.caches.first().map_or(0, KvCache::len));
            let padding = Tensor::from_slice(&self.padding, [self.padding.len(), 1], &device);
            let mask = Tensor::arange((cached + unseen).next_multiple_of(MASK_BLOCK), &device).ge(&padding);
            [mask, (Tensor::arange(unseen, &device) + cached - padding).clamp_min(0)]
        })
    }

    fn choose(&mut self, mut logits: Tensor) -> Tensor {
        if let Some((penalty, has_occurred)) = &self.repetition {
            logits = has_occurred.where_cond(logits.lt(0).where_cond(&logits * *penalty, &logits / *penalty), &logits);
        }
        let logits = self.suppressed.iter().fold(logits, |logits, suppressed| logits.masked_fill(suppressed, f32::MIN));
        let chosen = self.sampling.choose(&logits, &Tensor::rand([logits.size(0), 1], &logits.device()));
        if let Some((_, has_occurred)) = &mut self.repetition {
            *has_occurred = &*has_occurred | Tensor::arange(self.known, &chosen.device()).eq(chosen.unsqueeze(1));
        }
        chosen
    }

    /// Goes on with only these rows.
    pub fn keep(&mut self, rows: &[usize]) {
        let indices = Vec::from_iter(rows.iter().map(|&row| row as i64));
        let indices = Tensor::from_slice(&indices, rows.len(), &self.model.network.device());
        self.caches.iter_mut().for_each(|cache| cache.reorder(&indices));
        self.repetition.iter_mut().for_each(|(_, has_occurred)| *has_occurred = has_occurred.index_select(0, &indices));
        self.padding = rows.iter().map(|&row| self.padding[row]).collect();
    }
}
