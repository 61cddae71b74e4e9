//! Reading with a limit, and writing all or nothing.

use std::io::{self, Read};
use std::path::Path;

use tefra::{Error, Result};

/// Memory grows with the bytes that really come, so a size from a damaged header allocates nothing.
pub fn read_up_to(source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit as u64).read_to_end(&mut bytes).map(|_| bytes)
}

/// Writes a file, and its folder if need be. An older file stays whole until the new one is.
pub fn replace_file(path: &Path, contents: &[u8]) -> Result<()> {
    tefra_files::replace(path, contents).map_err(|cause| Error::io(path, format_args!("cannot be written: {cause}")))
}

/// Fails for anything but a file, since opening a pipe can wait for ever.
pub fn regular_file_length(path: &Path) -> io::Result<u64> {
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("expected a file, but this is a folder, a pipe or a device"));
    }
    Ok(metadata.len())
}

/// A number that files with equal contents share.
pub fn file_digest(path: &Path) -> io::Result<u64> {
    const MAX_BYTES: usize = 256 << 20;
    regular_file_length(path)?;
    Ok(xxhash_rust::xxh3::xxh3_64(&read_up_to(std::fs::File::open(path)?, MAX_BYTES)?))
}
