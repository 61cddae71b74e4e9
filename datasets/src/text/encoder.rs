//! Batches of whole texts, or of pairs, as an encoder takes them: truncated, padded and masked.

use std::fmt;
use std::sync::Arc;

use tefra::{Device, Result, Tensor};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Tokenizer;
use crate::dataset::{Dataset, check_indices};
use crate::parallel::try_map;
use crate::spool::{Spool, Store};

/// The texts that are tokenized in parallel, and the bytes of tokens beyond which they go to disk.
const TEXTS_AT_ONCE: usize = 4096;
const MEMORY: usize = 256 << 20;
/// A stored token has its id in so many low bits, and its type above them. No vocabulary is larger.
const ID_BITS: u32 = 24;

/// A text, or a pair such as a question and a passage. Strings and pairs of strings convert to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TextInput {
    /// The text, or the first of the pair.
    pub text: String,
    /// The second of the pair.
    pub pair: Option<String>,
}

impl From<String> for TextInput {
    fn from(text: String) -> Self {
        Self { text, pair: None }
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for TextInput {
    fn from(text: &T) -> Self {
        text.as_ref().to_owned().into()
    }
}

impl<A: Into<String>, B: Into<String>> From<(A, B)> for TextInput {
    fn from((text, pair): (A, B)) -> Self {
        Self { text: text.into(), pair: Some(pair.into()) }
    }
}

/// The tokens of one input.
pub struct Sequence {
    pub ids: Vec<u32>,
    pub types: Vec<u32>,
    pub is_cut: bool,
}

/// Inputs that are padded on the right to the longest. Each tensor is `[batch, time]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenBatch {
    /// `input_ids` in `transformers`, as `i64`.
    pub ids: Tensor,
    /// `attention_mask`, as bools that are false at padding.
    pub mask: Tensor,
    /// `token_type_ids`, as `i64`, which tell the two texts of a pair apart.
    pub token_types: Tensor,
}

/// Tokenizes inputs with their special tokens, and makes batches of them.
///
/// ```
/// use tefra::prelude::*;
/// use tefra_datasets::{TextEncoder, Tokenizer};
///
/// let encoder = TextEncoder::new(&Tokenizer::characters(" ab")).max_length(3);
/// let batch = encoder.batch(["a", "abba"], &Device::cpu()?)?;
/// assert_eq!(batch.ids.to_vec::<i64>()?, [1, 0, 0, 1, 2, 2]);
/// assert_eq!(batch.mask.to_vec::<bool>()?, [true, false, false, true, true, true]);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TextEncoder {
    tokenizer: Tokenizer,
    max_length: usize,
    padding: u32,
    has_token_types: bool,
}

impl TextEncoder {
    /// One that truncates nothing, and pads with token 0.
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self { tokenizer: tokenizer.clone(), max_length: usize::MAX, padding: 0, has_token_types: true }
    }

    /// Truncates each input to this many tokens, special ones included. Of a pair, the longer text loses its end first.
    pub fn max_length(self, tokens: usize) -> Self {
        Self { max_length: tokens, ..self }
    }

    /// Sets the token to pad with.
    pub fn padding(self, id: u32) -> Self {
        Self { padding: id, ..self }
    }

    /// Gives every token the type 0, for a model that was trained without types.
    pub fn without_token_types(self) -> Self {
        Self { has_token_types: false, ..self }
    }

    /// The most tokens in an input.
    pub fn limit(&self) -> usize {
        self.max_length
    }

    /// These inputs as one batch, in their order.
    pub fn batch(&self, inputs: impl IntoIterator<Item: Into<TextInput>>, device: &Device) -> Result<TokenBatch> {
        let texts = self.encode(inputs)?;
        texts.batch(&Vec::from_iter(0..texts.len()), device)
    }

    /// Tokenizes any number of inputs, in parallel, for a [`Loader`](crate::Loader).
    pub fn encode(&self, inputs: impl IntoIterator<Item: Into<TextInput>>) -> Result<EncodedTexts> {
        let (mut tokens, mut bounds, mut truncated, mut largest_id) = (Spool::new(MEMORY), vec![0], Vec::new(), None);
        let mut inputs = inputs.into_iter().map(Into::into).peekable();
        while inputs.peek().is_some() {
            let chunk = Vec::from_iter(inputs.by_ref().take(TEXTS_AT_ONCE));
            for sequence in try_map(&chunk, |input| self.tokenizer.vocabulary.encode_input(input, self.max_length))? {
                let Sequence { ids, types, is_cut } = sequence;
                truncated.extend(is_cut.then_some(bounds.len() - 1));
                largest_id = largest_id.max(ids.iter().copied().max());
                let typed = |(id, kind): (u32, u32)| if self.has_token_types { id | kind << ID_BITS } else { id };
                tokens.extend(&Vec::from_iter(ids.into_iter().zip(types).map(typed)))?;
                bounds.push(tokens.len());
            }
        }
        let (tokens, bounds, truncated) = (Arc::new(tokens.finish()?), bounds.into(), truncated.into());
        Ok(EncodedTexts { tokens, bounds, truncated, largest_id, padding: self.padding })
    }
}

