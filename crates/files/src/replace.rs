//! Atomic writes: an older file stays whole until the new one is.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

const PREFIX: &str = ".tefra-";
const SUFFIX: &str = ".partial";

/// A temporary file that takes another's place once it is whole, and is deleted otherwise.
#[derive(Debug)]
pub struct Replacement {
    new: tempfile::NamedTempFile,
    target: PathBuf,
}

impl Replacement {
    /// Starts one, in a folder that is made if need be. A link is replaced, and what it points to is left alone.
    pub fn of(path: &Path) -> io::Result<Self> {
        let target = std::path::absolute(path)?;
        let old = fs::metadata(&target).ok();
        let Some(folder) = target.parent().filter(|_| old.as_ref().is_none_or(fs::Metadata::is_file)) else {
            return Err(io::Error::other("it exists, and is not a plain file"));
        };
        fs::create_dir_all(folder)?;
        // Made as any other file is: `tempfile`'s own would be readable by their owner alone.
        let create = |path: &Path| File::create_new(path);
        let new = tempfile::Builder::new().prefix(PREFIX).suffix(SUFFIX).make_in(folder, create)?;
        if let Some(old) = old {
            new.as_file().set_permissions(old.permissions())?;
        }
        Ok(Self { new, target })
    }

    /// The file to write to.
    pub fn file(&self) -> &File {
        self.new.as_file()
    }

    /// Puts it in the other's place.
    pub fn finish(self) -> io::Result<()> {
        self.file().sync_all()?;
        self.new.persist(&self.target).map(drop).map_err(|failure| failure.error)
    }
}

/// Writes a file whole, through a [`Replacement`].
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let new = Replacement::of(path)?;
    new.file().write_all(contents)?;
    new.finish()
}

/// Writes to a path that a user named, in a folder that exists. A link is followed, a plain file is replaced atomically,
/// and a pipe or a device takes the bytes as they come.
pub fn write_output(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let fill = |file: &File| {
        let mut buffered = BufWriter::new(file);
        write(&mut buffered)?;
        buffered.flush()
    };
    let new = match fs::metadata(path) {
        Ok(old) if !old.is_file() => return fill(&File::create(path)?),
        Ok(_) => Replacement::of(&path.canonicalize()?)?,
        Err(_) => fs::metadata(folder_of(path)).and_then(|_| Replacement::of(path))?,
    };
    fill(new.file())?;
    new.finish()
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Deletes what a killed process left half written in a folder. What cannot be deleted does no harm.
pub fn remove_partial_files(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX)) {
            drop(fs::remove_file(entry.path()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_fails_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a");
        replace(&path, b"old").unwrap();
        let fail = |to: &mut dyn Write| to.write_all(&[0; 1 << 16]).and(Err(io::Error::other("full")));
        assert!(write_output(&path, fail).is_err());
        assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".into(), 1));
    }
}
