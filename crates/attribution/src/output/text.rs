//! Text that fits a terminal, whatever names it holds.

use std::fmt;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

const WIDTH: usize = 120;
const GAP: &str = "  ";

/// Escapes what would move a terminal's cursor, or reorder its line.
pub fn printable(text: &str) -> String {
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// As many of the characters as fit.
fn fitting(characters: impl Iterator<Item = char>, width: usize) -> Vec<char> {
    let mut used = 0;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= width
    };
    characters.take_while(fits).collect()
}

/// Cuts out the middle, nearer the start: the end of a path or of a kernel's label says more.
fn elide(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let head = width / 3;
    let tail = fitting(text.chars().rev(), width.saturating_sub(head + 1));
    fitting(text.chars(), head).into_iter().chain(['…']).chain(tail.into_iter().rev()).collect()
}

/// Writes `text` after `lead`, over as many lines as it needs.
pub fn paragraph(f: &mut fmt::Formatter<'_>, lead: &str, text: &str) -> fmt::Result {
    let room = WIDTH - lead.width();
    let mut used = 0;
    f.write_str(lead)?;
    for word in printable(text).split(' ').map(|word| elide(word, room)) {
        if used > 0 && used + 1 + word.width() > room {
            write!(f, "\n{}", " ".repeat(lead.width()))?;
            used = 0;
        }
        let space = if used > 0 { " " } else { "" };
        used += space.len() + word.width();
        write!(f, "{space}{word}")?;
    }
    writeln!(f)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Align {
    /// Text, which is cut if the table is too wide.
    Left,
    /// Figures, which never are.
    Right,
}

pub struct TextTable {
    aligns: Vec<Align>,
    lines: Vec<Vec<String>>,
}

impl TextTable {
    pub fn new(columns: &[(&str, Align)]) -> Self {
        let headings = columns.iter().map(|(heading, _)| heading.to_string()).collect();
        Self { aligns: columns.iter().map(|&(_, align)| align).collect(), lines: vec![headings] }
    }

    /// Adds a line, which may stop short of the last columns.
    pub fn push(&mut self, cells: &[&str]) {
        self.lines.push(cells.iter().map(|cell| printable(cell)).collect());
    }

    fn widths(&self) -> Vec<usize> {
        let widest =
            |column| self.lines.iter().filter_map(|line| line.get(column)).map(|cell: &String| cell.width()).max();
        let mut widths: Vec<_> = (0..self.aligns.len()).map(|column| widest(column).unwrap_or(0).min(WIDTH)).collect();
        let excess = (widths.iter().sum::<usize>() + GAP.len() * (widths.len() - 1)).saturating_sub(WIDTH);
        for _ in 0..excess {
            let texts = widths.iter_mut().zip(&self.aligns).filter(|(_, align)| **align == Align::Left);
            if let Some(width) = texts.map(|(width, _)| width).max() {
                *width = width.saturating_sub(1);
            }
        }
        widths
    }
}

impl fmt::Display for TextTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths = self.widths();
        for line in &self.lines {
            let cells = line.iter().zip(&widths).zip(&self.aligns).map(|((cell, &width), align)| {
                let cell = elide(cell, width);
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                if *align == Align::Left { cell + &padding } else { padding + &cell }
            });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join(GAP).trim_end())?;
        }
        Ok(())
    }
}
