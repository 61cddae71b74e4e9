//! The forms that a report takes.

mod html;
mod metrics;
pub mod perfetto;
mod terminal;
pub mod text;
mod tracks;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use self::perfetto::RankTimeline;
use crate::Report;

/// A form in which a [`Report`] can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Tables for a terminal of 120 columns, as it displays.
    Text,
    /// One JSON object with the report's fields.
    Json,
    /// A timeline of the host and the device on one clock, in the Trace Event format that Perfetto opens.
    Perfetto,
    /// One page that needs nothing else: a timeline, sortable tables and a roofline plot.
    Html,
}

impl Report {
    /// Writes the report.
    pub fn write(&self, format: Format, to: impl Write) -> io::Result<()> {
        let mut to = BufWriter::new(to);
        match format {
            Format::Text => write!(to, "{self}")?,
            Format::Json => {
                serde_json::to_writer(&mut to, self)?;
                writeln!(to)?;
            }
            Format::Perfetto => {
                perfetto::write(&[RankTimeline { report: self, prefix: String::new(), offset: 0 }], &mut to)?
            }
            Format::Html => html::write(self, &mut to)?,
        }
        to.flush()
    }

    /// Writes the report to a file, which is replaced atomically. An error names the file.
    pub fn save(&self, format: Format, path: impl AsRef<Path>) -> io::Result<()> {
        let path = path.as_ref();
        tefra_files::write_output(path, |to| self.write(format, to)).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot write the profile to {}: {error}", path.display()))
        })
    }
}
