//! The tokens of a text of any size: made a chunk at a time, and kept in memory or in a mapped file.

use tefra::Result;

use crate::Tokenizer;
use crate::spool::{Spool, Store};

/// How much text is tokenized at once, and how many tokens are held in memory.
#[derive(Clone, Copy)]
pub struct Limits {
    pub chunk_bytes: usize,
    pub ids_in_memory: usize,
}

pub const LIMITS: Limits = Limits { chunk_bytes: 1 << 18, ids_in_memory: 1 << 26 };

/// How much of one chunk is tokenized again before the next, which then is not taken for the start of a text.
const CONTEXT_BYTES: usize = 64;

/// Tokenizes a text that arrives in pieces.
pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    limits: Limits,
    /// `done` bytes of context, and then the text that is not yet tokenized.
    text: String,
    done: usize,
    ids: Spool<u32>,
}

impl<'a> Encoder<'a> {
    /// `before` are the tokens that go before any text.
    pub fn new(tokenizer: &'a Tokenizer, limits: Limits, before: &[u32]) -> Result<Self> {
        let mut ids = Spool::new(limits.ids_in_memory.saturating_mul(size_of::<u32>()));
        ids.extend(before)?;
        Ok(Self { tokenizer, limits, text: String::new(), done: 0, ids })
    }

    pub fn push(&mut self, piece: &str) -> Result<()> {
        self.text.push_str(piece);
        let fresh = &self.text[self.done..];
        if fresh.len() < self.limits.chunk_bytes {
            return Ok(());
        }
        // No usual tokenizer joins a word to the space after it.
        let cut = last_gap_after(fresh, char::is_alphanumeric)
            .or_else(|| last_gap_after(fresh, |character| !character.is_whitespace()))
            .unwrap_or(fresh.len());
        self.encode_until(self.done + cut)
    }

    /// Puts tokens after all the text.
    pub fn finish(mut self, ids: &[u32]) -> Result<Store<u32>> {
        self.encode_until(self.text.len())?;
        self.ids.extend(ids)?;
        self.ids.finish()
    }

    fn encode_until(&mut self, end: usize) -> Result<()> {
        let context = self.tokenizer.encode(&self.text[..self.done])?;
        match self.tokenizer.encode(&self.text[..end])?.strip_prefix(&context[..]) {
            Some(ids) => self.ids.extend(ids)?,
            None => self.ids.extend(&self.tokenizer.encode(&self.text[self.done..end])?)?,
        }
        let start = (end.saturating_sub(CONTEXT_BYTES)..end).find(|&at| self.text.is_char_boundary(at)).unwrap_or(end);
        self.text.drain(..start);
        self.done = end - start;
        Ok(())
    }
}

/// The last place where a space or a line's end follows such a character.
fn last_gap_after(text: &str, ends_word: impl Fn(char) -> bool) -> Option<usize> {
    text.rmatch_indices([' ', '\n']).map(|(at, _)| at).find(|&at| text[..at].ends_with(&ends_word))
}
