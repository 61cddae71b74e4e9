//! The tokens that steer Whisper's decoder, from `generation_config.json`.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tefra::Result;
use tefra_datasets::Tokenizer;
use tefra_datasets::internal::listed;

use crate::checkpoint::{Checkpoint, Config};
use crate::error::invalid;

pub const GENERATION_CONFIG: &str = "generation_config.json";
/// Each line is a language's code in Whisper, and its name in English.
const LANGUAGES: &str = include_str!("languages.txt");

/// Settings that Tefra lacks, with the value at which each does nothing.
fn unimplemented() -> [(&'static str, Value); 6] {
    [
        ("num_beams", json!(1)),
        ("do_sample", json!(false)),
        ("repetition_penalty", json!(1)),
        ("no_repeat_ngram_size", json!(0)),
        ("condition_on_prev_tokens", json!(false)),
        ("compression_ratio_threshold", Value::Null),
    ]
}

/// Text comes first in the vocabulary, then `end` and the other special tokens, and after `no_timestamps` the times.
#[derive(Clone, Debug)]
pub struct SpecialTokens {
    pub start: u32,
    pub end: u32,
    pub no_timestamps: u32,
    pub no_speech: Option<u32>,
    /// By code; none in a model of English alone.
    pub languages: BTreeMap<String, u32>,
    /// The language that the folder fixes.
    language: Option<u32>,
    /// To transcribe, or to translate.
    task: Option<u32>,
    pub suppressed: Vec<u32>,
    pub suppressed_first: Vec<u32>,
    /// The latest time at which a window's first segment may start, in steps of the times.
    pub latest_start: Option<usize>,
    pub always_has_timestamps: bool,
    /// A setting that Tefra lacks is an error only for whoever transcribes.
    pub can_decode: Result<()>,
}

impl SpecialTokens {
    pub fn read(checkpoint: &Checkpoint<'_>, tokenizer: &Tokenizer) -> Result<Self> {
        let (config, generation) = (checkpoint.config, checkpoint.json(GENERATION_CONFIG)?);
        let settings = generation.as_ref().unwrap_or(config);
        let last = config.size("vocab_size", 51_865)? as u32 - 1;
        let known = |settings: &Config, key: &str, id: u32| settings.check(key, &id, &(0..=last)).map(|()| id);
        let token = |key: &str, name: &str| {
            let id = settings.optional(key)?.or(tokenizer.id(name));
            known(settings, key, id.ok_or_else(|| settings.wrong(key, format_args!("is missing, and so is {name}")))?)
        };
        let table = |key: &str| -> Result<BTreeMap<String, u32>> {
            let entry =
                |(name, id): (String, u32)| Ok((name.trim_matches(['<', '|', '>']).into(), known(settings, key, id)?));
            settings.or(key, BTreeMap::new())?.into_iter().map(entry).collect()
        };

        // Older folders give the language and the task by their places after the start.
        let forcing = if settings.get("forced_decoder_ids").is_some() { settings } else { config };
        let forced: Vec<(usize, Option<u32>)> = forcing.or("forced_decoder_ids", Vec::new())?;
        let no_timestamps = token("no_timestamps_token_id", "<|notimestamps|>")?;
        let forced = |place| {
            let id =
                forced.iter().find(|(at, _)| *at == place).and_then(|&(_, id)| id).filter(|&id| id != no_timestamps);
            id.map(|id| known(forcing, "forced_decoder_ids", id)).transpose()
        };
        let (tasks, task) = (table("task_to_id")?, settings.optional::<String>("task")?);
        let named_task =
            |name: &String| tasks.get(name).copied().ok_or_else(|| settings.wrong("task", "is not in `task_to_id`"));
        let mut tokens = Self {
            start: token("decoder_start_token_id", "<|startoftranscript|>")?,
            end: token("eos_token_id", "<|endoftext|>")?,
            no_timestamps,
            no_speech: tokenizer.id("<|nospeech|>").or(tokenizer.id("<|nocaptions|>")).filter(|&id| id <= last),
            languages: table("lang_to_id")?,
            language: forced(1)?,
            task: task.as_ref().map(named_task).transpose()?.or(forced(2)?).or(tasks.get("transcribe").copied()),
            suppressed: settings.or("suppress_tokens", Vec::new())?,
            suppressed_first: settings.or("begin_suppress_tokens", Vec::new())?,
            latest_start: settings.optional("max_initial_timestamp_index")?,
            always_has_timestamps: settings.or("return_timestamps", false)?,
            can_decode: unimplemented().into_iter().try_for_each(|(key, idle)| settings.only(key, idle)),
        };
        let named = settings.optional::<String>("language")?;
        tokens.language = tokens
            .language(named.as_deref())
            .map_err(|error| settings.wrong("language", format_args!("cannot be used: {error}")))?;
        Ok(tokens)
    }

    /// The token of a language's code or name, or else of the one that the folder fixes. `None` if it is to be found, or the
    /// model has no such tokens.
    pub fn language(&self, name: Option<&str>) -> Result<Option<u32>> {
        let Some(given) = name else { return Ok(self.language) };
        let name = given.trim_matches(['<', '|', '>']).to_lowercase();
        let mut table = LANGUAGES.lines().filter_map(|line| line.split_once(' '));
        let code = table.find(|(_, english)| *english == name).map_or(&name[..], |(code, _)| code);
        match self.languages.get(code) {
            Some(&id) => Ok(Some(id)),
            None if self.languages.is_empty() && code == "en" => Ok(self.language),
            None if self.languages.is_empty() => {
                Err(invalid(format!("the language is {given:?}, but the model has only English")))
            }
            None => {
                Err(invalid(format!("the model has no language {given:?}; it has {}", listed(self.languages.keys()))))
            }
        }
    }

    pub fn code_of(&self, language: u32) -> Option<String> {
        self.languages.iter().find(|(_, id)| **id == language).map(|(code, _)| code.clone())
    }

    /// What comes before the text.
    pub fn prompt(&self, language: Option<u32>, has_timestamps: bool) -> Vec<u32> {
        let plain = (!has_timestamps).then_some(self.no_timestamps);
        [Some(self.start), language, self.task, plain].into_iter().flatten().collect()
    }

    /// The steps from the window's start, if the token is a time.
    pub fn time_of(&self, token: u32) -> Option<usize> {
        token.checked_sub(self.no_timestamps + 1).map(|steps| steps as usize)
    }
}
