//! Functions with no parameters, as layers for a [`Sequential`](super::Sequential).

use tefra_tensor::{Axis, Tensor};

use crate::nn::{Forward, Module};

macro_rules! activations {
    ($($type:ident $method:ident)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        #[derive(Clone, Copy, Debug, Default, Module)]
        pub struct $type;

        impl Forward for $type {
            #[track_caller]
            fn forward(&self, input: &Tensor) -> Tensor {
                input.$method()
            }
        }
    )*};
}
activations! {
    ReLU relu
    GELU gelu
    SiLU silu
    Sigmoid sigmoid
    Tanh tanh
}

/// Returns its input: a placeholder for a layer that is left out.
#[derive(Clone, Copy, Debug, Default, Module)]
pub struct Identity;

impl Forward for Identity {
    fn forward(&self, input: &Tensor) -> Tensor {
        input.clone()
    }
}

/// [`Tensor::flatten`] as a layer.
#[derive(Clone, Copy, Debug, Module)]
pub struct Flatten {
    #[module(skip)]
    axes: (isize, isize),
}

impl Flatten {
    /// Joins all axes but the first.
    pub fn new() -> Self {
        Self::between(1, -1)
    }

    /// Joins the axes from `start` to `end`, both included.
    pub fn between(start: impl Axis, end: impl Axis) -> Self {
        Self { axes: (start.signed(), end.signed()) }
    }
}

impl Default for Flatten {
    fn default() -> Self {
        Self::new()
    }
}

impl Forward for Flatten {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        input.flatten(self.axes.0, self.axes.1)
    }
}
