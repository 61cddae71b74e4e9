//! The fully connected layer.

use tefra_tensor::{Device, Tensor};

use super::{Weighted, value_of};
use crate::nn::hooks::{ForwardHook, ForwardHooks};
use crate::nn::{Duplicate, Forward, Init, Module, Param};

/// `x @ weight.T + bias` over the last axis, with `weight` of shape `[outputs, inputs]`.
///
/// ```
/// # use tefra::prelude::*;
/// # let device = Device::cpu()?;
/// let layer = nn::Linear::new(784, 10, &device);
/// assert_eq!(layer.forward(&Tensor::zeros([64, 784], &device)).shape(), [64, 10]);
/// # Ok::<(), tefra::Error>(())
/// ```
#[derive(Debug, Module)]
#[tefra_layer]
pub struct Linear {
    pub(crate) weight: Param,
    pub(crate) bias: Option<Param>,
    #[module(flatten)]
    pub(crate) hooks: ForwardHooks<Self>,
}

impl Linear {
    /// A layer whose weight and bias start uniform within `1 / sqrt(inputs)`.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, device: &Device) -> Self {
        let weight = Param::new([outputs, inputs], Init::layer_default(inputs), device);
        Self::from_parameters(weight, Some(Param::new(outputs, Init::layer_default(inputs), device)))
    }

    /// A layer of these parameters, which may be [tied](Param::tied) to another's.
    #[track_caller]
    pub fn from_parameters(weight: Param, bias: Option<Param>) -> Self {
        assert!(
            weight.rank() == 2 && bias.as_ref().is_none_or(|bias| bias.sizes()[..] == weight.sizes()[..1]),
            "Linear: expected a weight [outputs, inputs] and a bias [outputs], but got {weight:?} and {bias:?}"
        );
        Self { weight, bias, hooks: ForwardHooks::new() }
    }

    /// Wraps or replaces what the layer computes. The hook goes around any earlier ones.
    pub fn add_hook(&mut self, hook: impl ForwardHook<Self> + Duplicate) {
        self.hooks.push(hook);
    }

    weight_and_bias!();

    #[track_caller]
    fn plain(&self, input: &Tensor) -> Tensor {
        self.forward_with_weight(input, &self.weight.value())
    }
}

impl Weighted for Linear {
    fn weight_and_bias(&self) -> (&Param, Option<&Param>) {
        (&self.weight, self.bias.as_ref())
    }

    #[track_caller]
    fn forward_with_weight(&self, input: &Tensor, weight: &Tensor) -> Tensor {
        input.linear(weight, value_of(&self.bias).as_ref())
    }
}

impl Forward for Linear {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = self.weight.enter_owner("Linear");
        if self.hooks.is_empty() {
            return self.plain(input);
        }
        self.hooks.run(self, input, &|input| self.plain(input))
    }
}
