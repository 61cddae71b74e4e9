//! The parser: from tokens to blocks, with the span of each field.

mod evidence;
mod quantities;

use std::sync::Arc;

use crate::error::{Result, Source, Span, printable, suggest};
use crate::lexer::{Token, TokenKind, tokens};
use crate::syntax::{File, Spanned};
use crate::units::{CLOCKS, SIZES};
use crate::{
    Compute, Cost, Crossing, Link, MAX_BLOCKS, MAX_DEPTH, MAX_TRANSFERS, MachineError, Managed, Scope, Space, Topology,
};

const BLOCKS: [&str; 4] = ["Memory", "Topology", "Compute", "Evidence"];
const MEMORY_FIELDS: [&str; 12] = [
    "within",
    "capacity",
    "granule",
    "alignment",
    "bandwidth",
    "clock",
    "replicas",
    "managed",
    "scope",
    "node",
    "crossing",
    "overcommit",
];
const TOPOLOGY_FIELDS: [&str; 8] = ["memory", "visible", "dtypes", "arch", "chip", "offload", "levels", "transfer"];
const LINK_FLAGS: [&str; 3] = ["sync", "relaxed", "copy_engine"];
pub const RATES: [&str; 18] = [
    "f64",
    "f32",
    "f16",
    "bf16",
    "f8e4m3",
    "f8e5m2",
    "f4e2m1",
    "i8",
    "u8",
    "i32",
    "i64",
    "convolution",
    "bf16_convolution",
    "f16_convolution",
    "attention",
    "bf16_attention",
    "f16_attention",
    "elementwise",
];
pub const LATENCIES: [&str; 5] = ["dispatch", "product", "submission", "record", "launch"];

struct Parser<'a> {
    source: &'a Arc<Source>,
    tokens: Vec<Token<'a>>,
    next: usize,
    transfers: usize,
    file: File,
}

pub fn parse(source: &Arc<Source>) -> Result<File> {
    let comment = source.text.lines().next().and_then(|line| line.strip_prefix("//"));
    let title = comment.filter(|text| text.contains(char::is_alphanumeric)).map(|text| printable(text.trim()));
    let file = File { title, ..File::default() };
    let mut parser = Parser { source, tokens: tokens(source)?, next: 0, transfers: 0, file };
    let mut blocks = 0;
    while parser.peek(0).kind != TokenKind::End {
        blocks += 1;
        if blocks > MAX_BLOCKS {
            return Err(parser.span().error(format_args!("the file has over {MAX_BLOCKS} blocks"), "use `replicas`"));
        }
        match parser.one_of("a kind of block", &BLOCKS)? {
            "Memory" => parser.memory(),
            "Topology" => parser.topology(),
            "Compute" => parser.compute(),
            _ => parser.evidence(),
        }?;
    }
    if parser.file.spaces.is_empty() && parser.file.topologies.is_empty() {
        return Err(parser.span().error("the file declares no memory", "add `Memory Main { capacity: 24 GiB }`"));
    }
    Ok(parser.file)
}

