//! Errors that the whole crate makes.

use tefra::{DType, Error, Result, Tensor};
pub use tefra_datasets::internal::invalid;

/// Fails if a model's outputs hold an infinity or a NaN, from which no answer follows.
pub fn check_finite(outputs: &[f32]) -> Result<()> {
    outputs.iter().find(|output| !output.is_finite()).map_or(Ok(()), |output| {
        Err(invalid(format_args!("the model computed {output}; its weights may have diverged")))
    })
}

/// The same error, where the outputs stay on the device.
pub fn not_finite() -> Error {
    invalid("the model computed a NaN or an infinity; its weights may have diverged")
}

/// Reads a scalar that a model computed, which must be finite.
pub fn read_finite(scalar: &Tensor) -> Result<f64> {
    let value = scalar.to_dtype(DType::F32).item()?;
    check_finite(&[value]).map(|()| value.into())
}
