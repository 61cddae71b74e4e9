//! The tensor handle.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use tefra_graph::{DType, Shape};
use tefra_runtime::{Result, Value};

use crate::args::resolve_axis;
use crate::autograd::Tape;
use crate::half_copy::HalfLink;
use crate::stream::Stream;
use crate::{Axis, Device};

/// Where a tensor's elements come from.
pub enum Source {
    /// An operation in this stream, until that is flushed.
    Recorded(Arc<Stream>),
    /// One number everywhere. It takes no memory, and is recorded anew by each flush that uses it.
    Filled { bits: u64, structural: bool },
    /// They were there from the start.
    Given,
}

/// What all handles to one tensor share.
pub struct Data {
    pub shape: Shape,
    pub dtype: DType,
    pub device: Device,
    pub source: Source,
    /// The node that stands for it in the stream that last used it, with that stream's epoch.
    pub place: AtomicU64,
    pub result: OnceLock<Result<Value>>,
}

impl Data {
    pub fn new(shape: Shape, dtype: DType, device: Device, source: Source) -> Self {
        Self { shape, dtype, device, source, place: AtomicU64::new(0), result: OnceLock::new() }
    }

    pub fn given(shape: Shape, dtype: DType, device: Device, result: Result<Value>) -> Self {
        Self { result: result.into(), ..Self::new(shape, dtype, device, Source::Given) }
    }
}

/// An array of numbers on a device. It is a cheap handle to a value that never changes.
///
/// Operations return at once. They run, fused, when something needs their results: a read, an optimizer's step, a
/// loader's next batch. A mistake in shapes, dtypes or devices panics at the caller's line; what the world can cause, such
/// as running out of memory, is an error from the read.
///
/// ```
/// # use tefra_tensor::*;
/// let x = Tensor::new([[1.0, 2.0], [3.0, 5.0]], &Device::cpu()?);
/// let centered = &x - x.mean(keepdim(-1));
/// assert_eq!((2.0 * centered).abs().i((.., 0)).to_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[must_use = "a tensor never changes: an operation returns a new one"]
pub struct Tensor {
    pub(crate) data: Arc<Data>,
    pub(crate) tape: Option<Arc<Tape>>,
    /// Set on the value of a parameter.
    pub(crate) half: Option<Arc<HalfLink>>,
}

#[doc(hidden)]
impl From<Arc<Data>> for Tensor {
    fn from(data: Arc<Data>) -> Self {
        Self { data, tape: None, half: None }
    }
}

impl Tensor {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.data.shape
    }

    /// The sizes as an array, as in `let [batch, time, width] = x.dims()`.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        match self.shape().try_into() {
            Ok(sizes) => sizes,
            Err(_) => panic!("dims: expected {N} axes, but the shape is {:?}", self.shape()),
        }
    }

    /// The size of one axis.
    #[track_caller]
    pub fn size(&self, axis: impl Axis) -> usize {
        assert!(self.rank() > 0, "size: a 0-dim tensor has no axes");
        self.shape()[self.axis("size", axis)]
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.data.dtype
    }

    /// The device that holds it.
    pub fn device(&self) -> Device {
        self.data.device
    }

    #[track_caller]
    pub(crate) fn axis(&self, name: &str, axis: impl Axis) -> usize {
        resolve_axis(name, axis.signed(), self.rank(), self.shape())
    }

    /// The shape with one size replaced.
    pub(crate) fn shape_with(&self, axis: usize, size: usize) -> Shape {
        let mut shape = self.data.shape.clone();
        shape[axis] = size;
        shape
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tensor({}{:?}, {})", self.dtype(), self.shape(), self.device())
    }
}
