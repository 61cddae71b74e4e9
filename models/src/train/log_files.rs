//! The two logs of a run: JSON lines, and TensorBoard's events.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;
use tefra::{Error, Result};
use tefra_datasets::internal::replace_file;

use super::events;

pub const METRICS: &str = "metrics.jsonl";
pub const EVENTS: &str = "events.out.tfevents.tefra";

/// In JSON it has the digits of its own type, and is `null` if it is not finite.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(untagged)]
pub enum Number {
    F32(f32),
    F64(f64),
    Integer(i128),
}

impl Number {
    fn to_f32(self) -> f32 {
        match self {
            Self::F32(value) => value,
            Self::F64(value) => value as f32,
            Self::Integer(value) => value as f32,
        }
    }
}

/// Bytes for each of the logs.
#[derive(Default)]
pub struct Entries {
    pub lines: Vec<u8>,
    pub events: Vec<u8>,
}

impl Entries {
    /// What a new log starts with.
    pub fn header(time: f64) -> Self {
        Self { lines: Vec::new(), events: events::header(time) }
    }

    /// Adds a line with some values of one step, and an event for each.
    pub fn push_scalars<'a>(
        &mut self,
        step: usize,
        values: impl IntoIterator<Item = (&'a str, Number)>,
        mut time: impl FnMut() -> f64,
    ) {
        self.lines.extend(format!("{{\"step\":{step}").bytes());
        for (name, value) in values {
            let digits = serde_json::to_string(&value).expect("a number can be written");
            self.lines.extend(format!(",{}:{digits}", json!(name)).bytes());
            self.events.extend(events::scalar(time(), step, name, value.to_f32()));
        }
        self.lines.extend(b"}\n");
    }
}

/// The logs in a folder, open for appending.
#[derive(Debug)]
pub struct LogFiles {
    metrics: (File, PathBuf),
    events: (File, PathBuf),
}

impl LogFiles {
    /// Replaces any logs that are there by ones with these entries.
    pub fn create(folder: &Path, start: &Entries) -> Result<Self> {
        let create = |name, contents| {
            let path = folder.join(name);
            replace_file(&path, contents)?;
            let file = File::options().append(true).open(&path).map_err(|cause| Error::io(&path, cause))?;
            Ok::<_, Error>((file, path))
        };
        Ok(Self { metrics: create(METRICS, &start.lines)?, events: create(EVENTS, &start.events)? })
    }

    pub fn append(&mut self, entries: &Entries) -> Result<()> {
        for ((file, path), bytes) in [(&mut self.metrics, &entries.lines), (&mut self.events, &entries.events)] {
            file.write_all(bytes).map_err(|cause| Error::io(&*path, cause))?;
        }
        Ok(())
    }
}
