//! Compiled shaders and tuned tiles on disk, one file each. Any failure here is only a cache miss.
//!
//! A file is a checksum of 16 bytes, seeded by its key, and then its contents. It appears whole, by a rename, so any
//! number of processes can share the folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

/// Files are spread over this many folders, each bounded on its own, so that no write has to list them all.
const SHARDS: u128 = 32;

/// The bound of one folder, and so of one file.
const SHARD_BYTES: u64 = 16 << 20;

/// A bounded cache of files.
pub struct DiskCache {
    root: Option<PathBuf>,
}

impl DiskCache {
    /// Without a folder it keeps nothing.
    pub fn new(root: Option<PathBuf>) -> Self {
        Self { root }
    }

    /// The key of a text.
    pub fn key(text: &str) -> u128 {
        xxh3_128(text.as_bytes())
    }

    fn path(&self, key: u128) -> Option<PathBuf> {
        Some(self.root.as_ref()?.join(format!("{:02}", key % SHARDS)).join(format!("{key:032x}")))
    }

    /// What was stored under a key, if it is there and intact.
    pub fn load(&self, key: u128) -> Option<Vec<u8>> {
        let path = self.path(key).filter(|path| path.is_file())?;
        let mut file = File::open(&path).ok()?.take(SHARD_BYTES);
        let (mut sum, mut contents) = ([0; 16], Vec::new());
        let read = file.read_exact(&mut sum).and_then(|()| file.read_to_end(&mut contents));
        if read.is_err() || sum != checksum(key, &contents) {
            tracing::info!(?path, "a file in the cache is damaged, and will be made again");
            return None;
        }
        Some(contents)
    }

    /// Keeps contents under a key, if it can.
    pub fn store(&self, key: u128, contents: &[u8]) {
        let Some(path) = self.path(key) else { return };
        if let Err(error) = replace(&path, &checksum(key, contents), contents) {
            tracing::info!(?path, %error, "a file could not be cached; TEFRA_CACHE_DIR moves the cache");
        }
    }
}

fn checksum(key: u128, contents: &[u8]) -> [u8; 16] {
    xxh3_128_with_seed(contents, key as u64).to_le_bytes()
}

fn replace(path: &Path, sum: &[u8], contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().expect("a file lies in a shard");
    fs::create_dir_all(folder)?;
    make_room(folder, (sum.len() + contents.len()) as u64)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(sum)?;
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}

/// Removes a folder's oldest files until it can take `bytes` more.
fn make_room(folder: &Path, bytes: u64) -> io::Result<()> {
    let room = SHARD_BYTES.checked_sub(bytes).ok_or(io::ErrorKind::FileTooLarge)?;
    let describe = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    };
    let mut files: Vec<_> = fs::read_dir(folder)?.filter_map(describe).collect();
    files.sort_unstable();
    let mut kept = 0;
    for (_, length, path) in files.into_iter().rev() {
        kept += length;
        if kept > room {
            // Another process may have removed it already.
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_cut_changed_or_misplaced_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let disk = DiskCache::new(Some(folder.path().into()));
        disk.store(7, b"contents");
        assert_eq!(disk.load(7).unwrap(), b"contents");
        let path = disk.path(7).unwrap();
        let whole = fs::read(&path).unwrap();
        fs::write(disk.path(7 + SHARDS).unwrap(), &whole).unwrap();
        assert_eq!(disk.load(7 + SHARDS), None);
        for position in 0..whole.len() {
            fs::write(&path, &whole[..position]).unwrap();
            assert_eq!(disk.load(7), None);
            let mut changed = whole.clone();
            changed[position] ^= 1;
            fs::write(&path, changed).unwrap();
            assert_eq!(disk.load(7), None);
        }
    }

    #[test]
    fn a_shard_stays_within_its_bound_and_keeps_the_newest_file() {
        let folder = tempfile::tempdir().unwrap();
        let disk = DiskCache::new(Some(folder.path().into()));
        let keys = [0, SHARDS, 2 * SHARDS];
        keys.iter().for_each(|&key| disk.store(key, &vec![1; SHARD_BYTES as usize * 2 / 5]));
        assert_eq!(keys.iter().filter(|&&key| disk.load(key).is_some()).count(), 2);
        assert!(disk.load(keys[2]).is_some());
    }
}
