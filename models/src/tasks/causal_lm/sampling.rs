//! Choosing a token from its logits.

use tefra::Result;

use crate::error::{check_finite, invalid};

/// How a token is chosen. As in `transformers`, the temperature acts first, then top-k, then top-p.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    temperature: f64,
    top_k: usize,
    top_p: f64,
}

impl Sampling {
    /// Draws from the softmax of the logits divided by a temperature. At 0 it is greedy.
    pub fn new(temperature: f64) -> Self {
        Self { temperature, top_k: usize::MAX, top_p: 1.0 }
    }

    /// Takes the likeliest token, and of equals the first.
    pub fn greedy() -> Self {
        Self::new(0.0)
    }

    /// Sets the temperature anew.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Draws only among this many of the likeliest tokens.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Draws only among the fewest likeliest tokens that together have this probability.
    pub fn top_p(self, top_p: f64) -> Self {
        Self { top_p, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { temperature, top_k, top_p } = *self;
        let problem = if !(temperature.is_finite() && temperature >= 0.0) {
            format!("the temperature is {temperature}; expected 0 or more")
        } else if top_k == 0 {
            "top-k is 0; expected at least 1".into()
        } else if !(top_p > 0.0 && top_p <= 1.0) {
            format!("top-p is {top_p}; expected more than 0, and at most 1")
        } else {
            return Ok(());
        };
        Err(invalid(problem))
    }

    /// The token for a draw that is uniform in `[0, 1)`.
    pub(crate) fn choose(&self, logits: &[f32], draw: f32) -> Result<u32> {
        check_finite(logits)?;
        let likelier_first = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
        let best = (0..logits.len()).min_by(likelier_first).expect("a vocabulary is not empty");
        if self.temperature == 0.0 {
            return Ok(best as u32);
        }
        let mut tokens: Vec<_> = (0..logits.len()).collect();
        if self.top_k < tokens.len() {
            tokens.select_nth_unstable_by(self.top_k, likelier_first);
            tokens.truncate(self.top_k);
        }
        if self.top_p < 1.0 || tokens.len() < logits.len() {
            tokens.sort_unstable_by(likelier_first);
        }

        let weight = |token: usize| ((f64::from(logits[token]) - f64::from(logits[best])) / self.temperature).exp();
        let running_totals = tokens.iter().scan(0.0, |total, &token| {
            *total += weight(token);
            Some(*total)
        });
        let totals: Vec<f64> = running_totals.collect();
        let wanted = self.top_p * totals[totals.len() - 1];
        let kept = totals[totals.partition_point(|&total| total < wanted)];
        Ok(tokens[totals.partition_point(|&total| total <= f64::from(draw) * kept)] as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a thousand even draws choose each of four tokens, whose probabilities are 0.1, 0.4, 0.2 and 0.3.
    fn counts(sampling: Sampling) -> [usize; 4] {
        let logits = [0.1_f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut counts = [0; 4];
        for draw in 0..1000 {
            counts[sampling.choose(&logits, (draw as f32 + 0.5) / 1000.0).unwrap() as usize] += 1;
        }
        counts
    }

    #[test]
    fn tokens_are_chosen_as_often_as_their_probabilities_say() {
        assert_eq!(counts(Sampling::new(1.0)), [100, 400, 200, 300]);
        assert_eq!(counts(Sampling::new(0.5)), [33, 534, 133, 300]);
        assert_eq!(counts(Sampling::new(1.0).top_k(2)), [0, 571, 0, 429]);
        assert_eq!(counts(Sampling::new(1.0).top_p(0.75)), [0, 444, 222, 334]);
        assert_eq!(counts(Sampling::new(1.0).top_k(3).top_p(0.75)), [0, 571, 0, 429]);
        for greedy in [Sampling::greedy(), Sampling::new(1e-300), Sampling::new(9.0).top_p(1e-9)] {
            assert_eq!(counts(greedy), [0, 1000, 0, 0]);
        }
    }

    #[test]
    fn of_equal_logits_the_first_wins_and_a_nan_is_an_error() {
        assert_eq!(Sampling::greedy().choose(&[1.0, 3.0, 3.0], 0.9).unwrap(), 1);
        assert!(Sampling::greedy().choose(&[1.0, f32::NAN], 0.0).unwrap_err().to_string().contains("NaN"));
    }
}
