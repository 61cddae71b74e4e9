//! Arrays of any length: in memory up to a size, and beyond it in a nameless file that is mapped.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Deref;

use bytemuck::Pod;
use memmap2::Mmap;
use tefra::{Error, ErrorKind, Result};

/// How much is gathered for one write, once there is a file.
const WRITE_BYTES: usize = 1 << 20;

/// A finished array. The system reads the pages of a mapped one as they are used, and drops them when memory is short.
pub enum Store<T> {
    Memory(Vec<T>),
    Mapped(Mmap),
}

impl<T> Store<T> {
    pub fn is_mapped(&self) -> bool {
        matches!(self, Self::Mapped(_))
    }

    /// Gives the pages that have been read back to the system, so that a pass over a mapped array takes flat memory.
    pub fn release_pages(&self) {
        #[cfg(unix)]
        if let Self::Mapped(bytes) = self {
            #[allow(unsafe_code)]
            // SAFETY: the mapping is a shared one of a file that never changes, so a page comes back as it was.
            drop(unsafe { bytes.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) });
        }
    }
}

impl<T: Pod> Deref for Store<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Memory(items) => items,
            Self::Mapped(bytes) => bytemuck::cast_slice(bytes),
        }
    }
}

/// An array that grows at its end.
pub struct Spool<T> {
    /// The items after those in the file.
    items: Vec<T>,
    file: Option<File>,
    len: usize,
    memory: usize,
}

impl<T: Pod> Spool<T> {
    /// An empty array that moves to disk when it has more than `memory` bytes.
    pub fn new(memory: usize) -> Self {
        Self { items: Vec::new(), file: None, len: 0, memory }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn extend(&mut self, items: &[T]) -> Result<()> {
        self.len += items.len();
        let room = if self.file.is_some() { WRITE_BYTES } else { self.memory };
        if size_of_val(&self.items[..]) + size_of_val(items) > room {
            return self.spill(items).map_err(unwritable);
        }
        self.items.extend_from_slice(items);
        Ok(())
    }

    pub fn finish(self) -> Result<Store<T>> {
        let Some(mut file) = self.file else { return Ok(Store::Memory(self.items)) };
        file.write_all(bytemuck::cast_slice(&self.items)).map_err(unwritable)?;
        #[allow(unsafe_code)]
        // SAFETY: the file has no name, and this was its only handle, so nothing can change it while it is mapped.
        let mapped = unsafe { Mmap::map(&file) };
        mapped.map(Store::Mapped).map_err(unwritable)
    }

    fn spill(&mut self, more: &[T]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(scratch_file()?),
        };
        file.write_all(bytemuck::cast_slice(&std::mem::take(&mut self.items)))?;
        file.write_all(bytemuck::cast_slice(more))
    }
}

/// In the cache if it can be, since the folder for temporary files is often in memory.
fn scratch_file() -> io::Result<File> {
    let in_cache = |cache| std::fs::create_dir_all(&cache).and_then(|()| tempfile::tempfile_in(&cache)).ok();
    tefra_runtime::settings::cache_dir().and_then(in_cache).map_or_else(tempfile::tempfile, Ok)
}

fn unwritable(cause: io::Error) -> Error {
    let advice = "make room in the cache, or move it with TEFRA_CACHE_DIR";
    Error::new(ErrorKind::Io, format!("data that is too large for memory cannot be kept on disk ({cause}); {advice}"))
}
