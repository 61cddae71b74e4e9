//! Quantities, read and written exactly: decimals are scaled in integers.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign};
use std::str::FromStr;

use serde::Serialize;

use crate::MachineError;

/// The names of the units of one kind, and how many of the least each holds.
pub(crate) type Units = &'static [(&'static str, u64)];

const K: u64 = 1000;

pub(crate) const SIZES: Units = &[
    ("B", 1),
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("TiB", 1 << 40),
    ("PiB", 1 << 50),
    ("kB", K),
    ("KB", K),
    ("MB", K.pow(2)),
    ("GB", K.pow(3)),
    ("TB", K.pow(4)),
    ("PB", K.pow(5)),
];
pub(crate) const CLOCKS: Units = &[("Hz", 1), ("kHz", K), ("MHz", K.pow(2)), ("GHz", K.pow(3))];
pub(crate) const TIMES: Units = &[("ps", 1), ("ns", K), ("us", K.pow(2)), ("ms", K.pow(3)), ("s", K.pow(4))];
pub(crate) const OPERATIONS: Units = &[
    ("FLOP", 1),
    ("MFLOP", K.pow(2)),
    ("GFLOP", K.pow(3)),
    ("TFLOP", K.pow(4)),
    ("PFLOP", K.pow(5)),
    ("OP", 1),
    ("MOP", K.pow(2)),
    ("GOP", K.pow(3)),
    ("TOP", K.pow(4)),
    ("POP", K.pow(5)),
];

/// A decimal number of units, in the least unit; or the problem and its remedy.
pub(crate) fn scale(number: &str, unit: &str, units: Units) -> Result<u64, (String, String)> {
    let least = units[0].0;
    let Some(&(_, factor)) = units.iter().find(|(name, _)| *name == unit) else {
        if unit.starts_with(['e', 'E']) && unit[1..].chars().all(|c| c.is_ascii_digit()) {
            return Err((format!("`{number}{unit}` has an exponent"), "write its digits, or use a larger unit".into()));
        }
        let names: Vec<_> = units.iter().map(|(name, _)| *name).collect();
        let remedy = format!("units are case-sensitive, and here they are {}", names.join(", "));
        return Err((format!("`{unit}` is not a unit of this figure"), remedy));
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    if [whole, fraction].iter().any(|part| part.is_empty() || !part.bytes().all(|byte| byte.is_ascii_digit())) {
        return Err((format!("`{number}` is not a number"), "write digits, with at most one decimal point".into()));
    }
    // From the last decimal to the first, so that no product grows with their number.
    let carried = fraction.bytes().rev().try_fold(0, |carry, digit| {
        Some(u64::from(digit - b'0') * factor + carry).filter(|sum| sum % 10 == 0).map(|sum| sum / 10)
    });
    let carried = carried.ok_or_else(|| {
        (format!("{number} {unit} is not a whole number of {least}"), "round it, or use a smaller unit".into())
    })?;
    let total = whole.parse::<u64>().ok().and_then(|whole| whole.checked_mul(factor)?.checked_add(carried));
    total.ok_or_else(|| (format!("{number} {unit} is too large"), format!("the most is {} {least}", u64::MAX)))
}

/// The shortest text that reads back as exactly this value.
fn exact(value: u64, units: Units) -> String {
    let in_unit = |&(name, factor): &(&str, u64)| {
        let thousandths = u128::from(value % factor) * 1000;
        let decimals = format!(".{:03}", thousandths / u128::from(factor));
        let number = format!("{}{}", value / factor, decimals.trim_end_matches('0').trim_end_matches('.'));
        let is_exact = thousandths % u128::from(factor) == 0 && (value >= factor || factor == 1);
        is_exact.then(|| ((number.replace('.', "").len(), u64::MAX - factor), format!("{number} {name}")))
    };
    units.iter().filter_map(in_unit).min_by_key(|(rank, _)| *rank).expect("the least unit is exact").1
}

/// Three significant digits.
fn rounded(value: u64, units: &[(&str, u64)]) -> String {
    let &(name, factor) = units.iter().rfind(|(_, factor)| value >= *factor).unwrap_or(&units[0]);
    let scaled = value as f64 / factor as f64;
    let decimals = if factor == 1 { 0 } else { [99.95, 9.995].iter().position(|&from| scaled >= from).unwrap_or(2) };
    format!("{scaled:.decimals$} {name}")
}

/// A size. It parses from `4096`, `80 GiB` or `1.5GB`, and displays exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Bytes(pub u64);

impl Bytes {
    /// To three digits, for people.
    pub fn rounded(self) -> String {
        rounded(self.0, &SIZES[..6])
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&exact(self.0, SIZES))
    }
}

impl FromStr for Bytes {
    type Err = MachineError;

    fn from_str(text: &str) -> Result<Self, MachineError> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let unit = Some(unit.trim()).filter(|unit| !unit.is_empty()).unwrap_or("B");
        scale(number.trim(), unit, SIZES).map(Self).map_err(|(problem, remedy)| MachineError::new(problem, remedy))
    }
}

/// A time. It displays to three digits. Sums stop at the largest, which is 213 days.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Picoseconds(pub u64);

impl Picoseconds {
    /// In milliseconds.
    pub fn ms(self) -> f64 {
        self.0 as f64 / 1e9
    }

    /// The time of `count` such things in turn.
    #[must_use]
    pub fn times(self, count: u64) -> Self {
        Self(self.0.saturating_mul(count))
    }
}

/// The picoseconds that an amount takes at a rate per second, rounded up.
pub(crate) fn duration(amount: u64, per_second: u64) -> u128 {
    (u128::from(amount) * u128::from(K.pow(4))).div_ceil(per_second.into())
}

impl Add for Picoseconds {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Picoseconds {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Picoseconds {
    fn sum<I: Iterator<Item = Self>>(times: I) -> Self {
        times.fold(Self(0), Add::add)
    }
}

impl fmt::Display for Picoseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&rounded(self.0, TIMES).replace("us", "µs"))
    }
}

/// How fast a space is read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Bandwidth {
    /// So many bytes a second.
    PerSecond(Bytes),
    /// So many bytes in each cycle of the space's clock.
    PerCycle(Bytes),
}

/// The value of any figure. It displays exactly, as a file would have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Quantity {
    /// A size.
    Size(Bytes),
    /// Of a space or of a link.
    Bandwidth(Bandwidth),
    /// A clock.
    Hertz(u64),
    /// A number of copies.
    Count(u64),
    /// Arithmetic operations a second.
    Rate(u64),
    /// A latency.
    Time(Picoseconds),
}

impl Quantity {
    /// In its least unit.
    pub(crate) fn number(self) -> u64 {
        match self {
            Self::Size(bytes) | Self::Bandwidth(Bandwidth::PerSecond(bytes) | Bandwidth::PerCycle(bytes)) => bytes.0,
            Self::Hertz(number) | Self::Count(number) | Self::Rate(number) | Self::Time(Picoseconds(number)) => number,
        }
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match *self {
            Self::Size(bytes) => bytes.to_string(),
            Self::Bandwidth(Bandwidth::PerSecond(bytes)) => format!("{bytes}/s"),
            Self::Bandwidth(Bandwidth::PerCycle(bytes)) => format!("{bytes}/cyc"),
            Self::Hertz(hertz) => exact(hertz, CLOCKS),
            Self::Count(count) => count.to_string(),
            Self::Rate(rate) => format!("{}/s", exact(rate, OPERATIONS)),
            Self::Time(time) => exact(time.0, TIMES),
        })
    }
}
