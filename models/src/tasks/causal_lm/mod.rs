//! Predicting each next token of a text, in the folders that `transformers` reads and writes.

mod chats;
mod decode;
mod generate;
mod generation_config;
mod loss;
mod perplexity;
mod recipes;
mod sampling;
mod stop;

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tefra::prelude::*;
use tefra::{Error, RandomState, Result};
use tefra_datasets::{ChatTemplate, DataKind, ReadOptions, Text, Tokenizer};

pub use self::generate::{Generation, Prompt, Token};
use self::generation_config::GenerationConfig;
pub use self::recipes::RECIPES;
pub use self::sampling::Sampling;
use super::task::unsuited;
use super::{Evaluation, ModelTask, Part, Score};
use crate::checkpoint::tokenizer::{
    ADDED_TOKENS, CHAT_TEMPLATE, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG, tokenizer_files,
};
use crate::checkpoint::{Checkpoint, Companions};
use crate::error::{check_ids, invalid};
use crate::families::{Model, Network};
use crate::pretrained::Pretrained;

const HELD_OUT_KEY: &str = "tefra_held_out";
const ROW_TOKENS_KEY: &str = "tefra_row_tokens";
const GENERATION_CONFIG: &str = "generation_config.json";
/// Tefra never reads it, but llama.cpp converts Gemma and Mistral by it.
const SENTENCEPIECE_MODEL: &str = "tokenizer.model";
/// Files that other programs need beside a model, and that are saved as they came.
const COMPANIONS: [&str; 6] =
    [TOKENIZER_CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS, CHAT_TEMPLATE, SENTENCEPIECE_MODEL];

/// What tokenizers call the token that ends a text.
const END_TOKENS: [&str; 6] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|im_end|>"];
/// Quantization observes this many windows of this many tokens.
const CALIBRATION_WINDOWS: usize = 8;
const CALIBRATION_TOKENS: usize = 128;

/// The task of a causal language model: predicting each token from those before it.
#[derive(Clone, Debug)]
pub struct CausalLm {
    tokenizer: Tokenizer,
    bos: Option<u32>,
    eos: Vec<u32>,
    /// A setting that Tefra lacks is an error only for whoever generates.
    generation: Result<GenerationConfig>,
    /// Likewise, a template that does not compile is one only for whoever chats.
    template: Result<Option<ChatTemplate>>,
    companions: Companions,
    /// The checksum of the tokens that a recipe held out, if one trained the model.
    held_out: Option<u32>,
    /// The length of the rows that they were packed into, if they were records.
    row_tokens: Option<usize>,
}

impl Pretrained {
    /// A language model. Its texts end with the tokenizer's `<|endoftext|>`, `</s>` or the like, if that has one.
    ///
    /// # Panics
    /// If the network is not causal, or has fewer tokens than the tokenizer.
    #[track_caller]
    pub fn for_text(network: impl Into<Network>, tokenizer: Tokenizer) -> Self {
        let network = network.into();
        let Ok(LanguageModel { vocabulary, .. }) = LanguageModel::of(&*network) else {
            panic!("for_text: expected a causal language model")
        };
        let needed = tokenizer.len();
        assert!(vocabulary >= needed, "for_text: the network has {vocabulary} tokens, but the tokenizer has {needed}");
        let end = END_TOKENS.into_iter().find(|token| tokenizer.id(token).is_some());
        // This class tells `transformers` to use `tokenizer.json` as it is, and not to assume the family's own.
        let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast" });
        end.into_iter().for_each(|end| config["eos_token"] = end.into());
        let task = CausalLm {
            bos: tokenizer.around_a_text().ok().and_then(|[before, _]| before.first().copied()),
            eos: Vec::from_iter(end.and_then(|end| tokenizer.id(end))),
            generation: Ok(GenerationConfig::default()),
            companions: [(TOKENIZER_CONFIG, format!("{config:#}\n").into())].into(),
            tokenizer,
            template: Ok(None),
            held_out: None,
            row_tokens: None,
        };
        Self::new(network, task.with_generation_file(&Map::new()))
    }

    /// The template that the model's chats are written in, if its folder has one.
    pub fn chat_template(&self) -> Result<Option<&ChatTemplate>> {
        self.language_model("chatting")?.1.chat_template()
    }

    /// The parts of a language model, or the error for an action that needs one.
    fn language_model(&self, action: &str) -> Result<(LanguageModel<'_>, &CausalLm)> {
        let task = self.task_as().ok_or_else(|| unsuited(action, "text", self.task()))?;
        Ok((LanguageModel::of(self.network())?, task))
    }
}

/// A network that is causal, with its sizes.
#[derive(Clone, Copy)]
struct LanguageModel<'a> {
    network: &'a dyn Model,
    context: usize,
    vocabulary: usize,
}

impl<'a> LanguageModel<'a> {
    fn of(network: &'a dyn Model) -> Result<Self> {
        match (network.is_causal(), network.context(), network.outputs()) {
            (true, Some(context), Some(vocabulary)) => Ok(Self { network, context, vocabulary }),
            _ => Err(invalid("a language model needs a network that is causal, and has a context and a head")),
        }
    }

    /// Fails if the model lacks the largest of some ids from a tokenizer.
    fn check_ids(self, largest: Option<u32>) -> Result<()> {
        check_ids(largest, self.vocabulary)
    }

    /// Such ids, as `[rows, time]`.
    fn upload(self, ids: &[u32], rows: usize) -> Result<Tensor> {
        self.check_ids(ids.iter().copied().max())?;
        let ids: Vec<_> = ids.iter().copied().map(i64::from).collect();
        Ok(Tensor::from_slice(&ids, [rows, ids.len() / rows], &self.network.device()))
    }
}

