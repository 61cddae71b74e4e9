//! Errors that the whole crate makes.

use std::path::Path;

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

/// Fails if a model cannot see so many tokens at once.
pub fn check_context(context: usize, longest: usize) -> Result<()> {
    if context > longest {
        return Err(invalid(format!("the context is {context}, but the model sees at most {longest} tokens")));
    }
    Ok(())
}

/// Fails if a model that knows so many tokens lacks the largest of some ids from a tokenizer.
pub fn check_ids(largest: Option<u32>, known: usize) -> Result<()> {
    largest.filter(|&id| id as usize >= known).map_or(Ok(()), |id| {
        Err(invalid(format!("the text has token {id}, but the model has only {known}; is this its tokenizer?")))
    })
}

/// The error for measuring on the held-out part of other records than a model was trained on.
pub fn other_held_out(source: &Path) -> Error {
    let cause = "its held-out tenth is not what this model was validated on, and may have been trained on; \
                 give the file as it was then, or measure a new one whole, without --held-out";
    Error::invalid_file(source, cause)
}
