//! Fine-tuning on a table of recordings and their transcripts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tefra::Result;
use tefra::device::DeviceType;
use tefra::prelude::*;
use tefra::ranks::World;
use tefra_datasets::internal::{listed, try_map};
use tefra_datasets::{Audio, DataKind, Dataset, Loader, ReadOptions, Splits, TextTable};

use super::decode::Window;
use super::{Speech, Transcriber};
use crate::error::{invalid, read_finite};
use crate::families::{Inputs, Model};
use crate::tasks::fine_tuning::{Subset, add_adapters, default_steps, divide, linear_adamw};
use crate::train::{
    FINE_TUNE, MeanLoss, Metric, Preset, RecipeRun, RecipeSetup, Training, ValidationPass, split_sizes,
};

const EPOCHS: usize = 3;
const BATCH_SIZE: usize = 8;
/// The recordings that the language is found from.
const LANGUAGE_SAMPLES: usize = 5;
/// The most recordings in a validation before the end of a run.
const SAMPLED_RECORDINGS: usize = 256;
const IGNORED: i64 = -100;

pub const FINE_TUNING: Preset = Preset {
    name: FINE_TUNE,
    data: DataKind::Table,
    options: &["target", "text_column", "language", "test_data", "encoding", "lora", "lora_alpha", "lora_targets"],
    start,
};

/// Recordings, which are decoded as their batch is made, and the tokens of each from the start to the end.
struct Recordings {
    task: Arc<Speech>,
    paths: Vec<PathBuf>,
    tokens: Vec<Vec<u32>>,
    /// Of each one's samples.
    checksums: Vec<u32>,
}

struct SpeechBatch {
    /// `[batch, samples]`, each a whole window.
    samples: Tensor,
    /// `[batch, time]`: the decoder's inputs, and the token after each.
    ids: Tensor,
    targets: Tensor,
    /// The targets that are not padding.
    count: usize,
}

impl Transcriber<'_> {
    /// Reads every recording once, so that a bad one is found before the first step. The language is found unless it is known.
    fn recordings(
        self,
        path: &Path,
        reading: &ReadOptions,
        language: &mut Option<u32>,
    ) -> Result<(TextTable, Recordings)> {
        let (task, mut table) = (self.task, TextTable::open_transcripts(path, reading)?);
        let rows = Vec::from_iter(table.files(0).enumerate());
        let checksums = try_map(&rows, |(row, path)| {
            let audio = task.recording(&table, *row, path)?;
            if audio.samples().len() > task.window_samples() {
                let (length, window) = (audio.seconds(), task.window_samples() / audio.rate());
                let cause = format!(
                    "{} lasts {length:.1} s, but the model trains on at most {window} s; cut it into parts",
                    path.display()
                );
                return Err(table.invalid_row(*row, cause));
            }
            Ok(crc32fast::hash(bytemuck::cast_slice(audio.samples())))
        })?;
        let paths = Vec::from_iter(rows.into_iter().map(|(_, path)| path));
        if language.is_none() && !task.tokens.languages.is_empty() {
            let found = language.insert(self.common_language(&paths)?);
            table.note(format!(
                "the language is found to be {:?}; --language gives another",
                task.tokens.code_of(*found).unwrap_or_default()
            ));
        }

        let (prompt, context) = (task.tokens.prompt(*language, false), self.network.context().unwrap_or(0));
        let tokens_of = |(row, text): (usize, &str)| {
            // The model writes a space before every word, the first too, but may not start with a token of a space alone.
            let spaced = task.tokenizer.encode(&format!(" {text}"))?;
            let is_allowed = spaced.first().is_some_and(|first| !task.tokens.suppressed_first.contains(first));
            let words = if is_allowed { spaced } else { task.tokenizer.encode(text)? };
            if words.iter().any(|&token| token >= task.tokens.end) {
                return Err(table.invalid_row(row, "the transcript holds one of the model's special tokens"));
            }
            if prompt.len() + words.len() > context {
                let (count, most) = (words.len(), context.saturating_sub(prompt.len()));
                return Err(
                    table.invalid_row(row, format_args!("the transcript has {count} tokens; expected at most {most}"))
                );
            }
            Ok([&prompt[..], &words, &[task.tokens.end]].concat())
        };
        let tokens = table.target_texts().enumerate().map(tokens_of).collect::<Result<_>>()?;
        Ok((table, Recordings { task: task.clone().into(), paths, tokens, checksums }))
    }

    fn common_language(self, paths: &[PathBuf]) -> Result<u32> {
        // A rehearsal computes nothing, and its steps are the same in any language.
        let is_dry = self.network.device().report().device_type == DeviceType::Dry;
        if let Some(&any) = self.task.tokens.languages.values().next().filter(|_| is_dry) {
            return Ok(any);
        }
        let language_of = |path: &PathBuf| {
            let spectrogram = self.short_spectrogram(&Audio::open(path, self.task.log_mel.rate)?);
            Ok(Window::new(self, &spectrogram)?.language().expect("the model has languages"))
        };
        let found: BTreeSet<u32> =
            paths.iter().step_by(paths.len().div_ceil(LANGUAGE_SAMPLES)).map(language_of).collect::<Result<_>>()?;
        let codes = || listed(found.iter().filter_map(|&language| self.task.tokens.code_of(language)));
        let unclear =
            || invalid(format!("the recordings seem to be in {}; give their language with --language", codes()));
        found.first().copied().filter(|_| found.len() == 1).ok_or_else(unclear)
    }
}

