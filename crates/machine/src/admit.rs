//! Whether tensors fit a space.

use std::fmt;

use serde::Serialize;

use crate::error::Result;
use crate::{Bytes, Machine, MachineError, Space};

/// Whether some tensors fit a space at once. It displays with the margin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Admission {
    /// The space.
    pub space: String,
    /// Whether they fit. Equality does.
    pub fits: bool,
    /// Whether they may be allocated: they fit, or the space has `overcommit`.
    pub admitted: bool,
    /// Their total, each rounded up to the granule.
    pub required: Bytes,
    /// The capacity of one replica; `None` for no limit.
    pub available: Option<Bytes>,
    /// The bytes to spare: negative if they do not fit. It saturates.
    pub margin: Option<i64>,
}

impl Space {
    /// What a tensor of this size takes here; `None` beyond the largest size.
    pub fn footprint(&self, size: Bytes) -> Option<Bytes> {
        size.0.checked_next_multiple_of(self.granule.map_or(1, |granule| granule.0)).map(Bytes)
    }

    /// Compares a total of footprints with the capacity.
    #[doc(hidden)]
    pub fn admit_total(&self, required: Bytes) -> Admission {
        let margin = self.capacity.map(|capacity| i128::from(capacity.0) - i128::from(required.0));
        let fits = margin.is_none_or(|margin| margin >= 0);
        Admission {
            space: self.name.clone(),
            fits,
            admitted: fits || self.overcommit,
            required,
            available: self.capacity,
            margin: margin.map(|margin| margin.clamp(i64::MIN.into(), i64::MAX.into()) as i64),
        }
    }
}

impl Machine {
    /// Whether tensors of these sizes, all alive at once, fit one replica of a space.
    pub fn admit(&self, space: &str, sizes: impl IntoIterator<Item = Bytes>) -> Result<Admission> {
        let space = self.space(space)?;
        let total = sizes.into_iter().try_fold(0_u64, |total, size| total.checked_add(space.footprint(size)?.0));
        let too_many =
            || MachineError::new(format_args!("the tensors take over {} bytes", u64::MAX), "check their sizes");
        Ok(space.admit_total(Bytes(total.ok_or_else(too_many)?)))
    }
}

impl fmt::Display for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let both = |size: Bytes| match size.0 {
            ..1024 => format!("{} bytes", size.0),
            _ => format!("{} ({} bytes)", size.rounded(), size.0),
        };
        write!(f, "{} requires {}", self.space, both(self.required))?;
        let Some(available) = self.available else { return f.write_str(", and has no limit") };
        let (sign, outcome) = match (self.fits, self.admitted) {
            (true, _) => ("", ""),
            (false, true) => ("-", ", which `overcommit` allows"),
            (false, false) => ("-", ", so it does not fit"),
        };
        let margin = both(Bytes(available.0.abs_diff(self.required.0))).replace('(', &format!("({sign}"));
        write!(f, " with {} available: the margin is {sign}{margin}{outcome}", both(available))
    }
}
