//! The task of embedding texts, which is also that of an encoder's base checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use tefra::Result;
use tefra::prelude::*;
use tefra_datasets::{Dataset, EncodedTexts, ReadOptions, TextEncoder, TextInput, TextTable, TokenBatch, Tokenizer};

use super::pairs::{self, Embedder};
use super::pooling::{MODULES, POOLING_CONFIG, Pooling};
use crate::checkpoint::tokenizer::TOKENIZER_SETTINGS;
use crate::checkpoint::{Checkpoint, Companions};
use crate::families::{Inputs, Model};
use crate::tasks::fine_tuning::TrainedOn;
use crate::tasks::text_classes::{self, needs_a_classifier};
use crate::tasks::text_inputs::{self, TextInputs, TextOutput, TextPipeline, encode, truncation_note};
use crate::tasks::{Evaluation, ModelTask, Part, Prediction};
use crate::train::{Preset, RecipeOptions};

const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
const MODEL_CONFIG: &str = "config_sentence_transformers.json";
const COMPANIONS: [&str; 4] = [MODULES, POOLING_CONFIG, TRANSFORMER_CONFIG, MODEL_CONFIG];
/// sentence-transformers would take these for a classifier's too.
pub const OPTIONAL_FILES: [&str; 7] = {
    let [config, special, added] = TOKENIZER_SETTINGS;
    [MODULES, POOLING_CONFIG, TRANSFORMER_CONFIG, MODEL_CONFIG, config, special, added]
};

/// The task of giving a text a vector.
#[derive(Clone, Debug)]
pub struct TextEmbeddings {
    pub(in crate::tasks) inputs: TextInputs,
    /// One that Tefra lacks is an error only for whoever embeds.
    pooling: Result<Pooling>,
    max_length: usize,
    /// What is put before each text.
    prompt: String,
    is_lowercased: bool,
    companions: Companions,
    trained_on: Option<TrainedOn>,
}

impl TextEmbeddings {
    /// Itself; or for a classifier, what a folder that declares nothing has.
    pub(super) fn of(task: &dyn ModelTask) -> Result<Self> {
        let inputs = TextInputs::of(task, "embedding a text")?;
        Ok(task.downcast_ref().cloned().unwrap_or_else(|| Self::plain(inputs.clone())))
    }

    fn plain(inputs: TextInputs) -> Self {
        Self {
            inputs,
            pooling: Ok(Pooling::default()),
            max_length: usize::MAX,
            prompt: String::new(),
            is_lowercased: false,
            companions: Companions::new(),
            trained_on: None,
        }
    }

    pub(in crate::tasks) fn max_length(&self) -> usize {
        self.max_length
    }

    fn encoder(&self, network: &dyn Model) -> Result<TextEncoder> {
        self.pooling.as_ref().map_err(Clone::clone)?;
        Ok(self.inputs.encoder(network, self.max_length))
    }

    fn prepared(&self, text: &str) -> TextInput {
        let text = format!("{}{text}", self.prompt);
        if self.is_lowercased { text.to_lowercase() } else { text }.into()
    }

    pub(super) fn run(
        &self,
        network: &dyn Model,
        texts: impl Iterator<Item = (String, Option<usize>)>,
        notes: Vec<String>,
        take: &mut dyn FnMut(TextOutput) -> Result<()>,
    ) -> Result<()> {
        let pipeline =
            TextPipeline { network, encoder: self.encoder(network)?, compute: &|batch| self.embed(network, batch) };
        pipeline.run(texts.map(|(text, line)| (self.prepared(&text), line)), notes, take)
    }
}

impl Embedder for TextEmbeddings {
    type Column = EncodedTexts;

    fn column(&self, network: &dyn Model, table: &mut TextTable, input: usize) -> Result<(EncodedTexts, Vec<u64>)> {
        let encoder = self.encoder(network)?;
        let texts = encode(&encoder, network, table.texts(input).map(|text| self.prepared(text)))?;
        let note = format!("{} in column {:?}", truncation_note(&encoder), table.column_names()[input]);
        table.note_rows(note, texts.truncated().iter().copied());
        let digests = (0..texts.len()).map(|text| texts.digest(text)).collect();
        Ok((texts, digests))
    }

