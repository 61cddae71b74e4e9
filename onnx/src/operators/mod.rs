//! ONNX's operators, in tensor operations. Each file has a table, whose rows give an operator's name, the attributes that it
//! knows, and its function.

mod attention;
mod attributes;
mod call;
mod convolution;
mod creation;
mod detection;
mod elementwise;
mod fourier;
pub mod fused;
mod indexing;
mod linear;
mod normalization;
mod pooling;
mod quantization;
mod recurrent;
mod reduction;
mod resize;
mod sequence;
mod shape;
mod window;

use tefra::{Result, Tensor};

pub use self::attributes::{Attribute, Attributes};
pub use self::call::{Call, StepBudget, resolve_axis};
pub use self::recurrent::gate_order;
use crate::value::{Entry, Host, Value};

pub struct Operator {
    pub name: &'static str,
    /// Their names, with spaces between.
    pub attributes: &'static str,
    function: Function,
}

#[derive(Clone, Copy)]
enum Function {
    Unary(fn(&Tensor) -> Tensor),
    Binary(fn(&Tensor, &Tensor) -> Tensor),
    One(fn(&Call<'_>) -> Result<Tensor>),
    Many(fn(&Call<'_>) -> Result<Vec<Tensor>>),
    /// Its result stays on the host if its operand is there.
    Shaping(fn(&Call<'_>) -> Result<Value>),
    /// Its first input and its result may be sequences.
    Sequential(fn(&Call<'_>) -> Result<Entry>),
}

const fn unary(name: &'static str, function: fn(&Tensor) -> Tensor) -> Operator {
    Operator { name, attributes: "", function: Function::Unary(function) }
}

const fn binary(name: &'static str, function: fn(&Tensor, &Tensor) -> Tensor) -> Operator {
    Operator { name, attributes: "", function: Function::Binary(function) }
}

const fn one(name: &'static str, attributes: &'static str, function: fn(&Call<'_>) -> Result<Tensor>) -> Operator {
    Operator { name, attributes, function: Function::One(function) }
}

const fn many(
    name: &'static str,
    attributes: &'static str,
    function: fn(&Call<'_>) -> Result<Vec<Tensor>>,
) -> Operator {
    Operator { name, attributes, function: Function::Many(function) }
}

const fn shaping(name: &'static str, attributes: &'static str, function: fn(&Call<'_>) -> Result<Value>) -> Operator {
    Operator { name, attributes, function: Function::Shaping(function) }
}

const fn sequential(
    name: &'static str,
    attributes: &'static str,
    function: fn(&Call<'_>) -> Result<Entry>,
) -> Operator {
    Operator { name, attributes, function: Function::Sequential(function) }
}

const TABLES: [&[Operator]; 16] = [
    elementwise::OPERATORS,
    shape::OPERATORS,
    creation::OPERATORS,
    indexing::OPERATORS,
    reduction::OPERATORS,
    linear::OPERATORS,
    normalization::OPERATORS,
    convolution::OPERATORS,
    pooling::OPERATORS,
    resize::OPERATORS,
    attention::OPERATORS,
    recurrent::OPERATORS,
    quantization::OPERATORS,
    sequence::OPERATORS,
    fourier::OPERATORS,
    detection::OPERATORS,
];

pub fn find(name: &str) -> Option<&'static Operator> {
    TABLES.into_iter().flatten().find(|operator| operator.name == name)
}

impl Operator {
    pub fn run(&self, call: &Call<'_>) -> Result<Vec<Entry>> {
        let tensors = call.inputs.iter().skip(matches!(self.function, Function::Sequential(_)).into());
        tensors.flatten().try_for_each(|input| input.value().map(drop))?;
        let hosts: Option<Vec<_>> = (0..call.inputs.len()).map(|position| call.optional(position)?.as_host()).collect();
        if let Some(result) = hosts.and_then(|hosts| Host::compute(self.name, &hosts)) {
            return Ok(vec![Value::from(result).into()]);
        }
        Ok(vec![match self.function {
            Function::Unary(function) => function(&call.tensor(0)?).into(),
            Function::Binary(function) => function(&call.tensor(0)?, &call.tensor(1)?).into(),
            Function::One(function) => function(call)?.into(),
            Function::Shaping(function) => function(call)?.into(),
            Function::Sequential(function) => function(call)?,
            Function::Many(function) => return Ok(function(call)?.into_iter().map(Entry::from).collect()),
        }])
    }
}
