//! Turning layers of floats into quantized ones.

use tefra_tensor::internal::SiteGuard;
use tefra_tensor::options::Conv;
use tefra_tensor::{DType, Error, ErrorKind, Result, Tensor, autocast, no_grad};

use super::hook::Int8;
use super::observer::Observer;
use super::weights::{Scales, TINY, check_computed};
use super::{Activations, Quantization, Quantize, refuse};
use crate::nn::cell::TensorSpec;
use crate::nn::{BatchNorm, Conv2d, Embedding, Init, Linear, Param};

/// The kinds of layer, with what sets them apart.
#[derive(Clone, Copy)]
enum LayerKind<'a> {
    Linear,
    Conv(&'a Conv),
    Embedding,
}

impl LayerKind<'_> {
    /// The settings as they apply to such a layer, which has this weight.
    fn validate(self, settings: &Quantization, weight: &Param, int8: &Int8) -> Result<Quantization> {
        int8.check_float()?;
        match self {
            _ if weight.numel() == 0 => refuse("its weight is empty"),
            Self::Linear => Ok(*settings),
            _ if settings.outliers > 0 => refuse("outliers are for linear layers"),
            Self::Conv(_) if settings.group.is_some() => refuse("a convolution has one scale for each output channel"),
            Self::Conv(_) => Ok(*settings),
            Self::Embedding => Ok(settings.with_activations(Activations::Float)),
        }
    }

    /// The order of the weight's axes once it is quantized.
    fn order(self) -> &'static [usize] {
        if let Self::Conv(_) = self { &[0, 2, 3, 1] } else { &[0, 1] }
    }

    fn quantized(self, settings: &Quantization, weight: &Param, int8: &Int8) -> Result<(Param, Scales)> {
        let (settings, stats) =
            (self.validate(settings, weight, int8)?, int8.observer.as_ref().and_then(Observer::stats));
        Scales::of(&weight.value().detach().permute(self.order()), weight.scope_id, settings, stats.as_ref())
    }

    fn error(self, settings: &Quantization, weight: &Param, int8: &Int8) -> Result<f64> {
        let (integers, scales) = self.quantized(settings, weight, int8)?;
        let (weights, floats) = (scales.values(&integers), weight.value().detach().to_dtype(DType::F32));
        let input = int8.observer.as_ref().and_then(Observer::stats).map(|stats| stats.first.to_dtype(DType::F32));
        let (exact, rounded) = autocast(DType::F32, || match (self, input) {
            (Self::Linear, Some(input)) => {
                let rows = input.reshape([-1, input.size(-1) as isize]);
                (rows.linear(&floats, None), weights.linear(&rows))
            }
            (Self::Conv(options), Some(x)) => {
                (x.conv2d_with(&floats, None, options.clone()), weights.convolve(&x, options))
            }
            _ => (floats.permute(self.order()), weights.dequantized()),
        });
        let ratio = (rounded - &exact).square().mean(..) / exact.square().mean(..).clamp_min(TINY);
        Ok(f64::from(ratio.item::<f32>()?).sqrt())
    }
}

