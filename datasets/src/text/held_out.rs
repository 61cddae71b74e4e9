//! Which characters of a text are held out: the last tenth, not counting passages that repeat earlier ones. A repeat
//! never lands on the other side from its original. Saved runs depend on this rule, so it may not change.
//!
//! Repeats are found by content-defined chunking. A rolling hash of the latest characters decides where a chunk ends, so
//! equal passages are cut into equal chunks wherever they stand.

use std::collections::HashMap;

use tefra::Result;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Pieces;
use crate::shuffle::split_mix;

/// Shorter repeats are the phrases of any language, and count as new text.
const MIN_REPEAT: usize = 256;
/// With fewer new characters than this, their last tenth would be too short to validate on.
const MIN_UNIQUE: usize = 2560;
/// The mean length of a chunk, unless that would make more than `MAX_CHUNKS`.
const MEAN_CHUNK: usize = 16;
const MAX_CHUNKS: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Train,
    Test,
    /// A repeat of held-out text.
    Neither,
}

/// Consecutive spans that cover a text: each one's side, and its number of characters.
pub type Spans = Vec<(Side, usize)>;

pub fn by_position(characters: usize) -> Spans {
    let train = characters * 9 / 10;
    vec![(Side::Train, train), (Side::Test, characters - train)]
}

/// The spans, and a note if the text repeats itself.
pub fn by_content(pieces: Pieces, characters: usize) -> Result<(Spans, Option<String>)> {
    let mut chunks = chunks(pieces, MEAN_CHUNK.max(characters / MAX_CHUNKS))?;
    for run in chunks.chunk_by_mut(|a, b| a.original.is_some() == b.original.is_some()) {
        if run.iter().map(|chunk| chunk.characters).sum::<usize>() < MIN_REPEAT {
            run.iter_mut().for_each(|chunk| chunk.original = None);
        }
    }
    let unique = chunks.iter().filter(|chunk| chunk.original.is_none()).map(|chunk| chunk.characters).sum::<usize>();
    if unique == characters {
        return Ok((by_position(characters), None));
    }
    if unique < MIN_UNIQUE {
        let note = "the text is one short passage over and over, so what is held out is also trained on";
        return Ok((by_position(characters), Some(note.into())));
    }

    let (mut spans, mut left_to_train, mut last_trained) = (Spans::new(), unique * 9 / 10, 0);
    for (index, chunk) in chunks.iter().enumerate() {
        match chunk.original {
            Some(original) if original <= last_trained => spans.push((Side::Train, chunk.characters)),
            Some(_) => spans.push((Side::Neither, chunk.characters)),
            None if chunk.characters <= left_to_train => {
                (left_to_train, last_trained) = (left_to_train - chunk.characters, index);
                spans.push((Side::Train, chunk.characters));
            }
            None => {
                left_to_train = 0;
                spans.push((Side::Test, chunk.characters));
            }
        }
    }
    let note = format!("{} characters repeat earlier passages, and are not held out", characters - unique);
    Ok((spans, Some(note)))
}

struct Chunk {
    characters: usize,
    /// The first chunk with the same text, after the same few characters.
    original: Option<usize>,
}

fn chunks(pieces: Pieces, mean: usize) -> Result<Vec<Chunk>> {
    let (mut chunks, mut seen) = (Vec::new(), HashMap::new());
    let mut end_chunk = |text: &str, characters: usize, context: u64| {
        let first = *seen.entry(xxh3_64_with_seed(text.as_bytes(), context)).or_insert(chunks.len());
        chunks.push(Chunk { characters, original: (first < chunks.len()).then_some(first) });
    };
    let (mut text, mut characters, mut rolling) = (String::new(), 0, 0_u64);
    let threshold = u64::from(u32::MAX) / mean as u64;
    pieces(&mut |piece| {
        for character in piece.chars() {
            text.push(character);
            characters += 1;
            // A gear hash: each character is shifted out after 64 more, and out of the low word after 32.
            rolling = (rolling << 1).wrapping_add(split_mix(0, character.into()));
            let is_boundary = u64::from(rolling as u32) < threshold && characters > mean / 16;
            if is_boundary || characters == 16 * mean {
                end_chunk(&text, std::mem::take(&mut characters), rolling);
                text.clear();
            }
        }
        Ok(())
    })?;
    end_chunk(&text, characters, rolling);
    Ok(chunks)
}
