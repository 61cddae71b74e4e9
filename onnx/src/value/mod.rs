//! The values of a running graph. Sizes, and the few numbers that are computed from them, stay on the host: reading them
//! from a device would flush it.

mod host;

use std::sync::Arc;

pub use host::{Host, Number};
use tefra::index::step;
use tefra::{DType, Device, Result, Tensor};

use crate::error::invalid;

/// What a slot holds.
#[derive(Clone, Debug)]
pub enum Entry {
    Value(Value),
    Sequence(Arc<[Value]>),
}

impl From<Value> for Entry {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<Tensor> for Entry {
    fn from(tensor: Tensor) -> Self {
        Self::Value(tensor.into())
    }
}

impl Entry {
    pub fn value(&self) -> Result<&Value> {
        match self {
            Self::Value(value) => Ok(value),
            Self::Sequence(_) => Err(invalid("expected a tensor, but got a sequence")),
        }
    }
}

/// A tensor, wherever it is.
#[derive(Clone, Debug)]
pub enum Value {
    Host(Arc<Host>),
    Device(Tensor),
}

impl From<Host> for Value {
    fn from(host: Host) -> Self {
        Self::Host(host.into())
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Device(tensor)
    }
}

impl Value {
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(host) => &host.shape,
            Self::Device(tensor) => tensor.shape(),
        }
    }

    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(host) => host.dtype,
            Self::Device(tensor) => tensor.dtype(),
        }
    }

    pub fn as_host(&self) -> Option<&Host> {
        if let Self::Host(host) = self { Some(host) } else { None }
    }

    pub fn tensor(&self, device: &Device) -> Tensor {
        match self {
            Self::Host(host) => host.upload(device),
            Self::Device(tensor) => tensor.clone(),
        }
    }

    /// The numbers, for which a device must be read.
    pub fn read(&self) -> Result<Arc<Host>> {
        match self {
            Self::Host(host) => Ok(host.clone()),
            Self::Device(tensor) => {
                ensure!(tensor.numel() <= Host::MAX_READ, "expected a few numbers, but got {tensor:?}");
                Ok(Host::from_bytes(tensor.dtype(), tensor.shape().into(), &tensor.to_bytes()?).into())
            }
        }
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let fits = tefra_graph::element_count(shape) == Some(self.shape().iter().product());
        ensure!(fits, "the shape {:?} cannot become {shape:?}", self.shape());
        Ok(match self {
            Self::Host(host) => Host { shape: shape.into(), ..Host::clone(host) }.into(),
            Self::Device(tensor) => tensor.reshape(shape).into(),
        })
    }

    /// `order` names each axis once.
    pub fn permute(&self, order: &[usize]) -> Self {
        match self {
            Self::Host(host) => {
                let permuted = |of: &[usize]| Vec::from_iter(order.iter().map(|&axis| of[axis]));
                let strides = host.strides();
                host.view(permuted(&host.shape), 0, &Vec::from_iter(order.iter().map(|&axis| strides[axis]))).into()
            }
            Self::Device(tensor) => tensor.permute(order).into(),
        }
    }

    /// `count` indices of an axis, which lie within it.
    pub fn slice(&self, axis: usize, start: usize, stride: isize, count: usize) -> Self {
        match self {
            Self::Host(host) => {
                let (mut shape, mut strides) = (host.shape.clone(), host.strides());
                let offset = start as isize * strides[axis];
                (shape[axis], strides[axis]) = (count, strides[axis] * if count > 1 { stride } else { 0 });
                host.view(shape, offset, &strides).into()
            }
            Self::Device(tensor) => strided(tensor, axis, start, stride, count).into(),
        }
    }

    /// Broadcasts to a shape that has as many axes or more.
    pub fn expand(&self, shape: &[usize], device: &Device) -> Self {
        match self.as_host().and_then(|host| host.broadcast(shape)) {
            Some(host) => host.into(),
            None => self.tensor(device).expand(shape).into(),
        }
    }

    pub fn cast(&self, dtype: DType, device: &Device) -> Self {
        match self.as_host().and_then(|host| host.cast(dtype)) {
            Some(host) => host.into(),
            None => self.tensor(device).to_dtype(dtype).into(),
        }
    }
}

/// `count` indices of an axis, `stride` apart from `start` on.
pub fn strided(tensor: &Tensor, axis: usize, start: usize, stride: isize, count: usize) -> Tensor {
    if count <= 1 || stride == 1 {
        return if count == tensor.size(axis) { tensor.clone() } else { tensor.narrow(axis, start, count) };
    }
    let span = (count - 1) * stride.unsigned_abs() + 1;
    let run = if stride > 0 {
        tensor.narrow(axis, start, span)
    } else {
        tensor.narrow(axis, start + 1 - span, span).flip(axis)
    };
    run.movedim(axis, 0).i(step(.., stride.unsigned_abs())).movedim(0, axis)
}
