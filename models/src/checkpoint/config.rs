//! Reading `config.json` and its like.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tefra::{Error, ErrorKind, Result};
use tefra_datasets::internal::read_up_to;

/// Far above any real size, and low enough that the product of two cannot overflow.
const MAX_SIZE: usize = 1 << 24;
/// Far above any real depth, and low enough that building the layers takes no time.
pub const MAX_LAYERS: usize = 1024;
/// The `format_version` of the families that only Tefra has.
pub const FORMAT_VERSION: u32 = 1;

/// A JSON object of settings, whose errors name the file and the key. A key that is `null` counts as absent.
#[derive(Clone, Debug)]
pub struct Config {
    pub(super) path: PathBuf,
    pub(crate) values: Map<String, Value>,
}

impl Config {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = read_bounded(path).map_err(|cause| Error::io(path, cause))?;
        let values = serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text));
        let values = values.map_err(|cause| Error::invalid_file(path, format_args!("not a JSON object: {cause}")))?;
        Ok(Self { path: path.into(), values })
    }

    /// The object under a key; an empty one if there is none.
    pub fn section(&self, key: &str) -> Result<Self> {
        Ok(Self { path: self.path.clone(), values: self.optional(key)?.unwrap_or_default() })
    }

    /// The key that names the family. `timm` writes none, and its folders count as `timm_wrapper`.
    pub fn model_type(&self) -> Result<&str> {
        match (self.get("model_type"), self.get("architecture")) {
            (Some(name), _) => name
                .as_str()
                .map(|name| name.trim_start_matches(super::quantized::TYPE_PREFIX))
                .ok_or_else(|| self.wrong("model_type", "is not a string")),
            (None, Some(_)) => Ok("timm_wrapper"),
            (None, None) => Err(self.wrong("model_type", "is missing, and so is timm's `architecture`")),
        }
    }

    /// Whether `architectures` names a class of `transformers` that ends so.
    pub fn has_architecture(&self, ending: &str) -> bool {
        let mut names = self.get("architectures").and_then(Value::as_array).into_iter().flatten();
        names.any(|name| name.as_str().is_some_and(|name| name.ends_with(ending)))
    }

    /// A key's value as it is.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// A key's value, if it is there.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parsed = self.get(key).map(T::deserialize).transpose();
        parsed.map_err(|cause| self.wrong(key, format_args!("cannot be read: {cause}")))
    }

    /// A key's value, which must be there.
    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.wrong(key, "is missing"))
    }

    /// A key's value, or a default.
    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// A number within a range.
    pub fn within<T>(&self, key: &str, default: T, range: RangeInclusive<T>) -> Result<T>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let value = self.or(key, default)?;
        self.check(key, &value, &range).map(|()| value)
    }

    /// The size of an axis.
    pub fn size(&self, key: &str, default: usize) -> Result<usize> {
        self.within(key, default, 1..=MAX_SIZE)
    }

    /// As [`Config::size`], for a key whose `null` means none, and not the default.
    pub fn size_or_null(&self, key: &str, default: usize) -> Result<Option<usize>> {
        (self.values.get(key) != Some(&Value::Null)).then(|| self.size(key, default)).transpose()
    }

    /// Fails unless this size, which follows from the key, is one that an axis can have.
    pub fn check_size(&self, key: &str, size: usize) -> Result<()> {
        self.check(key, &size, &(1..=MAX_SIZE))
    }

    /// Fails unless this value, which follows from the key, is within a range.
    pub fn check<T: PartialOrd + Display>(&self, key: &str, value: &T, range: &RangeInclusive<T>) -> Result<()> {
        match range.contains(value) {
            true => Ok(()),
            false => Err(self.wrong(key, format_args!("gives {value}; expected {} to {}", range.start(), range.end()))),
        }
    }

    /// The meaning of the key's value among those that are implemented. If it is absent, the first.
    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        let Some(value) = self.get(key) else { return Ok(choices[0].1) };
        choices.iter().find(|(name, _)| value == name).map(|&(_, meaning)| meaning).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
            self.unsupported(key, format_args!("it has {}", names.join(", ")))
        })
    }

    /// Refuses an option unless it is absent, or has the one value that is implemented.
    pub fn only(&self, key: &str, implemented: impl Into<Value>) -> Result<()> {
        let implemented = implemented.into();
        let is_same =
            |value: &Value| *value == implemented || (value.is_number() && value.as_f64() == implemented.as_f64());
        match self.get(key).is_none_or(is_same) {
            true => Ok(()),
            false => Err(self.unsupported(key, format_args!("it has only {implemented}"))),
        }
    }

    /// The error for a key whose value cannot be right.
    pub fn wrong(&self, key: &str, problem: impl Display) -> Error {
        Error::invalid_file(&self.path, format_args!("`{}` {problem}", key.escape_debug()))
    }

    /// The error for a key whose value is not implemented.
    pub fn unsupported(&self, key: &str, instead: impl Display) -> Error {
        let (path, value) = (self.path.display(), self.get(key).unwrap_or(&Value::Null));
        let message = format!("{path}: `{}` is {value}, which Tefra does not implement; {instead}", key.escape_debug());
        Error::new(ErrorKind::Unsupported, message)
    }
}

/// The contents of a file of settings. The largest published ones, with tens of thousands of labels, have a few MB.
pub fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    const MAX_BYTES: usize = 64 << 20;
    let contents = read_up_to(File::open(path)?, MAX_BYTES + 1)?;
    if contents.len() > MAX_BYTES {
        return Err(io::Error::other("expected at most 64 MiB of settings, but the file is larger"));
    }
    Ok(contents)
}
