//! One revision of one model, in the cache.
//!
//! In `models--owner--name`, `refs/REVISION` holds a commit, `snapshots/COMMIT/FILE` links to `blobs/ETAG`, and
//! `.no_exist/COMMIT/FILE` marks a file that the commit lacks.

use std::fs;
use std::path::PathBuf;

use tefra::{Error, ErrorKind, Result};

use super::Hub;
#[cfg(feature = "hub")]
use super::{download::unwritable, http::HubClient};

/// Whether a name that came from elsewhere can be neither a path nor a part of a URL with another meaning.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !name.is_empty() && !name.starts_with('.') && name.bytes().all(is_plain)
}

/// The files of one commit of a model.
pub(crate) struct Repository {
    /// `hf:owner/name`, as the user wrote it.
    name: String,
    folder: PathBuf,
    commit: String,
    /// The hub, unless only the cache can be used.
    #[cfg(feature = "hub")]
    remote: Option<HubClient>,
}

impl Repository {
    /// Finds the commit of `owner/name` or `owner/name@revision`: the hub's, or the cache's if that one cannot be had.
    pub fn open(hub: &Hub, name: &str) -> Result<Self> {
        let (model, revision) = name.split_once('@').unwrap_or((name, "main"));
        let name = format!("hf:{name}");
        let parts: Vec<_> = model.split('/').collect();
        let is_part = |part: &&str| is_plain_name(part) && !part.contains("--");
        if !(parts.len() <= 2 && parts.iter().all(is_part) && revision.split('/').all(is_plain_name)) {
            let message = format!("{name:?} is not a model's name; expected hf:owner/name or hf:owner/name@revision");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let folder = hub.cache.join(format!("models--{}", parts.join("--")));
        let reference = folder.join("refs").join(revision);
        let cached = fs::read_to_string(&reference).map_or_else(|_| revision.into(), |text| text.trim().to_owned());
        let is_cached = is_plain_name(&cached) && folder.join("snapshots").join(&cached).is_dir();

        #[cfg(feature = "hub")]
        if !hub.offline {
            let remote = HubClient::new(hub, model, revision)?;
            let latest = remote.commit(is_cached).and_then(|commit| {
                if commit != cached {
                    match tefra_datasets::internal::replace_file(&reference, commit.as_bytes()) {
                        // A cache that cannot be written has no room for the newer files either.
                        Err(error) if is_cached => return Err(error),
                        Err(error) => tracing::warn!("{error}; without the hub, this copy will not be found"),
                        Ok(()) => {}
                    }
                }
                Ok(commit)
            });
            match latest {
                Ok(commit) => return Ok(Self { name, folder, commit, remote: Some(remote) }),
                Err(error) if is_cached => tracing::warn!("{error}; using the copy in {}", folder.display()),
                Err(error) => return Err(error),
            }
        }
        if !is_cached {
            let why = if hub.offline {
                "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set"
            } else {
                "tefra-models lacks its Cargo feature `hub`"
            };
            let message = format!("{name} is not in {}, and cannot be fetched: {why}", hub.cache.display());
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(Self {
            name,
            folder,
            commit: cached,
            #[cfg(feature = "hub")]
            remote: None,
        })
    }

    /// `owner/name`.
    pub fn name(&self) -> &str {
        self.name.trim_start_matches("hf:").split('@').next().unwrap_or_default()
    }

    /// What to call it in a message about a file that it lacks.
    pub fn describe(&self) -> String {
        #[cfg(feature = "hub")]
        if self.remote.is_some() {
            return self.name.clone();
        }
        format!("the cached copy of {} (the hub is not in use)", self.name)
    }

    /// Removes the cached files that are not what the hub describes, and says whether there were any.
    pub fn discard_damaged(&self) -> bool {
        #[cfg(feature = "hub")]
        if let Some(remote) = &self.remote {
            let files = self.folder.join("snapshots").join(&self.commit).read_dir().into_iter().flatten().flatten();
            let discard = |path: &PathBuf| {
                let why = remote.discard_if_damaged(path, &self.commit, &self.folder.join("blobs"));
                why.inspect(|why| tracing::warn!("{} is damaged ({why}), and is fetched again", path.display()))
                    .is_some()
            };
            return files.map(|entry| entry.path()).filter(discard).count() > 0;
        }
        false
    }

    /// The path of a file whose name has plain parts, which is fetched if need be; `None` if there is none.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.folder.join("snapshots").join(&self.commit).join(name);
        #[cfg(feature = "hub")]
        if let Some(remote) = self.remote.as_ref().filter(|_| !path.is_file()) {
            let absence = self.folder.join(".no_exist").join(&self.commit).join(name);
            if !absence.exists() {
                match remote.fetch(name, &self.commit, &self.folder.join("blobs"))? {
                    Some(blob) => link(&blob, &path, name).map_err(|cause| unwritable(&path, cause))?,
                    // The mark only saves a request, so a cache that cannot be written is no reason to stop.
                    None => drop(tefra_datasets::internal::replace_file(&absence, b"")),
                }
            }
        }
        Ok(path.is_file().then_some(path))
    }
}

/// Makes a snapshot's file, which has this name within it, stand for a blob.
#[cfg(feature = "hub")]
fn link(blob: &str, path: &std::path::Path, name: &str) -> std::io::Result<()> {
    let snapshot = path.parent().expect("the file is in a snapshot");
    fs::create_dir_all(snapshot)?;
    let target = PathBuf::from_iter(name.split('/').map(|_| "..").chain(["..", "blobs", blob]));
    #[cfg(unix)]
    let linked = std::os::unix::fs::symlink(target, path);
    #[cfg(not(unix))]
    let linked = fs::hard_link(snapshot.join(target), path);
    // Another process may have come first, or the link may have outlived an earlier copy of the blob.
    if path.is_file() { Ok(()) } else { linked }
}
