//! The `Evidence` block, which gives sources and measurements for the figures in other blocks.

use super::{LATENCIES, Parser, RATES};
use crate::error::{Result, Span, suggest};
use crate::lexer::{TokenKind, unquote};
use crate::syntax::Evidence;
use crate::units::CLOCKS;
use crate::{Bandwidth, Measured, Quantity};

impl Parser<'_> {
    /// `Block.field` or `From -> To`.
    fn figure(&mut self) -> Result<(String, Span)> {
        const WANTED: &str = "a figure, as in `HBM.bandwidth` or `CPU_DRAM -> HBM`";
        let (span, first) = (self.span(), self.take(TokenKind::Word, WANTED)?);
        let joint = if self.eat("->") { " -> " } else { self.expect(".").map(|()| ".")? };
        Ok((format!("{first}{joint}{}", self.take(TokenKind::Word, WANTED)?), span))
    }

    fn measurement(&mut self, figure: &str, span: &Span) -> Result<Quantity> {
        Ok(match figure.split_once('.').map(|(_, field)| field) {
            None => Quantity::Bandwidth(Bandwidth::PerSecond(self.link_rate()?)),
            Some("bandwidth") => Quantity::Bandwidth(self.bandwidth()?),
            Some("capacity") => Quantity::Size(self.size()?),
            Some("clock") => Quantity::Hertz(self.scaled(CLOCKS, "1.98 GHz")?),
            Some("replicas") => Quantity::Count(self.replicas()?),
            Some(field) if RATES.contains(&field) => Quantity::Rate(self.rate()?),
            Some(field) if LATENCIES.contains(&field) => Quantity::Time(self.time()?),
            Some(field) => {
                let known = ["bandwidth", "capacity", "clock", "replicas"].into_iter().chain(RATES).chain(LATENCIES);
                return Err(span.error(format_args!("`{field:.40}` cannot be measured"), suggest(field, known)));
            }
        })
    }

    pub(super) fn evidence(&mut self) -> Result<()> {
        self.expect("{")?;
        while !self.eat("}") {
            if self.one_of("a statement of Evidence", &["source", "measured"])? == "source" {
                let (figures, ()) = (self.list(Self::figure)?, self.expect(":")?);
                let text = unquote(self.take(TokenKind::Text, "the source, in quotes")?);
                let statements = figures.into_iter().map(|(name, span)| (name, span, Evidence::Source(text.clone())));
                self.file.evidence.extend(statements);
            } else {
                let ((name, span), ()) = (self.figure()?, self.expect(":")?);
                let value = self.measurement(&name, &span)?;
                let method = unquote(self.take(TokenKind::Text, "how it was measured, in quotes")?);
                self.file.evidence.push((name, span, Evidence::Measured(Measured { value, method })));
            }
            self.eat(",");
        }
        Ok(())
    }
}
