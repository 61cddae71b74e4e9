//! Element types.

use std::fmt;

use half::{bf16, f16};

use crate::encoding::named_enum;

named_enum! {
    /// The type of a tensor's elements. Each is named as Rust spells it: `f32`, `bf16`, `bool`.
    #[non_exhaustive]
    DType {
        /// One byte, 0 or 1.
        Bool = "bool",
        /// Unsigned, 8 bits.
        U8 = "u8",
        /// Signed, 8 bits.
        I8 = "i8",
        /// Signed, 32 bits.
        I32 = "i32",
        /// Signed, 64 bits: the type of indices and labels.
        I64 = "i64",
        /// IEEE half precision.
        F16 = "f16",
        /// The upper half of an `F32`.
        BF16 = "bf16",
        /// IEEE single precision.
        F32 = "f32",
        /// Signed, 16 bits.
        I16 = "i16",
        /// Unsigned, 16 bits.
        U16 = "u16",
        /// Unsigned, 32 bits.
        U32 = "u32",
        /// Unsigned, 64 bits. It has no integer division, and floats convert to it through `I64`.
        U64 = "u64",
    }
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 => 8,
        }
    }

    /// Whether this is `F32`, `F16` or `BF16`.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32)
    }

    /// Whether this is an integer type. `Bool` is not.
    pub const fn is_integer(self) -> bool {
        self.is_unsigned() || matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// Whether this is an integer type with no negative numbers.
    pub const fn is_unsigned(self) -> bool {
        matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// A number converted to this dtype, in the encoding of [`crate::Graph::scalars`].
    #[doc(hidden)]
    pub fn encode_float(self, value: f64) -> u64 {
        match self {
            Self::F32 => (value as f32).to_bits().into(),
            Self::F16 => f16::from_f64(value).to_f32().to_bits().into(),
            Self::BF16 => bf16::from_f64(value).to_f32().to_bits().into(),
            Self::Bool => (value != 0.0).into(),
            _ => self.encode_integer(value as i64),
        }
    }

    /// As [`Self::encode_float`]; an integer too wide for the dtype wraps.
    #[doc(hidden)]
    pub fn encode_integer(self, value: i64) -> u64 {
        match self {
            Self::I64 | Self::U64 => value as u64,
            Self::U32 => (value as u32).into(),
            Self::I16 => value as i16 as u64,
            Self::U16 => (value as u16).into(),
            Self::I32 => value as i32 as u64,
            Self::I8 => value as i8 as u64,
            Self::U8 => (value as u8).into(),
            Self::Bool | Self::F16 | Self::BF16 | Self::F32 => self.encode_float(value as f64),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
