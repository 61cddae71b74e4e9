//! Text for language models.

mod characters;
mod encoder;
mod held_out;
pub(crate) mod ids;
#[cfg(feature = "tokenizers")]
mod subwords;
mod tokenizer;
mod windows;

#[cfg(not(feature = "tokenizers"))]
mod subwords {
    use std::sync::Arc;

    pub fn from_json(_: &str) -> tefra::Result<Arc<dyn super::tokenizer::Vocabulary>> {
        let advice =
            "this is no tokenizer of characters; for others, turn on the feature `tokenizers` of tefra-datasets";
        Err(tefra::Error::new(tefra::ErrorKind::Unsupported, advice))
    }
}

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub use encoder::{EncodedTexts, TextEncoder, TextInput, TokenBatch};
use held_out::Side;
use ids::{Encoder, LIMITS, Limits};
use tefra::{Error, Result};
pub use tokenizer::{TextStream, Tokenizer};
pub use windows::Windows;

use crate::charset::{TextEncoding, TextFile, newlines};
use crate::kind::{RECORD_ENDINGS, has_ending};
use crate::messages::invalid;
use crate::published::{Published, Sources, cache_folder, download};
use crate::spool::Store;
use crate::{DataKind, Splits};

const SHAKESPEARE: Published = Published {
    name: "input.txt",
    gzipped: false,
    size: 1_115_394,
    sha256: "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
};
const SHAKESPEARE_URL: &str = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare";

/// Calls its argument with each piece of a text.
type Pieces<'a> = &'a dyn Fn(&mut dyn FnMut(&str) -> Result<()>) -> Result<()>;

/// How a text is divided.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Division {
    /// Nothing is held out.
    Whole,
    /// The last tenth is, whatever it repeats.
    ByPosition,
    /// The same, and no tokens are put around either part.
    Format1,
    ByContent,
}

/// A text as tokens. Clones share them. More than 2^26 tokens are kept in a temporary file that is mapped into memory.
///
/// ```no_run
/// use tefra_datasets::{Loader, Text};
///
/// let data = Text::open("shakespeare")?;
/// let (steps, batch_size) = (2000, 12);
/// let loader = Loader::new(data.train.random_windows(64, steps * batch_size, 0)?, batch_size);
/// for batch in loader.epoch(0) {
///     let (tokens, next_tokens) = batch?;
/// }
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone)]
pub struct Text {
    pub(crate) ids: Arc<Store<u32>>,
    tokenizer: Tokenizer,
    /// What messages call it.
    name: Arc<str>,
}

impl Text {
    /// Reads a file, or `shakespeare`, with a token for each different character in it.
    ///
    /// The first nine tenths of the characters are to train on, and the rest is held out. A long passage that repeats
    /// an earlier one does not count, and is never on the other side from it. The file is UTF-8, unless its
    /// byte order mark says otherwise, and `\r\n` and `\r` are read as `\n`.
    ///
    /// `shakespeare` is the 1.1 MB that char-rnn collected. It comes from `datasets/shakespeare/input.txt` in Tefra's
    /// cache, to which the Cargo feature `download` fetches it, and is checked against its checksum.
    pub fn open(source: impl AsRef<Path>) -> Result<Splits<Self>> {
        Self::open_as(source, None, TextEncoding::default())
    }

    /// As [`Text::open`], with a model's tokenizer. Each part gets the tokens that this puts around a text, such as
    /// one to start it.
    pub fn open_with(source: impl AsRef<Path>, tokenizer: &Tokenizer) -> Result<Splits<Self>> {
        Self::open_as(source, Some(tokenizer), TextEncoding::default())
    }

    /// As [`Text::open`] or [`Text::open_with`], for a file in this encoding.
    pub fn open_as(
        source: impl AsRef<Path>,
        tokenizer: Option<&Tokenizer>,
        encoding: TextEncoding,
    ) -> Result<Splits<Self>> {
        Self::read(source.as_ref(), tokenizer, encoding, Division::ByContent, LIMITS)
    }

    /// As [`Text::open_as`], divided as the runs and models of format 1 did.
    #[doc(hidden)]
    pub fn open_format_1(
        source: impl AsRef<Path>,
        tokenizer: Option<&Tokenizer>,
        encoding: TextEncoding,
    ) -> Result<Splits<Self>> {
        Self::read(source.as_ref(), tokenizer, encoding, Division::Format1, LIMITS)
    }

    /// All of a text, to evaluate a model on, and the notes that [`Text::open`] would give.
    pub fn whole(source: impl AsRef<Path>, tokenizer: &Tokenizer) -> Result<(Self, Vec<String>)> {
        Self::whole_as(source, tokenizer, TextEncoding::default())
    }

    /// As [`Text::whole`], for a file in this encoding.
    pub fn whole_as(
        source: impl AsRef<Path>,
        tokenizer: &Tokenizer,
        encoding: TextEncoding,
    ) -> Result<(Self, Vec<String>)> {
        let data = Self::read(source.as_ref(), Some(tokenizer), encoding, Division::Whole, LIMITS)?;
        Ok((Self { name: source.as_ref().to_string_lossy().into(), ..data.train }, data.notes))
    }

