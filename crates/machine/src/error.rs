//! Errors in a machine file, or in a query about one.

use std::fmt;
use std::sync::Arc;

/// The text of one file.
#[derive(Debug)]
pub(crate) struct Source {
    pub name: String,
    pub text: String,
}

/// A byte offset in a source file.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub source: Arc<Source>,
    pub offset: usize,
}

/// A line and a column in a machine file.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Location {
    /// The path, or the name in the fleet.
    pub file: String,
    /// Counted from 1.
    pub line: usize,
    /// In characters, counted from 1.
    pub column: usize,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", printable(&self.file), self.line, self.column)
    }
}

/// Replaces control and bidirectional characters, which could corrupt a terminal's output. The length in characters
/// stays the same.
#[doc(hidden)]
pub fn printable(text: &str) -> String {
    let replace = |c: char| match c {
        '\t' => ' ',
        '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => char::REPLACEMENT_CHARACTER,
        _ if c.is_control() => char::REPLACEMENT_CHARACTER,
        _ => c,
    };
    text.chars().map(replace).collect()
}

impl Span {
    /// The line's text before the offset, and after it.
    fn split_line(&self) -> (&str, &str) {
        let (before, after) = self.source.text.split_at(self.offset);
        (before.rsplit('\n').next().unwrap_or(""), after.split('\n').next().unwrap_or(""))
    }

    pub fn location(&self) -> Location {
        let line = self.source.text[..self.offset].matches('\n').count() + 1;
        Location { file: self.source.name.clone(), line, column: self.split_line().0.chars().count() + 1 }
    }

    pub fn error(&self, problem: impl fmt::Display, remedy: impl fmt::Display) -> MachineError {
        const SHOWN: usize = 70;
        let (before, after) = self.split_line();
        let before: String = before.chars().skip(before.chars().count().saturating_sub(SHOWN)).collect();
        let line = before.clone() + &after.chars().take(SHOWN).collect::<String>();
        let excerpt = format!("  | {}\n  | {}^", printable(&line), " ".repeat(before.chars().count()));
        MachineError { context: Some(Box::new((self.location(), excerpt))), ..MachineError::new(problem, remedy) }
    }
}

/// Why a machine file is invalid, or cannot answer a query. It displays with the location and a suggested fix.
#[derive(Clone, PartialEq, Eq)]
pub struct MachineError {
    problem: String,
    remedy: String,
    context: Option<Box<(Location, String)>>,
}

impl MachineError {
    pub(crate) fn new(problem: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self { problem: printable(&problem.to_string()), remedy: printable(&remedy.to_string()), context: None }
    }

    /// Where in a file the error is.
    pub fn location(&self) -> Option<&Location> {
        self.context.as_deref().map(|(location, _)| location)
    }
}

impl fmt::Display for MachineError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.context.as_deref() {
            Some((location, excerpt)) => write!(f, "{location}: {}; {}\n{excerpt}", self.problem, self.remedy),
            None => write!(f, "{}; {}", self.problem, self.remedy),
        }
    }
}

impl fmt::Debug for MachineError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for MachineError {}

pub(crate) type Result<T, E = MachineError> = std::result::Result<T, E>;

/// A hint for an unknown word: the nearest known one, or else all of them.
pub(crate) fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let (known, word): (Vec<_>, String) = (known.into_iter().collect(), word.to_lowercase().chars().take(64).collect());
    let distance = |other: &str| strsim::osa_distance(&word, &other.to_lowercase());
    match known.iter().min_by_key(|other| distance(other)) {
        Some(nearest) if distance(nearest) <= word.len().div_ceil(3) => format!("did you mean `{nearest}`?"),
        _ => format!("expected one of {}", known.join(", ")),
    }
}
