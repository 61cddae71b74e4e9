//! Examples to fine-tune a language model on: from records, through its chat template, to packed rows.

mod encode;
mod example;
mod packed;
mod template;

use std::path::Path;

use encode::Tokens;
use example::Example;
pub use packed::{PackedBatch, PackedRows};
use tefra::{Error, Result};
pub use template::{ChatTemplate, Message};

use crate::messages::invalid;
use crate::parallel::try_map;
use crate::split::Split;
use crate::{Splits, TextEncoding, Tokenizer, records};

const MAX_LENGTH: usize = 1 << 20;
/// All of a file's examples are held in memory, so it may have only so much text.
const MAX_BYTES: usize = 2 << 30;

/// Reads examples from JSON Lines, a JSON array or Parquet, for one model.
///
/// A record has `messages`; `prompt` and `completion`; `instruction`, `input` and `output`; or `text`. The loss is on the
/// replies, and on all of a `text`. A bad record is an error that gives its line.
///
/// ```no_run
/// # use tefra_datasets::{ChatReader, ChatTemplate, Loader, Tokenizer};
/// # fn example(tokenizer: &Tokenizer, template: &ChatTemplate) -> tefra::Result<()> {
/// let data = ChatReader::new(tokenizer, 1024).template(template).open("chats.jsonl")?;
/// data.notes.iter().for_each(|note| println!("{note}"));
/// let loader = Loader::new(data.train, 2).shuffled();
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ChatReader {
    tokenizer: Tokenizer,
    length: usize,
    template: Option<ChatTemplate>,
    end: Option<u32>,
    encoding: TextEncoding,
}

impl ChatReader {
    /// Packs examples into rows of this many tokens. A longer example loses its end.
    pub fn new(tokenizer: &Tokenizer, length: usize) -> Self {
        Self { tokenizer: tokenizer.clone(), length, template: None, end: None, encoding: TextEncoding::default() }
    }

    /// The model's template. Without one, `messages` are an error, and a completion follows its prompt directly.
    pub fn template(self, template: &ChatTemplate) -> Self {
        Self { template: Some(template.on_a_fixed_day()), ..self }
    }

    /// The token to end a `text` with, and a completion where there is no template.
    pub fn end_token(self, id: u32) -> Self {
        Self { end: Some(id), ..self }
    }

    /// The encoding of a JSON file that has no byte order mark.
    pub fn encoding(self, encoding: TextEncoding) -> Self {
        Self { encoding, ..self }
    }

    /// Reads a file, and holds out about a tenth. An example's side follows from its first prompt alone.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Splits<PackedRows>> {
        let (examples, digests, notes) = self.read(path.as_ref())?;
        let parts = Split::default().by_content(&digests)?;
        let [train, test] =
            parts.map(|part| PackedRows::pack(part.iter().map(|&at| examples[at].clone()).collect(), self.length));
        Ok(Splits { train, test, notes })
    }

    /// All of a file, and the notes that [`ChatReader::open`] would give.
    pub fn whole(&self, path: impl AsRef<Path>) -> Result<(PackedRows, Vec<String>)> {
        self.read(path.as_ref()).map(|(examples, _, notes)| (PackedRows::pack(examples, self.length), notes))
    }

    fn read(&self, path: &Path) -> Result<(Vec<Tokens>, Vec<u64>, Vec<String>)> {
        let length = self.length;
        if !(2..=MAX_LENGTH).contains(&length) {
            return Err(invalid(format_args!("a row is to have {length} tokens; expected 2 to {MAX_LENGTH}")));
        }
        let mut examples = Vec::new();
        records::for_each(path, self.encoding, MAX_BYTES, &mut |location, record| {
            let bad = |cause| Error::invalid_file(path, format_args!("{location}: {cause}"));
            Example::parse(&record).map(|example| examples.push((location, example))).map_err(bad)
        })?;
        let mut notes = Vec::new();
        let blank = Vec::from_iter(examples.extract_if(.., |(_, example)| example.is_blank()));
        if let Some((first, _)) = blank.first() {
            notes.push(format!("left out for having only blank text to learn: {}, the first at {first}", blank.len()));
        }

        let encoded = try_map(&examples, |(location, example)| {
            self.encode(example).map_err(|error| Error::invalid_file(path, format_args!("{location}: {error}")))
        })?;
        let (mut kept, mut digests, mut cut, mut lost_tokens, mut emptied) = (Vec::new(), Vec::new(), Vec::new(), 0, 0);
        for ((location, example), mut tokens) in examples.iter().zip(encoded) {
            if tokens.ids.len() > length {
                lost_tokens += tokens.ids.drain(length..).len();
                cut.push(location);
            }
            if tokens.targets() == 0 {
                emptied += 1;
                continue;
            }
            kept.push(tokens);
            digests.push(example.digest());
        }
        if let Some(first) = cut.first() {
            let count = cut.len();
            notes.push(format!(
                "cut to {length} tokens: {count} of the examples, the first at {first}; that loses {lost_tokens} tokens"
            ));
        }
        notes
            .extend((emptied > 0).then(|| format!("left out for having no token to learn within {length}: {emptied}")));
        if kept.is_empty() {
            let causes = notes.iter().map(|note| format!("; {note}")).collect::<String>();
            return Err(Error::invalid_file(path, format_args!("it has no example to learn from{causes}")));
        }
        Ok((kept, digests, notes))
    }
}
