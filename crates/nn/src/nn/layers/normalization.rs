//! Normalizing layers. Each `weight` starts as ones, and each `bias` as zeros.

use tefra_tensor::internal::SiteGuard;
use tefra_tensor::{DType, Device, Sizes, Tensor, options};

use super::value_of;
use crate::internal::enter;
use crate::nn::{Buffer, Forward, Init, Mode, Module, Param};

#[track_caller]
fn weight(shape: impl Sizes, device: &Device) -> Option<Param> {
    Some(Param::new(shape, Init::ones(), device))
}

#[track_caller]
fn bias(shape: impl Sizes, device: &Device) -> Option<Param> {
    Some(Param::new(shape, Init::zeros(), device))
}

/// The methods of a layer with the field `eps`, and with these optional parameters.
macro_rules! normalizing {
    ($($param:ident),*) => {
        /// Sets what is added under the square root.
        #[track_caller]
        #[must_use]
        pub fn eps(self, eps: f64) -> Self {
            assert!(eps >= 0.0, "eps: expected a number of at least 0, but got {eps}");
            Self { eps, ..self }
        }

        /// Without parameters.
        #[must_use]
        pub fn without_affine(self) -> Self {
            Self { $($param: None,)* ..self }
        }

        $(
            #[doc = concat!("The ", stringify!($param), ", if there is one.")]
            pub fn $param(&self) -> Option<&Param> {
                self.$param.as_ref()
            }
        )*
    };
}

/// Gives the last axes a mean of 0 and a variance of 1, then scales and shifts them. `eps` is 1e-5 by default.
#[derive(Debug, Module)]
pub struct LayerNorm {
    weight: Option<Param>,
    bias: Option<Param>,
    #[module(skip)]
    shape: Vec<isize>,
    #[module(skip)]
    eps: f64,
}

impl LayerNorm {
    /// Over last axes of these sizes; usually one number, the width.
    #[track_caller]
    pub fn new(shape: impl Sizes, device: &Device) -> Self {
        Self { weight: weight(&shape, device), bias: bias(&shape, device), shape: shape.list().to_vec(), eps: 1e-5 }
    }

    /// Without its bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    normalizing!(weight, bias);
}

impl Forward for LayerNorm {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = enter(self);
        input.layer_norm(&self.shape, value_of(&self.weight).as_ref(), value_of(&self.bias).as_ref(), self.eps)
    }
}

/// Gives the last axes a mean square of 1, then scales them. `eps` is `f32::EPSILON` by default.
#[derive(Debug, Module)]
pub struct RmsNorm {
    weight: Option<Param>,
    #[module(skip)]
    shape: Vec<isize>,
    #[module(skip)]
    eps: f64,
    #[module(skip)]
    is_zero_centered: bool,
}

impl RmsNorm {
    /// Over last axes of these sizes; usually one number, the width.
    #[track_caller]
    pub fn new(shape: impl Sizes, device: &Device) -> Self {
        Self {
            weight: weight(&shape, device),
            shape: shape.list().to_vec(),
            eps: f32::EPSILON.into(),
            is_zero_centered: false,
        }
    }

    /// Scales by one plus the weight, which starts as zeros, as Gemma does.
    #[must_use]
    pub fn zero_centered(self) -> Self {
        self.weight.iter().for_each(|weight| weight.reset(Init::zeros()));
        Self { is_zero_centered: true, ..self }
    }

    normalizing!(weight);
}

impl Forward for RmsNorm {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = enter(self);
        let scale = match value_of(&self.weight) {
            Some(weight) if self.is_zero_centered => Some(weight.to_dtype(DType::F32) + 1),
            weight => weight,
        };
        input.rms_norm(&self.shape, scale.as_ref(), self.eps)
    }
}

/// Normalizes each group of channels in each sample of `[batch, channels, ...]`. `eps` is 1e-5 by default.
#[derive(Debug, Module)]
pub struct GroupNorm {
    weight: Option<Param>,
    bias: Option<Param>,
    #[module(skip)]
    groups: usize,
    #[module(skip)]
    eps: f64,
}

impl GroupNorm {
    /// With this many groups, which must divide the channels.
    #[track_caller]
    pub fn new(groups: usize, channels: usize, device: &Device) -> Self {
        assert!(
            groups > 0 && channels.is_multiple_of(groups),
            "GroupNorm: {groups} groups do not divide {channels} channels"
        );
        Self { weight: weight(channels, device), bias: bias(channels, device), groups, eps: 1e-5 }
    }

    normalizing!(weight, bias);
}

impl Forward for GroupNorm {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = enter(self);
        input.group_norm(self.groups, value_of(&self.weight).as_ref(), value_of(&self.bias).as_ref(), self.eps)
    }
}

#[derive(Debug, Module)]
struct Running {
    running_mean: Buffer,
    running_var: Buffer,
    num_batches_tracked: Buffer,
}

impl Running {
    #[track_caller]
    fn new(channels: usize, device: &Device) -> Self {
        Self {
            running_mean: Buffer::new(channels, Init::zeros(), device),
            running_var: Buffer::new(channels, Init::ones(), device),
            num_batches_tracked: Buffer::zeros(&[], DType::I64, *device),
        }
    }
}

