//! Speech to text, with Whisper.

mod decode;
mod recipe;
mod tokens;
mod transcribe;
mod word_errors;

use std::path::Path;

use serde_json::Value;
use tefra::{Result, Tensor};
use tefra_datasets::{Audio, LogMel, ReadOptions, TextTable, Tokenizer};

use self::tokens::{GENERATION_CONFIG, SpecialTokens};
pub use self::transcribe::{Segment, Transcript};
use super::fine_tuning::TrainedOn;
use super::image_processor::PREPROCESSOR_CONFIG;
use super::task::unsuited;
use super::{Evaluation, ModelTask, Part, Score};
use crate::checkpoint::tokenizer::{TOKENIZER_SETTINGS, tokenizer_files};
use crate::checkpoint::{Checkpoint, Companions, Config};
use crate::error::invalid;
use crate::families::{Model, Whisper};
use crate::pretrained::Pretrained;
use crate::tasks::task::{example_floats, example_ids};
use crate::train::{Preset, RecipeOptions};

/// Newer folders have the settings of the spectrogram in this file.
const PROCESSOR_CONFIG: &str = "processor_config.json";
const COMPANIONS: [&str; 7] = {
    let [config, special, added] = TOKENIZER_SETTINGS;
    [config, special, added, GENERATION_CONFIG, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG, "normalizer.json"]
};

/// The task of writing down what is said in a recording.
#[derive(Clone, Debug)]
pub struct Speech {
    tokenizer: Tokenizer,
    log_mel: LogMel,
    /// The frames that the model hears at once.
    window_frames: usize,
    tokens: SpecialTokens,
    companions: Companions,
    trained_on: Option<TrainedOn>,
}

/// The task with its network, whose sizes have been checked against it.
#[derive(Clone, Copy)]
struct Transcriber<'a> {
    task: &'a Speech,
    whisper: &'a Whisper,
    network: &'a dyn Model,
}

impl Pretrained {
    /// Transcribes a WAV, FLAC, MP3 or Ogg file of up to 24 hours, in the language that it is found to be in.
    ///
    /// ```no_run
    /// # use tefra::prelude::*;
    /// # use tefra_models::Pretrained;
    /// let model = Pretrained::open("hf:openai/whisper-tiny", &Device::best()?)?;
    /// println!("{}", model.transcribe("talk.flac")?.text);
    /// # Ok::<(), tefra::Error>(())
    /// ```
    pub fn transcribe(&self, path: impl AsRef<Path>) -> Result<Transcript> {
        self.transcribe_with(&Audio::open(path, self.log_mel()?.rate)?, None, |_| {})
    }

    /// As [`Pretrained::transcribe`], for audio at the model's rate, and perhaps in a given language, such as `de` or `german`.
    /// `progress` gets the seconds that are done, after each window.
    pub fn transcribe_with(
        &self,
        audio: &Audio,
        language: Option<&str>,
        mut progress: impl FnMut(f64),
    ) -> Result<Transcript> {
        self.speech("transcribing")?.transcriber(self.network())?.transcribe(audio, language, &mut progress)
    }

    /// For a model of speech, what makes its input from samples.
    pub fn log_mel(&self) -> Result<LogMel> {
        self.speech("reading audio").map(|task| task.log_mel)
    }

    fn speech(&self, action: &str) -> Result<&Speech> {
        self.task_as().ok_or_else(|| unsuited(action, "speech", self.task()))
    }
}

impl Speech {
    fn transcriber<'a>(&'a self, network: &'a dyn Model) -> Result<Transcriber<'a>> {
        let whisper: &Whisper = network.downcast_ref().ok_or_else(|| invalid("a model of speech needs a Whisper"))?;
        let (needed, given) = (whisper.window_shape(), [self.log_mel.bins, self.window_frames]);
        if needed != given {
            return Err(invalid(format!(
                "the model takes spectrograms of {needed:?}, but its preprocessor makes {given:?}"
            )));
        }
        Ok(Transcriber { task: self, whisper, network })
    }

    fn window_samples(&self) -> usize {
        self.window_frames * self.log_mel.hop_length
    }

    /// Decodes the recording on a table's row.
    fn recording(&self, table: &TextTable, row: usize, path: &Path) -> Result<Audio> {
        Audio::open(path, self.log_mel.rate).map_err(|error| table.invalid_row(row, error))
    }
}