/// Tokenized inputs: a [`Dataset`] whose batches are [`TokenBatch`]es. Clones share them.
#[derive(Clone)]
pub struct EncodedTexts {
    tokens: Arc<Store<u32>>,
    /// Where each input starts, and where the last ends.
    bounds: Arc<[usize]>,
    truncated: Arc<[usize]>,
    largest_id: Option<u32>,
    padding: u32,
}

impl EncodedTexts {
    /// The tokens in each input: for [`Loader::grouped_by_length`](crate::Loader::grouped_by_length).
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.bounds.windows(2).map(|bounds| bounds[1] - bounds[0])
    }

    /// The inputs that lost tokens to the limit.
    pub fn truncated(&self) -> &[usize] {
        &self.truncated
    }

    /// The largest id of any token.
    pub fn largest_id(&self) -> Option<u32> {
        self.largest_id
    }

    /// A number that equal inputs share.
    pub fn digest(&self, input: usize) -> u64 {
        xxh3_64(bytemuck::cast_slice(self.tokens_of(input)))
    }

    /// Tells these inputs, in this order, from others.
    pub fn checksum(&self) -> u64 {
        xxh3_64_with_seed(bytemuck::cast_slice(&self.tokens), xxh3_64(bytemuck::cast_slice(&self.bounds)))
    }

    fn tokens_of(&self, input: usize) -> &[u32] {
        &self.tokens[self.bounds[input]..self.bounds[input + 1]]
    }
}

impl Dataset for EncodedTexts {
    type Batch = TokenBatch;

    fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    #[track_caller]
    fn batch(&self, indices: &[usize], device: &Device) -> Result<TokenBatch> {
        check_indices("text", indices, self.len());
        let rows = Vec::from_iter(indices.iter().map(|&input| self.tokens_of(input)));
        let shape @ [_, time] = [rows.len(), rows.iter().map(|row| row.len()).fold(1, usize::max)];
        let cells = || rows.iter().flat_map(|row| (0..time).map(|at| row.get(at).copied()));
        let ids = cells().map(|token| i64::from(token.map_or(self.padding, |token| token % (1 << ID_BITS))));
        let types = cells().map(|token| i64::from(token.unwrap_or(0) >> ID_BITS));
        Ok(TokenBatch {
            ids: Tensor::from_slice(&Vec::from_iter(ids), shape, device),
            mask: Tensor::from_slice(&Vec::from_iter(cells().map(|token| token.is_some())), shape, device),
            token_types: Tensor::from_slice(&Vec::from_iter(types), shape, device),
        })
    }
}

impl fmt::Debug for EncodedTexts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EncodedTexts").field("len", &self.len()).field("tokens", &self.tokens.len()).finish()
    }
}
