//! Parsers of the values of flags.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use tefra::DType;
use tefra_datasets::Decimal;

use super::Precision;

/// Parses a count that cannot be 0.
pub fn at_least_one(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number, at least 1")
}

/// Parses a finite number above 0.
pub fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&number: &f64| number.is_finite() && number > 0.0).ok_or("expected a positive number")
}

/// Parses one of some names into its meaning.
pub fn one_of<T, const N: usize>(choices: [(&'static str, T); N]) -> impl TypedValueParser<Value = T>
where
    T: Copy + Send + Sync + 'static,
{
    let meaning = move |name: String| choices.iter().find(|choice| choice.0 == name).expect("clap has checked it").1;
    PossibleValuesParser::new(choices.map(|(name, _)| name)).map(meaning)
}

/// Parses the name of one of these dtypes.
pub fn dtype<const N: usize>(dtypes: [DType; N]) -> impl TypedValueParser<Value = DType> {
    one_of(dtypes.map(|dtype| (dtype.name(), dtype)))
}

/// Parses a float dtype, or `half`.
pub fn precision() -> impl TypedValueParser<Value = Precision> {
    let all = [DType::F32.into(), DType::BF16.into(), DType::F16.into(), Precision::Half];
    one_of(all.map(|precision| (precision.into(), precision)))
}

/// Parses a decimal mark.
pub fn decimal() -> impl TypedValueParser<Value = Decimal> {
    one_of([("point", Decimal::Point), ("comma", Decimal::Comma)])
}
