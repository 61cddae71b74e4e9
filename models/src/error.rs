//! Errors that the whole crate makes.

use std::fmt::Display;

use tefra::{DType, Error, ErrorKind, Result, Tensor};

pub fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// Fails if a model's outputs hold an infinity or a NaN, from which no answer follows.
pub fn check_finite(outputs: &[f32]) -> Result<()> {
    outputs.iter().find(|output| !output.is_finite()).map_or(Ok(()), |output| {
        Err(invalid(format_args!("the model computed {output}; its weights may have diverged")))
    })
}

/// Reads a scalar that a model computed, which must be finite.
pub fn read_finite(scalar: &Tensor) -> Result<f64> {
    let value = scalar.to_dtype(DType::F32).item()?;
    check_finite(&[value]).map(|()| value.into())
}
