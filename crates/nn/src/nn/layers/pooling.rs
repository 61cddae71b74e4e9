//! Pooling layers, over `[batch, channels, ..]`. A size is one number, or one for each spatial axis.

use tefra_tensor::options::{AvgPool, MaxPool};
use tefra_tensor::{Sizes, Tensor};

use crate::nn::{Forward, Module};

macro_rules! pooling {
    ($options:ident $own:tt $($type:ident $method:ident),*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        #[derive(Clone, Debug, Module)]
        pub struct $type {
            #[module(skip)]
            kernel: Vec<isize>,
            #[module(skip)]
            options: $options,
        }

        impl $type {
            /// With windows of this size, which do not overlap.
            pub fn new(kernel: impl Sizes) -> Self {
                Self { kernel: kernel.list().to_vec(), options: $options::new() }
            }

            settings! {
                /// Sets the distance between windows: their size by default.
                stride(impl Sizes);
                /// Sets the padding on each side: none by default.
                padding(impl Sizes);
                /// Sets whether a last window that does not fit is kept: not by default.
                ceil_mode(bool);
            }

            settings! $own
        }

        impl Forward for $type {
            #[track_caller]
            fn forward(&self, input: &Tensor) -> Tensor {
                input.$method(&self.kernel, self.options.clone())
            }
        }
    )*};
}

pooling! {
    MaxPool {
        /// Sets the distance between a window's elements: 1 by default.
        dilation(impl Sizes);
    }
    MaxPool1d max_pool1d_with, MaxPool2d max_pool2d_with, MaxPool3d max_pool3d_with
}

pooling! {
    AvgPool {
        /// Sets whether the padding counts toward the divisor: it does by default.
        count_include_pad(bool);
    }
    AvgPool1d avg_pool1d_with, AvgPool2d avg_pool2d_with, AvgPool3d avg_pool3d_with
}

macro_rules! adaptive {
    ($($type:ident $method:ident)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer.")]
        #[derive(Clone, Debug, Module)]
        pub struct $type {
            #[module(skip)]
            size: Vec<isize>,
        }

        impl $type {
            /// With this size of output.
            pub fn new(size: impl Sizes) -> Self {
                Self { size: size.list().to_vec() }
            }
        }

        impl Forward for $type {
            #[track_caller]
            fn forward(&self, input: &Tensor) -> Tensor {
                input.$method(&self.size)
            }
        }
    )*};
}

adaptive! {
    AdaptiveAvgPool1d adaptive_avg_pool1d
    AdaptiveAvgPool2d adaptive_avg_pool2d
    AdaptiveAvgPool3d adaptive_avg_pool3d
    AdaptiveMaxPool1d adaptive_max_pool1d
    AdaptiveMaxPool2d adaptive_max_pool2d
    AdaptiveMaxPool3d adaptive_max_pool3d
}
