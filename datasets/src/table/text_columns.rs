//! Finding the columns that hold a table's texts, pairs or recordings, where nobody has named them.

use std::collections::HashSet;
use std::path::Path;

use tefra::{Error, Result};

use super::date::is_date;
use super::number::is_number;
use super::sheet::{Sheet, is_alike};
use crate::audio::AUDIO_ENDINGS;
use crate::kind::has_ending;
use crate::messages::{listed, quoted};

/// The rows by which a column is judged.
const SAMPLED_ROWS: usize = 1000;
/// The names in common use, the more telling first.
pub const TEXT_NAMES: [&str; 4] = ["text", "sentence", "transcript", "transcription"];
const PAIR_NAMES: [[&str; 2]; 13] = [
    ["anchor", "positive"],
    ["query", "positive"],
    ["query", "passage"],
    ["query", "document"],
    ["query", "answer"],
    ["question", "answer"],
    ["question", "passage"],
    ["question", "sentence"],
    ["question1", "question2"],
    ["sentence1", "sentence2"],
    ["text1", "text2"],
    ["text", "text_pair"],
    ["premise", "hypothesis"],
];
const LABEL_NAMES: [&str; 4] = ["label", "labels", "score", "is_duplicate"];

/// The named columns of a sheet that are not spoken for.
pub struct Candidates<'a> {
    sheet: &'a Sheet,
    columns: Vec<usize>,
}

impl<'a> Candidates<'a> {
    pub fn new(sheet: &'a Sheet, taken: Option<usize>) -> Self {
        let is_free = |&column: &usize| Some(column) != taken && !sheet.names[column].is_empty();
        Self { sheet, columns: (0..sheet.names.len()).filter(is_free).collect() }
    }

    fn named(&self, name: &str) -> Option<usize> {
        self.columns.iter().copied().find(|&column| is_alike(&self.sheet.names[column], name))
    }

    fn named_pair(&self) -> Option<Vec<usize>> {
        PAIR_NAMES.iter().find_map(|names| names.iter().map(|name| self.named(name)).collect())
    }

    /// Those in which most filled cells are of a kind, and differ from each other.
    fn holding(&self, is_of_kind: impl Fn(&str) -> bool) -> Vec<usize> {
        let holds = |&column: &usize| {
            let cells = || self.sheet.cells(column).take(SAMPLED_ROWS).filter(|cell| !cell.is_empty());
            2 * HashSet::<_>::from_iter(cells().filter(|cell| is_of_kind(cell))).len() > cells().count()
        };
        self.columns.iter().copied().filter(holds).collect()
    }

    fn unclear(&self, what: &str, advice: &str) -> Error {
        let names = listed(self.columns.iter().map(|&column| &self.sheet.names[column]));
        self.sheet.invalid(format_args!("it is not clear which of the columns {names} {what}; {advice}"))
    }

    /// One column of text.
    pub fn text(&self, what: &str, flag: &str) -> Result<usize> {
        // Some scripts have no spaces.
        let is_prose = |cell: &str| (cell.contains(' ') || !cell.is_ascii()) && !is_number(cell) && !is_date(cell);
        let only = |columns: &[usize]| columns.first().copied().filter(|_| columns.len() == 1);
        let found = TEXT_NAMES.iter().find_map(|name| self.named(name)).or(only(&self.columns));
        let unclear = || self.unclear(&format!("holds the {what}"), &format!("name it with {flag}"));
        found.or_else(|| only(&self.holding(is_prose))).ok_or_else(unclear)
    }

    /// That, or a pair.
    pub fn text_or_pair(&self) -> Result<Vec<usize>> {
        self.named_pair().map_or_else(|| Ok(vec![self.text("text", "--text-column, or a pair as A,B")?]), Ok)
    }

    /// Two columns whose rows belong together, and perhaps one whose rows do not.
    pub fn matching_pair(&self) -> Result<Vec<usize>> {
        const ADVICE: &str = "to train a classifier, name its labels with --target; to train embeddings, name two columns \
                              whose rows belong together with --text-column A,B";
        if let Some(labels) = LABEL_NAMES.iter().find_map(|name| self.named(name)) {
            let name = quoted(&self.sheet.names[labels]);
            return Err(self.sheet.invalid(format_args!("it has a column {name}, but no --target is given; {ADVICE}")));
        }
        let pair = self.named_pair().ok_or_else(|| self.unclear("to learn from", ADVICE))?;
        Ok(pair.into_iter().chain(self.named("negative")).collect())
    }

    /// The column of recordings' paths.
    pub fn recordings(&self) -> Result<usize> {
        let is_recording = |cell: &str| has_ending(Path::new(cell), &AUDIO_ENDINGS);
        let has_some = |&column: &usize| self.sheet.cells(column).take(SAMPLED_ROWS).any(is_recording);
        match self.columns.iter().copied().filter(has_some).collect::<Vec<_>>()[..] {
            [column] => Ok(column),
            _ => Err(self.unclear("holds the paths of WAV, FLAC, MP3 or Ogg files", "name it with --text-column")),
        }
    }
}
