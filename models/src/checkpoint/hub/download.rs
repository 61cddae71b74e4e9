//! Getting a file into the cache whole, over a connection that may break and beside other processes.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use sha2::{Digest, Sha256};
use tefra::{Error, ErrorKind, Result};

use super::http::{FileMetadata, HubClient, RETRIES, backoff};

/// A download of at least this many bytes is announced.
const LARGE: u64 = 10_000_000;
const SHA_256_DIGITS: usize = 64;

impl FileMetadata {
    /// How a file differs from what the hub describes, if it does.
    pub fn difference(&self, path: &Path) -> io::Result<Option<String>> {
        let mut file = File::open(path)?;
        let found = file.metadata()?.len();
        if let Some(size) = self.size.filter(|&size| size != found) {
            return Ok(Some(format!("expected {size} bytes, but {found} came")));
        }
        if self.etag.len() != SHA_256_DIGITS {
            return Ok(None);
        }
        let (mut hash, mut chunk) = (Sha256::new(), vec![0; 1 << 20]);
        while let count @ 1.. = file.read(&mut chunk)? {
            hash.update(&chunk[..count]);
        }
        let hash: String = hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok((hash != self.etag).then(|| format!("expected the SHA-256 {}, but it is {hash}", self.etag)))
    }
}

/// Takes the lock that the hub's own clients take for a blob. Some network file systems have none.
fn lock(blobs: &Path, etag: &str) -> Option<File> {
    let model = blobs.parent()?;
    let folder = model.parent()?.join(".locks").join(model.file_name()?);
    let file = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join(format!("{etag}.lock")))).ok()?;
    file.lock().ok().map(|()| file)
}

pub(super) fn unwritable(path: &Path, cause: io::Error) -> Error {
    let advice = "set HF_HUB_CACHE to a folder that can be, or HF_HUB_OFFLINE=1 to use only what is cached";
    Error::io(path, format_args!("cannot be written ({cause}); {advice}"))
}

impl HubClient {
    /// A download that breaks off leaves `ETAG.incomplete`, from which the next goes on.
    pub(super) fn download(&self, url: &str, metadata: &FileMetadata, blobs: &Path) -> Result<()> {
        let (etag, unwritable) = (&metadata.etag, |cause| unwritable(blobs, cause));
        fs::create_dir_all(blobs).map_err(unwritable)?;
        let lock = lock(blobs, etag);
        if blobs.join(etag).is_file() {
            return Ok(());
        }
        let owner = if lock.is_some() { String::new() } else { format!(".{}", std::process::id()) };
        let path = blobs.join(format!("{etag}{owner}.incomplete"));
        let mut partial = File::options().append(true).create(true).open(&path).map_err(unwritable)?;
        // Only a hash can vouch for what an earlier process left.
        let can_resume = lock.is_some() && etag.len() == SHA_256_DIGITS;
        let is_resumed = can_resume && partial.metadata().map_err(unwritable)?.len() > 0;
        if let Some(size) = metadata.size.filter(|&size| size >= LARGE) {
            tracing::warn!("downloading {url} ({} MB) to {}", size / 1_000_000, blobs.display());
        }

        let mut attempt = |resumes: bool| {
            if !resumes {
                partial.set_len(0).map_err(unwritable)?;
            }
            self.complete(url, metadata, &mut partial, blobs)?;
            partial.sync_all().and_then(|()| metadata.difference(&path)).map_err(unwritable)
        };
        let outcome = match attempt(is_resumed) {
            Ok(Some(_)) if is_resumed => attempt(false),
            outcome => outcome,
        };
        let error = match outcome {
            Ok(None) => return fs::rename(&path, blobs.join(etag)).map_err(unwritable),
            Ok(Some(why)) => Error::new(ErrorKind::Io, format_args!("downloading {url} failed: {why}")),
            Err(error) => error,
        };
        if !(can_resume && error.kind() == ErrorKind::Unavailable) {
            drop(fs::remove_file(&path));
        }
        Err(error)
    }

    /// Appends what the file lacks, and asks again for as long as each break comes later than the last.
    fn complete(&self, url: &str, metadata: &FileMetadata, partial: &mut File, blobs: &Path) -> Result<()> {
        let unwritable = |cause| unwritable(blobs, cause);
        let (mut stalls, mut furthest, mut chunk) = (0, 0, vec![0; 1 << 20]);
        loop {
            let have = partial.metadata().map_err(unwritable)?.len();
            if metadata.size.is_some_and(|size| have >= size) {
                return Ok(());
            }
            let (mut offset, body) = self.contents_from(url, have)?;
            partial.set_len(offset).map_err(unwritable)?;
            let mut body = body.take(metadata.size.map_or(u64::MAX, |size| (size - offset).saturating_add(1)));
            let cause = loop {
                match body.read(&mut chunk) {
                    Ok(0) => return Ok(()),
                    Ok(count) => {
                        partial.write_all(&chunk[..count]).map_err(unwritable)?;
                        offset += count as u64;
                    }
                    Err(cause) => break cause,
                }
            };
            if offset > furthest {
                (stalls, furthest) = (0, offset);
            } else if stalls < RETRIES {
                std::thread::sleep(backoff(stalls));
                stalls += 1;
            } else {
                let message = format!("downloading {url} broke off after {offset} bytes ({cause}); try again");
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
        }
    }
}
