//! The environment variables that are read when a device is opened.

use std::sync::OnceLock;

use tefra_plan::settings;
use tefra_profiler::metrics;

use crate::{Error, ErrorKind, Result};

/// Reads a switch that is off by default.
pub(crate) fn switch(name: &str) -> Result<bool> {
    settings::switch(name, false).map_err(|error| Error::new(ErrorKind::Invalid, error))
}

/// Enables metrics if `TEFRA_ENABLE_METRICS` says so. Only the first call does, so that a script can still disable them.
pub fn read_metrics_variable() -> Result<()> {
    static READ: OnceLock<Result<()>> = OnceLock::new();
    let read = || {
        if switch("TEFRA_ENABLE_METRICS")? {
            metrics::enable();
        }
        Ok(())
    };
    READ.get_or_init(read).clone()
}

/// `TEFRA_MEMORY_LIMIT` in bytes, or `usize::MAX` if it is not set.
pub(crate) fn memory_limit() -> Result<usize> {
    let Some(text) = settings::text("TEFRA_MEMORY_LIMIT") else { return Ok(usize::MAX) };
    let message = format!("TEFRA_MEMORY_LIMIT is `{text}`; expected bytes, or a size such as 256MiB");
    parse_size(&text).ok_or_else(|| Error::new(ErrorKind::Invalid, message))
}

/// Reads a size such as `268435456`, `256MiB` or `1.5 GB`.
pub fn parse_size(text: &str) -> Option<usize> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let prefixes = ["k", "m", "g", "t"].into_iter().zip(1..);
    let mut units = prefixes
        .flat_map(|(p, power)| [(format!("{p}b"), 1e3_f64.powi(power)), (format!("{p}ib"), 1024_f64.powi(power))]);
    let unit = unit.to_lowercase();
    let scale = if unit.is_empty() || unit == "b" { 1.0 } else { units.find(|(name, _)| *name == unit)?.1 };
    number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0).map(|number| (number * scale) as usize)
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_read_with_their_units() {
        assert_eq!(parse_size("1000"), Some(1000));
        assert_eq!(parse_size("256MiB"), Some(256 << 20));
        assert_eq!(parse_size("1.5 GB"), Some(1_500_000_000));
        for bad in ["", "MiB", "-1", "12 parsecs", "nan"] {
            assert_eq!(parse_size(bad), None, "{bad}");
        }
    }
}