    pub(crate) fn read(
        source: &Path,
        tokenizer: Option<&Tokenizer>,
        encoding: TextEncoding,
        division: Division,
        limits: Limits,
    ) -> Result<Splits<Self>> {
        if source.as_os_str() == "shakespeare" {
            let sources = Sources { installed: None, cache: cache_folder("shakespeare"), url: SHAKESPEARE_URL };
            let text = String::from_utf8(sources.obtain(&SHAKESPEARE, download)?).map_err(invalid)?;
            // It cannot be edited, and published results hold out its last tenth.
            let division = if division == Division::ByContent { Division::ByPosition } else { division };
            let pieces: Pieces = &|visit| text.split_inclusive("\n\n").try_for_each(visit);
            return Self::split(source, pieces, tokenizer, division, limits);
        }
        if DataKind::of(source)? == DataKind::Images {
            let cause = "expected a text file or shakespeare, but this is a folder or a set of images";
            return Err(Error::io(source, cause));
        }
        if has_ending(source, &RECORD_ENDINGS) {
            let cause = "expected plain text, but this holds records; \
                         write the text to learn to a .txt file, or rename this one so to learn the JSON itself";
            return Err(Error::invalid_file(source, cause));
        }
        let file = TextFile::open(source, encoding)?;
        let mut data = Self::split(source, &|visit| file.for_each_piece(visit), tokenizer, division, limits)?;
        data.notes.extend(file.has_returns.get().then(|| r"the line ends \r\n and \r are read as \n".into()));
        Ok(data)
    }

    fn split(
        source: &Path,
        pieces: Pieces,
        tokenizer: Option<&Tokenizer>,
        division: Division,
        limits: Limits,
    ) -> Result<Splits<Self>> {
        let (characters, tokenizer) = count_characters(source, pieces, tokenizer)?;
        let [before, after] =
            if division == Division::Format1 { Default::default() } else { tokenizer.around_a_text()? };
        let encoder = || Encoder::new(&tokenizer, limits, &before);
        let (mut train, mut test) = (encoder()?, encoder()?);
        let (spans, note) = match division {
            Division::Whole => (vec![(Side::Train, characters)], None),
            Division::ByPosition | Division::Format1 => (held_out::by_position(characters), None),
            Division::ByContent => held_out::by_content(pieces, characters)?,
        };
        let (mut spans, mut side, mut left) = (spans.into_iter(), Side::Train, 0);
        pieces(&mut |mut piece| {
            while !piece.is_empty() {
                if left == 0 {
                    (side, left) = spans.next().ok_or_else(|| Error::io(source, "it grew while it was read"))?;
                }
                let (span, rest) = piece.split_at(piece.char_indices().nth(left).map_or(piece.len(), |(at, _)| at));
                (piece, left) = (rest, left - span.chars().count());
                match side {
                    Side::Train => train.push(span)?,
                    Side::Test => test.push(span)?,
                    Side::Neither => {}
                }
            }
            Ok(())
        })?;
        let part = |encoder: Encoder, which: &str| {
            let name = format!("the {which} of {}", source.display()).into();
            encoder.finish(&after).map(|ids| Self { ids: Arc::new(ids), tokenizer: tokenizer.clone(), name })
        };
        Ok(Splits {
            train: part(train, "first nine tenths")?,
            test: part(test, "last tenth")?,
            notes: Vec::from_iter(note),
        })
    }

    /// The number of tokens.
    pub fn len(&self) -> usize {
        self.ids().len()
    }

    /// Whether there is no token.
    pub fn is_empty(&self) -> bool {
        self.ids().is_empty()
    }

    /// The tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// What made the tokens. Save it with a model.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Every whole window of `context` tokens, end to end from the start: for evaluation. Fewer than `context` tokens
    /// are left over at the end. A text that is too short for one window is an error.
    pub fn windows(&self, context: usize) -> Result<Windows> {
        self.check_context(context)?;
        Ok(Windows { text: self.clone(), context, count: (self.len() - 1) / context, seed: None })
    }

    /// `count` windows that start anywhere: for training. Each depends only on the seed and its own number, so a loader
    /// that does not shuffle gives step `n` the same batch in any run, and `epoch_from(0, n)` resumes there.
    pub fn random_windows(&self, context: usize, count: usize, seed: u64) -> Result<Windows> {
        self.check_context(context)?;
        Ok(Windows { text: self.clone(), context, count, seed: Some(seed) })
    }

    fn check_context(&self, context: usize) -> Result<()> {
        let (name, len) = (&self.name, self.len());
        match context {
            0 => Err(invalid("the context is 0; expected at least 1 token")),
            _ if len <= context => Err(invalid(format_args!(
                "there are {len} tokens in {name}, but a context of {context} needs more; \
                 use a longer text or a shorter context"
            ))),
            _ => Ok(()),
        }
    }
}

/// Counts a text's characters, and makes a tokenizer of them or checks that the given one has them all.
fn count_characters(source: &Path, pieces: Pieces, tokenizer: Option<&Tokenizer>) -> Result<(usize, Tokenizer)> {
    let (mut characters, mut line) = (0, 1);
    let (mut seen, mut alphabet) = (vec![false; char::MAX as usize + 1], String::new());
    pieces(&mut |piece| {
        if let Some(tokenizer) = tokenizer
            && let Some(at) = tokenizer.vocabulary.find_unknown(piece)
            && let Err(cause) = tokenizer.encode(&piece[at..])
        {
            return Err(Error::invalid_file(source, format_args!("line {}: {cause}", line + newlines(&piece[..at]))));
        }
        for character in piece.chars() {
            characters += 1;
            if !std::mem::replace(&mut seen[character as usize], true) {
                alphabet.push(character);
            }
        }
        line += newlines(piece);
        Ok(())
    })?;
    if characters == 0 {
        return Err(Error::invalid_file(source, "expected text, but the file is empty"));
    }
    Ok((characters, tokenizer.cloned().unwrap_or_else(|| Tokenizer::characters(&alphabet))))
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Text").field("len", &self.len()).field("tokenizer", &self.tokenizer).finish_non_exhaustive()
    }
}