/// Normalizes each channel of `[batch, channels, ...]`: PyTorch's `BatchNorm1d`, `2d` and `3d`. In training it uses the
/// batch's statistics and moves its running ones toward them; in evaluation it uses those. `eps` is 1e-5 by default.
#[derive(Debug, Module)]
pub struct BatchNorm {
    weight: Option<Param>,
    bias: Option<Param>,
    #[module(flatten)]
    running: Option<Running>,
    mode: Mode,
    #[module(skip)]
    momentum: f64,
    #[module(skip)]
    pub(crate) eps: f64,
}

impl BatchNorm {
    /// For this many channels.
    #[track_caller]
    pub fn new(channels: usize, device: &Device) -> Self {
        let running = Some(Running::new(channels, device));
        let (weight, bias) = (weight(channels, device), bias(channels, device));
        Self { weight, bias, running, mode: Mode::default(), momentum: 0.1, eps: 1e-5 }
    }

    /// Sets each batch's share in the running statistics: 0.1 by default.
    #[track_caller]
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        assert!((0.0..=1.0).contains(&momentum), "momentum: expected a share from 0 to 1, but got {momentum}");
        Self { momentum, ..self }
    }

    /// Keeps no running statistics, and uses the batch's in evaluation too.
    #[must_use]
    pub fn without_running_stats(self) -> Self {
        Self { running: None, ..self }
    }

    /// The running mean, if it is kept.
    pub fn running_mean(&self) -> Option<&Buffer> {
        self.running.as_ref().map(|running| &running.running_mean)
    }

    /// The running unbiased variance, if it is kept.
    pub fn running_var(&self) -> Option<&Buffer> {
        self.running.as_ref().map(|running| &running.running_var)
    }

    normalizing!(weight, bias);
}

impl Forward for BatchNorm {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = enter(self);
        let _site = SiteGuard::here();
        let (weight, bias) = (value_of(&self.weight), value_of(&self.bias));
        let options = options::BatchNormOptions::new().momentum(self.momentum).eps(self.eps);
        let Some(Running { running_mean, running_var, num_batches_tracked: count }) = &self.running else {
            return input.batch_norm(None, weight.as_ref(), bias.as_ref(), options.training(true));
        };
        let (mut mean, mut variance, training) = (running_mean.value(), running_var.value(), self.mode.is_training());
        let running = Some((&mut mean, &mut variance));
        let output = input.batch_norm(running, weight.as_ref(), bias.as_ref(), options.training(training));
        if training {
            // If the input has failed, the statistics stay, and the output carries the error to a read or a step.
            let updated = running_mean.assign(&mean).and_then(|()| running_var.assign(&variance));
            drop(updated.and_then(|()| count.assign(&(count.value() + 1))));
        }
        output
    }
}

/// Normalizes each channel of each sample of `[batch, channels, ...]`: PyTorch's `InstanceNorm1d`, `2d` and `3d`. As
/// there, it has no parameters and no running statistics by default, and `eps` is 1e-5.
#[derive(Debug, Module)]
pub struct InstanceNorm {
    weight: Option<Param>,
    bias: Option<Param>,
    #[module(flatten)]
    running: Option<Running>,
    mode: Mode,
    #[module(skip)]
    made_for: (usize, Device),
    #[module(skip)]
    momentum: f64,
    #[module(skip)]
    eps: f64,
}

impl InstanceNorm {
    /// For this many channels.
    pub fn new(channels: usize, device: &Device) -> Self {
        let (mode, made_for) = (Mode::default(), (channels, *device));
        Self { weight: None, bias: None, running: None, mode, made_for, momentum: 0.1, eps: 1e-5 }
    }

    /// With a weight and a bias for each channel.
    #[track_caller]
    #[must_use]
    pub fn affine(self) -> Self {
        let (channels, device) = &self.made_for;
        Self { weight: weight(channels, device), bias: bias(channels, device), ..self }
    }

    /// Keeps running statistics in training, with this share for each batch, and uses them in evaluation.
    #[track_caller]
    #[must_use]
    pub fn track_running_stats(self, momentum: f64) -> Self {
        assert!((0.0..=1.0).contains(&momentum), "momentum: expected a share from 0 to 1, but got {momentum}");
        Self { running: Some(Running::new(self.made_for.0, &self.made_for.1)), momentum, ..self }
    }

    normalizing!(weight, bias);
}

impl Forward for InstanceNorm {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> Tensor {
        let _scope = enter(self);
        let _site = SiteGuard::here();
        let (weight, bias, training) = (value_of(&self.weight), value_of(&self.bias), self.mode.is_training());
        let options = options::BatchNormOptions::new().momentum(self.momentum).eps(self.eps).training(training);
        // As in PyTorch, the batches are not counted.
        let Some(Running { running_mean, running_var, .. }) = &self.running else {
            return input.instance_norm(None, weight.as_ref(), bias.as_ref(), options);
        };
        let (mut mean, mut variance) = (running_mean.value(), running_var.value());
        let output = input.instance_norm(Some((&mut mean, &mut variance)), weight.as_ref(), bias.as_ref(), options);
        if training {
            drop(running_mean.assign(&mean).and_then(|()| running_var.assign(&variance)));
        }
        output
    }
}
