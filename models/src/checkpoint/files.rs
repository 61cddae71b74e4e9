//! The files of a model, from a folder or a hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use tefra::{Device, Error, ErrorKind, Result};

use super::Config;
use super::hub::{Hub, Repository, is_plain_name};
use super::weights::Weights;

pub const WEIGHTS: &str = "model.safetensors";
/// In the order in which they are looked for. Each may be in shards instead, which `NAME.index.json` lists.
const WEIGHT_FILES: [&str; 2] = [WEIGHTS, "pytorch_model.bin"];

/// Where a model's files are.
pub enum Files {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl Files {
    /// The hub is asked for only if the source names a model on it.
    pub fn of(source: &Path, hub: impl FnOnce() -> Result<Hub>) -> Result<Self> {
        match source.to_str().and_then(|source| source.strip_prefix("hf:")) {
            Some(name) => Ok(Self::Hub(Box::new(Repository::open(&hub()?, name)?))),
            None if source.is_dir() => Ok(Self::Folder(source.into())),
            None => Err(Error::io(source, "is not a folder; expected a model's folder, or hf:owner/name")),
        }
    }

    /// The path of a file, if there is one.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.is_file())),
            Self::Hub(repository) => repository.file(name),
        }
    }

    /// The path of a file that the model cannot do without.
    pub fn require(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?.ok_or_else(|| self.lacks(name))
    }

    /// Removes what is damaged in a hub's cache, and says whether opening is then worth another try.
    pub fn discard_damaged(&self) -> bool {
        matches!(self, Self::Hub(repository) if repository.discard_damaged())
    }

    pub fn lacks(&self, what: &str) -> Error {
        Error::new(ErrorKind::Io, format_args!("{} has no {what}", self.describe()))
    }

    /// What Hugging Face's libraries would open it by.
    pub fn name(&self) -> String {
        match self {
            Self::Folder(folder) => folder.display().to_string(),
            Self::Hub(repository) => repository.name().into(),
        }
    }

    pub fn describe(&self) -> String {
        match self {
            Self::Folder(folder) => folder.display().to_string(),
            Self::Hub(repository) => repository.describe(),
        }
    }

    /// Opens the one file of weights, or the shards that an index lists.
    pub fn weights(&self, device: &Device) -> Result<Weights> {
        for name in WEIGHT_FILES {
            if let Some(path) = self.find(name)? {
                return Weights::open(&[path], device);
            }
            if let Some(index) = self.find(&format!("{name}.index.json"))? {
                return self.shards(&Config::read(&index)?, device);
            }
        }
        Err(self.lacks(&format!("{}, and no index of shards of either", WEIGHT_FILES.join(" and no "))))
    }

    fn shards(&self, index: &Config, device: &Device) -> Result<Weights> {
        let places: BTreeMap<String, String> = index.required("weight_map")?;
        let shards: BTreeSet<_> = places.values().collect();
        if let Some(shard) = shards.iter().find(|shard| !is_plain_name(shard)) {
            return Err(index.wrong("weight_map", format_args!("names {shard:?}; expected a file in the same folder")));
        }
        Weights::open(&shards.into_iter().map(|shard| self.require(shard)).collect::<Result<Vec<_>>>()?, device)
    }
}
