//! A folder's tokenizer: `tokenizer.json`, as the settings beside it change it in `transformers`.
//!
//! The keys that are not read here concern padding, truncation or the tidying of decoded text. Beside a
//! `tokenizer.json`, `transformers` ignores `add_bos_token` and `add_eos_token` too.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tefra::{Error, Result};
use tefra_datasets::{ChatTemplate, Tokenizer};

use super::{Checkpoint, Companions, Config};

pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The files beside `tokenizer.json` that change it.
pub const TOKENIZER_SETTINGS: [&str; 3] = [TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS];
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const TOKEN_LISTS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];
const SPACE: &str = "\u{2581}";

impl Checkpoint<'_> {
    /// The folder's tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let (config, default_class) = (self.json(TOKENIZER_CONFIG)?, self.tokenizer_class.to_owned());
        let named = config.as_ref().map(|config| config.optional("tokenizer_class")).transpose()?.flatten();
        let class: String = named.unwrap_or(default_class);
        let class = class.trim_end_matches("Fast");
        let (path, tokenizer) = match self.find(TOKENIZER)? {
            Some(path) => Tokenizer::load(&path).map(|tokenizer| (path, tokenizer))?,
            None => self.tokenizer_of_vocabulary(class)?,
        };
        let Some(config) = config else { return Ok(tokenizer) };
        config.only("auto_map", Value::Null)?;
        config.only("split_special_tokens", false)?;
        config.only("fix_mistral_regex", false)?;

        let original: Value =
            serde_json::from_str(tokenizer.json()).map_err(|cause| Error::invalid_file(&path, cause))?;
        let mut file = original.clone();
        apply_class_settings(&mut file, &config, class)?;
        let listed: Option<BTreeMap<u32, Map<String, Value>>> = config.optional("added_tokens_decoder")?;
        let mut naming = vec![config];
        match listed {
            Some(listed) => listed.into_values().for_each(|token| add_token(&mut file, &token.into(), false, true)),
            // Older folders have the same facts in two more files.
            None => {
                let mut added = Vec::from_iter(self.json(ADDED_TOKENS)?.into_iter().flat_map(|added| added.values));
                added.sort_by_key(|(_, id)| id.as_u64());
                added.into_iter().for_each(|(token, _)| add_token(&mut file, &token.into(), false, false));
                naming.extend(self.json(SPECIAL_TOKENS_MAP)?);
            }
        }
        for settings in &naming {
            let lists = TOKEN_LISTS.iter().filter_map(|key| settings.get(key)).flat_map(|list| match list {
                Value::Object(named) => Vec::from_iter(named.values()),
                _ => Vec::from_iter(list.as_array().into_iter().flatten()),
            });
            let named = NAMED_TOKENS.iter().filter_map(|key| settings.get(key));
            named.chain(lists).for_each(|token| add_token(&mut file, token, true, false));
        }
        if file == original {
            return Ok(tokenizer);
        }
        let blame = |error: Error| Error::invalid_file(path.with_file_name(TOKENIZER_CONFIG), error);
        Tokenizer::from_json(&file.to_string()).map_err(blame)
    }

    /// The folder's chat template: its own file, or else a key of `tokenizer_config.json`.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        let (config, older) = (self.json(TOKENIZER_CONFIG)?, self.json(SPECIAL_TOKENS_MAP)?);
        let (name, source) =
            match (self.bytes(CHAT_TEMPLATE)?, config.as_ref().and_then(|config| config.get("chat_template"))) {
                (Some(bytes), _) => (CHAT_TEMPLATE, String::from_utf8(bytes).ok()),
                (None, Some(Value::Array(named))) => {
                    let default = named.iter().find(|entry| entry["name"] == "default");
                    (TOKENIZER_CONFIG, default.and_then(|entry| entry["template"].as_str()).map(String::from))
                }
                (None, Some(source)) => (TOKENIZER_CONFIG, source.as_str().map(String::from)),
                (None, None) => return Ok(None),
            };
        let path = self.require(name)?;
        let source = source
            .ok_or_else(|| Error::invalid_file(&path, "expected a chat template in UTF-8, or one named `default`"))?;
        let tokens = NAMED_TOKENS.into_iter().filter_map(|key| {
            let token = config.iter().chain(&older).find_map(|settings| settings.get(key))?;
            Some((key, token.as_str().or(token["content"].as_str())?))
        });
        ChatTemplate::new(&source, tokens).map(Some).map_err(|error| Error::invalid_file(&path, error))
    }
}

