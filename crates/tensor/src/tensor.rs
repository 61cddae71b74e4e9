//! The tensor handle.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tefra_graph::{DType, Shape};

use crate::Device;
use crate::autograd::GradNode;
use crate::stream::TensorData;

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
    pub(crate) data: Arc<TensorData>,
    /// Its node on the autograd tape, if it requires a gradient.
    pub(crate) grad_node: Option<Arc<GradNode>>,
    /// Set on the value of a parameter.
    pub(crate) half: Option<Arc<HalfCopyLink>>,
}

/// Links an `f32` weight to its half-precision copy, which autocast reads instead of casting.
#[derive(Clone, Default)]
pub struct HalfCopyLink {
    /// The dtype of the latest cast with gradients enabled. All values of a parameter share it.
    pub requested: Arc<Mutex<Option<DType>>>,
    pub copy: Weak<TensorData>,
    /// Set if the copy is a flat buffer: the offset of this weight in it.
    pub offset: Option<usize>,
}

#[doc(hidden)]
impl From<Arc<TensorData>> for Tensor {
    fn from(data: Arc<TensorData>) -> Self {
        Self { data, grad_node: None, half: None }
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
