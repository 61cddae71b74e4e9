//! An output replaces only an earlier output of its own kind, which is told by content and never by name.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::replace::folder_of;

/// A file's kind shows within this many bytes.
const START_BYTES: u64 = 1024;

/// What a command writes to a file that the user names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputKind {
    /// A recording.
    Trace,
    /// A profile as an HTML page.
    Page,
    /// A timeline for Perfetto.
    Timeline,
    /// A step's graphs for Graphviz.
    Graph,
    /// A machine file from a probe.
    Probe,
    /// An exported model.
    Onnx,
    /// What an ONNX file has computed.
    Outputs,
}

impl OutputKind {
    fn noun(self) -> &'static str {
        match self {
            Self::Trace => "a trace",
            Self::Page => "a profile's page",
            Self::Timeline => "a profile's timeline",
            Self::Graph => "a trace's graph",
            Self::Probe => "a probe's machine file",
            Self::Onnx => "an ONNX file that Tefra exported",
            Self::Outputs => "the outputs of an earlier `tefra run`",
        }
    }

    fn begins(self, start: &str) -> bool {
        match self {
            Self::Trace => start.starts_with("TEFRATRC"),
            Self::Page => start.starts_with("<!doctype html>") && start.contains("<title>Tefra profile</title>"),
            Self::Timeline => start.starts_with(r#"{"displayTimeUnit":"ns","traceEvents":["#),
            Self::Graph => start.starts_with("digraph trace {"),
            Self::Probe => start.starts_with("// ") && start.contains(", as probed by Tefra "),
            // The format's version, and then the producer's name.
            Self::Onnx => start.get(2..).is_some_and(|rest| rest.starts_with("\x12\x05tefra")),
            Self::Outputs => start.contains(r#""outputs_of":"tefra run""#),
        }
    }
}

/// Fails if an output of this kind cannot be written to a path, or would replace anything but an empty file or an earlier
/// output of its kind. It changes nothing, so call it before the work that makes the output.
pub fn check_output(path: &Path, kind: OutputKind) -> io::Result<()> {
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => tempfile::tempfile_in(folder_of(path)).map(drop),
        Err(error) => Err(error),
        Ok(old) if old.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(old) if !old.is_file() => Ok(()),
        Ok(_) => {
            let mut start = Vec::new();
            File::options().read(true).append(true).open(path)?.take(START_BYTES).read_to_end(&mut start)?;
            if start.is_empty() || kind.begins(&String::from_utf8_lossy(&start)) {
                return Ok(());
            }
            let cause = format!("it exists, and is not {}; choose another name, or remove the file", kind.noun());
            Err(io::Error::new(io::ErrorKind::AlreadyExists, cause))
        }
    }
}

/// The path itself unless a file with contents is there; and otherwise, for `a.trace`, the first of `a.2.trace`,
/// `a.3.trace` and so on that is free.
pub fn unused_name(path: &Path) -> PathBuf {
    let is_free = |path: &Path| !fs::metadata(path).is_ok_and(|old| old.is_file() && old.len() > 0);
    let numbered = (2_u64..).map(|number| {
        let mut name = path.file_stem().unwrap_or_default().to_owned();
        name.push(format!(".{number}"));
        if let Some(extension) = path.extension() {
            name.push(".");
            name.push(extension);
        }
        path.with_file_name(name)
    });
    std::iter::once(path.to_owned()).chain(numbered).find(|path| is_free(path)).expect("some number is free")
}
