//! The precision that a run is asked for.

use serde::{Deserialize, Serialize};
use tefra::{DType, Device};

use super::options::NamedDType;

/// The dtype of matmuls and convolutions, or a rule for it. It is saved by its name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&'static str")]
#[non_exhaustive]
pub enum Precision {
    /// This dtype, on any device.
    Exactly(DType),
    /// The device's [`half_dtype`](Device::half_dtype).
    Half,
}

impl Precision {
    /// The dtype that it means on a device.
    pub fn on(self, device: &Device) -> DType {
        match self {
            Self::Exactly(dtype) => dtype,
            Self::Half => device.half_dtype(),
        }
    }
}

impl From<DType> for Precision {
    fn from(dtype: DType) -> Self {
        Self::Exactly(dtype)
    }
}

impl From<Precision> for &'static str {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Exactly(dtype) => dtype.name(),
            Precision::Half => "half",
        }
    }
}

impl TryFrom<String> for Precision {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name == "half" { Ok(Self::Half) } else { NamedDType::try_from(name).map(|dtype| dtype.0.into()) }
    }
}
