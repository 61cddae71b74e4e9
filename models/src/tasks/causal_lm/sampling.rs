//! Choosing a token from its logits, on the device.

use tefra::Result;
use tefra::prelude::*;

use crate::error::invalid;

/// Any less would be 0 in `f32`.
const MIN_TEMPERATURE: f64 = 1e-30;

/// How a token is chosen, and where the text stops. As in `transformers`, the repetition penalty acts first, then the
/// temperature, top-k and top-p.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    pub(super) repetition_penalty: Option<f64>,
    pub(super) stops: Vec<String>,
}

impl Sampling {
    /// Draws from the softmax of the logits divided by a temperature. At 0 it is greedy.
    pub fn new(temperature: f64) -> Self {
        Self { temperature, top_k: usize::MAX, top_p: 1.0, repetition_penalty: None, stops: Vec::new() }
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

    /// Divides the positive logits of tokens that have occurred, and multiplies their negative ones, in place of the model's
    /// own penalty. At 1 it does nothing.
    pub fn repetition_penalty(self, penalty: f64) -> Self {
        Self { repetition_penalty: Some(penalty), ..self }
    }

    /// Ends the text just before this string, as well as before any that were named earlier.
    pub fn stop_at(mut self, stop: impl Into<String>) -> Self {
        self.stops.push(stop.into());
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { temperature, top_k, top_p, .. } = *self;
        let problem = if !(temperature.is_finite() && temperature >= 0.0) {
            format!("the temperature is {temperature}; expected 0 or more")
        } else if top_k == 0 {
            "top-k is 0; expected at least 1".into()
        } else if !(top_p > 0.0 && top_p <= 1.0) {
            format!("top-p is {top_p}; expected more than 0, and at most 1")
        } else if let Some(penalty) = self.repetition_penalty.filter(|penalty| !(1e-6..=1e6).contains(penalty)) {
            format!("the repetition penalty is {penalty}; expected 0.000001 to 1000000")
        } else if self.stops.iter().any(String::is_empty) {
            "a stop string is empty".into()
        } else {
            return Ok(());
        };
        Err(invalid(problem))
    }

    /// A token for each row of `f32` logits, given draws `[rows, 1]` that are uniform in `[0, 1)`. It is -1 if a logit is
    /// not finite.
    pub(super) fn choose(&self, logits: &Tensor, draws: &Tensor) -> Tensor {
        let are_finite = logits.isfinite().all(-1);
        if self.temperature == 0.0 {
            return are_finite.where_cond(logits.argmax(-1), -1);
        }
        let is_cut = self.top_k < logits.size(1) || self.top_p < 1.0;
        let (logits, tokens) = is_cut
            .then(|| logits.topk(self.top_k.min(logits.size(1)), -1))
            .map_or((logits.clone(), None), |(top, tokens)| (top, Some(tokens)));
        let mut weights = ((&logits - logits.amax(keepdim(-1))) / self.temperature.max(MIN_TEMPERATURE)).exp();
        let mut totals = weights.cumsum(-1);
        if self.top_p < 1.0 {
            let is_needless = (&totals - &weights).ge(totals.amax(keepdim(-1)) * self.top_p);
            weights = weights.masked_fill(&(is_needless & Tensor::arange(weights.size(1), &weights.device()).gt(0)), 0);
            totals = weights.cumsum(-1);
        }
        // Rounding in the sums must not choose a token that has no weight.
        let is_reached = totals.gt(draws * totals.amax(keepdim(-1))) & weights.gt(0);
        let place = is_reached.any(-1).where_cond(is_reached.to_dtype(DType::I32).argmax(-1), weights.argmax(-1));
        are_finite
            .where_cond(tokens.map_or(place.clone(), |tokens| tokens.gather(1, &place.unsqueeze(1)).squeeze(1)), -1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a thousand even draws choose each of four tokens, whose probabilities are 0.1, 0.4, 0.2 and 0.3.
    fn counts(sampling: Sampling) -> [usize; 4] {
        let device = Device::cpu().unwrap();
        let logits = Tensor::new([0.1_f32, 0.4, 0.2, 0.3], &device).log().expand([1000, 4]);
        let draws = (Tensor::arange(1000, &device).unsqueeze(1) + 0.5) / 1000;
        let mut counts = [0; 4];
        sampling.choose(&logits, &draws).to_vec::<i64>().unwrap().into_iter().for_each(|id| counts[id as usize] += 1);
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
    fn of_equal_logits_the_first_wins_and_a_nan_gives_no_token() {
        let logits = Tensor::new([[1.0, 3.0, 3.0], [1.0, f32::NAN, 0.0]], &Device::cpu().unwrap());
        for sampling in [Sampling::greedy(), Sampling::new(1.0).top_k(1)] {
            assert_eq!(sampling.choose(&logits, &logits.i((..1, ..1)).zeros_like()).to_vec::<i64>().unwrap(), [1, -1]);
        }
    }
}
