//! Figures with their units.

/// Three significant digits, or more if the whole part has them.
fn digits(value: f64) -> String {
    let decimals = [99.95, 9.995].iter().position(|&bound| value >= bound).unwrap_or(2);
    format!("{value:.decimals$}")
}

/// `value` in the largest of `units` of which there is at least one. Each is `base` times the one before.
fn scaled(mut value: f64, base: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= base - 0.5 && unit + 1 < units.len() {
        value /= base;
        unit += 1;
    }
    format!("{} {}", digits(value), units[unit])
}

pub fn milliseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e6
}

pub fn time(ms: f64) -> String {
    if ms == 0.0 { "0".into() } else { scaled(ms * 1e3, 1e3, &["µs", "ms", "s"]) }
}

pub fn bytes(bytes: u64) -> String {
    if bytes < 1024 {
        format!("{bytes} B")
    } else {
        scaled(bytes as f64 / 1024.0, 1024.0, &["KiB", "MiB", "GiB", "TiB"])
    }
}

/// So many a second, with a prefix and no unit.
pub fn rate(per_second: Option<f64>) -> String {
    per_second.map_or("-".into(), |rate| scaled(rate / 1e3, 1e3, &["k", "M", "G", "T", "P"]))
}

pub fn percent(part: f64, whole: f64) -> String {
    if whole > 0.0 { format!("{:.1}%", 100.0 * part / whole) } else { "-".into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits_across_their_units() {
        assert_eq!([0.0123, 0.9999, 250.0, 1234567.0].map(time), ["12.3 µs", "1.00 ms", "250 ms", "1235 s"]);
        assert_eq!([1023, 1536, 3 << 30].map(bytes), ["1023 B", "1.50 KiB", "3.00 GiB"]);
        assert_eq!([Some(35.2e12), None].map(rate), ["35.2 T", "-"]);
    }
}
