//! Convolutional layers.

use tefra_tensor::options::{Conv, ConvTranspose};
use tefra_tensor::{Device, Sizes, Tensor};

use super::{Weighted, value_of};
use crate::nn::hooks::ForwardHooks;
use crate::nn::{Forward, Init, Module, Param};

/// A weight `[first, second, kernel...]` and a bias, with PyTorch's initializer.
#[track_caller]
fn parameters(shape: &[usize], outputs: usize, device: &Device) -> (Param, Option<Param>) {
    let init = Init::layer_default(shape[1..].iter().product());
    (Param::new(shape, init.clone(), device), Some(Param::new(outputs, init, device)))
}

#[track_caller]
fn weight_shape(kind: &str, channels: [usize; 2], kernel: &[isize], spatial: usize) -> Vec<usize> {
    assert!(
        (kernel.len() == 1 || kernel.len() == spatial) && kernel.iter().all(|&size| size > 0),
        "{kind}: expected one positive kernel size, or one for each of {spatial} axes, but got {kernel:?}"
    );
    channels.into_iter().chain(kernel.iter().cycle().take(spatial).map(|&size| size as usize)).collect()
}

/// The setting that only one of the two kinds of convolution has.
macro_rules! own_settings {
    (Conv) => {
        /// Pads so that the output is as large as the input. The stride must be 1.
        #[must_use]
        pub fn same_padding(self) -> Self {
            Self { options: self.options.same_padding(), ..self }
        }
    };
    (ConvTranspose) => {
        settings! {
            /// Sets what is added to the end of each axis of the output: nothing by default.
            output_padding(impl Sizes);
        }
    };
}

macro_rules! convolution {
    (
        $(#[$($doc:tt)*])* $type:ident, $spatial:literal, $options:ident, $method:ident,
        |$inputs:ident, $outputs:ident| $channels:expr
    ) => {
        #[derive(Debug, Module)]
        $(#[$($doc)*])*
        pub struct $type {
            pub(crate) weight: Param,
            pub(crate) bias: Option<Param>,
            #[module(flatten)]
            pub(crate) hooks: ForwardHooks<Self>,
            #[module(skip)]
            pub(crate) options: $options,
            #[module(skip)]
            channels: (usize, usize),
        }

        impl $type {
            /// A layer between these numbers of channels. The kernel's size is one number, or one for each axis.
            #[track_caller]
            pub fn new($inputs: usize, $outputs: usize, kernel: impl Sizes, device: &Device) -> Self {
                let shape = weight_shape(stringify!($type), $channels, &kernel.list(), $spatial);
                let (weight, bias) = parameters(&shape, $outputs, device);
                Self { weight, bias, hooks: ForwardHooks::new(), options: $options::new(), channels: ($inputs, $outputs) }
            }

            settings! {
                /// Sets the stride: 1 by default.
                stride(impl Sizes);
                /// Sets the padding on each side: none by default.
                padding(impl Sizes);
                /// Sets the distance between taps: 1 by default.
                dilation(impl Sizes);
            }

            /// Splits the channels into independent groups. That changes the weight's shape, so the parameters are new.
            #[track_caller]
            #[must_use]
            pub fn groups(self, groups: usize) -> Self {
                let ($inputs, $outputs) = self.channels;
                assert!(
                    groups > 0 && $inputs % groups == 0 && $outputs % groups == 0,
                    "groups: {groups} must divide both numbers of channels, {:?}",
                    self.channels
                );
                let mut shape = self.weight.shape();
                shape[1] = $channels[1] / groups;
                let (weight, bias) = parameters(&shape, $outputs, &self.weight.device());
                Self { weight, bias: self.bias.and(bias), options: self.options.groups(groups), ..self }
            }

            own_settings!($options);
            weight_and_bias!();

            #[track_caller]
            fn plain(&self, input: &Tensor) -> Tensor {
                self.forward_with_weight(input, &self.weight.value())
            }
        }

        impl Weighted for $type {
            const OUTPUT_AXIS: usize = {
                let ($inputs, $outputs) = (0, 1);
                $channels[1]
            };

            fn weight_and_bias(&self) -> (&Param, Option<&Param>) {
                (&self.weight, self.bias.as_ref())
            }

            #[track_caller]
            fn forward_with_weight(&self, input: &Tensor, weight: &Tensor) -> Tensor {
                input.$method(weight, value_of(&self.bias).as_ref(), self.options.clone())
            }
        }

        impl Forward for $type {
            #[track_caller]
            fn forward(&self, input: &Tensor) -> Tensor {
                let _scope = self.weight.enter_owner(stringify!($type));
                if self.hooks.is_empty() {
                    return self.plain(input);
                }
                self.hooks.run(self, input, &|input| self.plain(input))
            }
        }
    };
}

convolution! {
    /// A convolution over `[batch, channels, length]`, with `weight` of shape `[outputs, inputs / groups, taps]`.
    Conv1d, 1, Conv, conv1d_with, |inputs, outputs| [outputs, inputs]
}

convolution! {
    /// A convolution over `[batch, channels, height, width]`, with `weight` of shape
    /// `[outputs, inputs / groups, rows, columns]`.
    ///
    /// ```
    /// # use tefra::prelude::*;
    /// # let device = Device::cpu()?;
    /// let layer = nn::Conv2d::new(3, 16, 3, &device).stride(2).padding(1);
    /// assert_eq!(layer.forward(&Tensor::zeros([8, 3, 32, 32], &device)).shape(), [8, 16, 16, 16]);
    /// # Ok::<(), tefra::Error>(())
    /// ```
    #[tefra_layer]
    Conv2d, 2, Conv, conv2d_with, |inputs, outputs| [outputs, inputs]
}

convolution! {
    /// The transpose of a [`Conv2d`], with `weight` of shape `[inputs, outputs / groups, rows, columns]`.
    ConvTranspose2d, 2, ConvTranspose, conv_transpose2d_with, |inputs, outputs| [inputs, outputs]
}

convolution! {
    /// As [`Conv2d`], over `[batch, channels, depth, height, width]`.
    Conv3d, 3, Conv, conv3d_with, |inputs, outputs| [outputs, inputs]
}

convolution! {
    /// The transpose of a [`Conv1d`], with `weight` of shape `[inputs, outputs / groups, taps]`.
    ConvTranspose1d, 1, ConvTranspose, conv_transpose1d_with, |inputs, outputs| [inputs, outputs]
}

convolution! {
    /// The transpose of a [`Conv3d`].
    ConvTranspose3d, 3, ConvTranspose, conv_transpose3d_with, |inputs, outputs| [inputs, outputs]
}
