//! Names, and parts of messages.

use std::fmt::{self, Debug};

use tefra::{Error, ErrorKind};
use unicode_normalization::UnicodeNormalization;

/// One spelling for names that look the same: accents are composed, and a no-break space is a space.
pub fn canonical(text: &str) -> String {
    if text.is_ascii() { text.into() } else { text.replace('\u{a0}', " ").nfc().collect() }
}

/// The first few of some items, as `Debug` writes them, so that users' text is quoted and cannot steer a terminal.
pub fn listed(items: impl IntoIterator<Item: Debug>) -> String {
    ShortList::from_iter(items).to_string()
}

/// Any number of items, of which only those that [`listed`] shows are kept.
#[derive(Clone, Default)]
pub struct ShortList {
    shown: Vec<String>,
    pub count: usize,
}

impl ShortList {
    pub fn push(&mut self, item: impl Debug) {
        const SHOWN: usize = 12;
        self.shown.extend((self.count < SHOWN).then(|| format!("{item:?}")));
        self.count += 1;
    }
}

impl<T: Debug> FromIterator<T> for ShortList {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut few = Self::default();
        items.into_iter().for_each(|item| few.push(item));
        few
    }
}

impl fmt::Display for ShortList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown.join(", "))?;
        match self.count - self.shown.len() {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

/// The start of some text, quoted.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// An error about a value that no file is to blame for.
pub fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
