//! A checkpoint's tensors, which leave their files one at a time.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;

use tefra::nn::{StateDict, TensorFile};
use tefra::{DType, Device, Error, Result, Tensor};

/// The tensors that have not been taken yet.
pub struct Weights {
    shards: Vec<TensorFile>,
    /// For each tensor that is only in a shard: that, and its name there.
    unread: BTreeMap<String, (usize, String)>,
    read: StateDict,
    device: Device,
}

/// A tensor that takes no memory, where only its dtype and shape matter.
pub fn placeholder(dtype: DType, shape: &[usize], device: &Device) -> Tensor {
    Tensor::zeros((), device).to_dtype(dtype).expand(shape)
}

impl Weights {
    pub fn open(paths: &[PathBuf], device: &Device) -> Result<Self> {
        let shards = paths.iter().map(TensorFile::open).collect::<Result<Vec<_>>>()?;
        let mut unread = BTreeMap::new();
        for (number, shard) in shards.iter().enumerate() {
            if let Some((name, ..)) =
                shard.listing().find(|(name, ..)| unread.insert(name.to_string(), (number, name.to_string())).is_some())
            {
                let cause = format_args!("the tensor {name:?} is in another shard too");
                return Err(Error::invalid_file(&paths[number], cause));
            }
        }
        Ok(Self { shards, unread, read: StateDict::new(), device: *device })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.unread.keys().map(String::as_str).chain(self.read.iter().map(|(name, _)| name))
    }

    /// All of them, with a [`placeholder`] for each that is unread.
    pub fn listing(&self) -> StateDict {
        let names = BTreeMap::from_iter(self.unread.iter().map(|(name, (_, stored))| (&stored[..], name)));
        let stored = self.shards.iter().flat_map(TensorFile::listing);
        let unread = stored.filter_map(|(name, dtype, shape)| Some((*names.get(name)?, dtype, shape)));
        let mut listing = self.read.clone();
        listing.extend(unread.map(|(name, dtype, shape)| (name, placeholder(dtype, shape, &self.device))));
        listing
    }

    pub fn leave_out(&mut self, is_unused: impl Fn(&str) -> bool) {
        self.unread.retain(|name, _| !is_unused(name));
        self.read = self.read.clone().into_iter().filter(|(name, _)| !is_unused(name)).collect();
    }

    /// Renames the unread tensors whose names end so, but where the new name is taken.
    pub fn rename_endings(&mut self, old: &str, new: &str) {
        for (name, place) in Vec::from_iter(self.unread.clone().into_iter().filter(|(name, _)| name.ends_with(old))) {
            if let Entry::Vacant(entry) = self.unread.entry(format!("{}{new}", &name[..name.len() - old.len()])) {
                entry.insert(place);
                self.unread.remove(&name);
            }
        }
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.shards.iter().find_map(|shard| shard.metadata(key))
    }

    /// A tensor, which is still there to be taken.
    pub fn peek(&mut self, name: &str) -> Result<Option<Tensor>> {
        match self.unread.get(name) {
            Some((shard, stored)) => self.shards[*shard].read(stored, &self.device),
            None => Ok(self.read.get(name).cloned()),
        }
    }

    pub fn take(&mut self, name: &str) -> Result<Option<Tensor>> {
        let tensor = self.peek(name)?;
        self.unread.remove(name);
        self.read.remove(name);
        Ok(tensor)
    }

    /// Reads them all.
    pub fn all(&mut self) -> Result<&mut StateDict> {
        while let Some((name, (shard, stored))) = self.unread.pop_first() {
            self.read.extend(self.shards[shard].read(&stored, &self.device)?.map(|tensor| (name, tensor)));
        }
        Ok(&mut self.read)
    }

    /// Fails if a shard is damaged.
    pub fn finish(self) -> Result<()> {
        self.shards.into_iter().try_for_each(TensorFile::finish)
    }
}
