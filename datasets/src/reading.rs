//! What a file does not say about how it is written.

use crate::{Decimal, TextEncoding};

/// How to read a text or a table for a trained model, which settles all else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct ReadOptions {
    /// That of a file with no byte order mark.
    pub encoding: TextEncoding,
    /// A table's decimal mark, unless its numbers are to settle that.
    pub decimal: Option<Decimal>,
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
}