/// The spectrogram, and the frames in a window.
fn read_feature_extractor(checkpoint: &Checkpoint<'_>) -> Result<(LogMel, usize)> {
    let processor = checkpoint.json(PROCESSOR_CONFIG)?.filter(|processor| processor.get("feature_extractor").is_some());
    let settings = match processor {
        Some(processor) => processor.section("feature_extractor")?,
        None => Config::read(&checkpoint.require(PREPROCESSOR_CONFIG)?)?,
    };
    settings.only("feature_extractor_type", "WhisperFeatureExtractor")?;
    ["dither", "padding_value"].into_iter().try_for_each(|key| settings.only(key, 0))?;
    let mut log_mel = LogMel::new(settings.within("feature_size", 80, 1..=1024)?);
    log_mel.rate = settings.within("sampling_rate", log_mel.rate, 1000..=192_000)?;
    log_mel.n_fft = settings.within("n_fft", log_mel.n_fft, 2..=log_mel.rate)?;
    log_mel.hop_length = settings.within("hop_length", log_mel.hop_length, 1..=log_mel.n_fft)?;
    Ok((log_mel, settings.within("chunk_length", 30, 1..=600)? * log_mel.rate / log_mel.hop_length))
}

impl ModelTask for Speech {
    fn name() -> &'static str {
        "speech"
    }

    fn open(checkpoint: &Checkpoint<'_>) -> Result<Self> {
        let (tokenizer, (log_mel, window_frames)) = (checkpoint.tokenizer()?, read_feature_extractor(checkpoint)?);
        Ok(Self {
            tokens: SpecialTokens::read(checkpoint, &tokenizer)?,
            tokenizer,
            log_mel,
            window_frames,
            companions: checkpoint.companions(&COMPANIONS)?,
            trained_on: TrainedOn::read(checkpoint.config)?,
        })
    }

    fn fine_tuning(_: &RecipeOptions) -> Option<Preset> {
        Some(recipe::FINE_TUNING)
    }

    fn write_config(&self, _: &dyn Model, config: &mut Value) {
        TrainedOn::write(self.trained_on.as_ref(), config);
    }

    fn subject(&self) -> &'static str {
        "speech"
    }

    fn files(&self) -> Vec<(&'static str, &[u8])> {
        tokenizer_files(&self.tokenizer, &self.companions)
    }

    fn optional_files(&self) -> &'static [&'static str] {
        &COMPANIONS
    }

    fn example_inputs(&self, network: &dyn Model) -> Result<Vec<(&'static str, Tensor)>> {
        let [bins, frames] = self.transcriber(network)?.whisper.window_shape();
        let ids = example_ids(network).map(|ids| ("decoder_input_ids", ids));
        Ok([("input_features", example_floats(&[2, bins, frames], &network.device()))].into_iter().chain(ids).collect())
    }

    fn tokenizer(&self) -> Option<&Tokenizer> {
        Some(&self.tokenizer)
    }

    /// The word error rate.
    fn evaluate(&self, network: &dyn Model, source: &Path, part: Part, reading: ReadOptions) -> Result<Evaluation> {
        let trained_on = self.trained_on.as_ref();
        let table = TextTable::open_transcripts(source, &TrainedOn::reading(trained_on, source, reading))?;
        let (transcriber, rows) = (self.transcriber(network)?, TrainedOn::rows(trained_on, source, &table, part)?);
        let (mut errors, mut words) = (0, 0);
        for (row, (path, truth)) in table.files(0).zip(table.target_texts()).enumerate() {
            if rows.binary_search(&row).is_ok() {
                let hypothesis = transcriber.transcribe(&self.recording(&table, row, &path)?, None, &mut |_| {})?.text;
                let [truth, hypothesis] = [truth, &hypothesis].map(word_errors::words);
                (errors, words) = (errors + word_errors::edit_distance(&truth, &hypothesis), words + truth.len());
            }
        }
        if words == 0 {
            return Err(invalid("the data has no words to measure on"));
        }
        let score = Score { name: "wer", value: errors as f64 / words as f64 };
        Ok(Evaluation { notes: table.notes().into(), ..Evaluation::new(score, rows.len(), "recording") })
    }
}
