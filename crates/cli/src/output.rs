//! What a command prints, and its exit status: 0 done, 1 failed, 2 wrong usage.
//!
//! Results go to standard output and all else to standard error. Nothing here panics on a closed pipe, as `println!`
//! would.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use serde_json::{Value, json};

/// How a command ended.
pub type Outcome = Result<Report, Failure>;

/// A command's result, in both forms.
pub struct Report {
    /// For people, without a last newline.
    pub text: String,
    /// For `--json`: an object.
    pub json: Value,
    pub status: ExitCode,
    /// In place of both, a result that may not fit in memory, as it is to be printed.
    pub spooled: Option<File>,
}

impl Report {
    pub fn new(text: String, json: Value) -> Self {
        Self { text, json, status: ExitCode::SUCCESS, spooled: None }
    }

    /// A result as it displays, and as it serializes.
    pub fn of(result: &(impl Display + Serialize)) -> Self {
        Self::new(result.to_string().trim_end().into(), json!(result))
    }

    /// Tells of an error that fails the command, which still prints its result.
    pub fn fail(&mut self, error: impl Display) {
        note(format_args!("error: {error}"));
        self.status = ExitCode::FAILURE;
    }

    /// With the exit status of a yes or a no.
    pub fn succeeds_if(self, is_yes: bool) -> Self {
        Self { status: if is_yes { ExitCode::SUCCESS } else { ExitCode::FAILURE }, ..self }
    }
}

/// Why a command has no result.
pub enum Failure {
    /// The command line, or a variable that stands in for it, is wrong.
    Usage(String),
    Failed(String),
}

impl From<tefra::Error> for Failure {
    fn from(error: tefra::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// Leaves notes and the result to another process.
pub fn keep_quiet() {
    IS_QUIET.store(true, Ordering::Relaxed);
}

/// Escapes what would steer a terminal. Names of files, labels and a model's words are other people's text.
pub fn plain(text: &str) -> String {
    escaped(text, |character| character.escape_default().to_string())
}

/// JSON in which nothing can steer a terminal.
pub fn plain_json(value: &impl Display) -> String {
    escaped(&value.to_string(), |control| format!("\\u{:04x}", control as u32))
}

fn escaped(text: &str, escape: fn(char) -> String) -> String {
    let steers = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    text.chars().map(|c| if steers(c) { escape(c) } else { c.into() }).collect()
}

/// Writes a line to standard error, unless this process keeps quiet.
pub fn note(line: impl Display) {
    if !IS_QUIET.load(Ordering::Relaxed) {
        insist(line);
    }
}

/// Writes a line to standard error that no other process would.
pub fn insist(line: impl Display) {
    // With standard error gone there is nobody to tell, and the work is still wanted.
    drop(writeln!(io::stderr(), "{}", plain(&line.to_string())));
}

/// A line of a label and a value, which lines up with others of its kind.
pub fn labelled(label: &str, value: impl Display) -> String {
    format!("{label:<10} {value}")
}

/// A count with its thousands marked, and a noun that takes an `s`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(count as u64), if count == 1 { "" } else { "s" })
}

/// Prints a command's outcome, and gives the exit status.
pub fn finish(outcome: Outcome, as_json: bool) -> ExitCode {
    let report = outcome.unwrap_or_else(|failure| {
        let (message, status) = match failure {
            Failure::Failed(message) => (message, 1),
            Failure::Usage(message) => (message, 2),
        };
        note(format_args!("error: {message}"));
        Report { status: status.into(), ..Report::new(String::new(), json!({ "error": message })) }
    });
    let result = if as_json { plain_json(&report.json) } else { plain(&report.text) };
    if (result.is_empty() && report.spooled.is_none()) || IS_QUIET.load(Ordering::Relaxed) {
        return report.status;
    }
    let printed = match report.spooled {
        Some(mut file) => io::copy(&mut file, &mut io::stdout().lock()).map(drop),
        None => writeln!(io::stdout(), "{result}"),
    };
    match printed {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            note(format_args!("error: the result cannot be written: {cause}"));
            ExitCode::FAILURE
        }
        _ => report.status,
    }
}

/// Columns as wide as their widest cells.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}  ")).collect();
        cells.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
