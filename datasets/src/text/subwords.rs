//! Published tokenizers, which the `tokenizers` crate runs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tefra::Result;
use tokenizers::{PostProcessor, TruncationParams, truncate_encodings};

use super::encoder::{Sequence, TextInput};
use super::tokenizer::{Vocabulary, unknown_id};
use crate::messages::invalid;

/// The largest id sizes a model's embedding, so a damaged one must not be believed.
const MAX_TOKENS: usize = 1 << 24;

struct Subwords {
    tokenizer: tokenizers::Tokenizer,
    len: usize,
}

pub fn from_json(json: &str) -> Result<Arc<dyn Vocabulary>> {
    let tokenizer = guarded("this is not a valid tokenizer.json", || {
        let mut tokenizer: tokenizers::Tokenizer = json.parse()?;
        tokenizer.with_truncation(None)?.with_padding(None);
        Ok(tokenizer)
    })?;
    let len = tokenizer.get_vocab(true).into_values().max().map_or(0, |largest| largest as usize + 1);
    if len > MAX_TOKENS {
        return Err(invalid(format_args!("expected token ids below {MAX_TOKENS}, but one is {}", len - 1)));
    }
    Ok(Arc::new(Subwords { tokenizer, len }))
}

/// The crate panics over some files that contradict themselves, which must be errors like any other damage.
fn guarded<T>(failure: &str, work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("its parts do not agree".into()));
    outcome.map_err(|cause| invalid(format_args!("{failure}: {cause}")))
}

impl Vocabulary for Subwords {
    fn len(&self) -> usize {
        self.len
    }

    fn id(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }

    fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encode = || Ok(self.tokenizer.encode_fast(text, add_special_tokens)?.get_ids().to_vec());
        guarded("the tokenizer cannot encode this text", encode)
    }

    fn encode_input(&self, input: &TextInput, max_length: usize) -> Result<Sequence> {
        guarded("the tokenizer cannot encode this text", || {
            let added = self.tokenizer.get_post_processor().map_or(0, |adder| adder.added_tokens(input.pair.is_some()));
            let too_short = || format!("{max_length} tokens leave no room beside its {added} special ones");
            let room = max_length.checked_sub(added).filter(|&room| room > 0).ok_or_else(too_short)?;
            let encode = |text: &String| self.tokenizer.encode_fast(text.as_str(), false);
            let (first, second) = (encode(&input.text)?, input.pair.as_ref().map(encode).transpose()?);
            let is_cut = first.len() + second.as_ref().map_or(0, |second| second.len()) > room;
            let limit = TruncationParams { max_length: room, ..TruncationParams::default() };
            let (mut first, mut second) = truncate_encodings(first, second, &limit)?;
            // What was cut off would be joined in every combination.
            second.iter_mut().chain([&mut first]).for_each(|part| drop(part.take_overflowing()));
            let joined = self.tokenizer.post_process(first, second, true)?;
            Ok(Sequence { ids: joined.get_ids().into(), types: joined.get_type_ids().into(), is_cut })
        })
    }

    fn decode(&self, ids: &[u32]) -> Result<String> {
        // The crate would pass over these.
        if let Some(&id) = ids.iter().find(|&&id| self.tokenizer.id_to_token(id).is_none()) {
            return Err(unknown_id(id, self.len));
        }
        guarded("the tokenizer cannot decode these tokens", || self.tokenizer.decode(ids, false))
    }
}
