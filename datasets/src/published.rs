//! Files whose contents are known, wherever they come from.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tefra::{Error, Result};

use crate::files::read_up_to;
use crate::idx::{read_error, unpacked};

/// A published file. Distributions pack files anew, so it is known by its unpacked contents.
pub struct Published<'a> {
    /// Without `.gz`.
    pub name: &'a str,
    /// Whether it is published gzipped.
    pub gzipped: bool,
    pub size: usize,
    pub sha256: &'a str,
}

impl Published<'_> {
    pub fn published_name(&self) -> String {
        format!("{}{}", self.name, if self.gzipped { ".gz" } else { "" })
    }

    /// The unpacked contents of a copy, if they are right. `origin` is for messages.
    pub fn verified(&self, file: impl Read, origin: &Path) -> Result<Vec<u8>> {
        let contents = unpacked(file).and_then(|contents| read_up_to(contents, self.size + 1));
        let contents = contents.map_err(|cause| read_error(origin, cause))?;
        let expected = self.sha256;
        let found: String = Sha256::digest(&contents).iter().map(|byte| format!("{byte:02x}")).collect();
        if found != expected {
            let cause = format!("the file is damaged: unpacked, its SHA-256 should be {expected}, but is {found}");
            return Err(Error::invalid_file(origin, cause));
        }
        Ok(contents)
    }
}

/// Where the files of a dataset may be.
pub struct Sources<'a> {
    /// Where a system package puts them.
    pub installed: Option<&'a Path>,
    /// The dataset's folder in the cache, if there is a cache.
    pub cache: Option<PathBuf>,
    /// The address of their folder.
    pub url: &'a str,
}

impl Sources<'_> {
    /// A file's unpacked contents: from the system, the cache, or else `download`, which is given the address and the
    /// cache's folder. A damaged copy is passed over with a warning, and is named in the error if nothing replaces it.
    pub fn obtain(
        &self,
        file: &Published,
        download: impl Fn(&Published, &str, Option<&Path>) -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let (name, mut damage) = (file.published_name(), String::new());
        let folders = [self.installed, self.cache.as_deref()];
        let copy_in =
            |folder: &Path| [folder.join(&name), folder.join(file.name)].into_iter().find(|path| path.is_file());
        for path in folders.into_iter().flatten().filter_map(copy_in) {
            let copy = File::open(&path).map_err(|cause| Error::io(&path, cause));
            match copy.and_then(|copy| file.verified(copy, &path)) {
                Ok(contents) => return Ok(contents),
                Err(error) => {
                    tracing::warn!("{error}; looking for another copy");
                    damage += &format!("{error}; ");
                }
            }
        }
        download(file, &format!("{}/{name}", self.url), self.cache.as_deref()).map_err(|error| {
            let places =
                Vec::from_iter(folders.iter().flatten().map(|folder| folder.display().to_string())).join(" or ");
            Error::new(error.kind(), format_args!("{damage}no good copy of {name} is in {places}, and {error}"))
        })
    }
}

/// A dataset's folder in the cache, if there is a cache.
pub fn cache_folder(dataset: &str) -> Option<PathBuf> {
    tefra_runtime::settings::cache_dir().map(|cache| cache.join("datasets").join(dataset))
}

#[cfg(feature = "download")]
pub fn download(file: &Published, url: &str, folder: Option<&Path>) -> Result<Vec<u8>> {
    crate::download::download(&crate::download::agent(url)?, file, url, folder)
}

#[cfg(not(feature = "download"))]
pub fn download(_: &Published, url: &str, _: Option<&Path>) -> Result<Vec<u8>> {
    let advice =
        format!("this build cannot download it; turn on the feature `download` of tefra-datasets, or get {url}");
    Err(tefra::Error::new(tefra::ErrorKind::Io, advice))
}
