//! Tensors by name, and how they are matched to a module's cells.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tefra_tensor::internal::SiteGuard;
use tefra_tensor::{Device, Error, ErrorKind, Result, Tensor};

use super::Module;
use super::cell::{Cell, Content, TensorSpec};
use super::visitor::walk;

/// Tensors by name, and notes about them: the content of a safetensors file.
///
/// To rename, transpose or drop the tensors of a published checkpoint, iterate over it and collect a new one.
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// let published = nn::StateDict::from_iter([("kernel", Tensor::ones([4, 2], &device))]);
/// let state = published.into_iter().map(|(name, tensor)| (name.replace("kernel", "weight"), tensor.t())).collect();
/// nn::Linear::new(4, 2, &device).without_bias().load_state_dict(&state)?;
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct StateDict {
    pub(super) tensors: BTreeMap<String, Tensor>,
    pub(super) metadata: BTreeMap<String, String>,
}

impl StateDict {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The tensor of a name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// Adds a tensor, and returns the one that had the name.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) -> Option<Tensor> {
        self.tensors.insert(name.into(), tensor)
    }

    /// Takes a tensor out.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.tensors.remove(name)
    }

    /// The tensors, in the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// Whether there is no tensor.
    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    /// The note under a key.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// Sets a note.
    ///
    /// # Panics
    /// If the key starts with `tefra.`, which the file format keeps for itself.
    #[track_caller]
    pub fn set_metadata(&mut self, key: impl Into<String>, value: impl Into<String>) {
        let key = key.into();
        assert!(!key.starts_with("tefra."), "set_metadata: `{key}` starts with `tefra.`, which is reserved");
        self.metadata.insert(key, value.into());
    }

    /// Adds another's tensors and notes with a prefix before their names, so that one file can hold several states.
    pub fn insert_section(&mut self, prefix: &str, section: Self) {
        self.extend(section.tensors.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
        self.metadata.extend(section.metadata.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)));
    }

    /// The tensors and notes whose names start with a prefix, without it.
    #[must_use]
    pub fn section(&self, prefix: &str) -> Self {
        fn stripped<T: Clone>(map: &BTreeMap<String, T>, prefix: &str) -> BTreeMap<String, T> {
            map.iter().filter_map(|(name, value)| Some((name.strip_prefix(prefix)?.into(), value.clone()))).collect()
        }
        Self { tensors: stripped(&self.tensors, prefix), metadata: stripped(&self.metadata, prefix) }
    }
}

impl IntoIterator for StateDict {
    type Item = (String, Tensor);
    type IntoIter = std::collections::btree_map::IntoIter<String, Tensor>;

    fn into_iter(self) -> Self::IntoIter {
        self.tensors.into_iter()
    }
}

impl<S: Into<String>> Extend<(S, Tensor)> for StateDict {
    fn extend<I: IntoIterator<Item = (S, Tensor)>>(&mut self, tensors: I) {
        self.tensors.extend(tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)));
    }
}

impl<S: Into<String>> FromIterator<(S, Tensor)> for StateDict {
    fn from_iter<I: IntoIterator<Item = (S, Tensor)>>(tensors: I) -> Self {
        let mut state = Self::new();
        state.extend(tensors);
        state
    }
}

/// How a [`StateDict`] differs from what was to be loaded from it. It displays as a list of every difference.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use = "it says what was not loaded"]
pub struct Mismatch {
    missing: Vec<String>,
    extra: Vec<String>,
    misshapen: Vec<String>,
    /// For each of `misshapen`, what was expected and what came.
    details: Vec<String>,
}

impl Mismatch {
    /// The names that were wanted and not there.
    pub fn missing(&self) -> &[String] {
        &self.missing
    }

    /// The names that were there and not wanted.
    pub fn extra(&self) -> &[String] {
        &self.extra
    }

    /// The names whose tensors have another shape, or a dtype that does not convert.
    pub fn misshapen(&self) -> &[String] {
        &self.misshapen
    }

    /// Whether everything matched.
    pub fn is_empty(&self) -> bool {
        self.missing.is_empty() && self.extra.is_empty() && self.misshapen.is_empty()
    }

    /// What [`Module::load_state_dict`] would find. Only the tensors' names, shapes and dtypes are looked at.
    #[track_caller]
    pub fn between(module: &(impl Module + ?Sized), state: &StateDict) -> Self {
        let mut mismatch = Self::against(state);
        cells(module).iter().for_each(|named| drop(mismatch.claim_all(state, named)));
        mismatch
    }

