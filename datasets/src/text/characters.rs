//! A vocabulary of single characters. Its file is that of a BPE tokenizer that merges nothing.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use tefra::Result;

use super::tokenizer::{Vocabulary, unknown_id};
use crate::messages::invalid;

/// In ascending order. A character's id is its place.
pub struct Characters(Vec<char>);

impl Characters {
    pub fn of(text: &str) -> Self {
        let mut different = BTreeSet::new();
        different.extend(text.chars());
        Self(different.into_iter().collect())
    }

    /// The vocabulary in a file, if it says just what [`Characters::to_json`] does.
    pub fn from_json(json: &str) -> Option<Self> {
        // Spares a large published file from being parsed twice.
        if !json.contains("\"Fuse\"") {
            return None;
        }
        let file: Value = serde_json::from_str(json).ok()?;
        let characters = Self::of(&String::from_iter(file["model"]["vocab"].as_object()?.keys().map(String::as_str)));
        (characters.to_json() == file).then_some(characters)
    }

    pub fn to_json(&self) -> Value {
        let vocabulary: Map<_, _> =
            self.0.iter().enumerate().map(|(id, token)| (token.to_string(), id.into())).collect();
        json!({
            "version": "1.0",
            "truncation": null,
            "padding": null,
            "added_tokens": [],
            "normalizer": null,
            "pre_tokenizer": null,
            "post_processor": null,
            "decoder": { "type": "Fuse" },
            "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
        })
    }

    fn id_of(&self, character: char) -> Option<u32> {
        self.0.binary_search(&character).ok().map(|id| id as u32)
    }
}

impl Vocabulary for Characters {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn id(&self, token: &str) -> Option<u32> {
        self.id_of(token.parse().ok()?)
    }

    fn encode(&self, text: &str, _: bool) -> Result<Vec<u32>> {
        let unknown = |character| {
            let known = self.0.len();
            invalid(format_args!("{character:?} is not among the {known} characters of the tokenizer; remove it"))
        };
        text.chars().map(|character| self.id_of(character).ok_or_else(|| unknown(character))).collect()
    }

    fn decode(&self, ids: &[u32]) -> Result<String> {
        ids.iter().map(|&id| self.0.get(id as usize).ok_or_else(|| unknown_id(id, self.len()))).collect()
    }

    fn find_unknown(&self, text: &str) -> Option<usize> {
        text.find(|character| self.id_of(character).is_none())
    }
}
