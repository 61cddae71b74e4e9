//! Measuring a language model on a text.

use tefra::Result;
use tefra::ranks::World;

use super::LanguageModel;
use crate::error::{invalid, read_finite};
use crate::families::Inputs;
use crate::pretrained::Pretrained;
use crate::tasks::Baseline;
use crate::train::ValidationPass;

const MAX_WINDOW: usize = 1024;
/// The most tokens in a batch of windows.
const MAX_BATCH_TOKENS: usize = 2048;
/// The most logits in a batch of windows, unless one window has more.
const MAX_BATCH_LOGITS: usize = 1 << 25;
/// The most tokens in a validation before the end of a run.
const SAMPLED_TOKENS: usize = 1 << 17;

impl Pretrained {
    /// The exponential of the mean cross-entropy of every token but the first. The model reads the text in windows that
    /// do not overlap, each of 1,024 tokens or its context if that is less; the last may be shorter.
    pub fn perplexity(&self, ids: &[u32]) -> Result<f64> {
        self.language_model("perplexity")?.0.perplexity(ids)
    }
}

impl LanguageModel<'_> {
    pub fn perplexity(self, ids: &[u32]) -> Result<f64> {
        let measured = self.perplexity_among(ids, &World::alone(), &mut ValidationPass::whole())?;
        Ok(measured.expect("nothing stops the pass"))
    }

    /// The ranks take the batches of windows in turn.
    pub fn perplexity_among(self, ids: &[u32], world: &World, pass: &mut ValidationPass) -> Result<Option<f64>> {
        if ids.len() < 2 {
            let message = format!("perplexity needs at least two tokens, but the text has {}", ids.len());
            return Err(invalid(message));
        }
        let (predicted, network) = (ids.len() - 1, self.network);
        let window = self.context.min(MAX_WINDOW);
        let max_rows = (MAX_BATCH_TOKENS.min(MAX_BATCH_LOGITS / self.vocabulary) / window).max(1);
        let (mut start, mut total, mut measured, mut turns) = (0, 0.0, 0, (0..world.ranks()).cycle());
        let gap = (pass.stride(predicted, SAMPLED_TOKENS) - 1) * max_rows * window;
        while start < predicted {
            let length = window.min(predicted - start);
            let rows = max_rows.min((predicted - start) / length);
            let end = start + rows * length;
            let turn = turns.next();
            if turn == Some(0) && pass.stops_at(start, predicted)? {
                return Ok(None);
            }
            measured += end - start;
            if turn == Some(world.rank()) {
                let inputs = self.upload(&ids[start..end], rows)?;
                let targets = self.upload(&ids[start + 1..=end], rows)?.flatten(0, 1);
                let loss = network
                    .infer(|| network.summed_cross_entropy(&network.hidden_states(Inputs::new(&inputs)), &targets));
                total += read_finite(&loss)?;
            }
            start = end + gap;
        }
        Ok(Some((world.sum(total)? / measured as f64).exp()))
    }
}

/// The perplexity of the tokens to be predicted, by their frequencies.
pub fn unigram_baseline(predicted: &[u32]) -> Baseline {
    let mut counts = vec![0_usize; predicted.iter().max().map_or(0, |&largest| largest as usize + 1)];
    predicted.iter().for_each(|&id| counts[id as usize] += 1);
    let shares = counts.into_iter().filter(|&count| count > 0).map(|count| count as f64 / predicted.len() as f64);
    let guessing = shares.map(|share| -share * share.ln()).sum::<f64>().exp();
    Baseline { guessing, method: "the tokens' frequencies alone", classes: Vec::new() }
}

#[cfg(test)]
mod tests {
    use tefra::{Device, RandomState};
    use tefra_datasets::Tokenizer;

    use super::*;
    use crate::{Gpt, GptConfig};

    #[test]
    fn a_sample_of_a_long_text_is_bounded_and_spread_over_all_of_it() {
        let gpt = RandomState::new(1, 0).apply(|| Gpt::new(&GptConfig::new(2, 8, 1, 1, 4), &Device::cpu().unwrap()));
        let (model, ids) = (Pretrained::for_text(gpt, Tokenizer::characters("ab")), vec![0; 1 << 22]);
        let mut shares = Vec::new();
        let mut note = |share| {
            shares.push(share);
            Ok(false)
        };
        let mut pass = ValidationPass { is_whole: false, must_stop: Some(&mut note), baseline: None };
        let sampled = LanguageModel::of(model.network())
            .unwrap()
            .perplexity_among(&ids, &World::alone(), &mut pass)
            .unwrap()
            .unwrap();
        assert!(shares.len() == 64 && shares[63] > 0.98, "{shares:?}");
        assert!((sampled / model.perplexity(&ids[..2049]).unwrap() - 1.0).abs() < 1e-6);
    }
}
