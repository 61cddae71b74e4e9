//! Text to numbers, and back.

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use tefra::{Error, Result};

use super::characters::Characters;
use super::encoder::{Sequence, TextInput};
use super::subwords;
use crate::files::{read_up_to, replace_file};
use crate::messages::invalid;

/// The largest published files have about 35 MB.
const MAX_FILE_BYTES: usize = 256 << 20;

/// What the two kinds of tokenizer have in common.
pub trait Vocabulary: Send + Sync {
    fn len(&self) -> usize;
    fn id(&self, token: &str) -> Option<u32>;
    fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>>;
    fn decode(&self, ids: &[u32]) -> Result<String>;

    /// A text or a pair with its special tokens, in at most so many. By default there are no special tokens.
    fn encode_input(&self, input: &TextInput, max_length: usize) -> Result<Sequence> {
        if input.pair.is_some() {
            return Err(invalid("this tokenizer has no way to join a pair of texts"));
        }
        let mut ids = self.encode(&input.text, true)?;
        let is_cut = ids.len() > max_length;
        ids.truncate(max_length);
        Ok(Sequence { types: vec![0; ids.len()], ids, is_cut })
    }

    /// Where the first character is that has no token.
    fn find_unknown(&self, _text: &str) -> Option<usize> {
        None
    }
}

/// Turns text into token ids and back: one for each character, or as a `tokenizer.json` says. Clones are cheap.
///
/// ```
/// let tokenizer = tefra_datasets::Tokenizer::characters("hello");
/// assert_eq!(tokenizer.encode("hole")?, [1, 3, 2, 0]);
/// assert_eq!(tokenizer.decode(&[1, 0])?, "he");
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer {
    pub(super) vocabulary: Arc<dyn Vocabulary>,
    json: Arc<str>,
}

impl Tokenizer {
    /// A token for each different character of this text, numbered in the order of Unicode.
    pub fn characters(text: &str) -> Self {
        let characters = Characters::of(text);
        Self { json: format!("{:#}\n", characters.to_json()).into(), vocabulary: Arc::new(characters) }
    }

    /// Reads a `tokenizer.json` of at most 256 MiB. See [`Tokenizer::from_json`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = File::open(path).and_then(|file| read_up_to(file, MAX_FILE_BYTES + 1));
        let bytes = bytes.map_err(|cause| Error::io(path, cause))?;
        if bytes.len() > MAX_FILE_BYTES {
            return Err(Error::invalid_file(path, "expected a tokenizer of at most 256 MiB, but the file is larger"));
        }
        let json = str::from_utf8(&bytes).map_err(|cause| Error::invalid_file(path, cause))?;
        Self::from_json(json).map_err(|error| Error::new(error.kind(), format_args!("{}: {error}", path.display())))
    }

    /// Reads the text of a `tokenizer.json`. Any but one of characters needs the Cargo feature `tokenizers`. The
    /// file's settings for truncation and padding are not applied.
    pub fn from_json(json: &str) -> Result<Self> {
        let json = json.trim_start_matches('\u{feff}');
        let vocabulary = match Characters::from_json(json) {
            Some(characters) => Arc::new(characters),
            None => subwords::from_json(json)?,
        };
        Ok(Self { vocabulary, json: json.into() })
    }

    /// The text of its `tokenizer.json`, which Hugging Face's libraries read too.
    pub fn json(&self) -> &str {
        &self.json
    }

    /// Writes [`Tokenizer::json`], and the folder if need be. The file is replaced whole, or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        replace_file(path.as_ref(), self.json.as_bytes())
    }

    /// The size of the vocabulary. Every id is below it.
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    /// Whether there is no token.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The id of a token as the vocabulary writes it, such as `<|endoftext|>`.
    pub fn id(&self, token: &str) -> Option<u32> {
        self.vocabulary.id(token)
    }

    /// The tokens of a text, with none added. A tokenizer of characters refuses one that it lacks.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.vocabulary.encode(text, false)
    }

    /// As [`Tokenizer::encode`], with the special tokens that the file puts around a sequence, such as one to begin it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.vocabulary.encode(text, true)
    }

    /// The tokens that [`Tokenizer::encode_prompt`] adds before a text, and those after it.
    pub fn around_a_text(&self) -> Result<[Vec<u32>; 2]> {
        let added = self.encode_prompt("")?;
        if added.is_empty() {
            return Ok(Default::default());
        }
        let before = self.encode_prompt("a")?.iter().zip(&added).take_while(|(one, other)| one == other).count();
        Ok([added[..before].into(), added[before..].into()])
    }

    /// The text of some tokens, special ones included. An id that is not in the vocabulary is an error.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.vocabulary.decode(ids)
    }

    /// Starts decoding tokens that arrive one at a time.
    pub fn stream(&self) -> TextStream {
        TextStream { tokenizer: self.clone(), ids: Vec::new(), given: 0 }
    }

    /// As [`Tokenizer::stream`], for the tokens that follow these. It gives none of their text.
    pub fn stream_after(&self, ids: &[u32]) -> Result<TextStream> {
        let mut stream = self.stream();
        ids.iter().try_for_each(|&id| stream.push(id).map(drop))?;
        Ok(TextStream { given: stream.ids.len(), ..stream })
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("len", &self.len()).finish_non_exhaustive()
    }
}

pub fn unknown_id(id: u32, len: usize) -> Error {
    invalid(format_args!("there is no token {id} in this vocabulary of {len}; is the tokenizer the model's own?"))
}

/// Decodes tokens as they come. Its pieces, joined, are what [`Tokenizer::decode`] gives for all the tokens.
#[derive(Clone, Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    /// The tokens of the last piece, which decide such things as a leading space, and then those held back.
    ids: Vec<u32>,
    given: usize,
}

impl TextStream {
    /// The text that this token completes, which is empty if it ends within a character.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        let piece = self.held_back().inspect_err(|_| self.ids.truncate(self.ids.len() - 1))?;
        if piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.given);
        self.given = self.ids.len();
        Ok(piece)
    }

    /// Whatever is still held back, with U+FFFD for a character that was never completed.
    pub fn finish(self) -> Result<String> {
        self.held_back()
    }

    fn held_back(&self) -> Result<String> {
        let (given, held) = self.ids.split_at(self.given);
        match self.tokenizer.decode(&self.ids)?.strip_prefix(&self.tokenizer.decode(given)?) {
            Some(piece) => Ok(piece.into()),
            None => self.tokenizer.decode(held),
        }
    }
}
