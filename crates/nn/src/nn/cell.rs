//! The shared, mutable slot behind a parameter or a buffer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tefra_graph::Shape;
use tefra_tensor::internal::{CastTracker, commit, evaluate_eagerly, fresh_id, leaf};
use tefra_tensor::{DType, Device, RandomState, Result, Tensor, autocast_dtype, is_grad_enabled};

use super::Init;
use super::flat::{FlatParams, FlatSlice};

/// Everything about a tensor but its elements.
#[derive(Clone, PartialEq)]
pub struct TensorSpec {
    pub shape: Shape,
    pub dtype: DType,
    pub device: Device,
}

impl TensorSpec {
    pub fn of(tensor: &Tensor) -> Self {
        Self { shape: tensor.shape().into(), dtype: tensor.dtype(), device: tensor.device() }
    }

    /// Computes a new tensor of this spec now. One with four axes is most likely a convolution's weight or its state, and
    /// gets its channels last, as its gradients will have them; so even its first update is in place.
    #[track_caller]
    pub fn evaluate(&self, make: impl FnOnce() -> Tensor) -> Tensor {
        if self.shape.len() != 4 {
            return evaluate_eagerly(&self.device, make);
        }
        let stored = evaluate_eagerly(&self.device, || make().permute([0, 2, 3, 1]));
        evaluate_eagerly(&self.device, || stored.permute([0, 3, 1, 2]))
    }

    /// The tensor on this device and in this dtype, computed now.
    #[track_caller]
    pub fn convert(&self, tensor: &Tensor) -> Result<Tensor> {
        let moved = tensor.detach().to_device(&self.device);
        evaluate_eagerly(&self.device, || moved.to_dtype(self.dtype)).into_result()
    }
}

#[derive(Clone)]
pub enum Content {
    /// An initializer that has not run, with the random numbers that were set aside for it.
    Lazy(Init, RandomState, TensorSpec),
    Ready(Tensor),
    FlatSlice(FlatSlice),
}

impl Content {
    pub fn lazy(init: Init, spec: TensorSpec) -> Self {
        Self::Lazy(init, RandomState::fork(), spec)
    }

    /// Zeros that take no place in the random sequence.
    pub fn zeros(shape: &[usize], dtype: DType, device: Device) -> Self {
        Self::Lazy(Init::zeros(), RandomState::new(0, 0), TensorSpec { shape: shape.into(), dtype, device })
    }

    /// A value in memory of its own, which a failed step can fall back to.
    #[track_caller]
    pub fn holding(value: &Tensor) -> Self {
        // The tensor carries any error.
        Self::Ready(evaluate_eagerly(&value.device(), || value.detach()))
    }
}

pub struct Cell {
    /// The key of its gradient and of its optimizer state.
    pub id: u64,
    /// False for a buffer, and for a quantized weight.
    pub is_parameter: bool,
    frozen: AtomicBool,
    pub casts: CastTracker,
    /// A parameter's tensor is a leaf under `id`, frozen or not.
    content: Mutex<Content>,
    /// A buffer's value before the forward passes in `f16` that have assigned it since the last step.
    before_step: Mutex<Option<Tensor>>,
}

impl Cell {
    #[track_caller]
    pub fn new(is_parameter: bool, content: Content) -> Arc<Self> {
        let (id, casts) = (fresh_id(), CastTracker::default());
        let mut cell = Self {
            id,
            is_parameter,
            frozen: false.into(),
            casts,
            content: content.clone().into(),
            before_step: None.into(),
        };
        *cell.content.get_mut() = cell.prepared(content);
        Arc::new(cell)
    }

    /// A cell with the same content and a new id.
    pub fn duplicate(&self) -> Arc<Self> {
        let content = self.content.lock().clone();
        // The tensor carries any error.
        let content = if let Content::FlatSlice(slice) = content { Content::Ready(slice.computed()) } else { content };
        let copy = Self::new(self.is_parameter, content);
        copy.set_frozen(self.frozen.load(Ordering::Relaxed));
        copy
    }

    pub fn is_trainable(&self) -> bool {
        self.is_parameter && !self.frozen.load(Ordering::Relaxed)
    }

    pub fn set_frozen(&self, frozen: bool) {
        self.frozen.store(frozen, Ordering::Relaxed);
    }

    pub fn numel(&self) -> usize {
        self.spec().shape.iter().product()
    }

