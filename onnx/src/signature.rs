//! What a model takes and gives.

use std::fmt;

use tefra::{DType, Result, Tensor};

use crate::array::{data_type, dtype_or_name};
use crate::proto::{DimensionProto, TensorShapeProto, TensorTypeProto, TypeProto, ValueInfoProto};

/// A model's inputs and outputs, each in the file's order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    /// All that must be given.
    pub inputs: Vec<ValueInfo>,
    /// All that is computed.
    pub outputs: Vec<ValueInfo>,
}

/// An input or an output. It displays as `logits: f32[batch, 10]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValueInfo {
    /// Its name in the file.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Its axes, unless the file leaves even their number open.
    pub shape: Option<Vec<Dimension>>,
}

/// The size of an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// Always this.
    Fixed(usize),
    /// Any. The name, such as `batch`, may be empty.
    Dynamic(String),
}

impl ValueInfo {
    /// The error names a type that Tefra lacks.
    pub(crate) fn decode(proto: &ValueInfoProto) -> Result<Self, String> {
        let tensor = proto.r#type.as_ref().and_then(|kind| kind.tensor_type.as_ref());
        let tensor = tensor.ok_or("an input or output that is no tensor")?;
        let dimension = |proto: &DimensionProto| match proto.dim_value.map(usize::try_from) {
            Some(Ok(size)) => Dimension::Fixed(size),
            _ => Dimension::Dynamic(proto.dim_param().into()),
        };
        let shape = tensor.shape.as_ref().map(|shape| shape.dim.iter().map(dimension).collect());
        Ok(Self { name: proto.name.clone(), dtype: dtype_or_name(tensor.elem_type.into())?, shape })
    }

    pub(crate) fn encode(&self) -> ValueInfoProto {
        let dimension = |dimension: &Dimension| match dimension {
            Dimension::Fixed(size) => DimensionProto { dim_value: Some(*size as i64), dim_param: None },
            Dimension::Dynamic(name) => DimensionProto { dim_value: None, dim_param: Some(name.clone()) },
        };
        let shape = self.shape.as_ref().map(|shape| TensorShapeProto { dim: shape.iter().map(dimension).collect() });
        let tensor_type = Some(TensorTypeProto { elem_type: data_type(self.dtype), shape });
        ValueInfoProto { name: self.name.clone(), r#type: Some(TypeProto { tensor_type }) }
    }

    /// A tensor that is given for this input. Bools and narrower integers are widened to `i64`.
    pub(crate) fn admit(&self, tensor: &Tensor) -> Result<Tensor> {
        let takes =
            |(dimension, &size): (&Dimension, &usize)| !matches!(dimension, &Dimension::Fixed(own) if own != size);
        let fits = |shape: &Vec<_>| shape.len() == tensor.rank() && shape.iter().zip(tensor.shape()).all(takes);
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        let converts = dtype == self.dtype || self.dtype == DType::I64 && !dtype.is_float() && dtype != DType::U64;
        ensure!(converts && self.shape.iter().all(fits), "expected the input {self}, but got {dtype}{shape:?}");
        Ok(tensor.to_dtype(self.dtype))
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Dynamic(name) => f.write_str(if name.is_empty() { "?" } else { name }),
        }
    }
}

impl fmt::Display for ValueInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = self.shape.as_ref().map(|shape| Vec::from_iter(shape.iter().map(Dimension::to_string)).join(", "));
        write!(f, "{}: {}[{}]", self.name, self.dtype, sizes.as_deref().unwrap_or(".."))
    }
}
