//! The tokenizer of a folder that has a vocabulary but no `tokenizer.json`, as many BERTs and RoBERTas do.

use std::path::PathBuf;

use serde_json::{Map, Value, json};
use tefra::{Error, Result};
use tefra_datasets::Tokenizer;

use super::Checkpoint;
use super::tokenizer::{TOKENIZER, add_token};

impl Checkpoint<'_> {
    /// The vocabulary's path, and the tokenizer that this class of `transformers` makes of it.
    pub(super) fn tokenizer_of_vocabulary(&self, class: &str) -> Result<(PathBuf, Tokenizer)> {
        let missing = || self.files.lacks(TOKENIZER);
        let (path, file) = match class {
            "BertTokenizer" | "DistilBertTokenizer" => {
                let path = self.find("vocab.txt")?.ok_or_else(missing)?;
                (path, word_piece(&self.text("vocab.txt")?))
            }
            "RobertaTokenizer" => {
                let vocabulary = self.json("vocab.json")?.ok_or_else(missing)?;
                (vocabulary.path, byte_pairs(vocabulary.values, &self.text("merges.txt")?))
            }
            _ => return Err(missing()),
        };
        let tokenizer = Tokenizer::from_json(&file.to_string()).map_err(|error| Error::invalid_file(&path, error))?;
        Ok((path, tokenizer))
    }

    fn text(&self, name: &str) -> Result<String> {
        let path = self.require(name)?;
        let text = String::from_utf8(self.bytes(name)?.unwrap_or_default());
        Ok(text.map_err(|cause| Error::invalid_file(&path, cause))?.trim_start_matches('\u{feff}').into())
    }
}

/// A token on each line.
fn word_piece(tokens: &str) -> Value {
    let vocabulary = Map::from_iter(tokens.lines().zip(0..).map(|(token, id)| (token.into(), json!(id))));
    let [cls, sep] = ["[CLS]", "[SEP]"].map(|token| json!([token, vocabulary.get(token)]));
    let file = json!({
        "version": "1.0",
        "normalizer": { "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "cls": cls, "sep": sep },
        "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    });
    with_special_tokens(file, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
}

fn byte_pairs(vocabulary: Map<String, Value>, merges: &str) -> Value {
    let [cls, sep] = ["<s>", "</s>"].map(|token| json!([token, vocabulary.get(token)]));
    let merges = Vec::from_iter(merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")));
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
    let file = json!({
        "version": "1.0",
        "pre_tokenizer": bytes,
        "post_processor": { "type": "RobertaProcessing", "cls": cls, "sep": sep, "trim_offsets": true, "add_prefix_space": false },
        "decoder": bytes,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": merges },
    });
    with_special_tokens(file, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
}

fn with_special_tokens(mut file: Value, tokens: [&str; 5]) -> Value {
    tokens.into_iter().for_each(|token| add_token(&mut file, &token.into(), true, false));
    file
}
