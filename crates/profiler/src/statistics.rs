//! Summaries of many numbers, which can be merged.

use serde::Serialize;

/// A summary of some numbers. With none, every figure is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Statistics {
    /// How many there are.
    pub count: u64,
    /// Their sum.
    pub total: f64,
    /// The least.
    pub min: f64,
    /// The greatest.
    pub max: f64,
    /// Their mean.
    pub mean: f64,
    /// Their standard deviation, as a population.
    pub deviation: f64,
}

impl Statistics {
    #[doc(hidden)]
    pub fn of(number: f64) -> Self {
        Self { count: 1, total: number, min: number, max: number, mean: number, deviation: 0.0 }
    }

    /// Takes in the numbers of another summary.
    pub fn merge(&mut self, other: &Self) {
        if self.count == 0 {
            *self = *other;
        } else if other.count > 0 {
            let count = self.count + other.count;
            let share = other.count as f64 / count as f64;
            let variance = (1.0 - share) * self.deviation.powi(2)
                + share * other.deviation.powi(2)
                + share * (1.0 - share) * (other.mean - self.mean).powi(2);
            let total = self.total + other.total;
            let (min, max) = (self.min.min(other.min), self.max.max(other.max));
            *self = Self { count, total, min, max, mean: total / count as f64, deviation: variance.sqrt() };
        }
    }
}

impl FromIterator<f64> for Statistics {
    fn from_iter<I: IntoIterator<Item = f64>>(numbers: I) -> Self {
        let mut all = Self::default();
        numbers.into_iter().for_each(|number| all.merge(&Self::of(number)));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_halves_equal_the_whole_even_far_from_zero() {
        let numbers = [2.0, 4.0, 4.0, 4.0, 5.0, 5.0, 7.0, 9.0].map(|number| number + 1e9);
        let mut merged: Statistics = numbers[..3].iter().copied().collect();
        merged.merge(&Statistics::default());
        merged.merge(&numbers[3..].iter().copied().collect());
        assert_eq!((merged.count, merged.min, merged.max, merged.mean), (8, 1e9 + 2.0, 1e9 + 9.0, 1e9 + 5.0));
        approx::assert_abs_diff_eq!(merged.deviation, 2.0, epsilon = 1e-6);
    }
}
