//! A folder that is being opened, as its family and its task see it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use tefra::nn::StateDict;
use tefra::{Device, Error, Result};

use super::files::Files;
use super::weights::Weights;
use super::{Config, WeightLayout, read_bounded};

/// Files that are saved as they came, by name.
pub(crate) type Companions = BTreeMap<&'static str, Vec<u8>>;

/// A model's folder while it is being opened. The task reads it first, and then the family.
pub struct Checkpoint<'a> {
    /// Its `config.json`.
    pub config: &'a Config,
    /// Where the model is to be.
    pub device: Device,
    /// A family sets this if the folder's layout is not that of [`Model::layout`](crate::Model::layout).
    pub layout: Option<WeightLayout>,
    pub(super) files: &'a Files,
    pub(super) tokenizer_class: &'static str,
    pub(super) input_shape: Option<[usize; 3]>,
    pub(super) outputs: Option<usize>,
    pub(super) weights: Option<Weights>,
}

impl Checkpoint<'_> {
    /// The path of a file, which is fetched if the folder is on a hub; `None` if there is none.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        self.files.find(name)
    }

    /// As [`Checkpoint::find`], for a file that must be there.
    pub fn require(&self, name: &str) -> Result<PathBuf> {
        self.files.require(name)
    }

    /// Another JSON file of settings, if it is there.
    pub fn json(&self, name: &str) -> Result<Option<Config>> {
        self.find(name)?.map(|path| Config::read(&path)).transpose()
    }

    /// The bytes of a small file, if it is there.
    pub fn bytes(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.find(name)?.map(|path| read_bounded(&path).map_err(|cause| Error::io(&path, cause))).transpose()
    }

    /// Those of these files that are there.
    pub(crate) fn companions(&self, names: &[&'static str]) -> Result<Companions> {
        names.iter().filter_map(|&name| self.bytes(name).map(|bytes| Some((name, bytes?))).transpose()).collect()
    }

    /// For a family that is sized to its data: the task's [`input_shape`](crate::ModelTask::input_shape).
    pub fn input_shape(&self) -> Result<[usize; 3]> {
        self.input_shape.ok_or_else(|| self.config.wrong("model_type", "needs a task whose inputs have one shape"))
    }

    /// For a family that is sized to its data: the task's [`outputs`](crate::ModelTask::outputs).
    pub fn outputs(&self) -> Result<usize> {
        self.outputs.ok_or_else(|| self.config.wrong("model_type", "needs a task that gives its number of outputs"))
    }

    /// The tensors that will be loaded, under the folder's names. The first call reads them all at once, where otherwise
    /// each is converted before the next is read.
    pub fn tensors(&mut self) -> Result<&mut StateDict> {
        self.weights()?.all()
    }

    pub(super) fn weights(&mut self) -> Result<&mut Weights> {
        let weights = self.weights.take().map_or_else(|| self.files.weights(&self.device), Ok)?;
        Ok(self.weights.insert(weights))
    }

    /// Whether a tensor's name has this in it.
    pub fn has_tensor(&mut self, part: &str) -> Result<bool> {
        Ok(self.weights()?.names().any(|name| name.contains(part)))
    }

    /// Passes over tensors that the model has no use for, such as the head that it was pretrained with.
    pub fn leave_out(&mut self, is_unused: impl Fn(&str) -> bool) -> Result<()> {
        self.weights().map(|weights| weights.leave_out(is_unused))
    }

    /// Gives the tensors whose names have one ending another, for checkpoints that spell it in an older way.
    pub fn rename_endings(&mut self, old: &str, new: &str) -> Result<()> {
        self.weights().map(|weights| weights.rename_endings(old, new))
    }

    /// Whether the head's weight differs from the embedding whose name ends so. As in `transformers`, that overrules
    /// `tie_word_embeddings`.
    pub fn has_untied_head(&mut self, head: &str, embedding: &str) -> Result<bool> {
        let weights = self.weights()?;
        let name = weights.names().find(|name| name.ends_with(embedding)).map(String::from);
        let Some((head, name)) = weights.peek(head)?.zip(name) else { return Ok(false) };
        match weights.peek(&name)?.filter(|embedding| head.shape() == embedding.shape()) {
            Some(embedding) => head.ne(embedding).any(..).item(),
            None => Ok(false),
        }
    }
}

impl fmt::Debug for Checkpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({})", self.files.describe())
    }
}