macro_rules! quantize {
    ($type:ty, |$layer:ident| $kind:expr) => {
        impl Quantize for $type {
            fn set_observing(&mut self, observing: bool) {
                Int8::update(&mut self.hooks, |hook| hook.observer = observing.then(Observer::default));
            }

            fn has_observed(&self) -> bool {
                Int8::of(&self.hooks).observer.as_ref().and_then(Observer::stats).is_some()
            }

            #[track_caller]
            fn quantization_error(&self, settings: &Quantization) -> Result<f64> {
                let (_site, $layer) = (SiteGuard::here(), self);
                $kind.error(settings, &self.weight, Int8::of(&self.hooks))
            }

            #[track_caller]
            fn quantize(&mut self, settings: &Quantization) -> Result<()> {
                let (_site, $layer) = (SiteGuard::here(), &*self);
                let (weight, scales) = $kind.quantized(settings, &self.weight, Int8::of(&self.hooks))?;
                self.weight = weight;
                Int8::update(&mut self.hooks, |hook| *hook = Int8::quantized(Some(scales)));
                Ok(())
            }

            fn expect_quantized(&mut self, settings: &Quantization) -> Result<()> {
                let ($layer, spec) = (&*self, self.weight.cell.spec());
                let settings = $kind.validate(settings, &self.weight, Int8::of(&self.hooks))?;
                let shape = $kind.order().iter().map(|&axis| spec.shape[axis]).collect();
                let (weight, scales) = Scales::expected(TensorSpec { shape, ..spec }, self.weight.scope_id, settings)?;
                self.weight = weight;
                Int8::update(&mut self.hooks, |hook| *hook = Int8::quantized(Some(scales)));
                Ok(())
            }

            fn quantization(&self) -> Option<Quantization> {
                Int8::of(&self.hooks).scales.as_ref().map(|scales| scales.settings)
            }

            fn fake_quantize(&mut self, settings: Option<&Quantization>) -> Result<()> {
                let $layer = &*self;
                let hook = Int8::of(&self.hooks);
                let settings = settings.map(|settings| $kind.validate(settings, &self.weight, hook)).transpose()?;
                if let Some(settings) = settings {
                    settings.groups(self.weight.sizes()[1..].iter().product())?;
                    if settings.outliers > 0 || settings.activations == Activations::Calibrated {
                        return refuse("fake quantization has no calibration and no outliers");
                    }
                }
                Int8::update(&mut self.hooks, |hook| hook.fake = settings);
                Ok(())
            }
        }
    };
}
quantize!(Linear, |_layer| LayerKind::Linear);
quantize!(Conv2d, |layer| LayerKind::Conv(&layer.options));
quantize!(Embedding, |_layer| LayerKind::Embedding);

impl Embedding {
    /// Shares a linear layer's weight, quantized or not: for a head that was tied to this until it was quantized.
    ///
    /// # Panics
    /// If the shapes differ.
    #[track_caller]
    pub fn tie_to(&mut self, head: &Linear) {
        let (own, other) = (&self.weight, &head.weight);
        assert!(own.sizes() == other.sizes(), "tie_to: the embedding is {own:?}, but the head's weight is {other:?}");
        self.weight = other.tied();
        let scales = Int8::of(&head.hooks).scales.as_ref().map(Scales::tied);
        Int8::update(&mut self.hooks, |hook| *hook = Int8::quantized(scales));
    }
}

impl Conv2d {
    /// Gives the layer a bias of zeros, if it has none.
    pub fn add_bias(&mut self) {
        let (outputs, device) = (self.weight.sizes()[0], self.weight.device());
        self.bias.get_or_insert_with(|| Param::new(outputs, Init::zeros(), &device));
    }

    /// Changes the weight and the bias so that the layer alone computes what it and a batch norm after it did in eval
    /// mode. Do it before quantizing, and then leave the norm out.
    #[track_caller]
    pub fn fold_batch_norm(&mut self, norm: &BatchNorm) -> Result<()> {
        let (_site, outputs, dtype) = (SiteGuard::here(), self.weight.sizes()[0], self.weight.dtype());
        let invalid = |because: &str| Error::new(ErrorKind::Invalid, format!("cannot fold the batch norm: {because}"));
        let running = norm.running_mean().zip(norm.running_var());
        let (mean, variance) = running.ok_or_else(|| invalid("it keeps no running statistics"))?;
        if mean.numel() != outputs {
            return Err(invalid(&format!("it has {} channels, and the convolution {outputs}", mean.numel())));
        }
        Int8::of(&self.hooks).check_float().map_err(|_| invalid("the convolution is quantized already"))?;
        let (weight, bias) = no_grad(|| {
            let or = |param: Option<&Param>, default: f32| match param {
                Some(param) => param.value().to_dtype(DType::F32),
                None => Tensor::full(outputs, default, &self.weight.device()),
            };
            let gain = or(norm.weight(), 1.0) / (variance.value().to_dtype(DType::F32) + norm.eps).sqrt();
            let bias = (or(self.bias.as_ref(), 0.0) - mean.value()) * &gain + or(norm.bias(), 0.0);
            (self.weight.value() * gain.reshape([-1, 1, 1, 1]), bias)
        });
        let [weight, bias] = [weight, bias].map(|value| Param::from_tensor(&value.to_dtype(dtype)));
        check_computed(&[&weight, &bias])?;
        [&weight, &bias].iter().for_each(|param| param.cell.set_frozen(!self.weight.is_trainable()));
        (self.weight, self.bias) = (weight, Some(bias));
        Ok(())
    }
}
