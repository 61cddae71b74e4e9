//! What a run has logged. It travels in the checkpoint, so the log files can always be written again from it.

use tefra::{DType, Device, Result, Tensor};

use super::Metric;
use super::log_files::Number;
use super::validation::EarlyStopping;
use crate::error::invalid;

/// A series is known by its index among the run's `series_names`. The indices are part of the checkpoint's format.
pub const LOSS: usize = 0;
pub const RATE: usize = 1;
/// The metric that chooses the best model. The others follow it.
pub const FIRST_METRIC: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub step: usize,
    pub series: usize,
    pub value: f64,
}

impl Point {
    /// A loss is an `f32`, and is written with no more digits than that has.
    pub fn number(&self) -> Number {
        if self.series == LOSS { Number::F32(self.value as f32) } else { Number::F64(self.value) }
    }
}

/// Points in the order in which they were logged.
#[derive(Debug, Default)]
pub struct History(pub Vec<Point>);

impl History {
    /// The points as they were logged together: a loss with its rate, or a metric.
    pub fn entries(&self) -> impl Iterator<Item = &[Point]> {
        self.0.chunk_by(|_, next| next.series == RATE)
    }

    pub fn of(&self, series: usize) -> impl Iterator<Item = (usize, f64)> {
        self.0.iter().filter(move |point| point.series == series).map(|point| (point.step, point.value))
    }

    pub fn at(&self, step: usize, series: usize) -> Option<f64> {
        self.of(series).find(|&(at, _)| at == step).map(|(_, value)| value)
    }

    /// The earliest of the best values of a metric's series.
    pub fn best(&self, series: usize, metric: &Metric) -> Option<(usize, f64)> {
        self.of(series).reduce(|best, next| if metric.improves(next.1, best.1, 0.0) { next } else { best })
    }

    /// Whether the first metric has stopped improving.
    pub fn has_stalled(&self, metric: &Metric, EarlyStopping { patience, min_delta }: EarlyStopping) -> bool {
        let (mut best, mut waited) = (None, 0);
        for (_, value) in self.of(FIRST_METRIC) {
            let improves = best.is_none_or(|best| metric.improves(value, best, min_delta));
            (best, waited) = if improves { (Some(value), 0) } else { (best, waited + 1) };
        }
        waited >= patience
    }

    /// A row for each point: its step, its series, and the bits of its value.
    pub fn to_tensor(&self, device: &Device) -> Tensor {
        let row = |point: &Point| [point.step as i64, point.series as i64, point.value.to_bits() as i64];
        Tensor::from_slice(&self.0.iter().flat_map(row).collect::<Vec<_>>(), [self.0.len(), 3], device)
    }

    pub fn from_tensor(rows: Option<&Tensor>, metrics: usize) -> Result<Self> {
        let damaged = || invalid("the tensor `history` is missing, or is not rows of a step, a series and a value");
        let rows = rows.filter(|rows| rows.dtype() == DType::I64 && matches!(rows.shape(), [_, 3]));
        let point = |row: &[i64]| {
            let series = row[1].try_into().ok().filter(|&series| series < FIRST_METRIC + metrics)?;
            Some(Point { step: row[0].try_into().ok()?, series, value: f64::from_bits(row[2] as u64) })
        };
        let rows = rows.ok_or_else(damaged)?.to_vec::<i64>()?;
        rows.chunks(3).map(point).collect::<Option<_>>().map(Self).ok_or_else(damaged)
    }
}