/// What a task saves of a tokenizer and the files beside it.
pub fn tokenizer_files<'a>(tokenizer: &'a Tokenizer, companions: &'a Companions) -> Vec<(&'static str, &'a [u8])> {
    let companions = companions.iter().map(|(&name, contents)| (name, &contents[..]));
    [(TOKENIZER, tokenizer.json().as_bytes())].into_iter().chain(companions).collect()
}

/// Makes a token one that text is cut at. It is a string, or an object with its `content` and flags. One that is there
/// already takes those flags only if it `overrules`.
pub(super) fn add_token(file: &mut Value, token: &Value, is_special: bool, overrules: bool) {
    let Some(content) = token.as_str().or(token["content"].as_str()).filter(|content| !content.is_empty()) else {
        return;
    };
    let is_special = is_special || token["special"] == true;
    let mut entry = json!({ "content": content, "special": is_special });
    for (flag, default) in [("single_word", false), ("lstrip", false), ("rstrip", false), ("normalized", !is_special)] {
        entry[flag] = token[flag].as_bool().unwrap_or(default).into();
    }
    let vocabulary = &file["model"]["vocab"];
    let own_id = vocabulary[content].as_u64();
    let size = vocabulary.as_object().map_or_else(|| vocabulary.as_array().map_or(0, Vec::len), Map::len) as u64;
    if !file["added_tokens"].is_array() {
        file["added_tokens"] = json!([]);
    }
    let Some(added) = file["added_tokens"].as_array_mut() else { return };
    match added.iter_mut().find(|other| other["content"] == content) {
        Some(known) if overrules => {
            entry["id"] = known["id"].take();
            *known = entry;
        }
        Some(_) => {}
        None => {
            let next = added.iter().filter_map(|other| other["id"].as_u64()).map(|id| id + 1).fold(size, u64::max);
            entry["id"] = own_id.unwrap_or(next).into();
            added.push(entry);
        }
    }
}

/// Applies the settings that only some classes have: where a space is put before text, and how BERT normalizes it.
fn apply_class_settings(file: &mut Value, config: &Config, class: &str) -> Result<()> {
    let (prefix, legacy) = (config.optional::<bool>("add_prefix_space")?, config.optional::<bool>("legacy")?);
    match (class, prefix) {
        ("BertTokenizer" | "DistilBertTokenizer", _) if file["normalizer"]["type"] == "BertNormalizer" => {
            file["normalizer"]["lowercase"] = config.or("do_lower_case", true)?.into();
            file["normalizer"]["strip_accents"] = config.optional::<bool>("strip_accents")?.into();
            file["normalizer"]["handle_chinese_chars"] = config.or("tokenize_chinese_chars", true)?.into();
        }
        ("GPT2Tokenizer" | "RobertaTokenizer", Some(prefix)) => {
            let steps = match file["pre_tokenizer"].get_mut("pretokenizers").and_then(Value::as_array_mut) {
                Some(steps) => &mut steps[..],
                None => std::slice::from_mut(&mut file["pre_tokenizer"]),
            };
            for step in steps.iter_mut().filter(|step| step["type"] == "ByteLevel") {
                step["add_prefix_space"] = prefix.into();
            }
        }
        ("LlamaTokenizer", _) if prefix.or(legacy).is_some() && file["model"]["byte_fallback"] == true => {
            let scheme = match (prefix.unwrap_or(true), legacy.unwrap_or(false)) {
                (false, _) => "never",
                (true, true) => "always",
                (true, false) => "first",
            };
            let mut decoders = vec![
                json!({ "type": "Replace", "pattern": { "String": SPACE }, "content": " " }),
                json!({ "type": "ByteFallback" }),
                json!({ "type": "Fuse" }),
            ];
            decoders
                .extend((scheme != "never").then(|| json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 })));
            file["normalizer"] = Value::Null;
            file["pre_tokenizer"] =
                json!({ "type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false });
            file["decoder"] = json!({ "type": "Sequence", "decoders": decoders });
        }
        _ => {}
    }
    Ok(())
}
