//! The blocks of one machine file with their source spans, before validation.

use std::collections::BTreeMap;

use crate::blocks::{Compute, Measured, Space, Topology};
use crate::error::Span;

/// A block, with the span of its name and of each field that was given.
#[derive(Debug)]
pub struct Spanned<T> {
    pub block: T,
    pub span: Span,
    pub fields: BTreeMap<String, Span>,
}

impl<T> Spanned<T> {
    pub fn new(block: T, span: Span) -> Self {
        Self { block, span, fields: BTreeMap::new() }
    }

    /// The span of a field, or else of the block.
    pub fn field(&self, name: &str) -> &Span {
        self.fields.get(name).unwrap_or(&self.span)
    }
}

/// One statement of an `Evidence` block about one figure.
#[derive(Debug)]
pub enum Evidence {
    Source(String),
    Measured(Measured),
}

#[derive(Debug, Default)]
pub struct File {
    /// The comment on the first line.
    pub title: Option<String>,
    pub spaces: Vec<Spanned<Space>>,
    /// Each with the spans of its links.
    pub topologies: Vec<(Spanned<Topology>, Vec<Span>)>,
    pub compute: Option<Spanned<Compute>>,
    pub evidence: Vec<(String, Span, Evidence)>,
    /// Every use of a space's name.
    pub references: Vec<(String, Span)>,
}
