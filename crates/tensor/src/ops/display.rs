//! A tensor's elements as text.

use std::fmt::{self, Display, Formatter};

use tefra_graph::DType;

use crate::{Result, Tensor};

/// With more elements, only the ends of each axis are shown.
const SUMMARY_THRESHOLD: usize = 1000;
/// The elements shown at each end of a shortened axis.
const EDGE_ITEMS: usize = 3;
const LINE_WIDTH: usize = 100;

/// The elements as nested rows, then the dtype, the shape and the device. Of a large tensor it shows the corners, and
/// fetches no more than those. Floats have four decimals, unless the format gives a precision: `{x:.2}`.
///
/// It is a read: it runs what is pending, and waits. If that fails, the error stands in place of the elements.
impl Display for Tensor {
    #[track_caller]
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let shortened: Vec<_> =
            self.shape().iter().map(|&size| self.numel() > SUMMARY_THRESHOLD && size > 2 * EDGE_ITEMS).collect();
        let mut shown = self.detach();
        for axis in (0..self.rank()).filter(|&axis| shortened[axis]) {
            let ends = [shown.leading(axis, EDGE_ITEMS), shown.narrow(axis, -(EDGE_ITEMS as isize), EDGE_ITEMS)];
            shown = Self::cat(ends, axis);
        }
        match shown.strings(f.precision().unwrap_or(4)) {
            Ok(strings) if strings.is_empty() => f.write_str("[]")?,
            Ok(strings) => {
                let width = strings.iter().map(String::len).max().unwrap_or(0);
                RowFormatter { shape: shown.shape(), shortened: &shortened, width }.write(f, &strings, 0)?;
            }
            Err(error) => write!(f, "<{error}>")?,
        }
        write!(f, "{}{}{:?} on {}", if self.rank() > 1 { '\n' } else { ' ' }, self.dtype(), self.shape(), self.device())
    }
}

impl Tensor {
    #[track_caller]
    fn strings(&self, decimals: usize) -> Result<Vec<String>> {
        if self.dtype() == DType::Bool {
            return Ok(self.to_vec::<bool>()?.iter().map(bool::to_string).collect());
        }
        if self.dtype() == DType::U64 {
            return Ok(self.to_vec::<u64>()?.iter().map(u64::to_string).collect());
        }
        if self.dtype().is_integer() {
            return Ok(self.to_dtype(DType::I64).to_vec::<i64>()?.iter().map(i64::to_string).collect());
        }
        let values = self.to_f32().to_vec::<f32>()?;
        let magnitudes = values.iter().map(|value| value.abs()).filter(|value| value.is_finite());
        let largest = magnitudes.fold(0.0, f32::max);
        let is_plain = largest == 0.0 || (1e-3..1e8).contains(&largest);
        let text = |value: &f32| if is_plain { format!("{value:.decimals$}") } else { format!("{value:.decimals$e}") };
        Ok(values.iter().map(text).collect())
    }
}

struct RowFormatter<'a> {
    shape: &'a [usize],
    shortened: &'a [bool],
    width: usize,
}

impl RowFormatter<'_> {
    fn write(&self, f: &mut Formatter<'_>, strings: &[String], axis: usize) -> fmt::Result {
        let Some(&size) = self.shape.get(axis) else { return write!(f, "{:>1$}", strings[0], self.width) };
        let inner = self.shape.len() - axis - 1;
        let per_line = if inner == 0 { (LINE_WIDTH / (self.width + 2)).max(2 * EDGE_ITEMS) } else { 1 };
        let new_line = format!(",{}{}", "\n".repeat(inner.clamp(1, 2)), " ".repeat(axis + 1));
        f.write_str("[")?;
        for (at, part) in strings.chunks(strings.len() / size).enumerate() {
            let separator = if at % per_line == 0 { &new_line } else { ", " };
            if at == EDGE_ITEMS && self.shortened[axis] {
                write!(f, "{separator}...")?;
            }
            f.write_str(if at == 0 { "" } else { separator })?;
            self.write(f, part, axis + 1)?;
        }
        f.write_str("]")
    }
}
