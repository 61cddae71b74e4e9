//! What a device's matrix units, or tensor cores, can multiply.

use std::fmt;

use serde::{Serialize, Serializer};
use tefra_graph::DType;

/// One multiplication of cooperative matrices: `m` by `k` times `k` by `n`, added to `m` by `n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct MatrixShape {
    /// The dtype of both operands.
    #[serde(serialize_with = "by_name")]
    pub operands: DType,
    /// The accumulator's dtype: `f32` for floats, and a wrapping `i32` for integers. Those of `u8` are unsigned in
    /// GLSL.
    #[serde(serialize_with = "by_name")]
    pub accumulator: DType,
    /// Rows of the result.
    pub m: usize,
    /// Columns of the result.
    pub n: usize,
    /// The inner size.
    pub k: usize,
}

fn by_name<S: Serializer>(dtype: &DType, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(dtype.name())
}

impl MatrixShape {
    #[doc(hidden)]
    pub const fn new(operands: DType, [m, n, k]: [usize; 3]) -> Self {
        let accumulator = if matches!(operands, DType::F16 | DType::BF16) { DType::F32 } else { DType::I32 };
        Self { operands, accumulator, m, n, k }
    }
}

impl fmt::Display for MatrixShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}x{}x{} into {}", self.operands, self.m, self.n, self.k, self.accumulator)
    }
}

/// At most one shape for each of `f16`, `bf16`, `i8` and `u8`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MatrixShapes([Option<MatrixShape>; 4]);

impl MatrixShapes {
    /// No shape at all.
    pub const NONE: Self = Self([None; 4]);

    /// The same, with this shape for its dtype.
    pub const fn with(mut self, shape: MatrixShape) -> Self {
        let place = match shape.operands {
            DType::F16 => 0,
            DType::BF16 => 1,
            DType::I8 => 2,
            DType::U8 => 3,
            _ => return self,
        };
        self.0[place] = Some(shape);
        self
    }

    /// The same, without a dtype.
    pub fn without(self, operands: DType) -> Self {
        Self(self.0.map(|shape| shape.filter(|shape| shape.operands != operands)))
    }

    /// The shape for a dtype.
    pub fn get(&self, operands: DType) -> Option<MatrixShape> {
        self.iter().find(|shape| shape.operands == operands)
    }

    /// All the shapes.
    pub fn iter(&self) -> impl Iterator<Item = MatrixShape> + use<> {
        self.0.into_iter().flatten()
    }
}
