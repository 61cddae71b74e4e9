//! A case's arguments, as the types that the interface takes.

use std::collections::HashMap;

use serde_json::Value;
use tefra::options::Reduction;
use tefra::{DType, Scalar, Tensor};

use super::signatures;
use super::store::Store;

/// Why a case gave no results, or the wrong ones.
pub enum Refusal {
    /// Tefra turned the call down, or its types cannot express it. That is right for an invalid call.
    Rejected(String),
    /// Anything else, which is never right.
    Failed(String),
}

impl Refusal {
    pub fn about(self, subject: &str) -> Self {
        let (Self::Rejected(why) | Self::Failed(why)) = self;
        Self::Failed(format!("{subject}: {why}"))
    }
}

impl From<String> for Refusal {
    fn from(why: String) -> Self {
        Self::Failed(why)
    }
}

impl From<&str> for Refusal {
    fn from(why: &str) -> Self {
        Self::Failed(why.into())
    }
}

pub type Parsed<T> = Result<T, Refusal>;

pub struct Arguments<'a> {
    values: &'a Value,
    /// The tensors of each argument: none, one, or those of a list.
    tensors: HashMap<&'a str, Vec<Tensor>>,
    leaves: Vec<(String, Tensor, Value)>,
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn scalar(value: &Value) -> Option<Scalar> {
    let special = || value.get("float")?.as_str()?.parse().ok();
    let float = || value.as_f64().or_else(special).map(Scalar::Float);
    value.as_bool().map(Scalar::Bool).or(value.as_i64().map(Scalar::Integer)).or_else(float)
}

fn float(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| if let Some(Scalar::Float(special)) = scalar(value) { Some(special) } else { None })
}

impl<'a> Arguments<'a> {
    pub fn new(op: &str, case: &'a Value, store: &Store) -> Parsed<Self> {
        let known = signatures::of(op).ok_or_else(|| format!("the operator {op} is unknown"))?;
        let given = case["args"].as_object().ok_or("the case has no arguments")?;
        let differentiated = case["grads"].as_object().into_iter().flat_map(|grads| grads.keys());
        if let Some(name) = given.keys().chain(differentiated).find(|name| !known.contains(&name.as_str())) {
            return Err(format!("{op} has no argument {name}").into());
        }
        if let Some(name) =
            known.iter().find(|&&name| !given.contains_key(name) && !signatures::OPTIONAL.contains(&name))
        {
            return Err(format!("the argument {name} is missing").into());
        }
        let mut arguments = Self { values: &case["args"], tensors: HashMap::new(), leaves: Vec::new() };
        for (name, value) in given {
            let mut tensors = Vec::new();
            for item in items(value).iter().filter(|item| item.get("tensor").is_some()) {
                let stored = store.get(&item["tensor"])?;
                let strided = item["strided"] == true;
                tensors.push(if strided { stored.upload_strided(&store.device) } else { stored.upload(&store.device) });
            }
            for (at, key) in items(&case["grads"][name]).iter().enumerate().filter(|(_, key)| !key.is_null()) {
                let tensor = tensors.get_mut(at).ok_or_else(|| format!("{name} has a gradient, but no tensor"))?;
                *tensor = tensor.with_grad();
                arguments.leaves.push((name.clone(), tensor.clone(), key.clone()));
            }
            arguments.tensors.insert(name, tensors);
        }
        Ok(arguments)
    }

    /// The tensors whose gradients are wanted, each with its argument's name and the key of what is expected.
    pub fn leaves(&self) -> &[(String, Tensor, Value)] {
        &self.leaves
    }

    /// For a string that stands for one of an enum's variants, and names none.
    pub fn no_variant(&self, name: &str) -> Refusal {
        Refusal::Rejected(format!("{name} is {}, which its enum cannot express", self.values[name]))
    }

    /// The variant that a string stands for.
    pub fn variant<T: Copy>(&self, name: &str, variants: &[(&str, T)]) -> Parsed<T> {
        let text = self.text(name)?;
        variants.iter().find(|variant| variant.0 == text).map(|variant| variant.1).ok_or_else(|| self.no_variant(name))
    }

    fn unexpected(&self, name: &str) -> Refusal {
        format!("the argument {name} is {}, which is not understood", self.values[name]).into()
    }

