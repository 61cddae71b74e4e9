//! From text to tokens.

use std::sync::Arc;

use crate::error::{Result, Source, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Word,
    Number,
    /// Its text includes the quotes.
    Text,
    Punctuation,
    End,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub kind: TokenKind,
    pub text: &'a str,
    pub offset: usize,
}

const PUNCTUATION: [&str; 13] = ["::", "->", "{", "}", "[", "]", "(", ")", ":", ",", "/", ".", "="];

/// The length of the quoted text with which `rest` starts, if it ends on its line.
fn text_length(rest: &str) -> Option<usize> {
    let mut characters = rest.char_indices().skip(1).take_while(|&(_, c)| c != '\n');
    loop {
        match characters.next()? {
            (at, '"') => return Some(at + 1),
            (_, '\\') => drop(characters.next()),
            _ => {}
        }
    }
}

/// The contents of a string token, without escapes.
pub fn unquote(token: &str) -> String {
    let (mut text, mut characters) = (String::new(), token[1..token.len() - 1].chars());
    while let Some(c) = characters.next() {
        text.extend(if c == '\\' { characters.next() } else { Some(c) });
    }
    crate::error::printable(&text)
}

/// The last token is the end.
pub fn tokens(source: &Arc<Source>) -> Result<Vec<Token<'_>>> {
    let (mut tokens, mut rest) = (Vec::new(), source.text.trim_start());
    while let Some(first) = rest.chars().next() {
        let offset = source.text.len() - rest.len();
        let at = || Span { source: source.clone(), offset };
        let span = |belongs: fn(char) -> bool| rest.find(|c| !belongs(c)).unwrap_or(rest.len());
        let (kind, length) = if rest.starts_with("//") {
            (None, span(|c| c != '\n'))
        } else if first.is_ascii_alphabetic() || first == '_' {
            (Some(TokenKind::Word), span(|c| c.is_ascii_alphanumeric() || c == '_'))
        } else if first.is_ascii_digit() {
            (Some(TokenKind::Number), span(|c| c.is_ascii_digit() || c == '.'))
        } else if first == '"' {
            let unclosed = || at().error("this text does not end on its line", "close it with `\"`");
            (Some(TokenKind::Text), text_length(rest).ok_or_else(unclosed)?)
        } else if let Some(mark) = PUNCTUATION.iter().find(|mark| rest.starts_with(**mark)) {
            (Some(TokenKind::Punctuation), mark.len())
        } else {
            let is_exponent = tokens.last().is_some_and(|last: &Token<'_>| last.text.eq_ignore_ascii_case("e"));
            return Err(match first {
                '-' | '+' if is_exponent => at().error("a number has an exponent", "write its digits"),
                '-' if rest[1..].starts_with(|c: char| c.is_ascii_digit()) => {
                    at().error("a number is negative", "every figure is a positive number")
                }
                'µ' | 'μ' => at().error("`µ` is not part of a unit", "write `us` for microseconds"),
                '#' => at().error("`#` starts no comment", "start one with `//`"),
                ';' => at().error("`;` does not end a field", "use a comma, or nothing"),
                _ => at().error(
                    format_args!("`{}` has no meaning here", first.escape_debug()),
                    "names have only ASCII letters, digits and `_`",
                ),
            });
        };
        tokens.extend(kind.map(|kind| Token { kind, text: &rest[..length], offset }));
        rest = rest[length..].trim_start();
    }
    tokens.push(Token { kind: TokenKind::End, text: "", offset: source.text.trim_end().len() });
    Ok(tokens)
}
