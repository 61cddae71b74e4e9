//! What a measure is told about the validation that it is part of.

use tefra::Result;

use crate::Baseline;

/// One pass over held-out data.
pub struct Pass<'a> {
    /// Whether it must cover all the data. Between the start and the end of a run, a bounded sample will do.
    pub is_whole: bool,
    /// Takes the share that is done, and says whether to stop. All ranks must call it equally often.
    pub must_stop: Option<&'a mut dyn FnMut(f64) -> Result<bool>>,
    /// Left by a recipe's measure.
    pub baseline: Option<Baseline>,
}

impl Pass<'_> {
    /// Over all the data, to the end.
    pub fn whole() -> Self {
        Self { is_whole: true, must_stop: None, baseline: None }
    }

    /// Every how many of `count` things to take, for a sample of at most about `most`.
    pub fn stride(&self, count: usize, most: usize) -> usize {
        if self.is_whole { 1 } else { count.div_ceil(most).max(1) }
    }

    pub fn stops_at(&mut self, done: usize, count: usize) -> Result<bool> {
        self.must_stop.as_mut().map_or(Ok(false), |must_stop| must_stop(done as f64 / count as f64))
    }
}

#[cfg(test)]
mod tests {
    use tefra::ranks::World;
    use tefra::{Device, RandomState};
    use tefra_datasets::Tokenizer;

    use super::*;
    use crate::{Gpt, GptConfig, Pretrained};

    #[test]
    fn a_sample_of_a_long_text_is_bounded_and_spread_over_all_of_it() {
        let gpt = RandomState::new(1, 0).apply(|| Gpt::new(&GptConfig::new(2, 8, 1, 1, 4), &Device::cpu().unwrap()));
        let (model, ids) = (Pretrained::for_text(gpt, Tokenizer::characters("ab")), vec![0; 1 << 22]);
        let mut shares = Vec::new();
        let mut note = |share| {
            shares.push(share);
            Ok(false)
        };
        let mut pass = Pass { is_whole: false, must_stop: Some(&mut note), baseline: None };
        let sampled = model.perplexity_among(&ids, &World::alone(), &mut pass).unwrap().unwrap();
        assert!(shares.len() == 64 && shares[63] > 0.98, "{shares:?}");
        assert!((sampled / model.perplexity(&ids[..2049]).unwrap() - 1.0).abs() < 1e-6);
    }
}
