//! The hook that replaces the forward pass of a layer that is quantized, observed or fake-quantized.

use tefra_tensor::{DType, Result, Tensor, custom_gradient, is_grad_enabled};

use super::observer::Observer;
use super::weights::{IMAGE, Scales, absmax_scales};
use super::{Activations, Quantization, refuse};
use crate::nn::hooks::ForwardHooks;
use crate::nn::layers::value_of;
use crate::nn::{Conv2d, Embedding, ForwardHook, Linear, Module, Param};

#[derive(Debug, Default, Module)]
pub(super) struct Int8 {
    #[module(flatten)]
    pub(super) scales: Option<Scales>,
    #[module(skip)]
    pub(super) observer: Option<Observer>,
    #[module(skip)]
    pub(super) fake: Option<Quantization>,
}

/// Floats rounded as `i8` would round them, in groups along the last axis or else all along it.
fn fake_quantized(x: &Tensor, group: Option<usize>) -> Tensor {
    let grouped = x.reshape([-1, group.unwrap_or(x.size(-1)) as isize]);
    grouped.fake_quantize(&absmax_scales(&grouped.detach().to_dtype(DType::F32), -1)).reshape(x.shape())
}

impl Int8 {
    /// A layer's hook, or for a plain layer an empty one.
    pub fn of<L: 'static>(hooks: &ForwardHooks<L>) -> &Self {
        static PLAIN: Int8 = Int8 { scales: None, observer: None, fake: None };
        hooks.get().unwrap_or(&PLAIN)
    }

    /// Changes a layer's hook. It is the innermost, since it reads the weight; an empty one is not installed.
    pub fn update<L: 'static>(hooks: &mut ForwardHooks<L>, change: impl FnOnce(&mut Self))
    where
        Self: ForwardHook<L>,
    {
        let mut hook: Self = hooks.remove().unwrap_or_default();
        change(&mut hook);
        if hook.scales.is_some() || hook.observer.is_some() || hook.fake.is_some() {
            hooks.push_innermost(hook);
        }
    }

    pub fn quantized(scales: Option<Scales>) -> Self {
        Self { scales, ..Self::default() }
    }

    pub(super) fn check_float(&self) -> Result<()> {
        if self.scales.is_some() { refuse("it is quantized already") } else { Ok(()) }
    }

    /// The weight of a layer that is not quantized, as its forward pass sees it.
    fn float_weight(&self, weight: &Param) -> Tensor {
        let weight = weight.value();
        match self.fake {
            Some(settings) => fake_quantized(&weight.flatten(1, -1), settings.group).reshape(weight.shape()),
            None => weight,
        }
    }

    fn fakes_input(&self) -> Option<Quantization> {
        self.fake.filter(|settings| settings.activations != Activations::Float)
    }
}

impl ForwardHook<Linear> for Int8 {
    fn forward(&self, layer: &Linear, input: &Tensor, _: &dyn Fn(&Tensor) -> Tensor) -> Tensor {
        let (weight, bias, shape) = (&layer.weight, value_of(&layer.bias), layer.weight.sizes());
        assert!(
            input.dtype().is_float() && input.shape().last() == shape.last(),
            "Linear: expected floats with a last size of {}, but got {input:?}",
            shape[1]
        );
        self.observer.iter().for_each(|observer| observer.observe(input, -1));
        let Some(scales) = &self.scales else {
            let input =
                self.fakes_input().map_or_else(|| input.clone(), |settings| fake_quantized(input, settings.group));
            return input.linear(&self.float_weight(weight), bias.as_ref());
        };
        let (weights, batch) = (scales.values(weight), &input.shape()[..input.rank() - 1]);
        let rows = input.reshape([batch.iter().product(), shape[1]]);
        let output = if rows.requires_grad() {
            let kept = weights.clone();
            let backward = move |g: &Tensor, _, _: &Tensor| [g.matmul(&kept.after(g).dequantized())];
            custom_gradient([&rows], |[rows]| weights.linear(&rows), backward)
        } else {
            weights.linear(&rows)
        };
        let output = output.reshape([batch, &shape[..1]].concat());
        bias.into_iter().fold(output, |output, bias| output + bias).to_dtype(input.dtype())
    }
}

impl ForwardHook<Conv2d> for Int8 {
    fn forward(&self, layer: &Conv2d, input: &Tensor, _: &dyn Fn(&Tensor) -> Tensor) -> Tensor {
        let (weight, bias, options) = (&layer.weight, value_of(&layer.bias), &layer.options);
        let fits = input.dtype().is_float() && matches!(input.rank(), 3 | 4);
        assert!(fits, "Conv2d: expected floats [batch, channels, height, width], but got {input:?}");
        self.observer.iter().for_each(|observer| observer.observe(input, -3));
        let Some(scales) = &self.scales else {
            let input = match self.fakes_input() {
                Some(_) => input.fake_quantize(&absmax_scales(&input.detach().to_dtype(DType::F32), IMAGE)),
                None => input.clone(),
            };
            return input.conv2d_with(&self.float_weight(weight), bias.as_ref(), options.clone());
        };
        let weights = scales.values(weight);
        let mut sums = weights.convolve(&input.detach(), options);
        if input.requires_grad() && is_grad_enabled() {
            sums = custom_gradient([&weights.convolve_floats(input, options)], |_| sums, |g, _, _| [g.clone()]);
        }
        bias.into_iter().fold(sums, |sums, bias| sums + bias.reshape([-1, 1, 1])).to_dtype(input.dtype())
    }
}

impl ForwardHook<Embedding> for Int8 {
    fn forward(&self, Embedding { weight, .. }: &Embedding, ids: &Tensor, inner: &dyn Fn(&Tensor) -> Tensor) -> Tensor {
        let Some(scales) = &self.scales else {
            let rows = inner(ids);
            return if let Some(settings) = self.fake { fake_quantized(&rows, settings.group) } else { rows };
        };
        let rows = scales.values(weight).rows(&ids.reshape([ids.numel()])).dequantized();
        rows.reshape([ids.shape(), &weight.sizes()[1..]].concat())
    }
}
