//! Any number of results, one for each input, with progress while they come.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use tefra::Error;
use tefra_models::Pretrained;

use crate::output::{Outcome, Report, counted, labelled, note, plain, plain_json};

/// Says how far some work is, once it has taken a while: on a terminal in place, and elsewhere as a line now and then.
pub struct Progress {
    bar: ProgressBar,
    next: Instant,
}

impl Progress {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{wide_msg}").expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
        Self { next: Instant::now() + Self::interval(&bar), bar }
    }

    fn interval(bar: &ProgressBar) -> Duration {
        Duration::from_millis(if bar.is_hidden() { 10_000 } else { 500 })
    }

    pub fn show(&mut self, done: impl FnOnce() -> String) {
        if Instant::now() >= self.next {
            let line = labelled("done", format_args!("{} in {:.0} s", done(), self.bar.elapsed().as_secs_f64()));
            if self.bar.is_hidden() {
                note(line)
            } else {
                self.bar.set_message(plain(&line))
            }
            self.next = Instant::now() + Self::interval(&self.bar);
        }
    }

    pub fn notes(&self, notes: &[String]) {
        notes.iter().for_each(|line| self.bar.suspend(|| note(labelled("note", line))));
    }
}

/// They go through a temporary file, so that they take no memory, and nothing is printed of a command that fails.
pub struct Results {
    spool: BufWriter<File>,
    as_json: bool,
    count: usize,
    progress: Progress,
}

impl Results {
    /// Under `--json` they are a list with this key.
    pub fn new(key: &str, model: &Pretrained, as_json: bool) -> tefra::Result<Self> {
        let mut spool = BufWriter::new(tempfile::tempfile().map_err(unwritable)?);
        if as_json {
            write!(spool, r#"{{"device":{},"{key}":["#, json!(model.device().to_string())).map_err(unwritable)?;
        }
        Ok(Self { spool, as_json, count: 0, progress: Progress::new() })
    }

    pub fn add(
        &mut self,
        notes: &[String],
        text: impl FnOnce() -> String,
        json: impl FnOnce() -> String,
    ) -> tefra::Result<()> {
        self.progress.notes(notes);
        let (separator, shown) = if self.as_json { (",", plain_json(&json())) } else { ("\n", plain(&text())) };
        write!(self.spool, "{}{shown}", if self.count == 0 { "" } else { separator }).map_err(unwritable)?;
        self.count += 1;
        self.progress.show(|| counted(self.count, "input"));
        Ok(())
    }

    pub fn finish(mut self) -> Outcome {
        writeln!(self.spool, "{}", if self.as_json { "]}" } else { "" })
            .and_then(|()| self.spool.rewind())
            .map_err(unwritable)?;
        Ok(Report { spooled: Some(self.spool.into_parts().0), ..Report::new(String::new(), Value::Null) })
    }
}

fn unwritable(cause: io::Error) -> Error {
    Error::io(std::env::temp_dir(), format_args!("the result cannot be kept there: {cause}"))
}

/// A file, and a line of it.
pub fn place(path: &Path, line: Option<usize>) -> String {
    line.map_or_else(|| path.display().to_string(), |line| format!("{}, line {line}", path.display()))
}
