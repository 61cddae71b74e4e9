//! How the tasks of encoders read texts, and run any number of them in batches of similar length.

use std::cmp::Reverse;
use std::path::Path;

use serde_json::{Value, json};
use tefra::Result;
use tefra::device::DeviceType;
use tefra::prelude::*;
use tefra_datasets::{Dataset, EncodedTexts, ReadOptions, TextEncoder, TextInput, TextTable, TokenBatch, Tokenizer};

use super::task::unsuited;
use super::{ModelTask, TextClasses, TextEmbeddings};
use crate::checkpoint::tokenizer::{TOKENIZER_CONFIG, TOKENIZER_SETTINGS, tokenizer_files};
use crate::checkpoint::{Checkpoint, Companions};
use crate::error::{check_context, check_finite, check_ids, invalid};
use crate::families::Model;
use crate::pretrained::Pretrained;

/// The texts that are sorted by length together, and whose results are in memory at once.
const TEXTS_AT_ONCE: usize = 4096;
/// The most tokens in a batch, padding included. More would leave a CPU's caches.
const CPU_BATCH_TOKENS: usize = 1 << 10;
const GPU_BATCH_TOKENS: usize = 1 << 14;
/// The texts that quantization observes.
const CALIBRATION_TEXTS: usize = 64;

/// A folder's tokenizer, with how it truncates and pads.
#[derive(Clone, Debug)]
pub struct TextInputs {
    pub tokenizer: Tokenizer,
    encoder: TextEncoder,
    companions: Companions,
}

impl Pretrained {
    /// What makes batches for an encoder of texts, with its tokenizer, its padding token and its limit on length. Give
    /// one to [`Inputs::tokens`](crate::Inputs::tokens).
    pub fn text_encoder(&self) -> Result<TextEncoder> {
        let limit = self.task_as::<TextEmbeddings>().map_or(usize::MAX, TextEmbeddings::max_length);
        Ok(TextInputs::of(self.task(), "encoding a batch")?.encoder(self.network(), limit))
    }
}

impl TextInputs {
    pub fn open(checkpoint: &Checkpoint<'_>) -> Result<Self> {
        let (config, tokenizer) = (checkpoint.config, checkpoint.tokenizer()?);
        let padding = config.or("pad_token_id", tokenizer.id("<pad>").unwrap_or(0))?;
        let mut encoder = TextEncoder::new(&tokenizer).padding(padding);
        if let Some(settings) = checkpoint.json(TOKENIZER_CONFIG)? {
            settings.only("truncation_side", "right")?;
            // Where there is no limit, it is written as about 1e30.
            encoder = encoder.max_length(settings.within("model_max_length", f64::MAX, 1.0..=f64::MAX)? as usize);
            let names: Option<Vec<String>> = settings.optional("model_input_names")?;
            if names.is_some_and(|names| !names.iter().any(|name| name == "token_type_ids")) {
                encoder = encoder.without_token_types();
            }
        }
        Ok(Self { tokenizer, encoder, companions: checkpoint.companions(&TOKENIZER_SETTINGS)? })
    }

    /// Those of either task on whole texts, or the error for an action that needs one.
    pub fn of<'a>(task: &'a dyn ModelTask, action: &str) -> Result<&'a Self> {
        let embedding = || task.downcast_ref::<TextEmbeddings>().map(|task| &task.inputs);
        let inputs = task.downcast_ref::<TextClasses>().map(|task| &task.inputs).or_else(embedding);
        inputs.ok_or_else(|| unsuited(action, "whole texts, such as a BERT", task))
    }

    pub fn files(&self) -> Vec<(&'static str, &[u8])> {
        tokenizer_files(&self.tokenizer, &self.companions)
    }

    /// Truncates to this length from now on, in `transformers` too.
    pub fn set_max_length(&mut self, tokens: usize, network: &dyn Model) -> Result<()> {
        check_context(tokens, network.context().unwrap_or(usize::MAX))?;
        let parse = |json: &[u8]| {
            serde_json::from_slice::<Value>(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)).map_err(invalid)
        };
        let mut settings = match self.companions.get(TOKENIZER_CONFIG) {
            Some(stored) => parse(stored)?,
            // Once there is such a file, BERT's default is to lowercase.
            None => {
                json!({ "do_lower_case": parse(self.tokenizer.json().as_bytes())?["normalizer"]["lowercase"] == true })
            }
        };
        settings["model_max_length"] = tokens.into();
        self.companions.insert(TOKENIZER_CONFIG, format!("{settings:#}\n").into());
        self.encoder = self.encoder.clone().max_length(tokens);
        Ok(())
    }

    /// One that is within this limit, and the network's context.
    pub fn encoder(&self, network: &dyn Model, limit: usize) -> TextEncoder {
        self.encoder.clone().max_length(self.encoder.limit().min(limit).min(network.context().unwrap_or(usize::MAX)))
    }
}

