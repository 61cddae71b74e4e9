//! Activation functions, as layers for a [`Sequential`](super::Sequential).

use tefra_tensor::{Axis, Device, Tensor};

use crate::nn::{Forward, Init, Module, Param};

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

/// [`Tensor::prelu`], with a `weight` of slopes that start at 0.25.
#[derive(Debug, Module)]
pub struct PRelu {
    weight: Param,
}

impl PRelu {
    /// With this many slopes: 1, or the number of channels.
    #[track_caller]
    pub fn new(slopes: usize, device: &Device) -> Self {
        Self { weight: Param::new(slopes, Init::constant(0.25), device) }
    }

    /// The slopes.
    pub fn weight(&self) -> &Param {
        &self.weight
    }
}

impl Forward for PRelu {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = self.weight.enter_owner("PRelu");
        input.prelu(&self.weight.value())
    }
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
