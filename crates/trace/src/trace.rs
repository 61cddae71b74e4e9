//! An open trace file. Opening reads it twice: for its definitions, and then to check its flushes against them.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use tefra_runtime::{Error, Result};

use crate::display::describe_steps;
use crate::format::framing::{Frames, Tensors};
use crate::read::{Catalog, Cursor, TensorReader};
use crate::summary::Summary;

/// A trace file that has been checked from end to end.
pub struct Trace {
    pub(crate) path: PathBuf,
    /// The end of its last whole frame. A file that is still being written may have grown since.
    length: u64,
    pub(crate) catalog: Catalog,
    /// What it holds.
    pub summary: Summary,
    /// The machine whose predictions its reports show.
    pub machine: Option<tefra_machine::Machine>,
    /// Whether the code that it carries may run.
    pub allows_custom_kernels: bool,
}

impl Trace {
    /// Opens a file, and checks every checksum, graph and reference in it. Nothing runs.
    pub fn open(path: &Path) -> Result<Self> {
        let mut frames = Frames::open(path, u64::MAX)?;
        let mut catalog = Catalog::default();
        while let Some(frame) = frames.next(Tensors::Read)? {
            catalog.add(frame, frames.offset).map_err(|cause| frames.invalid(frames.offset, cause))?;
        }
        catalog.resolve().map_err(|cause| Error::invalid_file(path, cause))?;
        let length = frames.position;
        let summary = Summary::of(&catalog, Cursor::new(&catalog, Frames::open(path, length)?), &frames)?;
        summary.warnings.iter().for_each(|warning| tracing::info!("{}: {warning}", path.display()));
        Ok(Self { path: path.into(), length, catalog, summary, machine: None, allows_custom_kernels: false })
    }

    pub(crate) fn require_trust(&self) -> Result<()> {
        if self.allows_custom_kernels || self.summary.custom_kernels.is_empty() {
            return Ok(());
        }
        Err(self.error(format_args!(
            "it carries the code of custom kernels ({}), which can reach any memory of the device, and on a software \
             driver of this process; if you trust the file, pass --allow-custom-kernels, or call \
             Trace::allow_custom_kernels",
            tefra_attribution::printable(&self.summary.custom_kernels.join(", "))
        )))
    }

    pub(crate) fn cursor(&self) -> Result<Cursor<'_>> {
        Ok(Cursor::new(&self.catalog, Frames::open(&self.path, self.length)?))
    }

    pub(crate) fn tensors(&self) -> Result<TensorReader<'_>> {
        Ok(TensorReader { catalog: &self.catalog, frames: Frames::open(&self.path, self.length)? })
    }

    /// An error for something that this file cannot do.
    pub(crate) fn error(&self, why: impl std::fmt::Display) -> Error {
        Error::invalid_file(&self.path, why)
    }

    /// An error for steps that are not in the file.
    pub(crate) fn missing_steps(&self, steps: &RangeInclusive<u64>) -> Error {
        match self.summary.first_step.zip(self.summary.last_step) {
            Some((first, last)) => {
                self.error(format_args!("it has {}, not {}", describe_steps(&(first..=last)), describe_steps(steps)))
            }
            None => self.error("it holds no step"),
        }
    }

    pub(crate) fn require_values(&self, task: &str) -> Result<()> {
        if self.summary.structure_only {
            return Err(self.error(format_args!("it holds structure only, and {task} needs values; record it in full")));
        }
        Ok(())
    }
}