/// Tokenizes inputs for a network, which must have all their tokens.
pub fn encode(
    encoder: &TextEncoder,
    network: &dyn Model,
    inputs: impl IntoIterator<Item = TextInput>,
) -> Result<EncodedTexts> {
    let texts = encoder.encode(inputs)?;
    let known = network.token_embedding().map_or(usize::MAX, |tokens| tokens.weight().shape()[0]);
    check_ids(texts.largest_id(), known).map(|()| texts)
}

/// The start of a note about inputs that were too long.
pub fn truncation_note(encoder: &TextEncoder) -> String {
    format!("cut to {} tokens", encoder.limit())
}

/// What a network makes of one input.
pub struct TextOutput {
    pub values: Vec<f32>,
    /// The line of its row, if it is from a table.
    pub line: Option<usize>,
    /// What was skipped, inferred or cut, in reading any of the inputs.
    pub notes: Vec<String>,
}

/// A network's computation on batches of texts, which gives a row for each.
pub struct TextPipeline<'a> {
    pub network: &'a dyn Model,
    pub encoder: TextEncoder,
    pub compute: &'a dyn Fn(&TokenBatch) -> Tensor,
}

impl TextPipeline<'_> {
    /// Hands over each input's output, in their order. Each input comes with its line, if it is from a table.
    pub fn run(
        &self,
        inputs: impl Iterator<Item = (TextInput, Option<usize>)>,
        mut notes: Vec<String>,
        take: &mut dyn FnMut(TextOutput) -> Result<()>,
    ) -> Result<()> {
        let (mut inputs, mut count, mut cut, mut first_cut) = (inputs.peekable(), 0, 0, None);
        while inputs.peek().is_some() {
            let (texts, lines): (Vec<_>, Vec<_>) = inputs.by_ref().take(TEXTS_AT_ONCE).unzip();
            let texts = encode(&self.encoder, self.network, texts)?;
            let place =
                |&at: &usize| lines[at].map_or(format!("text {}", count + at + 1), |line| format!("on line {line}"));
            first_cut = first_cut.or(texts.truncated().first().map(place));
            (count, cut) = (count + texts.len(), cut + texts.truncated().len());
            if let Some(first) = first_cut.as_ref().filter(|_| inputs.peek().is_none()) {
                notes.push(format!(
                    "{}: {cut} of {count} texts, of which the first is {first}",
                    truncation_note(&self.encoder)
                ));
            }
            for (values, line) in self.outputs(&texts)?.into_iter().zip(lines) {
                take(TextOutput { values, line, notes: std::mem::take(&mut notes) })?;
            }
        }
        Ok(())
    }

    fn outputs(&self, texts: &EncodedTexts) -> Result<Vec<Vec<f32>>> {
        let (device, lengths) = (self.network.device(), Vec::from_iter(texts.lengths()));
        let budget = if device.report().device_type == DeviceType::Cpu { CPU_BATCH_TOKENS } else { GPU_BATCH_TOKENS };
        let mut order = Vec::from_iter(0..texts.len());
        order.sort_by_key(|&text| Reverse(lengths[text]));
        let (mut rest, mut started) = (&order[..], Vec::new());
        while let Some(&longest) = rest.first() {
            let rows = rest.split_off(..(budget / lengths[longest].max(1)).clamp(1, rest.len())).expect("it is within");
            let batch = texts.batch(rows, &device)?;
            started.push((rows, self.network.infer(|| (self.compute)(&batch).to_dtype(DType::F32))));
            tefra::flush()?;
        }
        let mut outputs = vec![Vec::new(); texts.len()];
        for (rows, result) in started {
            let values = result.to_vec()?;
            check_finite(&values)?;
            rows.iter().zip(values.chunks(result.size(1))).for_each(|(&row, values)| outputs[row] = values.into());
        }
        Ok(outputs)
    }
}

/// Some texts of a table, each alone so that none is padded.
pub fn calibration_inputs(
    encoder: &TextEncoder,
    network: &dyn Model,
    source: &Path,
    reading: &ReadOptions,
) -> Result<Vec<Tensor>> {
    let table = TextTable::open(source, reading)?;
    let texts = encode(encoder, network, table.inputs().step_by(table.len().div_ceil(CALIBRATION_TEXTS)))?;
    (0..texts.len()).map(|text| Ok(texts.batch(&[text], &network.device())?.ids)).collect()
}
