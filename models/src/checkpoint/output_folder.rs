//! Which folders a model or a run may be written to.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use tefra::{Error, Result};

use crate::pretrained::Pretrained;

pub(crate) const RUN: &str = "run.json";
pub(crate) const BEST: &str = "best";
const LOCK: &str = ".lock";

/// A folder to save a model in, where [`Pretrained::save`] would replace whatever is there.
///
/// It is refused if it holds a run, or any file that the model has or would be opened with, unless that is to be
/// overwritten; and always if a run is writing there, or an input would be replaced.
#[derive(Clone, Debug)]
#[must_use]
pub struct OutputFolder {
    path: PathBuf,
    overwrites: bool,
    inputs: Vec<PathBuf>,
}

impl OutputFolder {
    /// A folder that need not exist yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), overwrites: false, inputs: Vec::new() }
    }

    /// Whether to replace a model that is there.
    pub fn overwrite(self, overwrites: bool) -> Self {
        Self { overwrites, ..self }
    }

    /// Names files, and the folders of models, that the result is made from.
    pub fn sparing(mut self, inputs: impl IntoIterator<Item: AsRef<Path>>) -> Self {
        self.inputs.extend(inputs.into_iter().map(|input| input.as_ref().into()));
        self
    }

    /// Fails as [`OutputFolder::save`] would, and writes nothing.
    pub fn check(&self, model: &Pretrained) -> Result<()> {
        self.claim(model).map(drop)
    }

    /// Saves the model, and removes those of an earlier model's files that would be opened with it.
    pub fn save(&self, model: &Pretrained) -> Result<()> {
        let _lock = self.claim(model)?;
        model.save(&self.path)?;
        let written = model.written_files();
        let mut stale = model.reserved_files().into_iter().filter(|name| !written.contains(name));
        stale.try_for_each(|name| remove_if_there(&self.path.join(name)))
    }

    fn claim(&self, model: &Pretrained) -> Result<Option<Lock>> {
        check_parent(&self.path)?;
        let lock = self.path.join(LOCK).exists().then(|| Lock::take(&self.path)).transpose()?;
        match self.first_taken(&[vec![RUN], model.reserved_files()].concat())? {
            Some(name) if !self.overwrites => Err(self.holds(name)),
            _ => Ok(lock),
        }
    }

    /// The first of these names that the folder has. It is an error if replacing them would replace an input.
    pub(crate) fn first_taken(&self, names: &[&'static str]) -> Result<Option<&'static str>> {
        let Ok(folder) = self.path.canonicalize() else { return Ok(None) };
        for input in &self.inputs {
            let Ok(place) = input.canonicalize() else { continue };
            let is_the_model = place == folder && folder.join("config.json").exists();
            if is_the_model || names.iter().any(|name| place.starts_with(folder.join(name))) {
                let cause = format!("writing there would replace the input {}; choose another folder", input.display());
                return Err(Error::io(&self.path, cause));
            }
        }
        Ok(names.iter().copied().find(|name| folder.join(name).symlink_metadata().is_ok()))
    }

    /// The refusal of a folder that has a file of this name.
    pub(crate) fn holds(&self, name: &str) -> Error {
        let ways = "Move that away, replace it with --overwrite, or choose another folder";
        Error::io(&self.path, format_args!("it holds `{name}`, which would be replaced. {ways}"))
    }
}

/// Keeps other writers out of a folder. The system lets go of it when the process ends, however that happens.
pub(crate) struct Lock(File);

impl Lock {
    /// Makes the folder if need be.
    pub fn take(folder: &Path) -> Result<Self> {
        check_parent(folder)?;
        let failed = |cause| Error::io(folder, format_args!("a run needs a folder to write in: {cause}"));
        let file = fs::create_dir_all(folder).and_then(|()| File::create(folder.join(LOCK))).map_err(failed)?;
        // Some network file systems have no locks. That is no reason not to train on them.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Error::io(folder, "another run is writing there; stop it, or choose another folder"));
        }
        Ok(Self(file))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing the file is not enough while a process that another thread is starting still shares it.
        drop(self.0.unlock());
    }
}

/// A run's lock covers its `best` folder too.
fn check_parent(folder: &Path) -> Result<()> {
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let run = folder.parent().filter(|run| folder.ends_with(BEST) && run.join(LOCK).exists());
    run.map_or(Ok(()), |run| Lock::take(run).map(drop))
}

pub(crate) fn remove_if_there(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::io(path, cause)),
        _ => Ok(()),
    }
}
