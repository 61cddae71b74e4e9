//! Loading a machine by name, from a path, or from text.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Result, Source, suggest};
use crate::syntax::File;
use crate::{MAX_FILE_BYTES, Machine, MachineError, parser, validate};

fn too_large(name: &str) -> MachineError {
    let problem = format!("{name} has over {MAX_FILE_BYTES} bytes, the most that a machine file may have");
    MachineError::new(problem, "check that it is the right file")
}

impl Machine {
    /// The names of the machines that are built in.
    pub fn fleet() -> impl Iterator<Item = &'static str> {
        tefra_fleet::MACHINES.iter().map(|(name, _)| *name)
    }

    /// The machine of the fleet with this name, or else the file at this path. Write `./h100` for a file of that name.
    pub fn load(machine: impl AsRef<Path>) -> Result<Self> {
        let (path, name) = (machine.as_ref(), machine.as_ref().to_string_lossy());
        if let Some((name, text)) = tefra_fleet::MACHINES.iter().find(|(known, _)| *known == name) {
            return Self::parse(name, text);
        }
        let mut bytes = Vec::new();
        let read =
            std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
        if let Err(cause) = read {
            let problem = format!("`{name}` is no name in the fleet, and cannot be read as a file: {cause}");
            return Err(MachineError::new(problem, suggest(&name, Self::fleet())));
        }
        if bytes.len() > MAX_FILE_BYTES {
            return Err(too_large(&name));
        }
        Self::parse(&name, &encoding_rs::UTF_8.decode(&bytes).0)
    }

    /// Parses and validates a file's text. Errors and reports call it `name`.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        if text.len() > MAX_FILE_BYTES {
            return Err(too_large(name));
        }
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let source = Arc::new(Source { name: crate::error::printable(name), text });
        Self::from_files(&source.name, vec![Arc::new(parser::parse(&source)?)])
    }

    /// This machine in a host. A name that both declare is an error.
    pub fn with_host(&self, host: &Self) -> Result<Self> {
        let joined = Self::from_files(&self.name, [&self.files[..], &host.files].concat())?;
        Ok(if self.is_as_measured { joined.as_measured() } else { joined })
    }

    /// The comment with which its file begins, on one line.
    pub fn title(&self) -> Option<String> {
        self.files[0].title.clone()
    }

    pub(crate) fn from_files(name: &str, files: Vec<Arc<File>>) -> Result<Self> {
        Ok(Self { name: name.into(), blocks: Arc::new(validate::merge(&files)?), files, is_as_measured: false })
    }
}
