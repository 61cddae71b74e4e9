//! A recording of any length, a window at a time. Each window starts where the last whole segment of the one before ended.

use tefra::Result;
use tefra::prelude::*;
use tefra_datasets::Audio;

use super::Transcriber;
use super::decode::Window;
use crate::error::invalid;

/// The frames in a step of the timestamps, which is one position of the encoder.
const FRAMES_PER_STEP: usize = 2;
/// A window with no sample further than this from the others is silent: 72 dB below full scale, and above 16-bit dither. The model
/// would make words of it.
const SILENCE: f32 = 5e-4;

/// What is said in a recording.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Transcript {
    /// All of it; empty if there is no speech.
    pub text: String,
    /// The code of the language that was given or found, if the model has several.
    pub language: Option<String>,
    /// Its parts, with their times. A recording that fits one window has one.
    pub segments: Vec<Segment>,
    /// What the reader should know of it, a sentence each.
    pub notes: Vec<String>,
}

/// A part of a [`Transcript`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Segment {
    /// Seconds from the start of the recording.
    pub start: f64,
    /// Likewise.
    pub end: f64,
    /// What is said between them.
    pub text: String,
}

/// Some of a window's tokens, and the frames of the window that they span.
struct Span<'a> {
    frames: [usize; 2],
    tokens: &'a [u32],
}

impl Transcriber<'_> {
    /// A recording that fits one window, which silence fills.
    pub(super) fn short_spectrogram(self, audio: &Audio) -> Tensor {
        let mut samples = audio.samples().to_vec();
        samples.resize(self.task.window_samples(), 0.0);
        self.task.log_mel.apply(&Tensor::from_slice(&samples, [1, samples.len()], &self.network.device()))
    }

    pub(super) fn transcribe(
        self,
        audio: &Audio,
        language: Option<&str>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<Transcript> {
        let (task, device, log_mel) = (self.task, self.network.device(), self.task.log_mel);
        task.tokens.can_decode.clone()?;
        if audio.rate() != log_mel.rate {
            return Err(invalid(format!(
                "the audio is at {} Hz, but the model takes {} Hz",
                audio.rate(),
                log_mel.rate
            )));
        }

        let (samples, hop) = (audio.samples(), log_mel.hop_length);
        let peak = (samples.len() > task.window_samples()).then(|| log_mel.peak(audio, &device)).transpose()?;
        let (has_timestamps, frames) = (peak.is_some() || task.tokens.always_has_timestamps, samples.len() / hop);
        let seconds = |frame: usize| (frame.min(frames) * hop) as f64 / log_mel.rate as f64;
        let (mut language, mut transcript) = (task.tokens.language(language)?, Transcript::default());
        let (mut start, mut text) = (0, Vec::new());
        while start < frames {
            let length = (frames - start).min(task.window_frames);
            let mut advance = length;
            if !is_silent(&samples[start * hop..][..length * hop])? {
                let spectrogram = match peak {
                    Some(peak) => log_mel
                        .window(audio, start..start + length, peak, &device)
                        .pad([0, task.window_frames - length]),
                    None => self.short_spectrogram(audio),
                };
                let window = Window::new(self, &spectrogram)?;
                let supposed = language.or(window.language());
                let decoded = window.decode(supposed, has_timestamps)?;
                // Music or noise before the speech says nothing of its language.
                language = if decoded.tokens.is_empty() { language } else { supposed };
                let (spans, ended) = self.spans(&decoded.tokens, length, peak.is_some());
                if decoded.is_cut && ended == length {
                    let at = seconds(start);
                    transcript.notes.push(format!(
                        "the text from {at:.0} s on filled the model's context, and may repeat itself or end early"
                    ));
                }
                for Span { frames: [from, to], tokens } in spans {
                    let words = Vec::from_iter(tokens.iter().copied().filter(|&token| token < task.tokens.end));
                    let (start, end, said) =
                        (seconds(start + from), seconds(start + to), task.tokenizer.decode(&words)?);
                    transcript.segments.extend((!said.trim().is_empty()).then(|| Segment {
                        start,
                        end,
                        text: said.trim().into(),
                    }));
                    text.extend(words);
                }
                advance = ended.max(1);
            }
            start += advance;
            progress(seconds(start));
        }
        transcript.text = task.tokenizer.decode(&text)?.trim().into();
        transcript.notes.extend(transcript.text.is_empty().then(|| "no speech was found".into()));
        Ok(Transcript { language: language.and_then(|language| task.tokens.code_of(language)), ..transcript })
    }

    /// Cuts the tokens of a window of so many frames wherever two times meet, and gives the frame to go on from. Unless the
    /// tokens end with a lone time, speech runs past the window; if `can_resume`, the last segment is then left to the next.
    fn spans(self, tokens: &[u32], frames: usize, can_resume: bool) -> (Vec<Span<'_>>, usize) {
        let frame = |token: &u32| self.task.tokens.time_of(*token).map(|steps| steps * FRAMES_PER_STEP);
        let parts = tokens.chunk_by(|before, after| frame(before).is_none() || frame(after).is_none());
        let mut spans = Vec::from_iter(parts.map(|tokens| {
            let end = tokens[1..].last().and_then(frame);
            Span { frames: [frame(&tokens[0]).unwrap_or(0), end.unwrap_or(frames)], tokens }
        }));
        let is_complete = matches!(tokens, [.., text, time] if frame(text).is_none() && frame(time).is_some());
        if is_complete || spans.len() < 2 || !can_resume {
            return (spans, frames);
        }
        spans.pop();
        let ended = spans[spans.len() - 1].frames[1];
        (spans, ended)
    }
}

fn is_silent(samples: &[f32]) -> Result<bool> {
    if samples.iter().any(|sample| !sample.is_finite()) {
        return Err(invalid("a sample of the audio is not a number"));
    }
    let (least, most) =
        samples.iter().fold((f32::MAX, f32::MIN), |(least, most), &sample| (least.min(sample), most.max(sample)));
    Ok(most - least < SILENCE)
}
