//! The leaves of a module: parameters, buffers and the training mode.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tefra_graph::Shape;
use tefra_tensor::internal::{ScopeGuard, enter_module, fresh_id};
use tefra_tensor::{DType, Device, Result, Sizes, Tensor};

use super::cell::{Cell, Content, TensorSpec};
use super::visitor::Leaf;
use super::{Copies, Duplicate, Init, Module, Visitor};

/// A tensor that an optimizer trains: a shared cell with a stable identity, which holds one value after another.
///
/// It is not `Clone`, because that could mean either of two things: [`Param::tied`] shares it, and
/// [`Duplicate::duplicate`] copies it.
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// let positions = nn::Param::new([16, 64], nn::Init::normal(0.0, 0.02), &device);
/// let tokens = Tensor::zeros([8, 16, 64], &device) + positions.value();
/// assert!(tokens.requires_grad());
/// # Ok::<(), tefra::Error>(())
/// ```
pub struct Param {
    pub(crate) cell: Arc<Cell>,
    /// The key under which reports find this handle's path. Tied handles have one cell, but two paths.
    pub(crate) scope_id: u64,
}

/// A tensor that is saved and moved with its module but not trained, such as a running mean.
pub struct Buffer {
    pub(crate) cell: Arc<Cell>,
    pub(crate) scope_id: u64,
}

macro_rules! cell_handle {
    ($type:ident, $is_parameter:literal) => {
        impl $type {
            /// An `f32` one. The initializer takes its place in this thread's random sequence now, but runs only at the
            /// first use, and so not at all if a checkpoint is loaded before that.
            #[track_caller]
            pub fn new(shape: impl Sizes, init: Init, device: &Device) -> Self {
                let spec = TensorSpec::of(&Tensor::zeros(shape, device));
                Self::around(Cell::new($is_parameter, Content::lazy(init, spec)))
            }

            /// One that starts with this value.
            #[track_caller]
            pub fn from_tensor(value: &Tensor) -> Self {
                Self::around(Cell::new($is_parameter, Content::holding(value)))
            }

            fn around(cell: Arc<Cell>) -> Self {
                Self { cell, scope_id: fresh_id() }
            }

            /// Another handle to the same cell, for shared weights. It is updated once and saved once.
            #[must_use]
            pub fn tied(&self) -> Self {
                Self::around(self.cell.clone())
            }

            /// Whether both are handles to one cell.
            pub fn is_tied_to(&self, other: &Self) -> bool {
                Arc::ptr_eq(&self.cell, &other.cell)
            }

            /// The present value, which later changes to the cell leave as it is.
            #[track_caller]
            pub fn value(&self) -> Tensor {
                self.cell.value()
            }

            /// Replaces the value. If the new one fails to compute, now or later, the old one stays.
            ///
            /// # Panics
            /// If the shape, dtype or device differs.
            #[track_caller]
            pub fn assign(&self, value: &Tensor) -> Result<()> {
                self.cell.assign(value)
            }

            /// Discards the value, and starts again from another initializer.
            pub fn reset(&self, init: Init) {
                self.cell.store(Content::lazy(init, self.cell.spec()));
            }

            /// The size of each axis. Like the other facts below, it does not run the initializer.
            pub fn shape(&self) -> Vec<usize> {
                self.sizes().to_vec()
            }

            pub(crate) fn sizes(&self) -> Shape {
                self.cell.spec().shape
            }

            /// The number of axes.
            pub fn rank(&self) -> usize {
                self.sizes().len()
            }

            /// The number of elements.
            pub fn numel(&self) -> usize {
                self.cell.numel()
            }

            /// The type of the elements.
            pub fn dtype(&self) -> DType {
                self.cell.spec().dtype
            }

            /// The device that holds it.
            pub fn device(&self) -> Device {
                self.cell.spec().device
            }
        }

        impl Module for $type {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                visitor.leaf(Leaf::$type(self));
            }
        }

        impl Duplicate for $type {
            fn duplicate_with(&self, copies: &mut Copies) -> Self {
                Self::around(copies.of(&self.cell))
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let TensorSpec { shape, dtype, device } = self.cell.spec();
                write!(f, "{}({dtype}{shape:?}, {device})", stringify!($type))
            }
        }
    };
}
cell_handle!(Param, true);
cell_handle!(Buffer, false);

impl Param {
    /// Whether it gets gradients and updates: true until [`Module::freeze`].
    pub fn is_trainable(&self) -> bool {
        self.cell.is_trainable()
    }

    /// The sizes of the weight that it stands for: twice as wide as it is, if its bytes are pairs of 4-bit codes.
    pub(crate) fn logical_sizes(&self) -> Shape {
        let TensorSpec { mut shape, dtype, .. } = self.cell.spec();
        if dtype == DType::U8 && !self.cell.is_parameter {
            shape[1] *= 2;
        }
        shape
    }

    /// Opens the scope of the layer that has this as a field.
    pub(crate) fn enter_owner(&self, kind: &'static str) -> ScopeGuard {
        enter_module(kind, self.scope_id, 1)
    }
}

impl Buffer {
    /// Zeros of any dtype. They take no place in the random sequence.
    pub(crate) fn zeros(shape: &[usize], dtype: DType, device: Device) -> Self {
        Self::around(Cell::new(false, Content::zeros(shape, dtype, device)))
    }
}

/// A field that tells a layer whether it is being trained or evaluated. It starts in training, follows
/// [`Module::train`] and [`Module::eval`], is not saved, and has no effect on gradients.
#[derive(Debug)]
pub struct Mode {
    training: AtomicBool,
    pub(crate) scope_id: u64,
}

impl Mode {
    /// Whether the module is being trained.
    pub fn is_training(&self) -> bool {
        self.training.load(Ordering::Relaxed)
    }

    pub(crate) fn set(&self, training: bool) {
        self.training.store(training, Ordering::Relaxed);
    }
}

impl Default for Mode {
    fn default() -> Self {
        Self { training: true.into(), scope_id: fresh_id() }
    }
}

impl Module for Mode {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.leaf(Leaf::Mode(self));
    }
}

impl Duplicate for Mode {
    fn duplicate_with(&self, _: &mut Copies) -> Self {
        Self { training: self.is_training().into(), scope_id: fresh_id() }
    }
}
