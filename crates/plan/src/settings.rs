//! Environment variables that more than one crate reads.

use std::path::PathBuf;

use crate::BackendError;

/// The value of a variable, unless it is unset or empty.
pub fn text(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// Whether a switch is on. A value that is neither on nor off is an error.
pub fn switch(name: &str, default: bool) -> Result<bool, BackendError> {
    match text(name).map(|value| value.to_lowercase()).as_deref() {
        None => Ok(default),
        Some("1" | "true" | "on" | "yes") => Ok(true),
        Some("0" | "false" | "off" | "no") => Ok(false),
        Some(other) => Err(BackendError::Unsupported(format!("{name} is `{other}`; expected 1 or 0"))),
    }
}

/// Where compiled shaders and downloads are kept: `TEFRA_CACHE_DIR`, or `tefra` in the user's cache folder.
pub fn cache_dir() -> Option<PathBuf> {
    let chosen = std::env::var_os("TEFRA_CACHE_DIR").filter(|path| !path.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("tefra")))
}

/// A number that is not negative, unless the variable is unset. `expected` says what it counts.
pub fn number(name: &str, expected: &str) -> Result<Option<f64>, BackendError> {
    let parse = |text: String| {
        let number = text.parse().ok().filter(|number| (0.0..1e12).contains(number));
        number.ok_or_else(|| BackendError::Unsupported(format!("{name} is `{text}`; expected {expected}")))
    };
    text(name).map(parse).transpose()
}
