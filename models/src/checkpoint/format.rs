//! The forms in which a model's weights are held.

use std::fmt;

use serde::{Deserialize, Serialize};
use tefra::nn::{BlockFormat, LayerMut, Param};
use tefra::{DType, Error, Result};

use crate::families::Model;

/// How [`Pretrained::open_as`](crate::Pretrained::open_as) holds a model's weights. In all but the first, the model computes
/// in `bf16`, and is for generating and for training adapters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum WeightFormat {
    /// Four bytes each
    #[default]
    F32,
    /// Two bytes each, as most models are published
    Bf16,
    /// One byte each in the linear layers but the head
    Int8,
    /// Half a byte each in the same layers, as in QLoRA
    Nf4,
}

impl WeightFormat {
    /// The dtype of the activations, and of the weights that are not packed.
    pub fn dtype(self) -> DType {
        if self == Self::F32 { DType::F32 } else { DType::BF16 }
    }

    /// Packs the linear layer that has this weight, unless it shares it, is the head, or has no whole blocks of inputs.
    pub(crate) fn pack(self, model: &mut dyn Model, weight: Param) -> Result<()> {
        let format = match self {
            Self::F32 | Self::Bf16 => return Ok(()),
            Self::Int8 => BlockFormat::Int8,
            Self::Nf4 => BlockFormat::Nf4,
        };
        let is_head = model.head().is_some_and(|head| head.weight().is_tied_to(&weight));
        if is_head || weight.rank() != 2 || !weight.shape()[1].is_multiple_of(BlockFormat::BLOCK) {
            return Ok(());
        }
        let mut owners = model.named_layers_mut();
        owners.retain(|(_, layer)| layer.weight().is_tied_to(&weight));
        let [(path, LayerMut::Linear(layer))] = &mut owners[..] else { return Ok(()) };
        layer.pack(format).map_err(|error| Error::new(error.kind(), format_args!("{path}: {error}")))
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["f32", "bf16", "int8", "nf4"][*self as usize])
    }
}