    fn parse<T>(&self, name: &str, read: impl FnOnce(&'a Value) -> Option<T>) -> Parsed<T> {
        read(&self.values[name]).ok_or_else(|| self.unexpected(name))
    }

    /// `None` for `null`, and otherwise what another of these methods gives.
    pub fn optional<'s, T>(&'s self, name: &str, read: fn(&'s Self, &str) -> Parsed<T>) -> Parsed<Option<T>> {
        if self.values[name].is_null() { Ok(None) } else { read(self, name).map(Some) }
    }

    pub fn is_list(&self, name: &str) -> bool {
        self.values[name].is_array()
    }

    pub fn tensors(&self, name: &str) -> Parsed<&[Tensor]> {
        let tensors = self.tensors.get(name).filter(|tensors| tensors.len() == items(&self.values[name]).len());
        tensors.map(Vec::as_slice).ok_or_else(|| self.unexpected(name))
    }

    pub fn tensor(&self, name: &str) -> Parsed<&Tensor> {
        self.tensors(name)?.first().filter(|_| !self.is_list(name)).ok_or_else(|| self.unexpected(name))
    }

    pub fn optional_tensor(&self, name: &str) -> Parsed<Option<&Tensor>> {
        self.optional(name, Self::tensor)
    }

    /// A tensor or a number.
    pub fn operand(&self, name: &str) -> Parsed<Box<dyn tefra::Operand>> {
        match self.tensor(name) {
            Ok(tensor) => Ok(Box::new(tensor.clone())),
            Err(_) => Ok(Box::new(self.scalar(name)?)),
        }
    }

    pub fn scalar(&self, name: &str) -> Parsed<Scalar> {
        self.parse(name, scalar)
    }

    pub fn float(&self, name: &str) -> Parsed<f64> {
        self.parse(name, float)
    }

    pub fn floats(&self, name: &str) -> Parsed<Vec<f64>> {
        self.parse(name, |value| items(value).iter().map(float).collect())
    }

    pub fn flag(&self, name: &str) -> Parsed<bool> {
        self.parse(name, Value::as_bool)
    }

    pub fn text(&self, name: &str) -> Parsed<&'a str> {
        self.parse(name, Value::as_str)
    }

    pub fn integer(&self, name: &str) -> Parsed<i64> {
        self.parse(name, Value::as_i64)
    }

    /// A list, or one integer as a list.
    pub fn integers(&self, name: &str) -> Parsed<Vec<i64>> {
        self.parse(name, |value| items(value).iter().map(Value::as_i64).collect())
    }

    pub fn pair_of_lists(&self, name: &str) -> Parsed<[Vec<i64>; 2]> {
        self.parse(name, |value| serde_json::from_value(value.clone()).ok())
    }

    /// An integer that the interface takes as `usize`.
    pub fn count(&self, name: &str) -> Parsed<usize> {
        unsigned(name, self.integer(name)?)
    }

    pub fn counts(&self, name: &str) -> Parsed<Vec<usize>> {
        self.integers(name)?.into_iter().map(|value| unsigned(name, value)).collect()
    }

    /// The sizes of the last axes of an adaptive pooling, where `null` keeps that of `x`.
    pub fn output_size(&self, x: &Tensor) -> Parsed<Vec<i64>> {
        let kept = x.shape().iter().rev().map(|&size| Some(size as i64)).chain(std::iter::repeat(None));
        let size = |(given, kept): (&Value, Option<i64>)| if given.is_null() { kept } else { given.as_i64() };
        let sizes = self
            .parse("output_size", |value| items(value).iter().rev().zip(kept).map(size).collect::<Option<Vec<_>>>())?;
        Ok(sizes.into_iter().rev().collect())
    }

    /// `None` for the default, which PyTorch also writes as an empty list.
    pub fn pooling_stride(&self) -> Parsed<Option<Vec<i64>>> {
        Ok(self.optional("stride", Self::integers)?.filter(|stride| !stride.is_empty()))
    }

    pub fn dtype(&self, name: &str) -> Parsed<DType> {
        self.parse(name, |value| DType::ALL.iter().copied().find(|dtype| value["dtype"] == dtype.name()))
    }

    pub fn reduction(&self) -> Parsed<Reduction> {
        match self.text("reduction")? {
            "none" => Ok(Reduction::None),
            "mean" => Ok(Reduction::Mean),
            "sum" => Ok(Reduction::Sum),
            "batchmean" => Ok(Reduction::BatchMean),
            _ => Err(self.no_variant("reduction")),
        }
    }
}

fn unsigned(name: &str, value: i64) -> Parsed<usize> {
    value.try_into().map_err(|_| Refusal::Rejected(format!("{name} is {value}, which usize cannot express")))
}
