//! A node's attributes, each read as the type that its operator expects.

use tefra::{DType, Result};

use crate::array::{Array, dtype_of};
use crate::error::{invalid, unsupported};

#[derive(Clone, Debug)]
pub enum Attribute {
    Int(i64),
    Float(f64),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Texts(Vec<String>),
    Tensor(Array),
}

impl Attribute {
    /// About the words of memory that a copy takes.
    pub fn size(&self) -> usize {
        1 + match self {
            Self::Int(_) | Self::Float(_) => 0,
            Self::Text(text) => text.len(),
            Self::Ints(list) => list.len(),
            Self::Floats(list) => list.len(),
            Self::Texts(list) => list.iter().map(|text| 1 + text.len()).sum(),
            Self::Tensor(array) => array.numel(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Attributes(Vec<(&'static str, Attribute)>);

impl<const N: usize> From<[(&'static str, Attribute); N]> for Attributes {
    fn from(attributes: [(&'static str, Attribute); N]) -> Self {
        Self(attributes.into())
    }
}

/// Reads an attribute that is absent or of one variant.
macro_rules! read {
    ($self:ident, $name:ident, $variant:ident, $expected:literal) => {
        match $self.0.iter().find(|(own, _)| *own == $name) {
            None => Ok(None),
            Some((_, Attribute::$variant(value))) => Ok(Some(value)),
            Some(_) => Err(invalid(format_args!("expected {} as the attribute {}", $expected, $name))),
        }
    };
}

impl Attributes {
    pub fn insert(&mut self, name: &'static str, attribute: Attribute) {
        self.0.push((name, attribute));
    }

    pub fn values(&self) -> impl Iterator<Item = &Attribute> {
        self.0.iter().map(|(_, attribute)| attribute)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(own, _)| *own == name)
    }

    pub fn optional_int(&self, name: &str) -> Result<Option<i64>> {
        Ok(read!(self, name, Int, "an integer")?.copied())
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    /// A positive integer. With no default, it must be there.
    pub fn count(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let count = self.optional_int(name)?.map_or(default, |count| count.try_into().ok());
        count.filter(|&count| count > 0).ok_or_else(|| invalid(format_args!("expected a positive attribute {name}")))
    }

    /// False by default.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.int(name, 0)? != 0)
    }

    pub fn optional_float(&self, name: &str) -> Result<Option<f64>> {
        Ok(read!(self, name, Float, "a float")?.copied())
    }

    pub fn float(&self, name: &str, default: f64) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default))
    }

    pub fn text(&self, name: &str) -> Result<Option<&str>> {
        Ok(read!(self, name, Text, "a string")?.map(String::as_str))
    }

    /// What the attribute's word stands for. The first is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let word = self.text(name)?.unwrap_or(choices[0].0);
        let found = choices.iter().find(|choice| choice.0 == word);
        found.map(|choice| choice.1).ok_or_else(|| unsupported(format_args!("{name} {word:?}")))
    }

    pub fn ints(&self, name: &str) -> Result<Option<&[i64]>> {
        Ok(read!(self, name, Ints, "integers")?.map(Vec::as_slice))
    }

    pub fn floats(&self, name: &str) -> Result<Option<&[f64]>> {
        Ok(read!(self, name, Floats, "floats")?.map(Vec::as_slice))
    }

    pub fn texts(&self, name: &str) -> Result<Option<&[String]>> {
        Ok(read!(self, name, Texts, "strings")?.map(Vec::as_slice))
    }

    pub fn array(&self, name: &str) -> Result<Option<&Array>> {
        read!(self, name, Tensor, "a tensor")
    }

    /// `None` if it is absent or 0.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.optional_int(name)?.filter(|&code| code != 0).map(dtype_of).transpose()
    }
}
