//! Numbers and their units.

use super::Parser;
use crate::error::Result;
use crate::lexer::TokenKind;
use crate::units::{OPERATIONS, SIZES, TIMES, Units, scale};
use crate::{Bandwidth, Bytes, Picoseconds};

impl Parser<'_> {
    pub(super) fn integer<T: std::str::FromStr>(&mut self) -> Result<T> {
        let (span, number) = (self.span(), self.take(TokenKind::Number, "a whole number")?);
        let unusable = |_| span.error(format_args!("`{number:.40}` cannot be used"), "expected a small whole number");
        number.parse().map_err(unusable)
    }

    /// A number with a unit, which is not zero.
    pub(super) fn scaled(&mut self, units: Units, example: &str) -> Result<u64> {
        let (span, number) = (self.span(), self.take(TokenKind::Number, &format!("a figure such as `{example}`"))?);
        if self.peek(0).text == "," && self.peek(1).kind == TokenKind::Number {
            return Err(span.error("the number has a comma", "leave out separators, and write decimals with a point"));
        }
        if self.peek(1).text == ":" || self.peek(0).kind != TokenKind::Word {
            return Err(span.error(format!("`{number:.40}` has no unit"), format!("write it as in `{example}`")));
        }
        let unit = self.take(TokenKind::Word, "a unit")?;
        match scale(number, unit, units).map_err(|(problem, remedy)| span.error(problem, remedy))? {
            0 => Err(span.error("the figure is zero", "give a positive one, or leave it out if it is not known")),
            value => Ok(value),
        }
    }

    pub(super) fn size(&mut self) -> Result<Bytes> {
        self.scaled(SIZES, "80 GiB").map(Bytes)
    }

    pub(super) fn bandwidth(&mut self) -> Result<Bandwidth> {
        let bytes = Bytes(self.scaled(SIZES, "63 GB/s")?);
        if !self.eat("/") {
            return Err(self.unexpected("`/s` or `/cyc` after the size"));
        }
        let per = self.one_of("a unit of time in a bandwidth", &["s", "cyc"])?;
        Ok(if per == "s" { Bandwidth::PerSecond(bytes) } else { Bandwidth::PerCycle(bytes) })
    }

    pub(super) fn link_rate(&mut self) -> Result<Bytes> {
        match (self.span(), self.bandwidth()?) {
            (_, Bandwidth::PerSecond(bytes)) => Ok(bytes),
            (span, _) => Err(span.error("a transfer has no clock", "give its rate per second")),
        }
    }

    pub(super) fn rate(&mut self) -> Result<u64> {
        let rate = self.scaled(OPERATIONS, "66.9 TFLOP/s")?;
        self.expect("/").and_then(|()| self.expect("s")).map(|()| rate)
    }

    pub(super) fn time(&mut self) -> Result<Picoseconds> {
        self.scaled(TIMES, "2.1 us").map(Picoseconds)
    }

    pub(super) fn replicas(&mut self) -> Result<u64> {
        match (self.span(), self.integer()?) {
            (span, 0) => Err(span.error("the number of replicas is zero", "expected 1 or more")),
            (_, count) => Ok(count),
        }
    }
}
