//! Greedy decoding of one window, under the rules that keep its timestamps in order.

use tefra::Result;
use tefra::prelude::*;

use super::Transcriber;
use super::tokens::SpecialTokens;
use crate::error::{check_finite, invalid};
use crate::families::whisper::DecoderCache;

/// A window has no speech if the model finds that so likely, and is this unsure of its tokens (Radford et al., 2022).
const NO_SPEECH_PROBABILITY: f32 = 0.6;
const UNSURE_LOG_PROBABILITY: f32 = -1.0;

/// An encoded window, with the logits that follow the start token alone.
pub struct Window<'a> {
    transcriber: Transcriber<'a>,
    cache: DecoderCache,
    first_logits: Vec<f32>,
}

/// What the model heard in a window.
#[derive(Default)]
pub struct DecodedWindow {
    /// Without the prompt and the end; none if there is no speech.
    pub tokens: Vec<u32>,
    /// Whether the context was full before the end.
    pub is_cut: bool,
}

impl<'a> Window<'a> {
    pub fn new(transcriber: Transcriber<'a>, spectrogram: &Tensor) -> Result<Self> {
        let cache = transcriber.network.infer(|| transcriber.whisper.cache_for(spectrogram));
        let mut window = Self { transcriber, cache, first_logits: Vec::new() };
        window.first_logits = window.logits_after(&[transcriber.task.tokens.start])?;
        Ok(window)
    }

    fn logits_after(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let Transcriber { whisper, network, .. } = self.transcriber;
        let ids = Vec::from_iter(tokens.iter().copied().map(i64::from));
        let ids = Tensor::from_slice(&ids, [1, ids.len()], &network.device());
        let logits = network.infer(|| whisper.next_logits(&ids, &mut self.cache).to_dtype(DType::F32)).to_vec()?;
        check_finite(&logits).map(|()| logits)
    }

    /// The likeliest language's token, if the model has any.
    pub fn language(&self) -> Option<u32> {
        let logit = |id: &u32| self.first_logits[*id as usize];
        self.transcriber.task.tokens.languages.values().copied().max_by(|a, b| logit(a).total_cmp(&logit(b)))
    }

    pub fn decode(mut self, language: Option<u32>, has_timestamps: bool) -> Result<DecodedWindow> {
        let special = &self.transcriber.task.tokens;
        let mut unseen = special.prompt(language, has_timestamps).split_off(1);
        let room = self.transcriber.network.context().and_then(|context| context.checked_sub(unseen.len() + 1));
        let room = room.ok_or_else(|| invalid("the model's context is shorter than its prompt"))?;
        let (mut decoded, mut log_probability) = (DecodedWindow { tokens: Vec::new(), is_cut: true }, 0.0);
        while decoded.tokens.len() < room {
            let mut logits = if unseen.is_empty() { self.first_logits.clone() } else { self.logits_after(&unseen)? };
            special.suppress(&decoded.tokens, &mut logits);
            if has_timestamps {
                special.apply_timestamp_rules(&decoded.tokens, &mut logits);
            }
            let best = (1..logits.len()).fold(0, |best, at| if logits[at] > logits[best] { at } else { best });
            log_probability += logits[best] - log_sum_exp(&logits);
            if best as u32 == special.end {
                decoded.is_cut = false;
                break;
            }
            decoded.tokens.push(best as u32);
            unseen = vec![best as u32];
        }
        let no_speech = |id: u32| (self.first_logits[id as usize] - log_sum_exp(&self.first_logits)).exp();
        let is_unsure = log_probability / ((decoded.tokens.len() + 1) as f32) < UNSURE_LOG_PROBABILITY;
        let is_noise = is_unsure && special.no_speech.is_some_and(|id| no_speech(id) > NO_SPEECH_PROBABILITY);
        Ok(if is_noise { DecodedWindow::default() } else { decoded })
    }
}

impl SpecialTokens {
    fn suppress(&self, so_far: &[u32], logits: &mut [f32]) {
        for &id in self.suppressed.iter().chain(self.suppressed_first.iter().filter(|_| so_far.is_empty())) {
            logits.get_mut(id as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
        }
    }

    /// Each segment is a time, some text, and a later time. The next starts no earlier.
    fn apply_timestamp_rules(&self, so_far: &[u32], logits: &mut [f32]) {
        let forbid = |logits: &mut [f32]| logits.fill(f32::NEG_INFINITY);
        let (others, times) = logits.split_at_mut(self.no_timestamps as usize + 1);
        forbid(&mut others[self.no_timestamps as usize..]);
        let (count, mut backwards) = (times.len(), so_far.iter().rev().map(|&token| self.time_of(token)));
        let last_time = backwards.clone().flatten().next();
        match (backwards.next(), backwards.next()) {
            (None, _) => {
                forbid(others);
                forbid(&mut times[self.latest_start.map_or(count, |latest| latest.saturating_add(1).min(count))..]);
            }
            (Some(Some(_)), None | Some(Some(_))) => forbid(times),
            (Some(Some(end)), Some(None)) => {
                others.iter_mut().take(self.end as usize).for_each(|logit| *logit = f32::NEG_INFINITY);
                forbid(&mut times[..end]);
            }
            (Some(None), _) => forbid(&mut times[..last_time.map_or(0, |start| start + 1)]),
        }
        // The times share their probability, so it is their sum that competes with the text.
        if log_sum_exp(times) > others.iter().copied().fold(f32::NEG_INFINITY, f32::max) {
            forbid(others);
        }
    }
}

fn log_sum_exp(logits: &[f32]) -> f32 {
    let most = logits.iter().copied().fold(f32::MIN, f32::max);
    most + logits.iter().map(|logit| (logit - most).exp()).sum::<f32>().ln()
}