    fn embed(&self, network: &dyn Model, batch: &TokenBatch) -> Tensor {
        let pooling = self.pooling.as_ref().expect("a batch comes from its encoder, which checks that");
        pooling.apply(&network.hidden_states(Inputs::tokens(batch)), &batch.mask)
    }

    fn trained_on(&mut self) -> &mut Option<TrainedOn> {
        &mut self.trained_on
    }
}

impl ModelTask for TextEmbeddings {
    fn name() -> &'static str {
        "text-embeddings"
    }

    fn open(checkpoint: &Checkpoint<'_>) -> Result<Self> {
        let mut task = Self::plain(TextInputs::open(checkpoint)?);
        task.trained_on = TrainedOn::read(checkpoint.config)?;
        if checkpoint.find(MODULES)?.is_none() {
            return Ok(task);
        }
        if let Some(settings) = checkpoint.json(TRANSFORMER_CONFIG)? {
            task.max_length = settings.within("max_seq_length", usize::MAX, 1..=usize::MAX)?;
            task.is_lowercased = settings.or("do_lower_case", false)?;
        }
        let settings = checkpoint.json(MODEL_CONFIG)?;
        if let Some(settings) = &settings
            && let Some(name) = settings.optional::<String>("default_prompt_name")?
        {
            let prompt = settings.required::<BTreeMap<String, String>>("prompts")?.remove(&name);
            task.prompt =
                prompt.ok_or_else(|| settings.wrong("prompts", format_args!("lacks the default, {name:?}")))?;
        }
        let is_whole = settings.map_or(Ok(()), |settings| settings.only("truncate_dim", Value::Null));
        task.pooling = is_whole.and_then(|()| Pooling::read(checkpoint, !task.prompt.is_empty()));
        Ok(Self { companions: checkpoint.companions(&COMPANIONS)?, ..task })
    }

    fn fine_tuning(options: &RecipeOptions) -> Option<Preset> {
        Some(if options.target.is_some() { text_classes::FINE_TUNING } else { pairs::fine_tuning::<Self>() })
    }

    fn write_config(&self, _: &dyn Model, config: &mut Value) {
        TrainedOn::write(self.trained_on.as_ref(), config);
    }

    fn subject(&self) -> &'static str {
        "embeddings of texts"
    }

    fn files(&self) -> Vec<(&'static str, &[u8])> {
        self.inputs
            .files()
            .into_iter()
            .chain(self.companions.iter().map(|(&name, contents)| (name, &contents[..])))
            .collect()
    }

    fn optional_files(&self) -> &'static [&'static str] {
        &OPTIONAL_FILES
    }

    fn named_outputs(&self, network: &dyn Model, mut inputs: Inputs<'_>) -> Vec<(&'static str, Tensor)> {
        let mask = inputs.take("mask").expect("an export of text has a mask");
        let states = network.hidden_states(inputs.mask(mask));
        let pooled = self
            .pooling
            .as_ref()
            .ok()
            .map(|pooling| ("sentence_embedding", pooling.apply(&states, &mask.to_dtype(DType::Bool))));
        [("last_hidden_state", states)].into_iter().chain(pooled).collect()
    }

    fn tokenizer(&self) -> Option<&Tokenizer> {
        Some(&self.inputs.tokenizer)
    }

    fn evaluate(&self, network: &dyn Model, source: &Path, part: Part, reading: ReadOptions) -> Result<Evaluation> {
        pairs::evaluate(self, self.trained_on.as_ref(), network, source, part, reading)
    }

    fn predict(
        &self,
        _: &dyn Model,
        _: &[&Path],
        _: usize,
        _: ReadOptions,
        _: &mut dyn FnMut(Prediction) -> Result<()>,
    ) -> Result<()> {
        Err(needs_a_classifier(self))
    }

    fn calibration_inputs(
        &self,
        network: &dyn Model,
        data: Option<&Path>,
        reading: ReadOptions,
    ) -> Result<Vec<Tensor>> {
        let Some(source) = data else { return Ok(Vec::new()) };
        text_inputs::calibration_inputs(&self.inputs.encoder(network, self.max_length), network, source, &reading)
    }
}
