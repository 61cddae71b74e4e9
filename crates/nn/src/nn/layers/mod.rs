//! The built-in layers, with PyTorch's parameter names, initializers and defaults.

use tefra_tensor::Tensor;

use super::{Module, Param};

/// The methods of a layer with the fields `weight: Param` and `bias: Option<Param>`.
macro_rules! weight_and_bias {
    () => {
        /// Without its bias.
        #[must_use]
        pub fn without_bias(self) -> Self {
            Self { bias: None, ..self }
        }

        /// The weight.
        pub fn weight(&self) -> &Param {
            &self.weight
        }

        /// The bias, if there is one.
        pub fn bias(&self) -> Option<&Param> {
            self.bias.as_ref()
        }
    };
}

/// Methods that pass a setting on to the method of the same name on the field `options`.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident($type:ty);)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(mut self, $name: $type) -> Self {
            self.options = self.options.$name($name);
            self
        }
    )*};
}

mod activation;
mod attention;
mod cache;
mod cells;
mod convolution;
mod decoder;
mod dropout;
mod embedding;
mod linear;
mod normalization;
mod pooling;
mod recurrent;
mod resampling;
mod rotary;
mod sequential;
mod transformer;
mod weight_norm;

pub use activation::{Flatten, GELU, Identity, PRelu, ReLU, SiLU, Sigmoid, Tanh};
pub use attention::{Attend, MultiheadAttention};
pub use cache::KvCache;
pub use cells::{GruCell, LstmCell, RnnCell};
pub use convolution::{Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d};
pub use decoder::TransformerDecoderBlock;
pub use dropout::{Dropout, Dropout2d};
pub use embedding::{Embedding, EmbeddingBag};
pub use linear::Linear;
pub use normalization::{BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RmsNorm};
pub use pooling::{
    AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d, AdaptiveMaxPool1d, AdaptiveMaxPool2d, AdaptiveMaxPool3d,
    AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d,
};
pub use recurrent::{Gru, Lstm};
pub use resampling::Upsample;
pub use rotary::{Rotary, RotaryScaling, Rotation};
pub use sequential::Sequential;
pub use transformer::TransformerBlock;
pub use weight_norm::{SpectralNorm, WeightNorm, Weighted};

/// A layer that [`Module::named_layers_mut`] has found.
#[derive(Debug)]
#[non_exhaustive]
pub enum LayerMut<'a> {
    /// A linear layer.
    Linear(&'a mut Linear),
    /// A 2-D convolution.
    Conv2d(&'a mut Conv2d),
    /// An embedding.
    Embedding(&'a mut Embedding),
}

impl<'a> LayerMut<'a> {
    /// The layer's weight.
    pub fn weight(&self) -> &super::Param {
        match self {
            Self::Linear(layer) => layer.weight(),
            Self::Conv2d(layer) => layer.weight(),
            Self::Embedding(layer) => layer.weight(),
        }
    }

    /// The layers of a field, with its name before their paths.
    pub fn under(name: impl ToString, field: &'a mut (impl Module + ?Sized)) -> Vec<(String, Self)> {
        Self::prefixed(&name.to_string(), field.named_layers_mut())
    }

    #[doc(hidden)]
    pub fn prefixed(name: &str, mut layers: Vec<(String, Self)>) -> Vec<(String, Self)> {
        for (path, _) in &mut layers {
            *path = if path.is_empty() { name.into() } else { format!("{name}.{path}") };
        }
        layers
    }
}

#[track_caller]
pub(super) fn value_of(param: &Option<Param>) -> Option<Tensor> {
    Some(param.as_ref()?.value())
}
