//! Published tokenizers, which the `tokenizers` crate runs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tefra::Result;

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

    fn decode(&self, ids: &[u32]) -> Result<String> {
        // The crate would pass over these.
        if let Some(&id) = ids.iter().find(|&&id| self.tokenizer.id_to_token(id).is_none()) {
            return Err(unknown_id(id, self.len));
        }
        guarded("the tokenizer cannot decode these tokens", || self.tokenizer.decode(ids, false))
    }
}