    pub fn spec(&self) -> TensorSpec {
        match &*self.content.lock() {
            Content::Lazy(.., spec) => spec.clone(),
            Content::Ready(value) | Content::FlatSlice(FlatSlice { like: value, .. }) => TensorSpec::of(value),
        }
    }

    /// The value, through which a gradient flows if the cell is trainable.
    #[track_caller]
    pub fn value(&self) -> Tensor {
        let content = self.content.lock().clone();
        let value = match content {
            Content::Ready(value) => value,
            Content::FlatSlice(slice) => slice.value(),
            Content::Lazy(init, random, spec) => self.initialize(&init, random, &spec),
        };
        if value.requires_grad() && !self.is_trainable() { value.detach() } else { value }
    }

    /// The value as something that a failed commit can fall back to.
    #[track_caller]
    pub fn computed_value(&self) -> Result<Tensor> {
        let content = self.content.lock().clone();
        if let Content::FlatSlice(slice) = content { slice.computed().into_result() } else { Ok(self.value()) }
    }

    pub fn is_part_of(&self, flat: &FlatParams) -> bool {
        matches!(&*self.content.lock(), Content::FlatSlice(slice) if Arc::ptr_eq(&slice.flat, flat))
    }

    /// Changes an initializer that has not run. A value stays as it is.
    pub fn amend_initializer(&self, amend: impl FnOnce(Init) -> Init) {
        if let Content::Lazy(init, ..) = &mut *self.content.lock() {
            *init = amend(init.clone());
        }
    }

    /// Runs outside the lock, since an initializer may read other cells. After a failure, the next use tries again.
    #[track_caller]
    fn initialize(&self, init: &Init, random: RandomState, spec: &TensorSpec) -> Tensor {
        let TensorSpec { shape, dtype, device } = spec;
        let value = self.taped(spec.evaluate(|| {
            let value = random.apply(|| init.make(shape, device)).to_dtype(*dtype);
            let fits = TensorSpec::of(&value) == *spec;
            assert!(fits, "an initializer was asked for shape {shape:?} on {device}, but it made {value:?}");
            value
        }));
        let mut content = self.content.lock();
        match &*content {
            Content::Ready(earlier) => return earlier.clone(),
            Content::FlatSlice(slice) => return slice.value(),
            Content::Lazy(..) if value.clone().into_result().is_ok() => *content = Content::Ready(value.clone()),
            Content::Lazy(..) => {}
        }
        value
    }

    #[track_caller]
    fn taped(&self, value: Tensor) -> Tensor {
        if self.is_parameter { self.casts.watch(leaf(&value, self.id)) } else { value }
    }

    #[track_caller]
    fn prepared(&self, content: Content) -> Content {
        match content {
            Content::Ready(value) => Content::Ready(self.taped(value)),
            Content::FlatSlice(slice) => Content::FlatSlice(FlatSlice { like: self.taped(slice.like), ..slice }),
            lazy => lazy,
        }
    }

    /// Replaces the content with one that cannot fail any more: an initializer, a computed tensor, or a commit.
    #[track_caller]
    pub fn store(&self, content: Content) {
        *self.content.lock() = self.prepared(content);
        *self.before_step.lock() = None;
    }

    #[track_caller]
    pub fn assign(&self, new: &Tensor) -> Result<()> {
        let old = self.computed_value()?;
        assert!(TensorSpec::of(new) == TensorSpec::of(&old), "assign: expected {old:?}, but the new value is {new:?}");
        let new = commit(new, &old)?;
        let may_be_skipped =
            !self.is_parameter && is_grad_enabled() && [autocast_dtype(), old.dtype()].contains(&DType::F16);
        let before = may_be_skipped.then(|| self.take_value_before_step().unwrap_or(old));
        self.store(Content::Ready(new));
        *self.before_step.lock() = before;
        Ok(())
    }

    /// What a step that loss scaling skips must put back.
    pub fn take_value_before_step(&self) -> Option<Tensor> {
        self.before_step.lock().take()
    }

    /// The content on another device or in another dtype. An initializer that has not run still does not.
    #[track_caller]
    pub fn converted(&self, spec: TensorSpec) -> Result<Content> {
        let content = self.content.lock().clone();
        Ok(match content {
            Content::Lazy(init, random, _) => Content::Lazy(init, random, spec),
            Content::Ready(value) => Content::Ready(spec.convert(&value)?),
            Content::FlatSlice(slice) => Content::Ready(spec.convert(&slice.computed())?),
        })
    }
}