fn checksum_of(text: &Text) -> u32 {
    crc32fast::hash(bytemuck::cast_slice(text.ids()))
}

impl CausalLm {
    fn chat_template(&self) -> Result<Option<&ChatTemplate>> {
        self.template.as_ref().map(Option::as_ref).map_err(Clone::clone)
    }

    /// They are written even where there are none, since the defaults of `transformers` are ids in other vocabularies.
    fn write_special_ids(&self, config: &mut Value) {
        config["bos_token_id"] = self.bos.into();
        config["eos_token_id"] = if self.eos.len() > 1 { json!(self.eos) } else { json!(self.eos.first()) };
    }

    /// Makes sure that saving writes a `generation_config.json`, since one that an earlier model left in the folder would
    /// overrule this model's `config.json`.
    fn with_generation_file(mut self, config: &Map<String, Value>) -> Self {
        let settings = config.iter().filter(|(key, _)| generation_config::is_key(key));
        let mut file = Value::Object(settings.map(|(key, value)| (key.clone(), value.clone())).collect());
        self.write_special_ids(&mut file);
        self.companions.entry(GENERATION_CONFIG).or_insert_with(|| format!("{file:#}\n").into());
        self
    }
}

impl ModelTask for CausalLm {
    fn name() -> &'static str {
        "causal-lm"
    }

    fn open(checkpoint: &Checkpoint<'_>) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Ids {
            One(i64),
            Several(Vec<i64>),
        }
        let (config, generation) = (checkpoint.config, checkpoint.json(GENERATION_CONFIG)?);
        let ids = |key| {
            let settings = generation.as_ref().filter(|generation| generation.get(key).is_some()).unwrap_or(config);
            let ids = match settings.optional(key)? {
                Some(Ids::One(id)) => vec![id],
                Some(Ids::Several(ids)) => ids,
                None => Vec::new(),
            };
            // A negative id stands for none.
            Ok::<_, Error>(Vec::from_iter(ids.into_iter().filter_map(|id| u32::try_from(id).ok())))
        };
        let task = Self {
            tokenizer: checkpoint.tokenizer()?,
            bos: ids("bos_token_id")?.first().copied(),
            eos: ids("eos_token_id")?,
            generation: GenerationConfig::read(generation.as_ref().unwrap_or(config)),
            companions: checkpoint.companions(&COMPANIONS)?,
            template: checkpoint.chat_template(),
            held_out: config.optional(HELD_OUT_KEY)?,
            row_tokens: config.optional(ROW_TOKENS_KEY)?,
        };
        Ok(task.with_generation_file(&config.values))
    }

    fn write_config(&self, _: &dyn Model, config: &mut Value) {
        self.write_special_ids(config);
        self.held_out.into_iter().for_each(|checksum| config[HELD_OUT_KEY] = checksum.into());
        self.row_tokens.into_iter().for_each(|tokens| config[ROW_TOKENS_KEY] = tokens.into());
    }

    fn subject(&self) -> &'static str {
        "text"
    }

    fn files(&self) -> Vec<(&'static str, &[u8])> {
        tokenizer_files(&self.tokenizer, &self.companions)
    }

    fn optional_files(&self) -> &'static [&'static str] {
        &COMPANIONS
    }

    fn tokenizer(&self) -> Option<&Tokenizer> {
        Some(&self.tokenizer)
    }

    fn score(&self, loss: f64) -> Option<Score> {
        Some(Score { name: "perplexity", value: loss.exp() })
    }

    fn evaluate(&self, network: &dyn Model, source: &Path, part: Part, reading: ReadOptions) -> Result<Evaluation> {
        if DataKind::of(source)? == DataKind::Records {
            return self.evaluate_records(LanguageModel::of(network)?, source, part, reading.encoding);
        }
        let (text, notes) = match part {
            Part::All => Text::whole_as(source, &self.tokenizer, reading.encoding)?,
            Part::HeldOut => {
                Text::open_as(source, Some(&self.tokenizer), reading.encoding).map(|data| (data.test, data.notes))?
            }
        };
        if part == Part::HeldOut && self.held_out.is_some_and(|checksum| checksum != checksum_of(&text)) {
            let cause = "its last tenth is not what was held out from this model, and may have been trained on; \
                         give the text as it was then, or measure a new text whole, without --held-out";
            return Err(Error::invalid_file(source, cause));
        }
        let score = Score { name: "perplexity", value: LanguageModel::of(network)?.perplexity(text.ids())? };
        let baseline = Some(perplexity::unigram_baseline(&text.ids()[1..]));
        Ok(Evaluation { score, items: text.len() - 1, unit: "token", baseline, notes })
    }

    fn calibration_inputs(
        &self,
        network: &dyn Model,
        data: Option<&Path>,
        reading: ReadOptions,
    ) -> Result<Vec<Tensor>> {
        let decoder = LanguageModel::of(network)?;
        let length = decoder.context.min(CALIBRATION_TOKENS);
        let Some(source) = data else {
            // The outlier channels are much the same for any tokens.
            let drawn = RandomState::new(0, 0).apply(|| Tensor::rand([1, length], &network.device()));
            return Ok(vec![(drawn * (self.tokenizer.len().min(decoder.vocabulary) - 1)).round().to_dtype(DType::I64)]);
        };
        let text = Text::open_as(source, Some(&self.tokenizer), reading.encoding)?.train;
        let windows = text.ids().chunks(length).step_by(text.len().div_ceil(length * CALIBRATION_WINDOWS).max(1));
        windows.map(|ids| decoder.upload(ids, 1)).collect()
    }
}