impl<'a> Parser<'a> {
    fn peek(&self, ahead: usize) -> Token<'a> {
        self.tokens[(self.next + ahead).min(self.tokens.len() - 1)]
    }

    fn span(&self) -> Span {
        Span { source: self.source.clone(), offset: self.peek(0).offset }
    }

    fn unexpected(&self, wanted: &str) -> MachineError {
        let Token { kind, text, .. } = self.peek(0);
        let problem = if kind == TokenKind::End { "the file ends early".into() } else { format!("found `{text:.40}`") };
        self.span().error(problem, format_args!("expected {wanted}"))
    }

    fn eat(&mut self, text: &str) -> bool {
        let found = self.peek(0).text == text;
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(self.unexpected(&format!("`{text}`"))) }
    }

    fn take(&mut self, kind: TokenKind, wanted: &str) -> Result<&'a str> {
        let token = Some(self.peek(0)).filter(|token| token.kind == kind).ok_or_else(|| self.unexpected(wanted))?;
        self.next += 1;
        Ok(token.text)
    }

    fn one_of(&mut self, what: &str, known: &[&str]) -> Result<&'a str> {
        let (span, word) = (self.span(), self.take(TokenKind::Word, what)?);
        let unknown = || span.error(format_args!("`{word:.40}` is not {what}"), suggest(word, known.iter().copied()));
        known.contains(&word).then_some(word).ok_or_else(unknown)
    }

    fn keyword<T: Copy>(&mut self, field: &str, words: &[(&str, T)]) -> Result<T> {
        let names: Vec<_> = words.iter().map(|(word, _)| *word).collect();
        let word = self.one_of(&format!("a value of `{field}`"), &names)?;
        Ok(words.iter().find(|(other, _)| *other == word).expect("it is one of them").1)
    }

    fn space(&mut self) -> Result<String> {
        if !(self.peek(0).text == "Memory" && self.peek(1).text == "::") {
            return Err(self.unexpected("a space, as in `Memory::HBM`"));
        }
        self.next += 2;
        let (span, name) = (self.span(), self.take(TokenKind::Word, "the name of a space")?);
        self.file.references.push((name.into(), span));
        Ok(name.into())
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.expect("[")?;
        let mut items = Vec::new();
        while !self.eat("]") {
            items.push(item(self)?);
            self.eat(",");
        }
        Ok(items)
    }

    /// Reads a value that Tefra does not interpret: a word, a string or a list, with any brackets that follow.
    fn raw_value(&mut self) -> Result<String> {
        let (mut text, mut closers) = (String::new(), Vec::new());
        loop {
            let token = self.peek(0);
            match token.text {
                "[" | "(" if closers.len() == MAX_DEPTH => {
                    return Err(self.span().error(format_args!("brackets nest over {MAX_DEPTH} deep"), "flatten them"));
                }
                "[" => closers.push("]"),
                "(" => closers.push(")"),
                closer if closers.last() == Some(&closer) => drop(closers.pop()),
                "]" | ")" | "{" | "}" | "" => {
                    return Err(self.unexpected(&closers.last().map_or("a value".into(), |last| format!("`{last}`"))));
                }
                _ if token.kind == TokenKind::Punctuation && closers.is_empty() => {
                    return Err(self.unexpected("a value"));
                }
                _ => {}
            }
            let is_joined = text.is_empty() || text.ends_with(['[', '(']) || "[](),".contains(token.text);
            let is_label = token.text == ":" && !text.ends_with(':');
            text += if is_joined || is_label { "" } else { " " };
            text += token.text;
            self.next += 1;
            if closers.is_empty() && self.peek(0).text != "(" {
                return Ok(text);
            }
        }
    }

    /// A named block. `field` reads what follows each field's name.
    fn block<T>(
        &mut self,
        kind: &str,
        known: &[&str],
        new: impl FnOnce(&str) -> T,
        mut field: impl FnMut(&mut Self, &mut T, &str, &Span) -> Result<()>,
    ) -> Result<Spanned<T>> {
        let (span, name) = (self.span(), self.take(TokenKind::Word, "the block's name")?);
        let mut parsed = Spanned::new(new(name), span);
        self.expect("{")?;
        while !self.eat("}") {
            if self.peek(0).kind != TokenKind::Word || (BLOCKS.contains(&self.peek(0).text) && self.peek(1).text != ":")
            {
                return Err(self.unexpected(&format!("a field, or `}}` to close `{name}`")));
            }
            let (span, word) = (self.span(), self.one_of(&format!("a field of {kind}"), known)?);
            if let Some(first) = parsed.fields.insert(word.into(), span.clone()).filter(|_| word != "transfer") {
                let remedy = format!("remove this one, or that on line {}", first.location().line);
                return Err(span.error(format_args!("`{word}` is given twice"), remedy));
            }
            if !["overcommit", "transfer"].contains(&word) {
                self.expect(":")?;
            }
            field(self, &mut parsed.block, word, &span)?;
            self.eat(",");
        }
        Ok(parsed)
    }

    fn memory(&mut self) -> Result<()> {
        let space = self.block("Memory", &MEMORY_FIELDS, Space::named, |parser, space, field, _| {
            match field {
                "within" => space.within = Some(parser.space()?),
                "capacity" => space.capacity = Some(parser.size()?),
                "granule" => space.granule = Some(parser.size()?),
                "alignment" => space.alignment = Some(parser.size()?),
                "bandwidth" => space.bandwidth = Some(parser.bandwidth()?),
                "clock" => space.clock = Some(parser.scaled(CLOCKS, "1.98 GHz")?),
                "replicas" => space.replicas = Some(parser.replicas()?),
                "managed" => space.managed = Some(parser.keyword(field, Managed::WORDS)?),
                "scope" => space.scope = parser.keyword(field, Scope::WORDS)?,
                "node" => space.node = Some(parser.integer()?),
                "crossing" => space.crossing = parser.keyword(field, Crossing::WORDS)?,
                _ => space.overcommit = true,
            }
            Ok(())
        })?;
        self.file.spaces.push(space);
        Ok(())
    }

    fn link(&mut self) -> Result<Link> {
        self.transfers += 1;
        if self.transfers > MAX_TRANSFERS {
            let problem = format!("the file has over {MAX_TRANSFERS} transfers");
            return Err(self.span().error(problem, "use `replicas`"));
        }
        let (from, (), to) = (self.space()?, self.expect("->")?, self.space()?);
        let cost = if !self.eat(":") {
            Cost::Containment
        } else if self.eat("shared") {
            Cost::Shared
        } else if self.peek(2).text == "/"
            || self.peek(2).kind == TokenKind::Number
            || SIZES.iter().any(|(unit, _)| unit.eq_ignore_ascii_case(self.peek(1).text))
        {
            Cost::Rate(self.link_rate()?)
        } else if self.peek(0).kind == TokenKind::Number {
            Cost::Weight(self.integer()?)
        } else {
            return Err(self.unexpected("a rate such as `63 GB/s`, a weight, or `shared`"));
        };
        let mut flags = Vec::new();
        while LINK_FLAGS.contains(&self.peek(0).text) {
            flags.push(self.take(TokenKind::Word, "a flag")?.into());
        }
        Ok(Link { from, to, cost, flags })
    }

    fn topology(&mut self) -> Result<()> {
        let mut link_spans = Vec::new();
        let topology = self.block("Topology", &TOPOLOGY_FIELDS, Topology::named, |parser, topology, field, span| {
            match field {
                "memory" => topology.memory = parser.space()?,
                "visible" => topology.visible = parser.list(Self::space)?,
                "dtypes" => {
                    topology.dtypes = Some(parser.list(|p| p.take(TokenKind::Word, "a dtype").map(Into::into))?)
                }
                "transfer" => {
                    topology.links.push(parser.link()?);
                    link_spans.push(span.clone());
                }
                _ => drop(topology.kept.insert(field.into(), parser.raw_value()?)),
            }
            Ok(())
        })?;
        if topology.block.memory.is_empty() {
            return Err(topology.span.error("the topology has no main space", "add `memory: Memory::Name`"));
        }
        self.file.topologies.push((topology, link_spans));
        Ok(())
    }

    fn compute(&mut self) -> Result<()> {
        let fields = [&RATES[..], &LATENCIES].concat();
        let compute = self.block("Compute", &fields, Compute::named, |parser, compute, field, _| {
            match RATES.contains(&field) {
                true => drop(compute.rates.insert(field.into(), parser.rate()?)),
                false => drop(compute.latencies.insert(field.into(), parser.time()?)),
            }
            Ok(())
        })?;
        if let Some(first) = &self.file.compute {
            let remedy = format!("join it with that on line {}", first.span.location().line);
            return Err(compute.span.error("the file has a second Compute block", remedy));
        }
        self.file.compute = Some(compute);
        Ok(())
    }
}
