//! What a file does not say about how it is written.

use crate::{Decimal, TextEncoding};

/// How to read a text or a table, where neither the file nor a trained model settles it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct ReadOptions {
    /// That of a file with no byte order mark.
    pub encoding: TextEncoding,
    /// A table's decimal mark, unless its numbers are to settle that.
    pub decimal: Option<Decimal>,
    /// The columns of a [`TextTable`](crate::TextTable) that hold its inputs, unless they are to be found.
    pub text_columns: Vec<String>,
    /// Its column of classes, numbers or transcripts.
    pub target: Option<String>,
}

impl ReadOptions {
    /// UTF-8, and the decimal mark that the numbers show.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the encoding of a file that has no byte order mark.
    pub fn encoding(self, encoding: TextEncoding) -> Self {
        Self { encoding, ..self }
    }

    /// Sets how a table's numbers are written.
    pub fn decimal(self, decimal: Decimal) -> Self {
        Self { decimal: Some(decimal), ..self }
    }

    /// Names the column of texts, or those of a pair.
    pub fn text_columns(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { text_columns: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Names the column to predict.
    pub fn target(self, name: impl Into<String>) -> Self {
        Self { target: Some(name.into()), ..self }
    }
}