    /// The tensors that fit a cell, under any of its paths.
    fn claim_all<'a>(&mut self, state: &'a StateDict, named: &'a NamedCell) -> Vec<(&'a str, &'a Tensor)> {
        let (spec, is_missing) = (named.cell.spec(), named.paths.iter().all(|path| state.get(path).is_none()));
        let paths =
            named.paths.iter().enumerate().filter(|(at, path)| state.get(path).is_some() || is_missing && *at == 0);
        paths.filter_map(|(_, path)| Some((&path[..], self.claim(state, path, &spec)?))).collect()
    }

    /// Starts a comparison, with every name extra until it is claimed.
    pub(crate) fn against(state: &StateDict) -> Self {
        Self { extra: state.tensors.keys().cloned().collect(), ..Self::default() }
    }

    /// The tensor of this name, if it fits the spec. If it does not, that is noted.
    pub(crate) fn claim<'a>(&mut self, state: &'a StateDict, name: &str, spec: &TensorSpec) -> Option<&'a Tensor> {
        let Some(tensor) = state.get(name) else {
            self.missing.push(name.into());
            return None;
        };
        if let Ok(position) = self.extra.binary_search_by(|extra| extra.as_str().cmp(name)) {
            self.extra.remove(position);
        }
        let converts = tensor.dtype() == spec.dtype || tensor.dtype().is_float() && spec.dtype.is_float();
        if converts && tensor.shape() == &spec.shape[..] {
            return Some(tensor);
        }
        let (dtype, shape) = (spec.dtype, &spec.shape);
        self.misshapen.push(name.into());
        self.details.push(format!("expected {dtype}{shape:?}, found {}{:?}", tensor.dtype(), tensor.shape()));
        None
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("the tensors match the model");
        }
        let (missing, extra, misshapen) = (self.missing.len(), self.extra.len(), self.misshapen.len());
        write!(f, "the tensors do not match the model: {missing} missing, {extra} extra, {misshapen} misshapen")?;
        self.missing.iter().try_for_each(|name| write!(f, "\n  missing: {name}"))?;
        self.extra.iter().try_for_each(|name| write!(f, "\n  extra: {}", name.escape_debug()))?;
        let mut misshapen = self.misshapen.iter().zip(&self.details);
        misshapen.try_for_each(|(name, details)| write!(f, "\n  misshapen: {name}: {details}"))
    }
}

/// A cell with all of its paths; it has several if it is tied.
pub(crate) struct NamedCell {
    pub paths: Vec<String>,
    pub cell: Arc<Cell>,
}

/// Each of a module's cells once, in the order of declaration.
#[track_caller]
pub(crate) fn cells(module: &(impl Module + ?Sized)) -> Vec<NamedCell> {
    let (mut cells, mut positions) = (Vec::<NamedCell>::new(), FxHashMap::default());
    walk(module, |path, leaf| {
        if let Some(cell) = leaf.cell() {
            let position = *positions.entry(cell.id).or_insert_with(|| {
                cells.push(NamedCell { paths: Vec::new(), cell: cell.clone() });
                cells.len() - 1
            });
            cells[position].paths.push(path.to_string());
        }
    });
    let mut seen = FxHashSet::default();
    if let Some(path) = cells.iter().flat_map(|named| &named.paths).find(|&path| !seen.insert(path)) {
        panic!("two of the module's tensors have the path `{path}`; rename one of them");
    }
    cells
}

/// The device to read a module's files onto: that of its first cell.
#[track_caller]
pub(crate) fn home_of(module: &(impl Module + ?Sized)) -> Result<Device> {
    cells(module).first().map_or_else(Device::cpu, |named| Ok(named.cell.spec().device))
}

/// The same error, after the name of the file that it concerns.
pub(crate) fn naming(path: &Path, error: &Error) -> Error {
    Error::new(error.kind(), format_args!("{}: {error}", path.display()))
}

/// Stores every tensor that matches, or on an error none. With `strict`, any mismatch is an error.
///
/// A tied cell may come under any of its paths; under several, the values must agree.
#[track_caller]
pub(super) fn load(module: &(impl Module + ?Sized), state: &StateDict, strict: bool) -> Result<Mismatch> {
    module.register_paths();
    let (mut mismatch, mut matches, cells) = (Mismatch::against(state), Vec::new(), cells(module));
    for named in &cells {
        let claimed = mismatch.claim_all(state, named);
        let Some((&(first, tensor), twins)) = claimed.split_first() else { continue };
        for (other, twin) in twins {
            if tensor.to_bytes()? != twin.to_bytes()? {
                let message = format!("`{first}` and `{other}` differ, but the model ties them");
                return Err(Error::new(ErrorKind::Invalid, message));
            }
        }
        matches.push((&named.cell, tensor));
    }
    if strict && !mismatch.is_empty() {
        return Err(Error::new(ErrorKind::Invalid, mismatch));
    }
    let _site = SiteGuard::here();
    let values: Vec<_> = matches.iter().map(|(cell, new)| cell.spec().convert(new)).collect::<Result<_>>()?;
    matches.iter().zip(values).for_each(|((cell, _), value)| cell.store(Content::Ready(value)));
    Ok(mismatch)
}