impl Dataset for Recordings {
    type Batch = SpeechBatch;

    fn len(&self) -> usize {
        self.paths.len()
    }

    fn batch(&self, rows: &[usize], device: &Device) -> Result<SpeechBatch> {
        let (window, mut samples) = (self.task.window_samples(), Vec::new());
        for (done, audio) in (1..).zip(try_map(rows, |&row| Audio::open(&self.paths[row], self.task.log_mel.rate))?) {
            samples.extend(audio.samples());
            samples.resize(done * window, 0.0);
        }
        let tokens = Vec::from_iter(rows.iter().map(|&row| &self.tokens[row]));
        let time = tokens.iter().map(|tokens| tokens.len() - 1).fold(1, usize::max);
        let from = |first: usize, padding: i64| {
            let cells = tokens
                .iter()
                .flat_map(|tokens| (first..first + time).map(|at| tokens.get(at).map_or(padding, |&id| id.into())));
            Tensor::from_slice(&Vec::from_iter(cells), [rows.len(), time], device)
        };
        Ok(SpeechBatch {
            samples: Tensor::from_slice(&samples, [rows.len(), window], device),
            ids: from(0, self.task.tokens.end.into()),
            targets: from(1, IGNORED),
            count: tokens.iter().map(|tokens| tokens.len() - 1).sum(),
        })
    }
}

impl Speech {
    fn summed_loss(&self, network: &dyn Model, batch: &SpeechBatch) -> Tensor {
        let spectrogram = self.log_mel.apply(&batch.samples);
        let states = network.hidden_states(Inputs::new(&spectrogram).with("decoder_ids", &batch.ids));
        network.summed_cross_entropy(&states, &batch.targets)
    }
}

fn mean_loss(
    network: &dyn Model,
    data: &Subset<Recordings>,
    world: &World,
    pass: &mut ValidationPass,
) -> Result<Option<f64>> {
    let sums = pass.sum_among(world, data.len(), pass.stride(data.len(), SAMPLED_RECORDINGS), |row| {
        let batch = data.batch(&[row], &network.device())?;
        Ok([read_finite(&network.infer(|| data.all.task.summed_loss(network, &batch)))?, batch.count as f64])
    })?;
    Ok(sums.map(|[loss, tokens]| loss / tokens))
}

fn start(mut setup: RecipeSetup<'_>) -> Result<RecipeRun> {
    let RecipeSetup { options, world, device, .. } = setup;
    let mut model = setup.base.take().expect("fine-tuning has a model");
    let task = model.speech("training on recordings")?.clone();
    let (transcriber, mut language) =
        (task.transcriber(model.network())?, task.tokens.language(options.language.as_deref())?);
    let (Splits { train, test, notes, .. }, trained_on) =
        divide(&setup, options.target.as_ref(), |path, reading| transcriber.recordings(path, reading, &mut language))?;

    let batch_size = setup.batch_size_or(BATCH_SIZE, train.len(), "recordings")?;
    let steps_per_epoch = train.len().div_ceil(batch_size);
    let steps = setup.steps_or(default_steps(EPOCHS, steps_per_epoch), steps_per_epoch);
    let rate = setup.rate_or(if options.lora.is_some() { 5e-4 } else { 1e-5 });
    let data = split_sizes(train.len(), test.len(), "recordings");
    let checksum = RecipeRun::checksum(&[&train.all, &test.all].map(|data| (&data.tokens, &data.checksums)), &[]);

    let task = Arc::new(Speech { trained_on: Some(trained_on), ..task });
    model.task = task.clone();
    add_adapters(&mut model, options)?;
    let (loader, world) = (Loader::new(train, batch_size).shuffled().shared_among(world).on(device), world.clone());
    let training = Training::new(model, linear_adamw(rate, steps), loader, steps, move |model, batch| {
        MeanLoss::from((task.summed_loss(model.network(), &batch) / batch.count.max(1), batch.count))
    })
    .validated_in_passes(Metric::lower("val_loss"), move |model, pass| mean_loss(model.network(), &test, &world, pass));
    Ok(RecipeRun { training, rate, unit: ("recordings", batch_size), data, notes, checksum })
}
